"""Layers take any array, however laid out or empty, and neither change nor keep it."""

import copy

import numpy as np
import pytest

import refnn
from tests.layers.helpers import assert_same, dense_case, encoder_case

CASES = [
    encoder_case(src_mask="float 3-D", padding="bool").given(training=True, rng=0),
    encoder_case(src_mask="bool", padding="float", norm_first=True, bias=False),
    dense_case(),
]


def read_only(a):
    return np.broadcast_to(a, a.shape)


LAYOUTS = {
    "list": lambda a: a.tolist(),
    "fortran": np.asfortranarray,
    "strided": lambda a: a.repeat(2, axis=-1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder()),
    "read-only": read_only,
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layout_changes_no_bit(case, layout):
    layer = case.layer.with_parameters({n: layout(p) for n, p in case.layer.parameters().items()})
    other = case._replace(layer=layer, x=layout(case.x), dy=layout(case.dy))
    other = other.given(**{n: layout(m) for n, m in case.keywords.items() if "mask" in n})
    assert_same(other.results(), case.results())


@pytest.mark.parametrize("case", CASES)
def test_calls_change_nothing_and_backward_can_run_twice(case):
    before = copy.deepcopy(case)
    y, saved = case.layer.forward(case.x, **case.keywords)
    y[...] = np.nan
    first, second = (case.layer.backward(saved, case.dy) for _ in range(2))
    case.hessian_product()
    assert case.layer == before.layer
    assert_same(case.arrays() | {"dy": case.dy}, before.arrays() | {"dy": before.dy})
    assert_same(first[0], before.results()["x"])
    assert_same(first[1], second[1])


@pytest.mark.parametrize("layer", [refnn.Dropout(), refnn.Activation(lambda x: x)])
def test_results_never_alias_the_arguments(layer):
    x = np.ones(3)
    y, saved = layer.forward(x)
    for result in y, layer(x), layer.backward(saved, x)[0]:
        assert not np.shares_memory(result, x)


@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8), (0, 0, 8), (2, 1, 8)])
@pytest.mark.parametrize("src_mask", [None, "causal", "bool", "float", "float 3-D"])
def test_empty_and_single_token_sequences(shape, src_mask):
    case = encoder_case(shape, src_mask, src_mask and "float").given(training=True, rng=0)
    assert case.output().shape == shape
    for grads in case.gradients(), case.hessian_product():
        for name, array in case.arrays().items():
            assert grads[name].shape == array.shape
            assert np.isfinite(grads[name]).all()
        assert grads["linear2.bias"].any() == (0 not in shape)


@pytest.mark.parametrize("leading", [(0,), (2, 0)])
def test_dense_on_an_empty_batch(leading):
    case = dense_case((*leading, 2, 4, 3))
    zeros = {name: np.zeros(array.shape) for name, array in case.arrays().items()}
    assert_same(case.results(), {"y": case.dy, **zeros})
