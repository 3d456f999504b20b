"""Initialisers: functions of `(rng, shape, dtype)` that return an array."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refnn.core.arrays import Array
from refnn.core.parameter import Initializer
from refnn.irreps.paths import is_path, layouts_in, paths_into

__all__ = [
    "lecun_normal",
    "normal",
    "ones",
    "tensor_lecun_normal",
    "uniform",
    "xavier_uniform",
    "zeros",
]

# The standard deviation of N(0, 1) cut off at ±2: √(1 − 4 φ(2) / erf(√2)).
_TRUNCATED_STD = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(math.sqrt(2)))


def zeros(rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """All zeros."""
    return np.zeros(shape, dtype)


def ones(rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """All ones."""
    return np.ones(shape, dtype)


# These two are classes, so that modules that hold them pickle and compare.
@dataclass(frozen=True)
class normal:
    """An initialiser that draws from N(0, std²)."""

    std: float = 1.0

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return rng.normal(0, self.std, shape).astype(dtype)


@dataclass(frozen=True)
class uniform:
    """An initialiser that draws from U(−bound, bound). PyTorch's linear layers use 1 / √in."""

    bound: float

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return rng.uniform(-self.bound, self.bound, shape).astype(dtype)


def xavier_uniform(rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Uniform with variance 2 / (in + out), for a matrix."""
    return uniform(math.sqrt(6 / sum(shape)))(rng, shape, dtype)


def lecun_normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """A normal cut off at two standard deviations, with variance 1 / in, for shape (in, out)."""
    return (_truncated_normal(rng, shape) / (_TRUNCATED_STD * math.sqrt(shape[0]))).astype(dtype)


def tensor_lecun_normal(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike
) -> Array:
    """For a tensor product's kernel: likewise, where "in" counts the paths into one output block.

    An entry that belongs to no path is 0.
    """
    std = is_path(layouts_in(shape)) / np.sqrt(paths_into(layouts_in(shape)))
    return (_truncated_normal(rng, shape) * std / _TRUNCATED_STD).astype(dtype)


def _truncated_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    values = rng.standard_normal(shape)
    while (outside := np.abs(values) > 2).any():
        values[outside] = rng.standard_normal(outside.sum())
    return values


def by_width(module: Any, input_shape: Any) -> Initializer:
    """PyTorch's default for a linear map of this input."""
    return uniform(1 / math.sqrt(input_shape[-1]))


def for_rows(initializer: Initializer) -> Initializer:
    """The initialiser for a matrix that is (out, in), which only `lecun_normal` would misread."""
    if initializer is lecun_normal:
        return lambda rng, shape, dtype: lecun_normal(rng, shape[::-1], dtype).T
    return initializer
