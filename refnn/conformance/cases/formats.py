"""The four floating-point formats that a backend can be asked to compute in."""

from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from refnn.core.arrays import Array

DTYPES = ("float64", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Format:
    name: str
    dtype: np.dtype[Any]
    carrier: np.dtype[Any]  # of a case's arrays: bfloat16 values travel in float32
    bits: int  # of the significand
    largest: float
    smallest: float  # the smallest normal number

    @property
    def is_half(self) -> bool:
        return self.dtype.itemsize == 2

    def rounded(self, x: ArrayLike) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(x).astype(self.dtype).astype(self.carrier, order="C", copy=False)

    def holds(self, x: Array) -> bool:
        """Whether every value of `x` is exact in this format."""
        return np.array_equal(self.rounded(x), x, equal_nan=True)


def _format(name: str) -> Format:
    dtype, info = np.dtype(name), ml_dtypes.finfo(np.dtype(name))
    carrier = np.dtype(np.float32) if name == "bfloat16" else dtype
    return Format(name, dtype, carrier, info.nmant + 1, float(info.max), float(info.tiny))


_FORMATS = {name: _format(name) for name in DTYPES}
# What the operands of a matrix product may be rounded to.
PRODUCTS = {
    "tf32": replace(_FORMATS["float32"], name="tf32", bits=11),
    **{name: _FORMATS[name] for name in ("bfloat16", "float16")},
}


def checked_products(products: Any) -> str | None:
    if products is not None and not (isinstance(products, str) and products in PRODUCTS):
        raise ValueError(f"products is {products!r}; expected None or one of {', '.join(PRODUCTS)}")
    return products


def format_of(dtype: Any) -> Format:
    """The format of a name, or of a NumPy, JAX or PyTorch dtype."""
    if isinstance(dtype, str) and dtype in _FORMATS:
        return _FORMATS[dtype]
    name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]
    if name not in _FORMATS:
        raise ValueError(f"dtype is {dtype!r}; expected one of {', '.join(DTYPES)}")
    return _FORMATS[name]
