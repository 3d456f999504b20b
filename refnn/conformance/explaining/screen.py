"""A cheap first look: does a deviation's exact result come near what the backend gave?"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from refnn.conformance.calling.observation import Observation
from refnn.conformance.cases.case import Case
from refnn.conformance.judging.reference import Reference, would_deviate
from refnn.conformance.judging.verdict import counted_in
from refnn.conformance.targets.shared.deviation import Deviation, Law
from refnn.core.arrays import Array, Arrays

Candidate = tuple[Deviation, ...]
OVERHEAD = 10_000  # of one run of the reference, in values
LARGE = 200_000  # values in a case
CONSTANTS = (math.log(2), 2**0.5, math.pi, math.e, (2 / math.pi) ** 0.5)


class Budget:
    """Work that a search may still do, in values. A count, so that a report depends on no clock."""

    def __init__(self, values: float) -> None:
        self.left = values


class Distance(NamedTuple):
    """From the backend's results, in the reference's tolerances."""

    largest: float
    rms: float


def slack(result: Array, case: Case) -> Array:
    """A few last places."""
    return 8 * 2.0**-case.format.bits * np.nan_to_num(np.abs(result), posinf=0)


def size_of(seen: Observation) -> int:
    return seen.case.target.recipe_of(seen.case).size


class Yardstick:
    """One observation, with the tolerance of the reference under the deviations `base`."""

    @np.errstate(all="ignore")
    def __init__(
        self, seen: Observation, base: Candidate, names: Sequence[str], budget: Budget
    ) -> None:
        self.seen, self.base, self.budget, self.size = seen, base, budget, size_of(seen)
        expectation = seen.expecting(base) if base else seen.expectation
        self.names = [name for name in names if name in expectation.exact]
        bounds, self.unchanged = expectation.bounds(expectation.few), expectation.exact
        self._weights = {
            n: np.nan_to_num(
                counted_in(seen.results[n].shape, expectation.rows)
                / (bounds[n].tolerance + slack(seen.results[n], seen.case) / 4)
            )
            for n in self.names
        }
        self._is_single = (
            self.size > LARGE and seen.case.dtype != "float64" and not seen.case.target.is_users
        )
        self.start = self._measured(self._residual(self.unchanged))
        self._known: dict[Candidate, Distance] = {}
        self._keyless: set[Candidate] = set()  # those that leave a query no key

    @np.errstate(all="ignore")
    def _residual(self, exact: Arrays) -> Array:
        """Where a deviation gives NaN or leaves a query no key, the backend may give anything."""
        parts = [
            np.where(
                np.isfinite(exact[n]) & (w > 0), (self.seen.results[n] - exact[n]) * w, 0
            ).ravel()
            for n, w in self._weights.items()
        ]
        return np.nan_to_num(np.concatenate([*parts, [0]]), nan=1e100, posinf=1e100, neginf=-1e100)

    def residual(self, candidate: Candidate) -> Array | None:
        """None if the candidate changes nothing."""
        seen = self.seen
        if self.budget.left < 0 or not would_deviate(seen.case, candidate, seen.training):
            return None
        self.budget.left -= self.size + OVERHEAD
        dtype = np.float32 if self._is_single else np.float64
        reference = Reference(
            seen.case, [*seen.given, *self.base, *candidate], seen.training, dtype
        )
        reference.leave_keyless_queries_unjudged()
        try:
            exact = reference.results(seen.gradients, seen.case.seed, None, seen.extras)
        except (ValueError, IndexError):  # it makes no sense of this case, so it is not the cause
            return None
        if reference.met_keyless:
            self._keyless.add(candidate)
        if any(name not in exact for name in self.names):  # as the gradient of a mask that it drops
            return None
        if all(np.array_equal(exact[name], self.unchanged[name]) for name in self.names):
            return None
        return self._residual(exact)

    @staticmethod
    @np.errstate(all="ignore")
    def _measured(residual: Array) -> Distance:
        return Distance(
            float(np.abs(residual).max()), math.sqrt(residual @ residual / residual.size)
        )

    def distance(self, candidate: Candidate) -> Distance:
        if candidate not in self._known:
            residual = self.residual(candidate)
            self._known[candidate] = self.start if residual is None else self._measured(residual)
        return self._known[candidate]

    def is_near(self, candidate: Candidate) -> bool:
        if any(deviation.fragile for deviation in candidate):  # only its own tolerance can tell
            if self.budget.left < 0 or not would_deviate(
                self.seen.case, candidate, self.seen.training
            ):
                return False
            self.budget.left -= 8 * (self.size + OVERHEAD)
            expectation = self.seen.expecting([*self.base, *candidate])
            return (
                expectation.margin_at(
                    expectation.few, {n: self.seen.results[n] for n in self.names}
                )
                < 4
            )
        now, start = self.distance(candidate), self.start
        if candidate in self._keyless and candidate[0].rank == 0:
            return True
        if start.largest < 5:
            return now.rms < 0.85 * start.rms and now.largest < 4
        return now.largest < max(4, min(start.largest / 20, 300))

    @np.errstate(all="ignore")
    def fitted(self, deviation: Deviation, others: Candidate = ()) -> float | None:
        """The deviation's number by least squares, with secants for slopes."""

        def at(number: float) -> tuple[float, float, Array] | None:
            residual = self.residual((deviation.with_number(number), *others))
            return None if residual is None else (float(residual @ residual), number, residual)

        starts = list(deviation.fitted or ())
        starts += [15 / 16, 17 / 16] if starts == [0.5, 2] else []  # a factor is often near 1
        points = list(filter(None, map(at, starts)))
        if len(points) == 1 or (points and len(starts) > 4):  # a slope near the best of them
            points += filter(None, [at(min(points, key=lambda point: point[0])[1] * 0.97)])
        start = self.start.rms**2 * (len(points[0][2]) if points else 0)
        for step in range(12):
            if len(points := sorted(points, key=lambda point: point[0])[:3]) < 2:
                return None
            (least, a, first), (_, b, second) = (
                points[0],
                points[1 + (step % 3 == 2 and len(points) > 2)],
            )
            patience = 3 if len(starts) > 4 else 1  # thresholds have kinks
            if step >= patience and least > start * (0.9 if step < patience + 2 else 0.3):
                return None
            slope = (second - first) / (b - a)
            number = float(a - first @ slope / (slope @ slope))
            if (
                not math.isfinite(number)
                or abs(number - a) < 1e-10 * abs(a)
                or any(number == p[1] for p in points)
            ):
                break
            # A threshold or an ε has no effect, or a wild one, far on the wrong side.
            point = at(number)
            if point is None or point[0] > max(p[0] for p in points):
                point = at(a + (min(max(number, a / 2, key=abs), 2 * a, key=abs) - a) / (2 + step))
            points += [point] if point and all(point[1] != p[1] for p in points) else []
        least, best, _ = min(points, key=lambda point: point[0])
        if len(starts) <= 4 or least < 4 * len(points[0][2]):
            return best
        from scipy.optimize import minimize_scalar  # a kink has stopped the secants

        bounds, options = sorted((0.7 * best, 1.4 * best)), {"maxiter": 24}
        return float(
            minimize_scalar(lambda n: (at(n) or [start])[0], bounds=bounds, options=options).x
        )


