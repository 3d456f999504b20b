"""Conversion of arguments to float64 and of results back, without breaking autograd's trace."""

from typing import Any, TypeAlias

import autograd.builtins
import autograd.numpy as anp
import numpy as np
from autograd.extend import defjvp, defvjp, primitive
from autograd.tracer import getval, isbox
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]  # or autograd's box around one

_NARROW_FLOATS = ("float32", "float16", "bfloat16")


def to_float64(value: ArrayLike, name: str) -> tuple[Array, np.dtype[Any]]:
    """Return `value` in float64, and the dtype that a result computed from it should have."""
    try:
        array = _to_array(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array, got a ragged sequence") from error
    if array.dtype.kind not in "biuf" and array.dtype.name not in _NARROW_FLOATS:
        raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}")
    return cast(array, np.float64), _result_dtype(array)


def cast(x: Array, dtype: Any) -> Array:
    """Convert `x` to `dtype`. Its gradient is converted back, so that float32 stays float32."""
    converted: Array = _cast(x, dtype)
    return converted


def constant(x: Array) -> Array:
    """Return the value of `x`, which autograd then treats as a constant."""
    return np.asarray(getval(x))


def _to_array(value: Any) -> Any:
    # A list may be traced, or hold traced entries, which numpy.asarray would make into objects.
    if autograd.builtins.isinstance(value, (list, tuple)):
        return anp.array([_to_array(entry) for entry in value])
    return value if isbox(value) else np.asarray(value)


def _result_dtype(x: Array) -> np.dtype[Any]:
    name = constant(x).dtype.name
    return np.dtype(name if name in _NARROW_FLOATS else "float64")


_cast = primitive(lambda x, dtype: np.asarray(x, dtype))
defvjp(_cast, lambda y, x, dtype: lambda dy: _cast(dy, _result_dtype(x)))
defjvp(_cast, lambda dx, y, x, dtype: _cast(dx, dtype))
