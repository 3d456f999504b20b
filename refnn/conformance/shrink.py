"""Make a failing recipe as small and plain as it can be while it still fails the same way."""

import math
from typing import Any

from refnn.conformance.recipe import SIMPLEST, SIZES, Recipe
from refnn.conformance.strategies import well_posed
from refnn.conformance.subject import Subject
from refnn.conformance.trial import Trial, run_trial

MOST_TRIALS = 180
CLEAR_MARGIN = 10  # a case that barely fails may pass on another machine


def _way(trial: Trial) -> tuple[str | None, bool]:
    """A wrong number must not shrink into a NaN, which says less."""
    return trial.kind, math.isinf(trial.verdict.margin)


def shrink(subject: Subject, trial: Trial) -> Trial:
    assert isinstance(trial.source, Recipe)
    best, recipe, tried = trial, trial.source, {str(trial.source)}
    least_margin = min(CLEAR_MARGIN, math.sqrt(trial.verdict.margin))

    def attempt(**changes: Any) -> bool:
        """Adopt the changes if the failure stays, with one of four seeds."""
        nonlocal best, recipe
        for seed in (recipe.seed, 0, 1, 2):
            changed = well_posed(recipe.but(seed=seed, **changes), subject.limits)
            if any(changed[axis] != value for axis, value in changes.items()):
                return False  # outside the limits
            if len(tried) > MOST_TRIALS or str(changed) in tried or not trial.prop.fits(changed):
                continue
            tried.add(str(changed))
            again = run_trial(subject, trial.prop, changed)
            if again and _way(again) == _way(trial) and again.verdict.margin >= least_margin:
                best, recipe = again, changed
                return True
        return False

    simplest = SIMPLEST[recipe.layer]
    for axis, value in {**simplest, "family": "plain"}.items():
        if axis not in SIZES and recipe[axis] != value:
            attempt(**{axis: value})
    for axis in sorted(simplest.keys() & SIZES, key=lambda axis: (-recipe[axis], axis)):
        sizes = [n for n in range(simplest[axis], recipe[axis]) if subject.limits.allows(axis, n)]
        # Most faults show at the very smallest sizes; the others at a threshold.
        if any(attempt(**{axis: size}) for size in sizes[:2]):
            continue
        sizes = sizes[2:]
        while sizes:
            middle = len(sizes) // 2
            sizes = sizes[:middle] if attempt(**{axis: sizes[middle]}) else sizes[middle + 1 :]
    return best
