"""The four floating-point formats that a backend can be asked to compute in."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refnn.core.arrays import Array

DTYPES = ("float64", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Format:
    name: str
    carrier: np.dtype[Any]  # of a case's arrays: bfloat16 values travel in float32
    bits: int  # of the significand
    largest: float
    smallest: float  # the smallest normal number

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        if self.name != "bfloat16":
            return self.carrier
        import ml_dtypes  # which can take longer than a kernel's whole check

        return np.dtype(ml_dtypes.bfloat16)

    @property
    def is_half(self) -> bool:
        return self.name in ("float16", "bfloat16")

    def rounded(self, x: ArrayLike) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(x).astype(self.dtype).astype(self.carrier, order="C", copy=False)

    def holds(self, x: Array) -> bool:
        """Whether every value of `x` is exact in this format."""
        return np.array_equal(self.rounded(x), x, equal_nan=True)


def _format(name: str, carrier: str, bits: int) -> Format:
    """It has its carrier's exponents."""
    info = np.finfo(carrier)
    largest = (2 - 2.0 ** (1 - bits)) * 2.0 ** (info.maxexp - 1)
    return Format(name, np.dtype(carrier), bits, largest, float(info.tiny))


_FORMATS = {
    "float64": _format("float64", "float64", 53),
    "float32": _format("float32", "float32", 24),
    "float16": _format("float16", "float16", 11),
    "bfloat16": _format("bfloat16", "float32", 8),
}
# What the operands of a matrix product may be rounded to.
PRODUCTS = {
    "tf32": _format("tf32", "float32", 11),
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
