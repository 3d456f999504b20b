"""Clebsch–Gordan coefficients, which pick each degree out of the product of two others."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from refnn.execution.tracing import Array
from refnn.irreps.layout import checked_max_degree, components_of, orders_of

MOST_COEFFICIENTS = 2**27  # degree 21 on all three axes


def clebsch_gordan(max_degree1: int, max_degree2: int, max_degree3: int) -> Array:
    """Return the C with which z[c] = Σ C[a, b, c] x[a] y[b] rotates as x and y do.

    Each axis has size (max_degree+1)**2. Degrees l1 and l2 give every degree from |l1 − l2| to
    l1 + l2, and all of those together are an orthogonal change of basis of x ⊗ y.
    """
    degrees = [
        checked_max_degree(degree, f"max_degree{n}")
        for n, degree in enumerate((max_degree1, max_degree2, max_degree3), 1)
    ]
    table = np.zeros(table_shape(*degrees))
    for triple in triangles(*degrees):
        table[tuple(map(components_of, triple))] = coefficients(*triple)
    return table


def table_shape(*max_degrees: int) -> tuple[int, ...]:
    shape = tuple((degree + 1) ** 2 for degree in max_degrees)
    if math.prod(shape) > MOST_COEFFICIENTS:
        raise ValueError(
            f"the degrees {max_degrees} have {math.prod(shape):,} Clebsch–Gordan coefficients; "
            f"the limit is {MOST_COEFFICIENTS:,}"
        )
    return shape


def triangles(*max_degrees: int) -> Iterator[tuple[int, int, int]]:
    """The degrees (l1, l2, l3) for which l3 lies in the product of l1 and l2."""
    for l1, l2, l3 in itertools.product(*(range(degree + 1) for degree in max_degrees)):
        if abs(l1 - l2) <= l3 <= l1 + l2:
            yield l1, l2, l3


@functools.lru_cache(maxsize=1024)
def coefficients(l1: int, l2: int, l3: int) -> Array:
    """The block of C for three degrees, as (2 l1 + 1, 2 l2 + 1, 2 l3 + 1)."""
    block: Array = np.zeros((2 * l1 + 1, 2 * l2 + 1, 2 * l3 + 1))
    for m1, m2 in itertools.product(range(-l1, l1 + 1), range(-l2, l2 + 1)):
        if abs(m1 + m2) <= l3:
            block[l1 + m1, l2 + m2, l3 + m1 + m2] = _complex_coefficient(l1, m1, l2, m2, l3)
    for change in _complex_to_real(l1).conj(), _complex_to_real(l2).conj(), _complex_to_real(l3):
        block = np.tensordot(block, change, (0, 0))  # each axis in turn
    # For odd l1 + l2 + l3 the result is imaginary. The power of i gives it e3x's sign.
    block = (block * (1, -1j, -1, 1j)[(l1 + l2 - l3) % 4]).real
    block = np.where(np.abs(block) < 1e-15, 0, block)  # terms that cancel
    block.flags.writeable = False  # the cache shares it between calls
    return block


def _complex_coefficient(l1: int, m1: int, l2: int, m2: int, l3: int) -> float:
    """⟨l1 m1, l2 m2 | l3 m1+m2⟩ by Racah's sum, whose terms cancel, and so are kept as integers."""
    choose, excess = math.comb, l1 + l2 - l3
    total = sum(
        (-1) ** k
        * choose(excess, k)
        * choose(2 * l1 - excess, l1 - m1 - k)
        * choose(2 * l2 - excess, l2 + m2 - k)
        for k in range(min(excess, l1 - m1, l2 + m2) + 1)
    )
    above = total**2 * choose(2 * l1, excess) * choose(2 * l2, excess)
    below = choose(l1 + l2 + l3 + 1, excess) * choose(2 * l3, l3 - m1 - m2)
    below *= choose(2 * l1, l1 - m1) * choose(2 * l2, l2 - m2)
    return math.sqrt(above / below) * (1 if total > 0 else -1)


def _complex_to_real(degree: int) -> Array:
    """Return the unitary U with Y[l] = Z[l] U, where Z has the Condon-Shortley phase."""
    change = np.zeros((2 * degree + 1, 2 * degree + 1), complex)
    for column, m in enumerate(orders_of(degree)):
        if m == 0:
            change[degree, column] = 1
        else:
            # Y[+m] and Y[-m] are the real and imaginary parts of sqrt(2) (-1)**m Z[|m|].
            weight = math.sqrt(0.5) * (1 if m > 0 else -1j)
            change[degree + abs(m), column] = weight * (-1) ** abs(m)
            change[degree - abs(m), column] = np.conj(weight)
    return change
