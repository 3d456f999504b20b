"""An axis is one way in which cases differ: a size, a choice among options, or a number."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# Both sides of the sizes at which kernels change tiles.
EDGES = tuple(size + step for size in (16, 32, 64, 128) for step in (-1, 0, 1))
LARGE = (1031, 4133)  # odd, and past the 1,024 and 4,096 that one block of threads holds


@dataclass(frozen=True)
class Axis:
    name: str
    kind: str  # "size", "choice" or "number"
    simplest: Any  # where shrinking leads
    usual: Sequence[Any]  # what small cases have
    checked: Sequence[Any] | None = None  # what a backend supports unless it says; None is all
    others: Sequence[Any] = ()  # further sizes to try alone, or choices that a backend may list
    least: float = 0
    most: float = math.inf

    def is_valid(self, value: Any) -> bool:
        if self.kind == "choice":
            return any(type(value) is type(c) and value == c for c in (*self.usual, *self.others))
        return (
            type(value) in (int, int if self.kind == "size" else float)
            and self.least <= value <= self.most
        )

    @property
    def expected(self) -> str:
        if self.kind == "choice":
            return "one of " + ", ".join(map(repr, (*self.usual, *self.others)))
        noun = "an integer" if self.kind == "size" else "a number"
        span = (
            f"from {self.least} to {self.most}" if self.most < 1e30 else f"of at least {self.least}"
        )
        return f"{noun} {span}"


def Size(
    name: str,
    usual: Sequence[int] = (2, 3, 4, 5, 7),
    others: Sequence[int] = (1, *EDGES, 260, *LARGE),
    *,
    step: int = 1,
    least: int = 1,
    most: float = math.inf,
    simplest: int = 1,
) -> Axis:
    """A size, which is a multiple of `step`. Most cases have a `usual` one."""
    multiples = range(step, 2**31, step) if step > 1 else None
    return Axis(name, "size", simplest * step, usual, multiples, others, least, most)


def Choice(name: str, values: Sequence[Any] = (False, True), opt_in: Sequence[Any] = ()) -> Axis:
    """An option, with its simplest value first. A backend must list `opt_in` ones to get them."""
    return Axis(name, "choice", values[0], tuple(values), tuple(values), tuple(opt_in))


def Number(name: str, values: Sequence[float], most: float = 1e30) -> Axis:
    """An option that is a number of at least 0, with the values to try, its default first."""
    return Axis(name, "number", values[0], tuple(values), most=most)
