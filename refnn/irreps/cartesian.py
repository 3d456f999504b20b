"""A 3 × 3 tensor as irreps: its trace, its antisymmetric part and its traceless symmetric part."""

import functools

import numpy as np
from numpy.typing import ArrayLike

from refnn.execution.tracing import Array, cast
from refnn.irreps._arrays import to_float64
from refnn.irreps.coupling import clebsch_gordan


def from_cartesian(tensor: ArrayLike) -> Array:
    """Return the components of degrees 0 to 2: (..., 3, 3) -> (..., 9).

    The outer product of a and b gives a · b in degree 0, and a × b in degree 1. That of v with
    itself gives |v|² Y(v) in degree 2. For a tensor made of two vectors, all three are even.
    """
    tensor, dtype = to_float64(tensor, "tensor")
    if tensor.shape[-2:] != (3, 3):
        raise ValueError(f"tensor must have shape (..., 3, 3), got {tensor.shape}")
    return cast(tensor.reshape(*tensor.shape[:-2], 9) @ _changes()[0], dtype)


def to_cartesian(x: ArrayLike) -> Array:
    """The inverse of `from_cartesian`: (..., 9) -> (..., 3, 3)."""
    x, dtype = to_float64(x, "x")
    if x.shape[-1:] != (9,):
        raise ValueError(
            f"x must have shape (..., 9), got {x.shape}; pick one parity and one feature of "
            "degrees 0 to 2, as in x[..., 0, :9, 0]"
        )
    return cast((x @ _changes()[1]).reshape(*x.shape[:-1], 3, 3), dtype)


@functools.cache
def _changes() -> tuple[Array, Array]:
    orthogonal = clebsch_gordan(1, 1, 2)[1:, 1:].reshape(9, 9)
    scales = np.sqrt(np.repeat([3, 2, 1.5], [1, 3, 5]))
    return orthogonal * scales, (orthogonal / scales).T
