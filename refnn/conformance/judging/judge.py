"""Decide whether a result is right, with tolerances taken from the reference itself.

The reference runs again and again with rounding noise. Each element must lie within a multiple of
the largest deviation seen, and the size of all the errors together within that of the noise.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from refnn.conformance.cases.case import Case
from refnn.conformance.judging.reference import Reference
from refnn.conformance.judging.rounding import Arithmetic, Rounding, Systematic
from refnn.conformance.judging.size import MANY, Sizes
from refnn.conformance.judging.verdict import (
    STAGES,
    Bound,
    Verdict,
    bound_for,
    compare,
    compare_once,
    counted_in,
    in_stages,
    row_bound,
)
from refnn.core.arrays import Array, Arrays

if TYPE_CHECKING:
    from refnn.conformance.targets.shared.deviation import Deviation

HABITS = {"float32": "truncating", "float16": "flushing"}
LEAST_CORRELATION = 0.2
MOST_TRUNCATION = 1e4  # in tolerances; it grows as the root of the number of terms


class Expectation:
    """The reference's output or gradients for one case, and how far rounding can move them.

    `ready` has its first runs, if they were computed ahead.
    """

    def __init__(
        self,
        case: Case,
        gradients: bool = False,
        deviations: Sequence["Deviation"] = (),
        training: bool = False,
        extras: Collection[str] = (),
        ready: Sequence[Arrays] = (),
    ) -> None:
        self.case, self.gradients, self.extras = case, gradients, extras
        self.reference = Reference(case, deviations, training)
        self.reference.leave_keyless_queries_unjudged()
        self.exact = ready[0] if ready else self.results()
        self.rows = None if gradients else case.target.core_rows(case)
        # The runs that give a rough tolerance.
        self.few = STAGES[gradients or max(x.size for x in self.exact.values()) < MANY]
        self._noise = Noise(self, self.reference.arithmetic, ready[1:])

    def results(self, rounding: Systematic | None = None) -> Arrays:
        found = self.reference.results(self.gradients, self.case.seed, rounding, self.extras)
        return {name: np.asarray(x, order="C") for name, x in found.items()}

    def noisy(self, number: int, arithmetic: Arithmetic) -> Arrays:
        """A run that depends on the case and its number alone."""
        rng = np.random.default_rng([self.case.seed, 1, number])
        return self.results(Rounding(arithmetic, rng))

    def bounds(self, runs: int = STAGES[-1]) -> dict[str, Bound]:
        return self._noise.bounds(runs)

    def judge(self, results: Arrays, rows: Array | None = None) -> Verdict:
        """Hold results against the reference. Of an output, `rows` count: by default the core."""
        rows = self.rows if rows is None else rows
        verdict = self._noise.judge(results, rows)
        habit = self.habit()
        if verdict.passed or habit is None:
            return verdict
        is_beyond = habit.habit == "truncating" and verdict.margin > MOST_TRUNCATION
        if is_beyond or not self.follows(habit, results, rows, 3):
            return verdict
        allowed = Noise(self, habit).judge(results, rows)
        return dataclasses.replace(allowed, habit=habit.habit) if allowed.passed else verdict

    def margin_at(self, runs: int, results: Arrays, exact: Arrays | None = None) -> float:
        """The largest error over the tolerance of a few runs.

        `exact` may replace the reference's.
        """
        wanted = {name: x for name, x in (exact or self.exact).items() if name in results}
        return compare_once(results, wanted, self.bounds(runs), self.rows).margin

    def judge_pair(self, first: Array, second: Array, rows: Array | None = None) -> Verdict:
        """Hold two of a backend's outputs against each other; each may be off by the tolerance."""
        if self.rows is not None:
            rows = self.rows if rows is None else self.rows & rows

        def within(noise: Noise) -> Verdict:
            def doubled(runs: int) -> dict[str, Bound]:
                bound = noise.bounds(runs)["y"]
                return {"y": Bound(2 * bound.tolerance, bound.coarse)}

            return compare({"y": second}, {"y": first}, doubled, rows)

        verdict, habit = within(self._noise), self.habit()
        return verdict if verdict.passed or habit is None else within(Noise(self, habit))

    def habit(self) -> Arithmetic | None:
        """The honest arithmetic that the plain noise does not cover."""
        arithmetic = self.reference.arithmetic
        habit = HABITS.get(arithmetic.format.name)
        return arithmetic._replace(habit=habit) if habit and not arithmetic.products else None

    def in_tolerances(self, results: Arrays, rows: Array | None, runs: int = STAGES[1]) -> Arrays:
        """Each result's signed error over its tolerance, and 0 where there is no verdict."""
        scaled = {}
        with np.errstate(all="ignore"):
            for name in results.keys() & self.exact.keys():
                error = (results[name] - self.exact[name]) / self.bounds(runs)[name].tolerance
                counted = counted_in(error.shape, rows) & np.isfinite(
                    self.bounds(runs)[name].tolerance
                )
                scaled[name] = np.where(counted, error, 0)
        return dict(sorted(scaled.items()))

    def follows(
        self, arithmetic: Arithmetic, results: Arrays, rows: Array | None, doubt: float
    ) -> bool:
        """Whether the errors point the way that this arithmetic moves the reference.

        Few elements cannot tell, and `doubt` is how many standard errors count in its favour.
        """
        errors = self.in_tolerances(results, rows, self.few)
        moved = self.in_tolerances(self.results(Systematic(arithmetic)), rows, self.few)
        worst = max(
            errors, key=lambda name: np.nan_to_num(np.abs(errors[name]), nan=np.inf).max(initial=0)
        )
        error, effect = errors[worst].ravel(), np.nan_to_num(moved[worst].ravel())
        with np.errstate(all="ignore"):
            if not (np.isfinite(error).all() and np.abs(effect).max(initial=0) > 0.02):
                return False
            correlation = error @ effect / np.sqrt((error @ error) * (effect @ effect))
            count = (effect @ effect) ** 2 / (effect**4).sum()  # of the elements that carry it
        return bool(correlation + doubt / np.sqrt(count) > LEAST_CORRELATION)

    def accuracy(self, results: Arrays) -> float | None:
        """The RMS error over that of rounding the exact result once."""
        name = next(iter(self.exact))
        counted = counted_in(self.exact[name].shape, self.rows)
        exact, got = self.exact[name][counted], results[name][counted]
        if self.case.dtype == "float64":  # the reference has that error itself
            once = np.linalg.norm(exact) * 0.42 * 2.0**-53
        else:
            once = np.linalg.norm(self.case.format.rounded(exact) - exact)
        with np.errstate(all="ignore"):
            ratio = float(np.linalg.norm(got - exact) / once)
        return ratio if np.isfinite(ratio) else None


