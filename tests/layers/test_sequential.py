"""A stack of layers and functions."""

import dataclasses
import functools

import autograd
import autograd.numpy as anp
import numpy as np
import pytest

import refnn
from tests.layers.helpers import assert_close, assert_same, encoder_case, randomized

CASE = encoder_case(src_mask="float", padding="bool")
BLANK = refnn.Sequential(
    refnn.Linear(6),
    anp.tanh,
    refnn.Sequential([refnn.TransformerEncoderLayer(3, 4)] * 2),
    lambda x: x.mean(1),
    refnn.Linear(2),
)
MODEL = randomized(BLANK.init((None, None, 8), rng=0), np.random.default_rng(0))


def test_each_layer_gets_the_masks_that_it_takes():
    h = np.tanh(MODEL[0](CASE.x))
    for layer in MODEL[2]:
        h = layer(h, **CASE.keywords)
    assert_same(MODEL(CASE.x, **CASE.keywords), MODEL[4](h.mean(1)))


def test_a_function_gets_the_keywords_that_it_names():
    stack = refnn.Sequential(anp.negative, lambda x, shift, training: x + shift + training)
    assert stack(1, shift=10, training=True) == 10


def test_shapes_are_inferred_with_unknown_sizes():
    for model in BLANK, MODEL:
        assert model.output_shape((None, None, 8)) == (None, 2)
        assert model.output_shape((7, None, 8)) == (7, 2)
    assert MODEL.parameters()["layers.2.layers.1.linear1.weight"].shape == (4, 6)


def test_a_repeated_layer_gets_its_own_parameters():
    first, second = BLANK.init(CASE.x, 0)[2]
    assert first != second


def test_one_seed_gives_each_layer_its_own_dropout():
    y = refnn.Sequential([refnn.Dropout(0.5)] * 2)(np.ones(4000), training=True, rng=0)
    assert abs((y > 0).mean() - 0.25) < 0.03


def test_backward_is_the_chain_of_the_layers():
    first, second = MODEL[2]
    x, dy = CASE.x[..., :6], CASE.dy[..., :6]
    h, saved1 = first.forward(x, **CASE.keywords)
    y, saved2 = second.forward(h, **CASE.keywords)
    dh, grads2 = second.backward(saved2, dy)
    dx, grads1 = first.backward(saved1, dh)
    expected = {f"layers.{n}.{k}": g[k] for n, g in enumerate([grads1, grads2]) for k in g}
    output, saved = MODEL[2].forward(x, **CASE.keywords)
    got_dx, got = MODEL[2].backward(saved, dy)
    assert_close({"y": output, "x": got_dx, **got}, {"y": y, "x": dx, **expected})


def test_a_slice_is_a_stack():
    assert len(MODEL[1:]) == 4
    assert_same(MODEL[2:](MODEL[:2](CASE.x)), MODEL(CASE.x))
    assert dataclasses.replace(MODEL, layers=MODEL.layers[:2]) == MODEL[:2]
    grads = autograd.grad(lambda model: model[:1](CASE.x).sum())(MODEL)
    assert (grads[0].bias == 10).all()
    assert not grads[4].bias.any()


def test_errors_name_the_layer():
    with pytest.raises(ValueError, match=r"layer 1 of this Sequential: nhead is 4"):
        refnn.Sequential(refnn.Linear(6), refnn.SelfAttention(4)).output_shape((None, None, 8))
    with pytest.raises(ValueError, match=r"layer 0 .* known size"):
        BLANK.init((None, None, None))
    with pytest.raises(TypeError, match="src_mask was given, but no layer"):
        MODEL[:2](CASE.x, **CASE.keywords)
    with pytest.raises(TypeError, match=r"layer 0 is .* expected a module"):
        refnn.Sequential(refnn.LayerNorm)


def test_any_callable_gets_the_keywords_that_it_names():
    class Shift:
        def __call__(self, x, shift=0):
            return x + shift

        method = __call__

    partial = functools.partial(lambda x, times, shift=0: x + times * shift, times=100)
    bound = functools.partial(Shift(), shift=1000)
    assert refnn.Sequential(Shift(), Shift().method, partial, bound, abs)(0, shift=1) == 1102
    with pytest.raises(TypeError, match="hides its parameters"):
        refnn.Sequential(functools.partial(MODEL, training=True))


def test_a_wrapper_gets_only_the_keywords_that_were_given():
    class Residual(refnn.Module):
        branch: refnn.Module

        def __call__(self, x, **keywords):
            return x + self.branch(x, **keywords)

    assert refnn.Sequential(Residual(refnn.Linear(8))).init(CASE.x, 0)(CASE.x).shape == CASE.x.shape
    dropped = refnn.Sequential(Residual(refnn.Dropout(1.0)))
    assert (dropped(1.0), dropped(1.0, training=True, rng=0)) == (2, 1)


@pytest.mark.parametrize("cut", [0, 1, 2])
def test_slices_of_an_encoder_keep_its_norm_once(cut):
    layer = refnn.TransformerEncoderLayer(2, 4, norm_first=True)
    stack = refnn.TransformerEncoder([layer] * 2, refnn.LayerNorm()).init(CASE.x, 0)
    assert_same(stack[cut:](stack[:cut](CASE.x)), stack(CASE.x))


@pytest.mark.parametrize("index", [np.s_[:, ::4], np.s_[:, 3:]])
def test_a_slice_of_an_unknown_size_is_unknown(index):
    assert refnn.Sequential(lambda h: h[index]).output_shape((None, None, 8)) == (None, None, 8)
