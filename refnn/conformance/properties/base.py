"""What a property is, how it picks its recipes, and what one trial of it yields."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from refnn.conformance.case import Case
from refnn.conformance.judge import Verdict
from refnn.conformance.limits import Limits
from refnn.conformance.recipe import Recipe
from refnn.conformance.subject import Subject

Test = Callable[[Subject, Case], Verdict]


class Pool(NamedTuple):
    """The recipes of a run, for properties to pick from."""

    planned: list[Recipe]
    limits: Limits
    effort: float


class Selection(NamedTuple):
    """How a property picks its recipes, and what any recipe of its must satisfy."""

    pick: Callable[[Pool], list[Recipe]]
    fits: Callable[[Recipe], Any] = lambda _: True


@dataclass(frozen=True)
class Property:
    """`level` is "core", which decides the verdict, or "edge", where the specs are silent."""

    name: str  # such as "encoder.output"
    statement: str
    test: Test
    selection: Selection
    needs: str = "forward"  # or "backward" or "train"
    level: str = "core"

    @property
    def layer(self) -> str:
        return self.name.partition(".")[0]

    def select(self, pool: Pool) -> list[Recipe]:
        return self.selection.pick(pool)

    def fits(self, recipe: Recipe) -> bool:
        return bool(self.selection.fits(recipe))


PROPERTIES: dict[str, Property] = {}


def holds(layers: str, statement: str, select: Selection, **traits: str) -> Callable[[Test], Test]:
    """Enter a test as a property of "encoder", "dense" or "encoder dense", under its own name."""

    def register(test: Test) -> Test:
        for layer in layers.split():
            name = f"{layer}.{test.__name__}"
            PROPERTIES[name] = Property(name, statement, test, select, **traits)
        return test

    return register


def is_padded(recipe: Recipe) -> bool:
    return recipe["padding"] != "none" and recipe["length"] > 1


def some(count: int, where: Callable[[Recipe], Any] = lambda _: True, **changes: Any) -> Selection:
    """`count` planned recipes, most of them small, whose sizes a backend has compiled already."""

    def select(pool: Pool) -> list[Recipe]:
        telling = (r for r in pool.planned if r.family in ("plain", "attention"))
        fitted = (pool.limits.fit(r.but(**changes)) if changes else r for r in telling)
        found = list({str(r.but(seed=0, family="")): r for r in fitted if where(r)}.values())
        wanted = max(math.ceil(count * pool.effort), 4)
        costly = wanted // 8  # the plan has them last
        return (
            found
            if len(found) <= wanted
            else found[: wanted - costly] + found[len(found) - costly :]
        )

    return Selection(select, where)
