"""A recipe: the few choices from which a case is built, short enough to type on a command line."""

import ast
import functools
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from refnn.conformance.cases.axes import Axis, Size
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.formats import format_of

if TYPE_CHECKING:
    from refnn.conformance.targets.target import Target

MOST_VALUES = 2**28  # in a case's inputs, parameters and widest intermediate together


@dataclass(frozen=True)
class Recipe:
    """Sizes and options (`axes`), the `family` of values to fill them with, and their `seed`."""

    target: "Target"
    dtype: str
    family: str = "plain"
    seed: int = 0
    axes: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, axis: str) -> Any:
        if axis in self.axes:
            return self.axes[axis]
        if axis in self.target.multiples:
            return math.prod(self[factor] for factor in self.target.multiples[axis])
        return self.family if axis == "family" else self.target.axes[axis].simplest

    def but(self, **changes: Any) -> "Recipe":
        family, seed = changes.pop("family", self.family), changes.pop("seed", self.seed)
        return Recipe(self.target, self.dtype, family, seed, self.axes | changes)

    @functools.cached_property
    def size(self) -> int:
        """Roughly how many values the case and its intermediates hold."""
        return self.target.size(self)

    def build(self) -> Case:
        """The case, with a `dy` that is zero in the rows that the specs do not define."""
        if self.family not in (known := {**self.target.families, **self.target.special_families}):
            raise ValueError(f"family is {self.family!r}; expected one of {', '.join(known)}")
        if self.size > MOST_VALUES:
            raise ValueError(f"the case has {self.size:,} values; the limit is {MOST_VALUES:,}")
        rng = np.random.default_rng(self.seed)
        case = self.target.case(self, rng).floats_mapped(format_of(self.dtype).rounded)
        dy = rng.standard_normal(self.target.output_shape(case))
        rows = self.target.core_rows(case)
        return case.but(dy=case.format.rounded(dy if rows is None else dy * rows[..., None]))

    def __str__(self) -> str:
        axes = {n: self[n] for n, axis in self.target.axes.items() if self[n] != axis.simplest}
        fields = {"dtype": self.dtype, "family": self.family, "seed": self.seed, **axes}
        return ",".join(f"{name}={value}" for name, value in fields.items())


def parse_recipe(target: "Target", text: str) -> Recipe:
    """The inverse of `str(recipe)`."""
    axes: dict[str, Axis] = {"seed": Size("seed", least=0, simplest=0), **target.axes}
    words = {"dtype": "float32", "family": "plain"}
    values = {name: axis.simplest for name, axis in axes.items()}
    for item in filter(None, text.split(",")):
        name, _, word = item.partition("=")
        if name in words:
            words[name] = word
            continue
        if name not in axes:
            known = ", ".join([*words, *axes])
            raise ValueError(f"the case has {item!r}; expected NAME=VALUE for {known}")
        try:
            values[name] = word if axes[name].is_valid(word) else ast.literal_eval(word)
        except (ValueError, SyntaxError):
            values[name] = word
        if not axes[name].is_valid(values[name]):
            raise ValueError(f"the case has {item!r}; expected {axes[name].expected}")
    return Recipe(
        target, format_of(words["dtype"]).name, words["family"], values.pop("seed"), values
    )
