"""Turn what a caller passes into an array of real numbers, or say why it is not one."""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeGuard

import autograd.numpy as anp
import numpy as np
from autograd.extend import Box
from numpy.typing import ArrayLike, NDArray

from refnn.execution.tracing import as_array, cast

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]
Shape: TypeAlias = tuple[int | None, ...]
Seed: TypeAlias = "int | Sequence[int] | np.random.Generator | np.random.SeedSequence | None"
_USUAL = {np.dtype(np.float32), np.dtype(np.float64)}


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.char in "efd" or dtype.name == "bfloat16"


def real_array(value: ArrayLike, name: str) -> Array:
    """`value` as an array of floats, integers or booleans. A traced array passes through."""
    if type(value) is np.ndarray and value.dtype in _USUAL:
        return value
    if isinstance(value, Box):
        array: Array = value if getattr(value, "ndim", 0) else anp.array(value)  # Python floats
    else:
        try:
            array = as_array(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"{name} is not an array of numbers: {error}") from None
    if not (is_float(array.dtype) or array.dtype.kind in "biu"):
        raise TypeError(
            f"{name} has dtype {array.dtype}; expected real numbers "
            "(float64, float32, float16, bfloat16 or integers)"
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def read_only(array: Array) -> Array:
    if isinstance(array, Box):
        return array
    view = (array if type(array) is np.ndarray else as_array(array)).view()
    view.setflags(write=False)
    return view


def copy_as(array: Array, dtype: np.dtype[Any]) -> Array:
    """A traced array passes through, as autograd has no forward mode for `astype`."""
    return array if isinstance(array, Box) else np.array(array, dtype)


def own_parameter(value: Any, name: str, like: Array | None = None) -> Array:
    """A read-only copy, out of the caller's reach, in the dtype of any array that it replaces."""
    array = real_array(value, f"parameter {name!r}")
    if isinstance(array, Box):
        return array if like is None or array.dtype == like.dtype else cast(array, like.dtype)
    if not is_float(array.dtype) and hasattr(value, "dtype"):  # Python's own integers are numbers
        raise TypeError(
            f"parameter {name!r} has dtype {array.dtype}; expected floats. Quantised weights need "
            "their scales applied first; convert plain integers with .astype(np.float32)."
        )
    dtype = like.dtype if like is not None else array.dtype if is_float(array.dtype) else np.float32
    return read_only(array.astype(dtype, order="C"))


def is_shape(x: object) -> TypeGuard[Sequence[int | None]]:
    """A tuple of sizes is a shape. A list is data, unless it holds None."""
    if not isinstance(x, tuple | list) or (isinstance(x, list) and all(n is not None for n in x)):
        return False
    return all(size is None or isinstance(size, int | np.integer) for size in x)


def checked_shape(shape: Sequence[int | None]) -> Shape:
    if not is_shape(tuple(shape) if isinstance(shape, list) else shape):
        got = "an array" if isinstance(shape, np.ndarray) else repr(shape)
        raise TypeError(f"shape is {got}; expected a tuple of sizes, with None where unknown")
    if any(size is not None and size < 0 for size in shape):
        raise ValueError(f"shape {shape} has a negative size; write None for an unknown one")
    return tuple(None if size is None else int(size) for size in shape)


def generator(rng: Seed) -> "np.random.Generator":
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise ValueError(
            f"rng is {rng!r}; expected a non-negative integer or a numpy.random.Generator"
        ) from None


def checked_dy(dy: ArrayLike, shape: tuple[int, ...]) -> Array:
    dy = real_array(dy, "dy")
    if dy.shape != shape:
        raise ValueError(f"dy has shape {dy.shape}; expected the output's shape, {shape}")
    return dy
