import autograd
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from refnn.irreps import gate, random_rotation, reflect, rotate, sigmoid, wigner_d


def test_every_component_is_scaled_by_the_even_scalar():
    x = np.random.default_rng(0).normal(size=(3, 2, 9, 4))
    scalars = x[:, 0, 0, :].reshape(3, 1, 1, 4)
    assert_allclose(gate(x), expit(scalars) * x, rtol=1e-15)
    assert_array_equal(gate(x, lambda s: s > 0), np.where(scalars > 0, x, 0))


@pytest.mark.parametrize("parities", [1, 2])
def test_the_gate_is_equivariant(parities):
    x = np.random.default_rng(1).normal(size=(3, parities, 16, 4))
    d = wigner_d(random_rotation(1), 3)
    assert_allclose(gate(reflect(rotate(x, d))), reflect(rotate(gate(x), d)), rtol=0, atol=1e-14)


def test_a_function_that_works_in_place_does_not_change_x():
    x = np.full((1, 4, 2), 3.0)
    assert_array_equal(gate(x, lambda s: np.square(s, out=s)), 27)
    assert_array_equal(x, 3)


def test_sigmoid_and_its_derivatives_are_accurate_in_the_tails():
    x = np.array([-1e308, -700, -40, -1, 0, 1, 40, 700, 1e308])
    slope = autograd.elementwise_grad(sigmoid)
    expected_slope = expit(x) * expit(-x)
    assert_allclose(sigmoid(x), expit(x), rtol=1e-14)
    assert_allclose(slope(x), expected_slope, rtol=1e-14)
    curvature = autograd.elementwise_grad(slope)(x)
    assert_allclose(curvature, -np.tanh(x / 2) * expected_slope, rtol=1e-14)
