"""Evidence from a backend that can be called again."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from refnn.conformance.build import build
from refnn.conformance.case import Case
from refnn.conformance.deviations import CATALOGUE
from refnn.conformance.diagnosis import Candidate
from refnn.conformance.distribution import judge_distribution, samples
from refnn.conformance.locate import faulty_step, shared_conditions
from refnn.conformance.properties import PROPERTIES, Pool
from refnn.conformance.properties.dropout import SITES
from refnn.conformance.recipe import Recipe
from refnn.conformance.shrink import CLEAR_MARGIN, shrink
from refnn.conformance.subject import Observation, OutsideLimits, Subject, Violation
from refnn.conformance.trial import WRONG_VALUES, Trial, run_trial

_UNUSED_SEEDS = 10**6  # a plan's seeds are below this


def _recipes(trials: Sequence[Trial]) -> list[Recipe]:
    return [trial.source for trial in trials if isinstance(trial.source, Recipe)]


def _reseeded(recipe: Recipe, round: int = 1) -> Recipe:
    return recipe.but(seed=recipe.seed + 6 * round * _UNUSED_SEEDS)  # families pick by seed % 6


def _is_clear(trial: Trial) -> bool:
    """Whether it has a wrong number: no NaN, and no near miss."""
    return CLEAR_MARGIN <= trial.verdict.margin < math.inf


@dataclass
class LiveEvidence:
    subject: Subject
    pools: dict[str, Pool]

    def observations(self, trial: Trial) -> Sequence[Observation]:
        run_trial(self.subject, trial.prop, trial.source)
        return self.subject.observations

    def fresh(self, failed: Sequence[Trial], gradients: bool) -> Iterator[Observation]:
        layer = failed[0].prop.layer
        prop = PROPERTIES[f"{layer}.{'gradients' if gradients else 'output'}"]
        if not self.subject.has(layer, prop.needs):
            return
        # New values for known sizes, so that a backend compiles nothing new.
        alike = list({str(recipe): recipe for recipe in _recipes(failed)}.values())
        rounds = range(2, 2 + max(1, 12 // max(len(alike), 1)))
        for recipe in itertools.chain(
            (_reseeded(recipe, round) for round in rounds for recipe in alike),
            map(_reseeded, prop.select(self.pools[layer])[:: 3 if gradients else 2]),
        ):
            case = build(recipe)
            self.subject.observations = []
            try:
                self.subject.backward(case) if gradients else self.subject.forward(case)
            except (Violation, OutsideLimits):
                continue
            yield from self.subject.observations

    def smallest(self, failed: Sequence[Trial]) -> tuple[Trial, Case]:
        same = [trial for trial in failed if trial.prop is failed[0].prop]
        clear = list(filter(_is_clear, same))
        if not clear and same[0].kind == WRONG_VALUES:  # other values may give a telling number
            recipes = [_reseeded(r, round) for r in _recipes(same) for round in (1, 2)]
            others = (run_trial(self.subject, same[0].prop, recipe) for recipe in recipes)
            clear = [trial for trial in others if trial and _is_clear(trial)]
        trial = min(
            clear or same, key=lambda t: (math.isinf(t.verdict.margin), _recipes([t])[0].size)
        )
        if trial.kind != "dropout" and trial.prop.level == "core":  # fewer samples would show less
            trial = shrink(self.subject, trial)
        again = run_trial(self.subject, trial.prop, trial.source)
        return again if again and again.kind == trial.kind else trial, build(_recipes([trial])[0])

    def conditions(self, failed: Sequence[Trial], diagnosed: bool) -> list[str]:
        # Other properties choose their recipes, which would look like conditions.
        unbiased = [t for t in failed if t.prop.name.endswith((".output", ".gradients"))]
        if diagnosed or not unbiased:
            return []
        shared = shared_conditions(_recipes(unbiased), self.pools[failed[0].prop.layer].planned)
        return [f"Every failing case has {', '.join(shared)}."] if shared else []

    def step(self, failed: Sequence[Trial], failures: Sequence[Observation]) -> list[str]:
        step = faulty_step(self.subject, failures, _recipes(failed))
        return [f"The fault is in {step}."] if step else []

    def dropout_matches(self, failed: Sequence[Trial]) -> list[Candidate]:
        """The deviations of dropout under which fresh samples have the right distribution."""
        modes = {trial.prop.needs for trial in failed}
        pool = self.pools["encoder"]
        sites = [PROPERTIES[f"encoder.dropout_{site}"].select(pool) for site in SITES]
        recipes = [r for r in itertools.chain(*itertools.zip_longest(*sites)) if r]
        # A mask that the batch shares leaves few independent samples, unless the batch is small.
        small = [pool.limits.fit(r.but(batch=min(r["batch"], 4))) for r in recipes]
        matches = self._same_distribution(recipes, modes)
        return matches if matches or small == recipes else self._same_distribution(small, modes)

    def _same_distribution(self, recipes: Sequence[Recipe], modes: set[str]) -> list[Candidate]:
        known = [(d,) for d in CATALOGUE.values() if d.shows_in == "dropout"]
        candidates: list[Candidate] = [(), *known]
        for recipe, mode in itertools.product(recipes, sorted(modes)):
            case = build(_reseeded(recipe))
            try:
                got = samples(lambda: self.subject.forward(case, mode), case)  # noqa: B023
            except (Violation, OutsideLimits):
                return []
            training = mode == "train"
            candidates = [
                c for c in candidates if judge_distribution(got, case, c, training).passed
            ]
            if not candidates:
                break
        return [] if () in candidates else candidates
