"""What a property is, and how it picks its recipes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from refnn.conformance.calling.observation import Caller
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.plan import Plan
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.judging.verdict import Verdict

if TYPE_CHECKING:
    from refnn.conformance.targets.target import Target

Test = Callable[[Caller, Case], Verdict]
LARGEST_PICKED = 2**17  # values in a case that a second property runs again


class Selection(NamedTuple):
    """How a property picks its recipes, and what any recipe of its must satisfy."""

    pick: Callable[[Plan], list[Recipe]]
    fits: Callable[[Recipe], Any] = lambda _: True


@dataclass(frozen=True, eq=False)
class Property:
    target: "Target"
    short_name: str  # such as "output"
    statement: str
    test: Test
    selection: Selection
    needs: str = "forward"  # the backend's function, after the target's name
    level: str = "core"  # which decides the verdict; or "edge", where the specs are silent
    is_direct: bool = False  # it holds each planned case against the reference
    needs_memory: bool = False  # it is about arrays in memory, which a file cannot show
    # For a violation with no name: the deviations that fit, from more calls.
    explain: Callable[[Caller, Plan, Sequence[Any]], list[Any]] | None = None

    @property
    def name(self) -> str:
        return f"{self.target.name}.{self.short_name}"

    def select(self, plan: Plan) -> list[Recipe]:
        largest = max(2**24, *(recipe.size for recipe in plan.recipes))  # limits may inflate one
        return [recipe for recipe in self.selection.pick(plan) if recipe.size <= largest]

    def fits(self, recipe: Recipe) -> bool:
        return bool(self.selection.fits(recipe))


def holds(
    target: "Target", statement: str, selection: Selection, name: str = "", **traits: Any
) -> Callable[[Test], Test]:
    """Make a test a property of the target, under its own name."""

    def register(test: Test) -> Test:
        prop = Property(target, name or test.__name__, statement, test, selection, **traits)
        target.properties[prop.short_name] = prop
        return test

    return register


def some(count: int, where: Callable[[Recipe], Any] = lambda _: True, **changes: Any) -> Selection:
    """`count` planned recipes, most of them small, whose sizes a backend has compiled already."""

    def pick(plan: Plan) -> list[Recipe]:
        largest = max(LARGEST_PICKED, 4 * min(recipe.size for recipe in plan.recipes))
        telling = (r for r in plan.recipes if r.family in r.target.telling and r.size <= largest)
        fitted = (
            plan.limits.fit(r.but(**changes), keep=changes) if changes else r for r in telling
        )
        found = list({tuple(r.axes.values()): r for r in fitted if where(r)}.values())
        wanted = max(math.ceil(count * plan.effort), 4)
        if found and found[0].size > LARGEST_PICKED:
            wanted = 2 if found[0].size < 2**21 else 1
        costly = wanted // 8  # the plan has them last
        return (
            found
            if len(found) <= wanted
            else found[: wanted - costly] + found[len(found) - costly :]
        )

    return Selection(pick, where)
