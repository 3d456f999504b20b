"""Evidence from a backend that can be called again."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from refnn.conformance.calling.observation import NotApplicable, Observation, Violation
from refnn.conformance.calling.subject import Subject
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.plan import Plan
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.explaining.narrowing import limits_to_declare
from refnn.conformance.explaining.screen import LARGE, Candidate
from refnn.conformance.explaining.shrink import CLEAR_MARGIN, shrink
from refnn.conformance.judging.verdict import hasty
from refnn.conformance.targets.shared.property import Property
from refnn.conformance.trial import WRONG_VALUES, Trial, run_trial
from refnn.supervision import JOURNAL

_UNUSED_SEEDS = 10**6  # a plan's seeds are below this
MOST_FRESH = 80


def _recipes(trials: Sequence[Trial]) -> list[Recipe]:
    return [trial.source for trial in trials if isinstance(trial.source, Recipe)]


def _reseeded(recipe: Recipe, round: int = 1) -> Recipe:
    return recipe.but(seed=recipe.seed + 30 * round * _UNUSED_SEEDS)  # cases pick by seed % 30


def _is_clear(trial: Trial) -> bool:
    """Whether it has a wrong number: no NaN, and no near miss."""
    return CLEAR_MARGIN <= trial.verdict.margin < math.inf


@dataclass
class LiveEvidence:
    """`replayed` is the one case of a replay, which is shown as it is."""

    subject: Subject
    plan: Plan
    replayed: Case | None = None

    def observations(self, trial: Trial) -> Sequence[Observation]:
        if not isinstance(trial.source, Recipe):
            run_trial(self.subject, trial.prop, trial.source, self.replayed)
            return self.subject.observations
        return self._observed(trial.prop, trial.source)

    def _observed(self, prop: Property, recipe: Recipe) -> Sequence[Observation]:
        self.subject.observations = []
        if prop.is_direct:  # without judging, which may not be needed
            JOURNAL.trial = prop.name, recipe, True
            with contextlib.suppress(Violation, NotApplicable):
                self.subject.observe(recipe.build().but(products=self.subject.products), prop.needs)
        else:
            run_trial(self.subject, prop, recipe)
        return self.subject.observations

    def fresh(self, failed: Sequence[Trial], gradients: bool) -> Iterator[Observation]:
        direct = self.subject.target.properties["gradients" if gradients else "output"]
        is_training = all(trial.prop.needs.startswith("train") for trial in failed)
        props = list(dict.fromkeys(t.prop for t in failed)) if is_training else [direct]
        # New values for known sizes, so that a backend compiles nothing new.
        known = {
            str(t.source): (direct if t.prop.is_direct else t.prop, t.source)
            for t in failed
            if isinstance(t.source, Recipe)
        }
        alike = sorted(known.values(), key=lambda pair: pair[1].size)
        if self.replayed is not None:
            alike.append((direct, self.subject.target.recipe_of(self.replayed)))
        smallest = min((recipe.size for _, recipe in alike), default=0)
        again = [
            (p, _reseeded(r, round))
            for round in range(2, 9)
            for p, r in alike
            if r.size <= max(LARGE, 2 * smallest)
        ]
        others = [(p, _reseeded(r)) for p in props for r in p.select(self.plan) if r.size <= LARGE]
        step = -(-len(others) // MOST_FRESH) or 1
        for prop, recipe in itertools.chain(again[: 12 if smallest < LARGE else 3], others[::step]):
            yield from (
                seen for seen in self._observed(prop, recipe) if seen.gradients == gradients
            )

    def smallest(self, failed: Sequence[Trial]) -> tuple[Trial, Case, list[str]]:
        if self.replayed is not None:
            return failed[0], self.replayed, []
        same = [trial for trial in failed if trial.prop is failed[0].prop]
        clear, cures = list(filter(_is_clear, same)), list[str]()
        if not clear and same[0].kind == WRONG_VALUES:  # other values may give a telling number
            recipes = [
                _reseeded(r, round)
                for r in _recipes(same)[:6]
                if r.size < LARGE
                for round in (1, 2)
            ]
            others = (run_trial(self.subject, same[0].prop, recipe) for recipe in recipes)
            clear = [trial for trial in others if trial and _is_clear(trial)]
        trial = min(
            clear or same, key=lambda t: (math.isinf(t.verdict.margin), _recipes([t])[0].size)
        )
        # A fault that takes many samples or elements to see would vanish.
        if trial.kind != "dropout" and trial.prop.level == "core" and not trial.verdict.cause:
            trial, cures = shrink(self.subject, trial)
        with hasty(False):
            again = run_trial(self.subject, trial.prop, trial.source)
            if again and not again.kind:  # the first failure was judged in full
                trial, cures = same[0], []
                again = run_trial(self.subject, trial.prop, trial.source)
        notes = [f"It passes with any one of these changes: {', '.join(cures)}."] if cures else []
        return (
            again if again and again.kind == trial.kind else trial,
            _recipes([trial])[0].build(),
            notes,
        )

    def hints(
        self, failed: Sequence[Trial], failures: Sequence[Observation], is_named: bool
    ) -> list[str]:
        return [] if is_named else self.subject.target.hints(self.subject, failures)

    def explained(self, failed: Sequence[Trial]) -> list[Candidate]:
        explain = next(filter(None, (trial.prop.explain for trial in failed)), None)
        return (
            [(deviation,) for deviation in explain(self.subject, self.plan, failed)]
            if explain
            else []
        )

    def limits(self, failed: Sequence[Trial]) -> dict[str, Any]:
        return limits_to_declare(self.subject, self.plan, failed)
