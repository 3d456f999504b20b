"""Reverse mode, forward mode and second order, against central differences."""

import autograd.numpy as anp
import numpy as np
import pytest
from autograd import grad, make_jvp
from numpy.testing import assert_allclose

from refnn.irreps import gate, random_rotation, reflect, rotate, spherical_harmonics, wigner_d

X = np.random.default_rng(0).normal(size=(2, 2, 9, 3))
DS = wigner_d([random_rotation(1), random_rotation(2)], 2)
VECTORS = np.array([[0.3, -1.4, 0.7], [0, 0, 2], [0, 0, -1], [1, 1, 0]])


def wigner_d_of_angle(angle):
    cosine, sine = anp.cos(angle[0]), anp.sin(angle[0])
    return wigner_d([[cosine, 0, sine], [0, 1, 0], [-sine, 0, cosine]], 3)


CASES = {
    "harmonics": (lambda v: spherical_harmonics(v, 5), VECTORS),
    "harmonics of degree 0": (lambda v: spherical_harmonics(v, 0), VECTORS),
    "wigner_d": (wigner_d_of_angle, np.array([0.4])),
    "rotate by x": (lambda x: rotate(x, DS[0]), X),
    "rotate a batch by x": (lambda x: rotate(x, DS), X),
    "rotate by d": (lambda d: rotate(X.astype(d.dtype), d), DS[0]),
    "rotate a batch by d": (lambda d: rotate(X.astype(d.dtype), d), DS),
    "reflect": (reflect, X),
    "gate": (gate, X),
    "gate at zero": (gate, np.zeros((1, 4, 2))),
    "gate with tanh": (lambda x: gate(x, anp.tanh), X),
}
each_case = pytest.mark.parametrize(("function", "point"), CASES.values(), ids=CASES)


def central_difference(function, point, direction, step=1e-6):
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)


def loss_of(function, point):
    """A scalar with curvature, so that a linear function has a second derivative to check."""
    phases = np.random.default_rng(3).normal(size=function(point).shape)
    return lambda x: anp.sum(anp.sin(function(x) + phases))


@each_case
def test_reverse_mode(function, point):
    loss = loss_of(function, point)
    axes = np.eye(point.size).reshape(-1, *point.shape)
    expected = np.reshape([central_difference(loss, point, axis) for axis in axes], point.shape)
    assert_allclose(grad(loss)(point), expected, rtol=0, atol=1e-7, strict=True)


@each_case
def test_forward_mode(function, point):
    direction = np.random.default_rng(4).normal(size=point.shape)
    _, tangent = make_jvp(function)(point)(direction)
    expected = central_difference(function, point, direction)
    assert_allclose(tangent, expected, rtol=0, atol=1e-7, strict=True)


@each_case
def test_second_order(function, point):
    loss = loss_of(function, point)
    direction = np.random.default_rng(5).normal(size=point.shape)
    expected = central_difference(grad(loss), point, direction)
    reverse_over_reverse = grad(lambda x: anp.sum(grad(loss)(x) * direction))(point)
    _, forward_over_reverse = make_jvp(grad(loss))(point)(direction)
    reverse_over_forward = grad(lambda x: make_jvp(loss)(x)(direction)[1])(point)
    for product in (reverse_over_reverse, forward_over_reverse, reverse_over_forward):
        assert_allclose(product, expected, rtol=0, atol=1e-6, strict=True)


@pytest.mark.parametrize("name", [name for name in CASES if name != "wigner_d"])
def test_float32_derivatives_stay_float32(name):
    function, point = CASES[name]
    point = point.astype(np.float32)
    loss = loss_of(function, point)  # its float64 phases send a float64 gradient back
    assert grad(loss)(point).dtype == np.float32
    assert make_jvp(function)(point)(np.ones_like(point))[1].dtype == np.float32
    assert grad(lambda x: anp.sum(grad(loss)(x) ** 2))(point).dtype == np.float32


def test_the_gradient_by_a_list_or_by_integers_equals_that_by_floats():
    gradient = grad(lambda v: anp.sum(spherical_harmonics(v, 3)))
    expected = gradient(np.array([1.0, 2.0, 3.0]))
    assert_allclose(gradient([1.0, 2.0, 3.0]), expected, rtol=1e-14)
    assert_allclose(gradient(np.array([1, 2, 3])), expected, rtol=1e-14)
