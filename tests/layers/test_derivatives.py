"""The hand-written backward passes against autograd's own trace and finite differences."""

import autograd
import numpy as np
import pytest
from hypothesis import given, settings

from refnn.irreps import blocks
from tests.layers.helpers import (
    assert_close,
    dense_case,
    dense_cases,
    encoder_cases,
    finite_difference,
    silu,
)

SMOOTH = encoder_cases(("gelu", "gelu_tanh", silu), dropout=True)


@settings(max_examples=100)
@given(encoder_cases(dropout=True) | dense_cases())
def test_backward_matches_the_trace_of_forward(case):
    assert_close(case.gradients(), case.gradients(by_hand=False))


@settings(max_examples=60)
@given(SMOOTH | dense_cases())
def test_first_derivatives_match_finite_differences(case):
    direction, grads = case.direction(), case.gradients()
    expected = finite_difference(case, case.arrays(), direction)
    assert_close(autograd.make_jvp(case)(case.arrays())(direction)[1], expected, 1e-8)
    along = sum(np.vdot(grads[name], direction[name]) for name in grads)
    assert abs(along - np.vdot(case.dy, expected)) <= 1e-8 * np.abs(case.dy * expected).sum()


@settings(max_examples=40)
@given(SMOOTH | dense_cases())
def test_second_derivatives_match_finite_differences(case):
    gradient, product = autograd.grad(case.loss), case.hessian_product()
    expected = finite_difference(gradient, case.arrays(), case.direction())
    # The differences' error is a share of the largest entry of all.
    assert_close(*(np.concatenate(list(d.values()), None) for d in (product, expected)), 1e-7)
    assert_close(autograd.make_jvp(gradient)(case.arrays())(case.direction())[1], product, 1e-10)


@pytest.mark.parametrize("points", [0, 3, 70])
def test_a_wide_dense_is_its_formula_with_few_points_and_with_many(points):
    case = dense_case((points, 2, 4, 50), 60, 0)
    arrays = case.arrays()
    for block in blocks(2, 1):
        at = np.s_[:, block.parity, block.components]
        bias = arrays["0+.bias"] if block.name == "0+" else 0
        assert_close(case(arrays)[at], arrays["x"][at] @ arrays[f"{block.name}.kernel"] + bias)
    assert_close(case.gradients(), case.gradients(by_hand=False))
    expected = finite_difference(autograd.grad(case.loss), arrays, case.direction())
    assert_close(case.hessian_product(), expected, 1e-7)
