"""Families of values, each designed to provoke one kind of fault."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from refnn.conformance.cases.formats import Format, format_of
from refnn.conformance.cases.recipe import Recipe
from refnn.core.arrays import Array, Arrays


@dataclass
class Values:
    """The inputs and parameters of a case at unit scale, for a family to edit."""

    recipe: Recipe
    rng: np.random.Generator
    arrays: Arrays

    @property
    def format(self) -> Format:
        return format_of(self.recipe.dtype)

    @property
    def first(self) -> Array:
        return next(iter(self.arrays.values()))

    def scale(self, factor: float, *prefixes: str) -> None:
        for name, array in self.arrays.items():
            if name.startswith(prefixes):
                array *= factor

    def pick(self, *choices: float) -> float:
        return choices[self.recipe.seed % len(choices)]


Family = Callable[[Values], None]


def by_name(*families: Family) -> dict[str, Family]:
    return {family.__name__: family for family in families}


def plain(values: Values) -> None:
    """Unit scale throughout."""


def sparse(values: Values) -> None:
    """Few terms to a sum, so that losing one shows in half types; and some weights of zero."""
    for name, array in values.arrays.items():
        if name.endswith(("kernel", "weight")) and array.size > 4:
            array *= values.rng.random(array.shape) < 0.9
    x = values.first
    if x.ndim and x.size:
        last = x[..., -1].copy()
        x *= values.rng.random(x.shape) < min(2 / x.shape[-1], 0.5)
        x[..., -1] = last


def offset(values: Values) -> None:
    """Terms of one sign, or sums that cancel."""
    values.first[...] += 16


def _scaled(values: Values, factor: float) -> None:
    values.first[...] *= factor
    values.scale(factor, *(name for name in values.arrays if name.endswith("bias")))


def tiny(values: Values) -> None:
    _scaled(values, 2.0**-9)


def large(values: Values) -> None:
    _scaled(values, 2.0**5 if values.recipe.dtype == "float16" else 2.0**9)


FAMILIES = by_name(plain, sparse, offset, tiny, large)


def blocking(hidden: Array, is_boolean: bool, format: Format, rng: np.random.Generator) -> Array:
    """A mask that hides these entries. A float one may add a bias to the others."""
    if is_boolean:
        return hidden
    bias = 1.5 * rng.standard_normal(hidden.shape)
    bias[rng.random(hidden.shape) >= rng.choice([0, 0.4, 0.4, 1])] = 0  # in a plain mask, all
    return np.where(hidden, rng.choice([-np.inf, -np.inf, -format.largest]), bias)


def hiding(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """An asymmetric pattern.

    Some queries see only late keys, or early ones, which empties tiles.
    """
    hidden, keys = rng.random(shape) < rng.choice([0.3, 0.6]), np.arange(shape[-1])
    cut = rng.integers(0, max(shape[-1], 1), (*shape[:-1], 1))
    side = rng.integers(8, size=cut.shape)
    return hidden | ((side == 0) & (keys < cut)) | ((side == 1) & (keys > cut))
