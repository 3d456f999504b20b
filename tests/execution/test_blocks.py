"""The blocked paths, at sizes that use them."""

import tracemalloc

import autograd
import numpy as np
import pytest

import refnn
from refnn.execution.blocks import even_slices
from refnn.kernels.attention import ATTENTION
from refnn.kernels.dropout import DROPOUT
from refnn.kernels.steps import Step
from tests.layers.helpers import assert_close, assert_same, encoder_case, finite_difference
from tests.layers.peers import torch_answers

SHAPES = {
    "sequences": (130, 8, 64),
    "heads": (1, 370, 8),
    "queries, recomputed": (1, 530, 8),
    "sequences and queries": (2, 520, 64),
}
SAME = {"dropout1": DROPOUT}
shapes = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def test_even_slices_cover_the_range():
    for size, at_most in np.ndindex(12, 14):
        parts = [range(size)[part] for part in even_slices(size, at_most)]
        assert [n for part in parts for n in part] == list(range(size))
        assert max(map(len, parts)) <= max(at_most, 1)


@shapes
def test_the_shapes_are_blocked_and_each_block_has_its_own_dropout(shape):
    seeds = []

    def spy(x, drop):
        seeds.append(drop.seed)
        return x, None

    layer, x = encoder_case(shape)[:2]
    layer.with_steps({"attention_dropout": Step(spy, DROPOUT.backward)}, local=True)(
        x, training=True, rng=0
    )
    assert len(set(seeds)) == len(seeds) > 1


@shapes
@pytest.mark.parametrize(
    "masks", [(None, None), ("causal", "float"), ("float", "bool"), ("float 3-D", "float")]
)
def test_blocks_match_torch(shape, masks):
    case = encoder_case(shape, *masks, activation="gelu", norm_first=masks[1] == "bool")
    y, grads, *second = torch_answers(case, second=masks[1] == "float")
    assert_close(case.output(), y)
    assert_close(case.gradients(), grads)
    if second:
        assert_close(case.hessian_product(), second[0], 1e-10)


def test_skipped_keys_change_nothing():
    case = encoder_case((3, 530, 8), activation="gelu")
    position = np.arange(530)
    window = np.where(np.abs(position - position[:, None]) < 40, 0.0, -np.inf)
    padded = np.stack([position < 300, position > 200, position >= 0])
    case = case.given(src_mask=window, src_key_padding_mask=np.where(padded, -np.inf, 0))
    whole = case._replace(layer=case.layer.with_steps({"attention": ATTENTION}))
    assert_close(case.output(), whole.output())
    assert_close(case.gradients(), whole.gradients())


@shapes
def test_dropout_is_the_same_in_a_call_forward_and_backward(shape):
    case = encoder_case(shape, "causal", "float", activation="gelu", dropout=0.3)
    case = case.given(training=True, rng=0)
    assert_same(case.output(), case.results()["y"])
    assert_close(case.gradients(), case.gradients(by_hand=False))


def test_higher_derivatives_with_dropout():
    case = encoder_case((1, 530, 8), "causal", activation="gelu").given(training=True, rng=0)
    arrays, direction = case.arrays(), case.direction()
    tangent = autograd.make_jvp(case)(arrays)(direction)[1]
    assert_close(tangent, finite_difference(case, arrays, direction), 1e-8)
    expected = finite_difference(autograd.grad(case.loss), arrays, direction)
    assert_close(case.hessian_product(), expected, 1e-7)


@shapes
@pytest.mark.parametrize("junk", [np.nan, np.inf, 1e30])
def test_padding_changes_no_bit(shape, junk):
    case = encoder_case(shape, "causal", "bool", dtype="float32").given(training=True, rng=0)
    padded = case.keywords["src_key_padding_mask"]
    case = case._replace(dy=case.dy * ~padded[..., None])
    got = case._replace(x=np.where(padded[..., None], junk, case.x)).results()
    expected = case.results()
    assert_same(got.pop("y")[~padded], expected.pop("y")[~padded])
    assert_same(got, expected)


def memory(function):
    """The bytes that the result of a call holds, and the call's peak."""
    tracemalloc.start()
    try:
        _result = function()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def test_memory_is_linear_in_the_length():
    def peak(length):
        case = encoder_case((1, length, 32), "causal", "bool", nhead=1)
        # One thread, so that the peak does not depend on the number of cores.
        case = case._replace(layer=case.layer.with_steps(SAME, local=True)).given(
            training=True, rng=0
        )
        return memory(case.results)[1]

    short, long = peak(1024), peak(4096)
    assert long < 4 * short
    assert long < 4096**2 * 8 / 3  # a third of one matrix of scores


def test_a_plain_call_keeps_nothing():
    x = np.ones((64, 64, 64), np.float32)
    layer = refnn.TransformerEncoderLayer(4, 256).init(x, 0).with_steps(SAME, local=True)
    layer(x)
    held, peak = memory(lambda: layer(x))
    assert held < 1.1 * x.nbytes
    assert peak < memory(lambda: layer.forward(x))[0] / 3
