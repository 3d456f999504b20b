"""`locate` names the first wrong part of a model, from any subset of what a port recorded."""

import numpy as np
import pytest

import refnn
from refnn.conformance import locate, location_figure

X = np.random.default_rng(0).normal(size=(2, 12, 16)).astype("float32")
PADDING = np.arange(12) >= np.array([[12], [7]])
OPTIONS = {"nhead": 2, "dim_feedforward": 24, "activation": "gelu"}
MODEL = refnn.TransformerEncoder([refnn.TransformerEncoderLayer(**OPTIONS)] * 4).init(X, rng=0)


def recorded(faulty=None, **options):
    x, outputs = X, {}
    for n, layer in enumerate(MODEL.layers):
        if n == faulty:
            layer = refnn.TransformerEncoderLayer(**OPTIONS | options).with_parameters(
                layer.parameters()
            )
        outputs |= {f"layers.{n}.{s}": y for s, y in layer.intermediates(x, None, PADDING).items()}
        outputs[f"layers.{n}"] = x = layer(x, None, PADDING)
    return outputs | {"output": x}


def located(outputs, kept=lambda name: True):
    return locate(
        {n: y for n, y in outputs.items() if kept(n)}, MODEL, X, src_key_padding_mask=PADDING
    )


SUBSETS = {
    "layers.2.activation": lambda name: True,
    "layers.2": lambda name: name.count(".") == 1,
    "layers.3": lambda name: name in ("layers.0", "layers.3"),
    "layers.2.linear2": lambda name: name.endswith(("softmax", "linear2")),
    "output": lambda name: name == "output",
}


@pytest.mark.parametrize("first", SUBSETS)
def test_any_subset_passes_when_right_and_names_the_fault_when_wrong(first):
    assert located(recorded(), SUBSETS[first]).passed
    location = located(recorded(2, activation="gelu_tanh"), SUBSETS[first])
    assert (location.first, location.diagnoses) == (first, ["gelu_tanh"])
    if first in ("layers.2", "layers.2.activation"):  # errors do not pile up
        assert [name for name, margin in location.margins.items() if margin > 1] == [first]


def test_padded_tokens_and_blocked_scores_may_hold_anything():
    outputs = recorded()
    outputs["layers.1"][PADDING] = np.nan
    outputs["layers.0.mask"][1, :, :, 7:] = -1e4
    assert located(outputs).passed


def test_the_figure_has_a_bar_for_each_output():
    pytest.importorskip("matplotlib")
    location = located(recorded(1, layer_norm_eps=1e-3), SUBSETS["layers.2"])
    assert "0.001" in location.headline
    assert [bar.get_width() > 1 for bar in location_figure(location).axes[0].patches] == [
        False,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("outputs", "said"),
    [
        ({"layer.1": X}, "did you mean layers.1"),
        ({"layers.1": X[0]}, "wrong shape"),
        ({}, "at least one"),
    ],
)
def test_bad_outputs_are_refused(outputs, said):
    with pytest.raises(ValueError, match=said):
        located(outputs)


def test_a_part_that_reads_another_parts_weights_gets_their_noise():
    class Tied(refnn.Module):
        table: refnn.Module

        def __call__(self, ids):
            centered = self.table.weight - self.table.weight.mean(-1, keepdims=True)
            return self.table(ids) @ centered.T

    ids = np.arange(24)[None]
    model = Tied(refnn.Embedding(32, 16)).init(ids, rng=0).map(lambda weight: weight + 30)
    exact = model.map(lambda weight: weight.astype(np.float64))(ids)
    for y in (exact, model(ids)):
        outputs = {"table": model.table(ids), "output": y}
        assert refnn.conformance.locate(outputs, model, ids, dtype="float32").passed
