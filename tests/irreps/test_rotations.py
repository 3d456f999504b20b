import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation
from scipy.stats import kstest

from refnn.irreps import blocks, random_rotation, reflect, rotate, spherical_harmonics, wigner_d

DEGREE = 20
SIZE = (DEGREE + 1) ** 2

ROTATIONS = {
    "random": random_rotation(0),
    "tiny angle": Rotation.from_rotvec([1e-9, -2e-9, 1e-9]).as_matrix(),
    "about z": Rotation.from_rotvec([0, 0, 0.7]).as_matrix(),
    "quarter turn": np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]]),
    "half turn about x": np.diag([1, -1, -1]),
    "oblique half turn": Rotation.from_rotvec(np.pi * np.array([1, 2, 2]) / 3).as_matrix(),
}
each_rotation = pytest.mark.parametrize("rot", ROTATIONS.values(), ids=ROTATIONS)


def assert_close(actual, expected, atol=1e-13):
    assert_allclose(actual, expected, rtol=0, atol=atol)


@each_rotation
def test_d_rotates_the_harmonics(rot):
    v = np.random.default_rng(1).normal(size=(2 * DEGREE + 10, 3))  # enough to fix every block
    turned = spherical_harmonics(v, DEGREE) @ wigner_d(rot, DEGREE)
    assert_close(turned, spherical_harmonics(v @ rot, DEGREE))


@each_rotation
def test_d_is_orthogonal(rot):
    d = wigner_d(rot, DEGREE)
    assert_close(d @ d.T, np.eye(SIZE))


@each_rotation
def test_group_law(rot):
    other = random_rotation(2)
    assert_close(wigner_d(rot, DEGREE) @ wigner_d(other, DEGREE), wigner_d(rot @ other, DEGREE))


def test_identity():
    assert_close(wigner_d(np.eye(3), DEGREE), np.eye(SIZE))


def test_a_half_turn_about_z_negates_the_odd_orders():
    signs = [(-1) ** (n - index // 2) for n in range(DEGREE + 1) for index in range(2 * n + 1)]
    assert_close(wigner_d(np.diag([-1, -1, 1]), DEGREE), np.diag(signs))


def test_the_first_blocks_are_one_and_the_rotation_itself():
    rot = random_rotation(3)
    assert_array_equal(wigner_d(rot, 0), [[1]])
    assert_array_equal(wigner_d(rot, 1)[1:, 1:], rot)


def test_degree_60_is_sound():
    rot, v = random_rotation(4), np.random.default_rng(4).normal(size=(8, 3))
    d = wigner_d(rot, 60)
    assert_close(spherical_harmonics(v, 60) @ d, spherical_harmonics(v @ rot, 60), atol=3e-13)
    top = d[-121:, -121:]
    assert_close(top @ top.T, np.eye(121), atol=3e-13)


def test_each_rotation_of_a_batch_acts_on_its_own_features():
    rng = np.random.default_rng(5)
    rots = np.array([[random_rotation(rng) for _ in range(3)] for _ in range(2)])
    v = rng.normal(size=(2, 3, 2, 5, 3))  # (batch, batch, P, F, 3)
    x = spherical_harmonics(v, 3).swapaxes(-1, -2)
    expected = spherical_harmonics(v @ rots[:, :, None], 3).swapaxes(-1, -2)
    assert_close(rotate(x, wigner_d(rots, 3)), expected)


def test_an_empty_batch():
    d = wigner_d(np.zeros((0, 3, 3)), 2)
    assert rotate(np.zeros((0, 2, 9, 4)), d).shape == (0, 2, 9, 4)


def test_reflect_inverts_the_argument_of_the_harmonics():
    v = np.random.default_rng(6).normal(size=(4, 3))
    x, inverted = (spherical_harmonics(w, DEGREE)[:, None, :, None] for w in (v, -v))
    assert_array_equal(reflect(x), inverted)


def test_reflect_negates_the_odd_slot():
    x = np.random.default_rng(7).normal(size=(3, 2, 9, 4))
    assert_array_equal(reflect(x), np.stack([x[:, 0], -x[:, 1]], axis=1))


def test_random_rotation_follows_its_seed_and_advances_a_generator():
    rng = np.random.default_rng(8)
    assert_array_equal(random_rotation(rng), random_rotation(8))
    assert not np.allclose(random_rotation(rng), random_rotation(8))


def test_random_rotation_is_haar_uniform():
    rng = np.random.default_rng(9)
    count = 3000
    rots = np.array([random_rotation(rng) for _ in range(count)])
    angles = Rotation.from_matrix(rots).magnitude()
    assert kstest(angles, lambda angle: (angle - np.sin(angle)) / np.pi).pvalue > 1e-3
    # Under the Haar measure an entry of degree l > 0 has mean 0 and variance 1 / (2l + 1).
    mean = wigner_d(rots, 4).mean(axis=0)
    for degree, block in enumerate(blocks(1, 4)[1:], start=1):
        standard_error = (count * (2 * degree + 1)) ** -0.5
        assert np.abs(mean[block.components, block.components]).max() < 4.5 * standard_error