def plausible(number: float, case: Case) -> Iterator[float | Law]:
    """What a fitted number might be: a law of the case's sizes, a constant, or a few digits."""
    yield from [0.0] if abs(number) < 0.02 else []
    yield from (float(f"{number:.{digits}g}") for digits in (1, 2))
    yield from (law for law in _laws(case) if math.isclose(law.of(case), number, rel_tol=0.02))
    yield from (
        c**p for c in CONSTANTS for p in (1, -1) if math.isclose(c**p, number, rel_tol=0.005)
    )
    yield from (float(f"{number:.{digits}g}") for digits in (3, 4, 5, 6, 7, 9))


_FORMS = {
    "{}": lambda n: n,
    "1 / {}": lambda n: 1 / n,
    "√{}": lambda n: n**0.5,
    "1 / √{}": lambda n: n**-0.5,
    "({0} − 1) / {0}": lambda n: (n - 1) / n,
    "{0} / ({0} − 1)": lambda n: n / max(n - 1, 1),
    "1 − {}": lambda n: 1 - n,
    "1 / (1 − {})": lambda n: 1 / (1 - n if n != 1 else 1),
}


def _laws(case: Case) -> Iterator[Law]:
    def value(case: Case, name: str) -> float:
        """An option's own value, where the limits have only whether it is set."""
        found = getattr(case.config, name, None) or case.target.axes_of(case).get(name)
        return found if found and type(found) in (int, float) else math.nan

    def law(form: Callable[[float], float], name: str, case: Case) -> float:
        return form(found) if (found := value(case, name)) > 0 else 1

    for name in case.target.axes_of(case):
        if value(case, name) > 0:
            for text, form in _FORMS.items():
                yield Law(text.format(name), functools.partial(law, form, name))
