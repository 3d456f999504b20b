import importlib
import io
import sys

import numpy as np
import pytest

import refnn

pyplot = pytest.importorskip("matplotlib.pyplot")

X = np.random.default_rng(0).normal(size=(2, 4, 10))
LAYER = refnn.SelfAttention(nhead=5).init(X, rng=0)
PADDING = np.arange(4) >= np.array([[4], [3]])


@pytest.fixture(autouse=True)
def no_figures_left():
    yield
    pyplot.close("all")


@pytest.mark.parametrize("mask", [PADDING, PADDING * np.finfo(np.float32).min])
def test_attention_marks_what_is_blocked_and_not_what_is_small(mask):
    steps = LAYER.intermediates(100 * X, src_key_padding_mask=mask)
    assert (steps["softmax"][1, :, :, :3] == 0).any()
    figure = refnn.plot.attention(steps, index=1, tokens=["a", "$^$", "c", "d"])
    figure.savefig(io.BytesIO())
    for axes, weights in zip(figure.axes[:-1], steps["softmax"][1], strict=True):
        shown = axes.images[0].get_array()
        np.testing.assert_array_equal(shown.data, weights)
        np.testing.assert_array_equal(shown.mask, np.tile(PADDING[1], (4, 1)))
        assert (axes.get_xlabel(), axes.get_ylabel()) == ("key", "query")
    assert (len(figure.legends), len(refnn.plot.attention(steps).legends)) == (1, 0)


@pytest.mark.parametrize("parities", [1, 2])
def test_irreps_shows_each_block_under_its_name(parities):
    x = np.random.default_rng(0).normal(size=(parities, 9, 3))
    panels = {axes.get_title()[:2]: axes for axes in refnn.plot.irreps(x).axes[:-1]}
    for name, parity, components in refnn.irreps.blocks(parities, 2):
        np.testing.assert_array_equal(panels[name].images[0].get_array(), x[parity, components])


def test_pictures_with_one_limit_share_their_colours():
    figures = refnn.plot.attention(LAYER.intermediates(X), limit=1), refnn.plot.irreps(X, limit=5)
    assert [figure.axes[0].images[0].get_clim() for figure in figures] == [(0, 1), (-5, 5)]


def test_bad_arguments_leave_no_figure():
    steps = LAYER.intermediates(X)
    with pytest.raises(TypeError, match=r"layer\.intermediates"):
        refnn.plot.attention(X)
    with pytest.raises(ValueError, match="index is 2"):
        refnn.plot.attention(steps, 2)
    with pytest.raises(ValueError, match="tokens has 2 entries; expected 4"):
        refnn.plot.attention(steps, tokens="ab")
    with pytest.raises(ValueError, match="one example"):
        refnn.plot.irreps(np.zeros((2, 1, 4, 3)))
    with pytest.raises(ValueError, match="limit is 0"):
        refnn.plot.attention(steps, limit=0)
    with pytest.raises(ValueError, match="limit is -1"):
        refnn.plot.irreps(X, limit=-1)
    assert not pyplot.get_fignums()


def test_without_matplotlib_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "refnn.plot", raising=False)
    with pytest.raises(ModuleNotFoundError, match="pip install matplotlib"):
        importlib.import_module("refnn.plot")
