"""The recipes of one run. They reach every family, option and size by design, not by luck."""

import functools
import itertools
import math
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import hypothesis
import numpy as np
from hypothesis import configuration

from refnn.conformance.build import FAMILIES
from refnn.conformance.limits import Limits
from refnn.conformance.recipe import SIMPLEST, SIZES, Recipe
from refnn.conformance.strategies import EDGES, SMALL, recipes, well_posed

# Sizes at which an option can show: with one head, a 3-D mask's order cannot be wrong.
_TELLING = SMALL | {
    "batch": (2, 3),
    "length": (3, 4, 5, 7),
    "nhead": (2, 3, 2, 4),
    "head_dim": (2, 3, 4, 5),
    "dim_feedforward": (5, 8, 12),
    "in_features": (2, 3, 4, 7),
    "features": (2, 3, 4, 7),
}
# A declared size is tried if it is at most this.
_CEILINGS = {
    "batch": 128,
    "nhead": 64,
    "max_degree": 12,
    "leading_axes": 6,
    "dim_feedforward": 4096,
}
_CEILING = 1024
_SPECS = Limits()


class Planner:
    """Deals each axis from its own shuffled deck, so that all its values come up equally often."""

    def __init__(self, layer: str, dtype: str, limits: Limits, seed: Sequence[int]) -> None:
        self.layer, self.dtype, self.limits = layer, dtype, limits
        self.rng = np.random.default_rng(seed)
        self._decks = {
            axis: self._deck(_TELLING.get(axis) or limits.allowed[axis]) for axis in SIMPLEST[layer]
        }

    def _deck(self, values: Sequence[Any]) -> Iterator[Any]:
        while True:
            yield from (values[n] for n in self.rng.permutation(len(values)))

    def deal(self, families: Sequence[str], **fixed: Any) -> list[Recipe]:
        """One set of sizes and options in several families, so that a backend compiles once."""
        axes = {axis: fixed[axis] if axis in fixed else next(d) for axis, d in self._decks.items()}
        seed = int(self.rng.integers(10**6))
        first = well_posed(Recipe(self.layer, self.dtype, "plain", seed, axes), self.limits)
        return [first.but(family=family, seed=seed + n) for n, family in enumerate(families)]

    def every(self, *axes: str) -> list[dict[str, Any]]:
        """Every combination of these options, but of those beyond the specs only a few."""
        values = itertools.product(*(self.limits.allowed[axis] for axis in axes))
        combinations = [dict(zip(axes, combination, strict=True)) for combination in values]
        beyond = [c for c in combinations if not all(map(_SPECS.allows, c, c.values()))]
        left_out = [
            beyond[n] for n in self.rng.permutation(len(beyond))[len(combinations) // 8 + 1 :]
        ]
        return [c for c in combinations if c not in left_out or len(beyond) == len(combinations)]

    def declared_sizes(self) -> list[dict[str, Any]]:
        """The sizes and epsilons that the limits list, or the top of each range."""
        sizes = []
        for axis, values in self.limits.declared.items():
            if axis == "d_model" and self.layer == "encoder":
                axis = "head_dim"
                sizes += [{"nhead": 1, axis: value} for value in values[-4:] if value <= _CEILING]
            elif axis in SIMPLEST[self.layer] and axis in SIZES:
                listed = values[-1:] if isinstance(values, range) else values[-8:]
                sizes += [{axis: v} for v in listed if 0 < v <= _CEILINGS.get(axis, _CEILING)]
        return sizes

    def drawn(self, count: int) -> list[Recipe]:
        """Recipes from the public strategies, for combinations that nobody planned."""
        found: list[Recipe] = []

        @hypothesis.seed(int(self.rng.integers(2**32)))
        @hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            max_examples=count,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(recipes(self.layer, self.dtype, self.limits))
        def collect(recipe: Recipe) -> None:
            found.append(recipe)

        # Hypothesis would leave a cache folder in the caller's working directory.
        home = configuration.storage_directory(intent_to_write=False)
        with tempfile.TemporaryDirectory() as scratch:
            configuration.set_hypothesis_home_dir(scratch)
            try:
                collect()
            finally:
                configuration.set_hypothesis_home_dir(home.path)
        return found


Group = list[list[Recipe]]


def _encoder_groups(planner: Planner) -> list[Group]:
    deal, every, rng = planner.deal, planner.every, planner.rng
    isolated = itertools.cycle(
        ["attention", "steady_gates", "attention", "feed_forward", "attention"]
    )
    options = [
        deal(["plain", next(isolated)], **fixed)
        for fixed in every("mask", "padding", "norm_first", "bias", "activation")
    ]
    designed = (*FAMILIES["encoder"][2:], "tiny_variance", "extreme_logits")
    families = [
        deal(designed, **fixed, **narrow)
        for fixed in every("norm_first", "bias", "activation")
        for narrow in ({}, {"nhead": 2, "head_dim": 2})  # N − 1 and N differ most when N is small
    ]
    long = [
        deal(["attention"], length=int(rng.integers(130, 160)), batch=2, nhead=2, **fixed)
        for fixed in every("mask", "padding")
    ]
    long += [deal(["attention"], length=n, batch=1, nhead=2, padding="none") for n in (257, 515)]
    long.append(deal(["attention"], length=300, batch=1, nhead=1, head_dim=4, mask="causal"))
    lengths = [deal(["attention"], length=n, nhead=2) for n in (1, 2, 8, *EDGES, *EDGES[2::3])]
    lengths += [deal(["steady_gates", "sharp_logits"], length=n, nhead=2) for n in EDGES[2::3]]
    widths = [deal(["attention"], nhead=1 + n % 2, head_dim=n) for n in (*EDGES, 1, 8, 24, 80)]
    for width in (*EDGES, 200, 260):
        nhead = max(n for n in range(1, 9) if width % n == 0)
        widths.append(deal(["steady_gates", "norms"], nhead=nhead, head_dim=width // nhead))
    widths += [
        deal(["feed_forward", "steady_gates"], dim_feedforward=n) for n in (1, *EDGES, 260, 2048)
    ]
    counts = [deal(["attention"], nhead=n, head_dim=2) for n in (5, 6, 7, 8, 9, 12, 16, 17)]
    counts += [deal(["attention"], nhead=1, mask=mask["mask"]) for mask in every("mask")]
    counts += [deal(["attention", "steady_gates"], batch=n) for n in (1, 4, 8, 9, 17, 33, 65)]
    names = ("batch", "length", "nhead", "head_dim", "dim_feedforward")
    together = [
        deal(["plain", "attention"], **dict(zip(names, sizes, strict=True)))
        for sizes in [
            *[(2, 2, 2, 2, 2), (3, 3, 3, 3, 3), (4, 4, 2, 2, 4), (2, 6, 2, 3, 6), (4, 4, 4, 4, 16)],
            *[(2, 16, 2, 8, 16), (2, 32, 2, 16, 64), (1, 64, 1, 64, 64), (3, 70, 2, 36, 80)],
            (33, 33, 2, 4, 16),
        ]
    ]
    declared = [deal(["plain", "attention"], **size) for size in planner.declared_sizes()]
    return [options, families, lengths, widths, counts, together, long, declared]


def _dense_groups(planner: Planner) -> list[Group]:
    deal = planner.deal
    families = itertools.cycle(FAMILIES["dense"][1:])
    options = [
        deal(["plain", next(families)], max_degree=degree, **fixed)
        for degree in SMALL["max_degree"]
        for fixed in planner.every("parities", "use_bias")
    ]
    widths = [
        deal(["plain", "sparse"], in_features=n_in, features=n_out)
        for n_in, n_out in zip((1, *EDGES, 5, 260), (5, *EDGES[::-1], 260, 1), strict=True)
    ]
    points = [deal(["plain"], leading_axes=1 + n % 2, points=n) for n in (8, 9, *EDGES[2::3], 300)]
    equal = [
        deal(["plain"], in_features=n, features=n, points=n, max_degree=math.isqrt(n) - 1)
        for n in (1, 2, 4, 9, 16)
    ]
    declared = [deal(["plain"], **size) for size in planner.declared_sizes()]
    return [options, widths, points, equal, declared]


@functools.lru_cache(maxsize=8)
def plan(layer: str, dtype: str, limits: Limits, seed: int, effort: float) -> list[Recipe]:
    """An effort below 1 thins each group evenly, and one above 1 deals the groups again."""
    planned = []
    for round in range(math.ceil(effort)):
        share = min(effort - round, 1)
        planner = Planner(layer, dtype, limits, [seed, round])
        for group in (_encoder_groups if layer == "encoder" else _dense_groups)(planner):
            chosen = planner.rng.permutation(len(group))[: math.ceil(share * len(group))]
            planned += [recipe for n in chosen for recipe in group[n]]
        planned += planner.drawn(math.ceil(share * (30 if layer == "encoder" else 10)))
    # Mixed, so that the first failures are varied; the costly cases last.
    mixed = [planned[n] for n in planner.rng.permutation(len(planned))]
    smallest = min(recipe.size for recipe in mixed)
    return sorted(mixed, key=lambda recipe: recipe.size > max(4000, 4 * smallest))
