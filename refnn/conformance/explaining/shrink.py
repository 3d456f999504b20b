"""Make a failing recipe as small and plain as it can be while it still fails the same way."""

import math
from typing import Any

from refnn.conformance.calling.subject import Subject
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.judging.verdict import HOPELESS, hasty
from refnn.conformance.trial import Trial, run_trial

MOST_TRIALS, MOST_VALUES = 180, 6e7  # in all the trials together
CLEAR_MARGIN = 10  # a case that barely fails may pass on another machine
SEEDS = 4


def _way(trial: Trial) -> tuple[str | None, bool]:
    """A wrong number must not shrink into a NaN, which says less."""
    return trial.kind, math.isinf(trial.verdict.margin)


def shrink(subject: Subject, trial: Trial) -> tuple[Trial, list[str]]:
    """The smallest trial, and the single changes with which it was seen to pass."""
    assert isinstance(trial.source, Recipe)
    best, recipe, target = trial, trial.source, subject.target
    tried: dict[str, Trial | None] = {}
    spent, least_margin = 0, min(CLEAR_MARGIN, math.sqrt(trial.verdict.margin))

    def outcomes(changes: dict[str, Any]) -> Any:
        nonlocal spent
        for seed in dict.fromkeys([recipe.seed, *range(SEEDS - 1 if recipe.size < 2**16 else 0)]):
            changed = subject.limits.fit(
                target.well_posed(recipe.but(seed=seed, **changes)), changes
            )
            if any(
                changed[axis] != value for axis, value in changes.items()
            ) or not trial.prop.fits(changed):
                return
            if str(changed) not in tried and len(tried) < MOST_TRIALS and spent < MOST_VALUES:
                spent += changed.size
                again = run_trial(subject, trial.prop, changed)
                if (
                    again
                    and HOPELESS / 4 < again.verdict.margin < HOPELESS
                    and changed.size < 2**16
                ):
                    with hasty(False):  # a few runs may have overstated it
                        again = run_trial(subject, trial.prop, changed)
                tried[str(changed)] = again and again.without_arrays()
            yield tried.get(str(changed))

    def attempt(**changes: Any) -> bool:
        """Adopt the changes if the failure stays, with any of a few seeds."""
        nonlocal best, recipe
        for again in filter(None, outcomes(changes)):
            if _way(again) == _way(trial) and again.verdict.margin >= least_margin:
                best, recipe = again, again.source
                return True
        return False

    def smaller(axis: str) -> list[int]:
        sizes = range(target.axes[axis].simplest, recipe[axis])
        return [size for size in sizes if subject.limits.allows(axis, size)]

    options = {n: axis.simplest for n, axis in target.axes.items() if n not in target.sizes} | {
        "family": "plain"
    }
    for axis, value in options.items():
        if recipe[axis] != value:
            attempt(**{axis: value})
    # Most faults show at the very smallest sizes; the others at a threshold.
    by_size = sorted(target.sizes, key=lambda axis: (-recipe[axis], axis))
    for axis in [
        axis for axis in by_size if not any(attempt(**{axis: size}) for size in smaller(axis)[:2])
    ]:
        sizes = smaller(axis)[2:]
        edges = [
            size for size in sizes if size > 8 and (size - 1) & (size - 2) == 0
        ]  # just past a power of 2
        if found := next((size for size in edges if attempt(**{axis: size})), None):
            sizes = [size for size in sizes if size < found]
            sizes = sizes[:-1] if sizes and attempt(**{axis: sizes[-1]}) else []
        while sizes:
            middle = len(sizes) // 2
            sizes = sizes[:middle] if attempt(**{axis: sizes[middle]}) else sizes[middle + 1 :]
    nearest = {n: v for n, v in options.items() if recipe[n] != v} | {
        n: s[-1] for n in by_size if (s := smaller(n))
    }
    cures = []
    for axis, value in nearest.items():
        results = list(outcomes({axis: value}))
        if results and all(result and not result.kind for result in results):
            cures.append(f"{axis}={value}")
    return best, cures