class Noise:
    """The noisy runs of one expectation under one arithmetic, made as they are needed."""

    def __init__(
        self, expectation: Expectation, arithmetic: Arithmetic, ready: Sequence[Arrays] = ()
    ) -> None:
        self.of, self.arithmetic, self.ready = expectation, arithmetic, list(ready)
        self.runs = 0
        self.spread: Arrays = {}
        self.sizes = Sizes(expectation.gradients, expectation.rows)
        self.known: dict[int, dict[str, Bound]] = {}

    def judge(self, results: Arrays, rows: Array | None) -> Verdict:
        exact = {name: x for name, x in self.of.exact.items() if name in results}

        def once(runs: int) -> Verdict:
            verdict = compare_once(results, exact, self.bounds(runs), rows)
            if not verdict.passed and self.of.few > 1:
                return verdict
            return self.sizes.tested(verdict, results, exact, self.bounds(runs), runs)

        return in_stages(once)

    @np.errstate(all="ignore")
    def bounds(self, runs: int) -> dict[str, Bound]:
        case, exact, gradients = self.of.case, self.of.exact, self.of.gradients
        while runs not in self.known:
            results = self.ready.pop(0) if self.ready else self.of.noisy(self.runs, self.arithmetic)
            for name in exact:
                deviation = np.abs(results.pop(name) - exact[name])
                self.sizes.add(name, deviation)
                # A gradient has one tolerance, as the errors of its rows have heavy tails.
                deviation = case.target.pooled(name, deviation) if gradients else deviation
                self.spread[name] = np.maximum(self.spread.get(name, 0), deviation)  # keeps NaN
            self.runs += 1
            if self.runs in STAGES:
                self.known[self.runs] = {
                    name: bound_for(
                        spread, spread, case.target.pooled(name, np.abs(exact[name])), case.format
                    )
                    if gradients
                    else row_bound(spread, exact[name], case.format)
                    for name, spread in self.spread.items()
                }
        return self.known[runs]
