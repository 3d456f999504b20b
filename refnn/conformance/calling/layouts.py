"""The same values, laid out in memory in other ways than C order."""

import numpy as np

from refnn.core.arrays import Array

LAYOUTS = (
    "transposed",
    "with its middle axes swapped",
    "as every second row",
    "as every second element",
    "broadcast",
)


def laid_out(array: Array, layout: str | None) -> Array:
    """A copy of `array`.

    Its buffer is never smaller, so a kernel that ignores strides stays inside.
    """
    if layout is None or array.ndim == 0 or array.size == 0:
        return np.array(array, order="C")
    if layout == "broadcast":
        buffer = np.zeros_like(array, order="C")
        buffer[:1] = array[:1]
        return np.lib.stride_tricks.as_strided(buffer, strides=(0, *buffer.strides[1:]))
    if layout in LAYOUTS[:2] and array.ndim > 1:
        first = array.ndim - 2 if layout == "transposed" else max(array.ndim - 3, 0)
        return np.array(array.swapaxes(first, first + 1), order="C").swapaxes(first, first + 1)
    axis = max(array.ndim - 2, 0) if layout == "as every second row" else array.ndim - 1
    buffer, before = np.repeat(np.ascontiguousarray(array), 2, axis), (slice(None),) * axis
    buffer[(*before, slice(1, None, 2))] = 1
    return buffer[(*before, slice(None, None, 2))]
