"""The picture of a failing case marks the wrong elements, and only those."""

import dataclasses

import numpy as np
import pytest

from refnn.backends.numpy import Numpy
from refnn.conformance import error_figure, replay
from refnn.conformance.reporting.picture import as_png
from tests.conformance.samples import DENSE, ENCODER

pytest.importorskip("matplotlib")


def finding_of(deviation, case):
    return replay(Numpy(deviation), case).findings[0]


def test_the_wrong_block_is_red_and_its_rows_are_indexed():
    axes, _ = error_figure(finding_of("bias_on_pseudoscalars", f"dense.output,{DENSE}")).axes
    (image,) = axes.images
    colours = image.to_rgba(image.get_array())
    red = (colours[..., 0] > colours[..., 2] + 0.2).reshape(2, 2, 9, 4)
    assert red[:, 1, 0].all()
    assert red.sum() == red[:, 1, 0].size
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("features", "row, parities, components")
    assert axes.get_yticklabels()[3].get_text() == "0, 1, 0"


def test_a_narrow_failure_is_darker_than_any_pass():
    (image,) = error_figure(finding_of("bias_on_vectors", f"dense.output,{DENSE}")).axes[0].images
    lightness = image.to_rgba(np.array([[1e-3, 0.99, 1.01, 1e9]]))[0, :, :3].mean(-1)
    assert lightness[:2].min() > lightness[2:].max() + 0.2


def test_gradients_get_up_to_three_panels():
    figure = error_figure(finding_of("norm_variance_detached", f"encoder.gradients,{ENCODER}"))
    assert len([axes for axes in figure.axes if axes.images]) == 3


def test_a_headline_is_not_read_as_a_formula():
    finding = finding_of("bias_on_vectors", f"dense.output,{DENSE}")
    assert as_png(error_figure(dataclasses.replace(finding, headline="$\\oops$ \x1b"))).startswith(
        b"\x89PNG"
    )


def test_a_finding_with_no_values_is_refused():
    with pytest.raises(ValueError, match="no wrong values"):
        error_figure(finding_of("gradient_missing", f"encoder.gradients,{ENCODER}"))
