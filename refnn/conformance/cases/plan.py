"""The recipes of one run. They reach every family, option and size by design, not by luck.

They depend on the seed, the limits and the effort alone.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from refnn.conformance.cases.axes import EDGES
from refnn.conformance.cases.limits import Limits
from refnn.conformance.cases.recipe import MOST_VALUES, Recipe

Group = list[list[Recipe]]  # effort thins a group by whole entries
MOST_COMBINATIONS = 256
LARGEST_PLANNED = 2**27  # values in one case
BUDGET = 2**25  # values in all the cases of a run, but for the largest of each axis
COSTLY = 4000


class Planner:
    """Deals each axis from its own shuffled deck, so that all its values come up equally often."""

    def __init__(self, dtype: str, limits: Limits, seed: Sequence[int]) -> None:
        self.target, self.dtype, self.limits = limits.target, dtype, limits
        self.rng = np.random.default_rng(seed)
        self._decks = {
            name: self._deck(limits.allowed[name] if axis.kind == "choice" else axis.usual)
            for name, axis in self.target.axes.items()
        }

    def _deck(self, values: Sequence[Any]) -> Iterator[Any]:
        while True:
            yield from (values[n] for n in self.rng.permutation(len(values)))

    def deal(self, families: Sequence[str], **fixed: Any) -> list[Recipe]:
        """One set of sizes and options in several families, so that a backend compiles once."""
        axes = {name: next(deck) for name, deck in self._decks.items()} | fixed
        if self.target.rows in fixed:
            axes["leading_axes"] = fixed.get("leading_axes", 1 + fixed[self.target.rows] % 2)
        seed = int(self.rng.integers(10**6))
        first = self.target.well_posed(Recipe(self.target, self.dtype, "plain", seed, axes))
        first = self.limits.fit(first, keep=fixed)
        return [first.but(family=family, seed=seed + n) for n, family in enumerate(families)]

    def alone(self, families: Sequence[str], **fixed: Any) -> list[Recipe]:
        """Like `deal`, with every other size as small as it can usefully be."""
        small = {name: min(axis.usual) for name, axis in self.target.sizes.items()}
        small = {
            name: size
            for name, size in small.items()
            if name not in (self.target.rows, "leading_axes")
        }
        for name in fixed.keys() & self.limits.ties.keys():
            small.pop(self.limits.ties[name], None)
        kept = {name: size for name, size in small.items() if name not in self.limits.ties}
        return self.deal(families, **kept | self.target.beside(fixed) | fixed)

    def every(self, *names: str) -> list[dict[str, Any]]:
        """Every combination of these options, but only a few of those that a backend opts into."""
        values = itertools.product(*(self.limits.allowed[name] for name in names))
        found = [dict(zip(names, each, strict=True)) for each in itertools.islice(values, 2**16)]
        found = [found[n] for n in self.rng.permutation(len(found))]
        axes = self.target.axes
        usual = [c for c in found if all(value in axes[name].usual for name, value in c.items())]
        further = [c for c in found if any(value not in axes[n].usual for n, value in c.items())]
        return (usual + further[: max(len(found) // 8, 4) if usual else None])[:MOST_COMBINATIONS]

    def each_size(self, families: Sequence[str], *names: str) -> Group:
        """The further sizes of these axes, one axis at a time."""
        sizes = [(name, size) for name in names for size in self.target.axes[name].others]
        return [(self.deal if n <= 300 else self.alone)(families, **{name: n}) for name, n in sizes]

    def mixed(self, count: int) -> Group:
        """Combinations that nobody planned: any family, with one or two sizes near an edge."""
        stretchable = [name for name, axis in self.target.sizes.items() if EDGES[3] in axis.others]
        group = []
        for _ in range(count):
            names = self.rng.permutation(stretchable)[: self.rng.integers(1, 3)].tolist()
            sizes = {name: int(self.rng.integers(8, 140 // len(names))) for name in names}
            group.append(self.deal([str(self.rng.choice(list(self.target.families)))], **sizes))
        return group

    def declared(self) -> Group:
        group = []
        for name, sizes in self.limits.declared_sizes().items():
            for size in sizes[:32] + sizes[32:][-32:]:
                fixed = self.target.sized(name, size)
                deal = self.deal if size <= 300 else self.alone
                group.append(deal(self.target.telling[: 1 + (size <= 300)], **fixed))
        return group


class Plan(NamedTuple):
    """The recipes of a run, for properties to pick from."""

    recipes: list[Recipe]
    limits: Limits
    effort: float  # for the properties that pick a few


@functools.lru_cache(maxsize=32)
def plan(
    limits: Limits,
    dtype: str,
    seed: int,
    effort: float,
    is_coarse: bool = False,
    compiles: bool = False,
) -> Plan:
    """An effort below 1 thins each group evenly, and one above 1 deals the groups again.

    Where rounding `is_coarse`, a few cases are large enough to see below it. A backend that
    `compiles` for each set of sizes and options gets few of them.
    """
    planned: list[Recipe] = []
    needed: list[Recipe] = []
    for round in range(math.ceil(effort)):
        share = min(effort - round, 1)
        planner = Planner(dtype, limits, [seed, round])
        for group in [*limits.target.plan(planner), planner.mixed(30)]:
            chosen = planner.rng.permutation(len(group))[: math.ceil(share * len(group))]
            planned += [recipe for n in chosen for recipe in group[n]]
        needed += itertools.chain(
            *planner.declared(), *(limits.target.wide(planner) if is_coarse else ())
        )
    smallest = min(recipe.size for recipe in planned)
    if smallest > MOST_VALUES:
        raise ValueError(
            f"the smallest case of {limits.target.name} inside the limits has {smallest:,} values; "
            f"the limit is {MOST_VALUES:,}"
        )
    # Mixed, so that the first failures are varied; the costly cases last.
    mixed = [planned[n] for n in planner.rng.permutation(len(planned))]
    if is_forced_large := smallest > 2**17:
        needed += _with_two_of_each(mixed, limits, effort)
        rooms = itertools.cycle([3.9, 1.5, 1.5])
        cheaper = (_cheapened(r, limits, max(2**21, next(rooms) * smallest)) for r in mixed)
        mixed = list(filter(None, cheaper)) or [min(mixed, key=lambda recipe: recipe.size)]
    mixed = _within_budget(mixed, effort)
    mixed = (_with_few_shapes(mixed) if compiles else mixed) + needed
    mixed = [recipe for recipe in mixed if recipe.size <= max(LARGEST_PLANNED, smallest)]
    if is_forced_large:
        return Plan(sorted(mixed, key=lambda recipe: recipe.size), limits, effort / 4)
    mixed.sort(key=lambda recipe: (recipe.size > max(COSTLY, 4 * smallest)) + (recipe.size > 2**20))
    return Plan(mixed, limits, effort / 4 if compiles else effort)


def _options(recipe: Recipe) -> set[tuple[str, Any]]:
    axes = recipe.target.axes
    return {(name, recipe[name]) for name in axes if axes[name].kind == "choice"}


def _with_two_of_each(recipes: list[Recipe], limits: Limits, effort: float) -> list[Recipe]:
    """Every option with several sequences, heads and so on at once, where those are costly."""
    target, found = limits.target, list[Recipe]()
    unmet = set().union(*map(_options, recipes))
    while unmet and (len(found) < 3 or sum(r.size for r in found) < 6 * BUDGET * effort):
        recipe = max(recipes, key=lambda recipe: len(unmet & _options(recipe)))
        unmet -= _options(recipe)
        recipe = recipe.but(family=target.telling[0], **dict.fromkeys(target.sizes, 2))
        # One of them is 3, as equal sizes hide a slip between them.
        counts = [n for n in target.sizes if limits.fit(recipe.but(**{n: 3}))[n] == 3]
        recipe = recipe.but(**dict.fromkeys(counts[len(found) :][:1], 3))
        fitted = limits.fit(target.well_posed(recipe))
        found += filter(None, [_cheapened(fitted, limits, LARGEST_PLANNED)])
    return found


def _cheapened(recipe: Recipe, limits: Limits, most: float) -> Recipe | None:
    """With at most so many values, by giving up its smallest sizes first; or None."""
    for name in sorted(recipe.target.sizes, key=recipe.__getitem__)[:-1]:
        if recipe.size > most and recipe[name] <= max(recipe.target.axes[name].usual):
            smaller = limits.fit(recipe.target.well_posed(recipe.but(**{name: 1})))
            recipe = smaller if smaller.size < 0.9 * recipe.size else recipe
    return recipe if recipe.size <= most else None


def _with_few_shapes(recipes: list[Recipe]) -> list[Recipe]:
    """Those of a few sets of sizes and options, chosen greedily to keep every trait."""
    target = recipes[0].target
    telling = {
        name: {1, *EDGES[2::3], max(recipe[name] for recipe in recipes)}
        for name in (*target.sizes, *target.multiples)
    }

    def traits(recipe: Recipe) -> set[Any]:
        """Its family, its telling sizes, and each pair of its options and kinds of size."""
        kinds: list[Any] = [(name, "several") for name in target.sizes if recipe[name] > 1]
        kinds.append(("past 128", *(name for name in target.sizes if recipe[name] > 128)))
        sizes = [(name, recipe[name]) for name in telling if recipe[name] in telling[name]]
        numbers = [(n, recipe[n]) for n, axis in target.axes.items() if axis.kind == "number"]
        pairs = itertools.combinations([*sorted(_options(recipe)), *kinds], 2)
        return {recipe.family, *sizes, *numbers, *pairs}

    def shape(recipe: Recipe) -> tuple[Any, ...]:
        return tuple(recipe[name] for name in target.axes)

    unmet: dict[tuple[Any, ...], set[Any]] = {}
    for recipe in recipes:
        unmet.setdefault(shape(recipe), set()).update(traits(recipe))
    kept = set()
    while unmet := {key: own for key, own in unmet.items() if own}:
        kept.add(best := max(unmet, key=lambda key: len(unmet[key])))
        unmet = {key: own - unmet[best] for key, own in unmet.items()}
    # New values cost no compiling, so each small set gets every family.
    chosen = {str(recipe): recipe for recipe in recipes if shape(recipe) in kept}
    for recipe in list(chosen.values()):
        for family in target.families if recipe.size <= COSTLY else ():
            chosen.setdefault(str(other := recipe.but(family=family)), other)
    return list(chosen.values())


def _within_budget(recipes: list[Recipe], effort: float) -> list[Recipe]:
    """Limits that allow only large sizes get fewer cases, with every option and family."""
    kept: list[Recipe] = []
    met: set[tuple[str, Any]] = set()
    spent, record = 0, dict.fromkeys(recipes[0].target.sizes, 0)
    for recipe in recipes:
        is_record = any(recipe[name] > size for name, size in record.items())
        options = _options(recipe) if recipe.family in recipe.target.telling else set()
        options.add(("family", recipe.family))
        is_cheap = len(kept) < 12 or spent <= BUDGET * effort or recipe.size <= COSTLY
        if is_record or is_cheap or not options <= met:
            kept.append(recipe)
            met |= options
            spent += 0 if is_record else min(recipe.size, BUDGET // 8)
            record = {name: max(size, recipe[name]) for name, size in record.items()}
    return kept
