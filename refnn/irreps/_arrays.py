"""Conversion of arguments to float64 and of results back, without breaking autograd's trace."""

from typing import Any

import autograd.builtins
import autograd.numpy as anp
import numpy as np
from autograd.tracer import isbox
from numpy.typing import ArrayLike

from refnn.execution.tracing import Array, as_array, cast, constant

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


def _to_array(value: Any) -> Any:
    # A list may be traced, or hold traced entries, which numpy.asarray would make into objects.
    if autograd.builtins.isinstance(value, (list, tuple)):
        return anp.array([_to_array(entry) for entry in value])
    return value if isbox(value) else as_array(value)


def _result_dtype(x: Array) -> np.dtype[Any]:
    name = np.asarray(constant(x)).dtype.name
    return np.dtype(name if name in _NARROW_FLOATS else "float64")
