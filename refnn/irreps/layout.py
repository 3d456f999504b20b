"""The layout of equivariant features: arrays of shape (..., P, (L+1)**2, F).

L is the maximum degree and F the number of features. Degree l owns the 2l + 1 components from
l**2 up to (l+1)**2. With P = 2, slot 0 holds even parity and slot 1 odd parity. With P = 1 there
are no pseudotensors, and degree l has parity (-1)**l.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from numbers import Integral
from typing import NamedTuple


class Block(NamedTuple):
    """One degree and parity, found at ``x[..., parity, components, :]``."""

    name: str  # degree and sign, such as "0+" or "1-"
    parity: int  # index on the P axis
    components: slice  # of the degree axis

    @property
    def degree(self) -> int:
        return int(self.name[:-1])

    @property
    def sign(self) -> int:
        """What point inversion multiplies it by."""
        return 1 if self.name[-1] == "+" else -1


# Typed, so that 2.0 is refused whether or not 2 is already in the cache.
@lru_cache(maxsize=None, typed=True)
def blocks(parities: int, max_degree: int) -> tuple[Block, ...]:
    """Return the blocks of a layout with P = `parities`, ordered by degree, "0+" first."""
    if parities not in (1, 2):
        raise ValueError(f"parities must be 1 or 2, got {parities!r}")
    found = []
    for degree in range(checked_max_degree(max_degree) + 1):
        signs = "+-" if parities == 2 else "+-"[degree % 2]
        for parity, sign in enumerate(signs):
            found.append(Block(f"{degree}{sign}", parity, components_of(degree)))
    return tuple(found)


def layout_of(shape: Sequence[int | None], name: str = "x") -> tuple[int, int]:
    """Return (P, L) of a shape (..., P, (L+1)**2, F), or raise a ValueError that cites `name`.

    The leading sizes and F may be None, for unknown.
    """
    shape = tuple(shape)

    def refusal(reason: str) -> ValueError:
        expected = "(..., P, (max_degree+1)**2, features)"
        return ValueError(f"{name} must have shape {expected}, got {shape}: {reason}")

    if len(shape) < 3:
        raise refusal("it needs at least 3 axes")
    parities, size = shape[-3:-1]
    if parities is None or size is None:
        raise refusal("the sizes of axes -3 and -2 must be known")
    if parities not in (1, 2):
        raise refusal("P (axis -3) must be 1 or 2")
    root = math.isqrt(max(size, 0))
    if root == 0 or root**2 != size:
        nearest = f"sizes are {root**2} and {(root + 1) ** 2}" if root else "size is 1"
        raise refusal(
            f"the degree axis (-2) must be a positive square; the nearest valid {nearest}"
        )
    return int(parities), root - 1


def components_of(degree: int) -> slice:
    """Return the part of the degree axis that `degree` owns."""
    return slice(degree**2, (degree + 1) ** 2)


def orders_of(degree: int) -> list[int]:
    """Return the order m of each component of `degree`: +l, -l, ..., +1, -1, 0."""
    return [sign * m for m in range(degree, 0, -1) for sign in (1, -1)] + [0]


def checked_max_degree(max_degree: object, name: str = "max_degree") -> int:
    """Return `max_degree` as an int, refusing all but non-negative integers."""
    problem = f"{name} must be a non-negative integer, got {max_degree!r}"
    if isinstance(max_degree, bool) or not isinstance(max_degree, Integral):
        raise TypeError(problem)
    if max_degree < 0:
        raise ValueError(problem)
    return int(max_degree)
