import math

import autograd
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from refnn.irreps import blocks, spherical_harmonics


def scipy_harmonics(v, max_degree):
    polar = np.arctan2(np.hypot(v[:, 0], v[:, 1]), v[:, 2])
    azimuth = np.arctan2(v[:, 1], v[:, 0])
    columns = []
    for degree in range(max_degree + 1):
        racah = math.sqrt(4 * math.pi / (2 * degree + 1))
        for m in range(degree, 0, -1):
            value = racah * math.sqrt(2) * (-1) ** m * special.sph_harm_y(degree, m, polar, azimuth)
            columns += [value.real, value.imag]
        columns.append(racah * special.sph_harm_y(degree, 0, polar, azimuth).real)
    return np.stack(columns, axis=-1)


@pytest.mark.skipif(not hasattr(special, "sph_harm_y"), reason="sph_harm is inexact near the poles")
@pytest.mark.parametrize(("max_degree", "atol"), [(0, 1e-15), (1, 1e-15), (20, 1e-13), (80, 2e-12)])
def test_equals_scipy(max_degree, atol):
    near_poles = [[1e-9, 0, 1], [1e-3, -2e-3, -1]]
    v = np.concatenate([np.random.default_rng(0).normal(size=(20, 3)), np.eye(3), near_poles])
    expected = scipy_harmonics(v, max_degree)
    assert_allclose(spherical_harmonics(v, max_degree), expected, rtol=0, atol=atol)


def test_each_degree_is_a_unit_vector_up_to_degree_300():
    y = spherical_harmonics(np.random.default_rng(1).normal(size=(4, 3)), 300)
    lengths = [np.linalg.norm(y[:, block.components], axis=-1) for block in blocks(1, 300)]
    assert_allclose(lengths, 1, rtol=1e-12)


def test_the_warning_comes_before_underflow_does_harm():
    worst_direction = [1, 0, math.sqrt(math.e**2 - 1)]  # sin(polar angle) = 1 / e
    with pytest.warns(RuntimeWarning, match="max_degree is 1801"):
        y = spherical_harmonics(worst_direction, 1801)
    assert_allclose(np.linalg.norm(y[1801**2 :]), 1, rtol=1e-11)


@pytest.mark.parametrize("sign", [1, -1])
def test_only_order_zero_is_left_at_a_pole(sign):
    expected = np.zeros(21**2)
    for degree in range(21):
        expected[(degree + 1) ** 2 - 1] = sign**degree
    assert_array_equal(spherical_harmonics([0, 0, 3 * sign], 20), expected)


def test_the_zero_vector_has_the_value_and_slope_of_the_solid_harmonics():
    assert_array_equal(spherical_harmonics(np.zeros(3), 20), np.eye(21**2)[0])
    slope = autograd.jacobian(spherical_harmonics)(np.zeros(3), 3)
    assert_array_equal(slope, np.eye(16)[:, 1:4])


def test_the_zero_vector_has_the_curvature_of_the_solid_harmonics():
    # Component 8 is z**2 - (x**2 + y**2) / 2.
    curvature = autograd.hessian(lambda v: spherical_harmonics(v, 3)[8])(np.zeros(3))
    assert_allclose(curvature, np.diag([-1.0, -1.0, 2.0]), atol=1e-15)


@pytest.mark.parametrize(
    ("dtype", "exponents"), [("float64", [-1074, -600, 0, 1020]), ("float32", [-149, -80, 0, 124])]
)
def test_length_changes_no_bit_even_in_a_mixed_batch(dtype, exponents):
    v = np.array([3, -4, 7], dtype)
    y = spherical_harmonics(np.ldexp(v, np.array(exponents)[:, None]), 8)
    assert_array_equal(y, np.tile(spherical_harmonics(v, 8), (4, 1)))


@pytest.mark.parametrize("length", [1e-300, 1e300])
def test_the_gradient_scales_inversely_with_length(length):
    gradient = autograd.grad(lambda v: spherical_harmonics(v, 5).sum())
    v = np.array([0.3, -0.4, 0.7])
    assert_allclose(gradient(length * v) * length, gradient(v), rtol=1e-12)


def test_nan_stays_in_its_own_row():
    y = spherical_harmonics([[np.nan, 0, 1], [1, 2, 3]], 2)
    assert np.isnan(y[0]).all()
    assert_array_equal(y[1], spherical_harmonics([1, 2, 3], 2))


@pytest.mark.parametrize("batch", [(), (0,), (2, 1, 3)])
def test_leading_axes_are_kept(batch):
    assert spherical_harmonics(np.ones((*batch, 3)), np.int64(2)).shape == (*batch, 9)
