"""Blocked keys hold anything, overflow gives no finite wrong number, and steps may be replaced."""

import subprocess
import sys

import numpy as np
import pytest

import refnn
from refnn.kernels.attention import ATTENTION
from refnn.kernels.steps import Step
from tests.layers.helpers import assert_close, assert_same, encoder_case, finite_difference


@pytest.mark.parametrize("junk", [np.nan, np.inf, -3e38, 1e25])
@pytest.mark.parametrize("shape", [(2, 5, 8), (130, 8, 64), (1, 530, 8)])
@pytest.mark.parametrize("kind", ["causal", "bool", "-inf", "lowest", "3-D"])
def test_a_blocked_key_changes_no_bit(kind, shape, junk):
    case = encoder_case(shape, "causal" if kind == "causal" else None, dtype="float32")
    batch, length, _ = shape
    hidden = ~np.tri(length, dtype=bool)
    masks = {
        "bool": hidden,
        "-inf": np.where(hidden, -np.inf, 0.5),
        "lowest": hidden * np.finfo(np.float32).min,
        "3-D": np.stack([hidden] * 2 * batch),
    }
    case = case.given(src_mask=masks.get(kind), training=True, rng=0)
    x = case.x.copy()
    x[0, -2] = junk
    got, expected = case._replace(x=x).output(), case.output()
    assert_same(got[0, :-2], expected[0, :-2])
    assert_same(got[1:], expected[1:])
    assert np.isfinite(junk) or np.isnan(got[0, -2:]).all()


@pytest.mark.parametrize(
    ("dtype", "size"), [("f4", 3e19), ("f4", 1e38), ("f4", 1e-22), ("f8", 1e200), ("f8", 1e-200)]
)
def test_a_layer_norm_is_right_at_any_scale(dtype, size):
    x, dy = np.array([[3, 2, -1, 3], [1, 2, 3, 5]], dtype), np.arange(8.0).reshape(2, 4) ** 2
    layer = refnn.LayerNorm(0.0).init(x)
    scale = np.array([[size], [1]], dtype)
    (y, saved), (expected, plain) = layer.forward(x * scale), layer.forward(x)
    assert_close(y, expected, 1e-6)
    assert_same(y[1], expected[1])
    assert_close(layer.backward(saved, dy)[0] * scale, layer.backward(plain, dy)[0], 1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_overflowing_score_is_not_taken_for_a_blocked_one(sign):
    weights = {"in_proj_weight": np.float32([[1], [sign], [1]]), "out_proj.weight": [[1]]}
    layer = refnn.SelfAttention(1, bias=False).with_parameters(weights)
    assert np.isnan(layer(np.float32([[[3e19], [4e19]]]))).all()


def by_position(step):
    """A correct pair that no block could run, and for which no short cut holds."""

    def forward(*inputs):
        y, saved = step.forward(*inputs)
        factor = 1 + np.cos(np.arange(y.size)).reshape(y.shape) / 4
        return factor * np.maximum(y, -30), (saved, factor * (y > -30))

    return Step(forward, lambda saved, dy: step.backward(saved[0], saved[1] * dy))


@pytest.mark.parametrize("shape", [(2, 5, 8), (130, 8, 64), (1, 530, 8)])
@pytest.mark.parametrize("name", encoder_case().layer.steps)
def test_any_correct_step_fits_at_any_size(name, shape):
    case = encoder_case(shape, "causal", "bool", activation="gelu")
    layer = case.layer.with_steps({name: by_position(case.layer.steps[name])})
    case = case._replace(layer=layer)
    whole = layer.with_steps({"attention": layer.steps.get("attention", ATTENTION)})
    assert_close(case.output(), list(whole.intermediates(case.x, **case.keywords).values())[-1])
    arrays, direction = case.arrays(), case.direction()
    slope = sum((g * direction[n]).sum() for n, g in case.gradients().items())
    expected = finite_difference(lambda a: (case(a) * case.dy).sum(), arrays, direction, 1e-6)
    assert_close(slope, expected, 1e-6)


def test_an_activation_function_sees_the_whole_batch():
    seen = []
    case = encoder_case((130, 8, 64), activation=lambda x: (seen.append(x.shape), x)[1])
    case.output()
    assert seen == [(130, 8, 6)]


LATE = """
import atexit, threading, time, numpy as np, refnn
x = np.ones((260, 8, 64))
layer = refnn.TransformerEncoderLayer(2, 6, activation="gelu").init(x, 0)
call = lambda: print(layer(x).shape)
{first}
atexit.register(call)
threading.Thread(target=lambda: (threading.main_thread().join(), call())).start()
"""


@pytest.mark.parametrize("first", ["", "layer(x)"])
def test_a_call_from_atexit_or_a_late_thread(first):
    output = subprocess.check_output([sys.executable, "-c", LATE.format(first=first)], text=True)
    assert output.splitlines() == ["(260, 8, 64)"] * 2
