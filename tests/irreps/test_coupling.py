"""The Clebsch–Gordan coefficients, held to their defining properties."""

import itertools

import numpy as np
import pytest

from refnn import irreps
from refnn.irreps.coupling import coefficients
from refnn.irreps.layout import components_of

PAIRS = list(itertools.combinations_with_replacement(range(11), 2))
D = irreps.wigner_d(irreps.random_rotation(0), 20)
V = np.random.default_rng(0).normal(size=(50, 3))
Y = irreps.spherical_harmonics(V, 20)


def products(l1, l2):
    return {l3: coefficients(l1, l2, l3) for l3 in range(abs(l1 - l2), l1 + l2 + 1)}


@pytest.mark.parametrize(("l1", "l2"), PAIRS)
def test_a_product_is_an_orthogonal_change_of_basis(l1, l2):
    matrix = np.concatenate(list(products(l1, l2).values()), 2).reshape(
        -1, (2 * l1 + 1) * (2 * l2 + 1)
    )
    np.testing.assert_allclose(matrix.T @ matrix, np.eye(len(matrix)), rtol=0, atol=1e-14)


@pytest.mark.parametrize(("l1", "l2"), PAIRS)
def test_the_coefficients_commute_with_rotations_and_know_their_symmetry(l1, l2):
    for l3, block in products(l1, l2).items():
        turned = block
        for degree in l1, l2, l3:
            turned = np.tensordot(turned, D[components_of(degree), components_of(degree)], (0, 0))
        np.testing.assert_allclose(turned, block, rtol=0, atol=1e-13)
        swapped = (-1) ** (l1 + l2 + l3) * coefficients(l2, l1, l3).swapaxes(0, 1)
        np.testing.assert_allclose(swapped, block, rtol=0, atol=1e-15)


@pytest.mark.parametrize(("l1", "l2"), PAIRS)
def test_two_harmonics_of_one_direction_give_the_third(l1, l2):
    """The harmonics come from a recurrence that uses no coefficient, so they fix the basis."""
    for l3, block in products(l1, l2).items():
        first, second, third = (Y[:, components_of(degree)] for degree in (l1, l2, l3))
        product, factor = np.einsum("abc,na,nb->nc", block, first, second), block[-1, -1, -1]
        np.testing.assert_allclose(product, factor * third, rtol=0, atol=1e-13)
        assert factor > 0.01 if (l1 + l2 + l3) % 2 == 0 else factor == 0


def test_two_vectors_give_the_dot_and_the_cross_product():
    a, b = V[:2]
    product = np.einsum("abc,a,b->c", irreps.clebsch_gordan(1, 1, 1)[1:, 1:], a, b)
    np.testing.assert_allclose(product, [a @ b / 3**0.5, *np.cross(a, b) / 2**0.5], atol=1e-15)


def test_the_table_holds_each_block_and_is_the_callers_own():
    table = irreps.clebsch_gordan(2, 1, 4)
    assert table.shape == (9, 4, 25)
    assert np.array_equal(table[4:, 1:, 9:16], coefficients(2, 1, 3))
    assert not table[..., 16:].any()
    table[...] = 0
    assert irreps.clebsch_gordan(2, 1, 4).any()


@pytest.mark.parametrize(
    ("degrees", "message"),
    [
        ((1, -1, 1), "max_degree2 must be"),
        ((1, 1, 2.0), "max_degree3"),
        ((99, 99, 99), "the limit"),
    ],
)
def test_bad_degrees_are_refused(degrees, message):
    with pytest.raises((TypeError, ValueError), match=message):
        irreps.clebsch_gordan(*degrees)
