"""Check tokens and labels, since NumPy would read −1 as the last row and booleans as a mask."""

from numpy.typing import ArrayLike

from refnn.core.arrays import Array, real_array


def checked_indices(value: ArrayLike, name: str, count: int) -> Array:
    """A copy of `value`, so that a backward pass sees no later change to it."""
    indices = real_array(value, name)
    expected = f"expected integers from 0 to {count - 1}"
    if indices.dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {indices.dtype}; {expected}")
    if (outside := indices[(indices < 0) | (indices >= count)]).size:
        raise ValueError(f"{name} holds {outside[0]}; {expected}")
    return indices.astype(int)
