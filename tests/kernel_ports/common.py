"""Number formats, tiling and memory access shared by the kernels."""

import ml_dtypes
import numpy as np


def accumulator(dtype):
    """The type in which sums over `dtype` values are kept."""
    return np.float64 if dtype == "float64" else np.float32


def store(array, dtype):
    """Round to `dtype` in a new array; bfloat16 values travel in float32."""
    if dtype == "bfloat16":
        return np.array(array, ml_dtypes.bfloat16, order="C").astype(np.float32)
    return np.array(array, dtype, order="C")


def tiles(stop, size, start=0):
    """Slices that cover start to stop; the last may be short."""
    return [slice(i, min(i + size, stop)) for i in range(start, stop, size)]


def finite_or_zero(array):
    """Replace -inf by 0, so that a row's maximum can be subtracted."""
    return np.where(np.isneginf(array), 0, array)


def divide_or_zero(top, bottom):
    """Divide by a sum of weights, which is 0 only where `top` is."""
    return top / np.where(bottom == 0, 1, bottom)


def read_with_strides(array, strides):
    """Read from the array's first element with other byte strides, wrapping inside its buffer."""
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    memory = owner.ravel(order="K")
    if owner.dtype != array.dtype or not np.may_share_memory(memory, array):
        return array
    start = array.ctypes.data - memory.ctypes.data
    grid = np.indices(array.shape, sparse=True)
    offsets = start + sum(i * stride for i, stride in zip(grid, strides, strict=True))
    return np.take(memory, offsets // array.itemsize, mode="wrap")


def read_as_contiguous(array):
    """What a kernel that takes a bare pointer sees."""
    if array.flags.c_contiguous:
        return array
    return read_with_strides(array, np.empty(array.shape, array.dtype).strides)


def read_with_unit_last_stride(array):
    """What a kernel that takes every stride but the last sees."""
    if array.flags.c_contiguous:
        return array
    return read_with_strides(array, (*array.strides[:-1], array.itemsize))


class Kernel:
    """Base of every backend."""

    def load(self, case, name, array):
        """Copy the input called `name` into the accumulator's type."""
        return np.array(array, accumulator(case.dtype), order="C")


class RowKernel(Kernel):
    """Base of the backends that see an input as a matrix of rows."""

    def rows(self, case, name, array):
        return self.load(case, name, array).reshape(-1, array.shape[-1])

    def param(self, case, name):
        return self.load(case, name, case.params[name]) if name in case.params else None
