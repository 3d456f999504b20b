"""Equality with e3x under its default settings, in float64."""

import autograd
import numpy as np
import pytest
from numpy.testing import assert_allclose

from refnn import irreps

e3x = pytest.importorskip("e3x")
jax = pytest.importorskip("jax")


def assert_equals_e3x(ours, e3x_function, *arrays):
    with jax.enable_x64():
        theirs = np.asarray(jax.jit(e3x_function)(*arrays))
    assert_allclose(ours, theirs, rtol=0, atol=1e-13, strict=True)


def test_harmonics():
    v = np.random.default_rng(0).normal(size=(2, 4, 3))
    v[0, :3] = [[0, 0, 0], [0, 0, 2], [0, 0, -2]]
    ours = irreps.spherical_harmonics(v, 6)
    assert_equals_e3x(ours, lambda v: e3x.so3.spherical_harmonics(v, 6), v)


def test_gradient_of_the_harmonics():
    v = np.array([[0.3, -1.4, 0.7], [0, 0, 2], [0, 0, 0]])
    weights = np.random.default_rng(1).normal(size=(3, 9))
    ours = autograd.grad(lambda v: (irreps.spherical_harmonics(v, 2) * weights).sum())(v)
    theirs = jax.grad(lambda v: (e3x.so3.spherical_harmonics(v, 2) * weights).sum())
    assert_equals_e3x(ours, theirs, v)


def test_wigner_d():
    rots = np.array([[irreps.random_rotation(seed)] for seed in range(3)])
    assert_equals_e3x(irreps.wigner_d(rots, 4), lambda rot: e3x.so3.wigner_d(rot, 4), rots)


@pytest.mark.parametrize("parities", [1, 2])
def test_functions_of_features(parities):
    x = np.random.default_rng(2).normal(size=(2, parities, 16, 5))
    ds = irreps.wigner_d([irreps.random_rotation(seed) for seed in range(2)], 3)
    assert_equals_e3x(irreps.rotate(x, ds[0]), e3x.nn.rotate, x, ds[0])
    assert_equals_e3x(irreps.rotate(x, ds), e3x.nn.rotate, x, ds)
    assert_equals_e3x(irreps.reflect(x), e3x.nn.reflect, x)
    assert_equals_e3x(irreps.gate(x), e3x.nn.silu, x)
