"""Decide whether a result is right, with a tolerance taken from the reference itself.

The reference runs again and again with rounding noise (see noise.py). The tolerance is a fixed
multiple of the largest deviation seen, so more runs can only widen it: a pass after two runs is a
pass after all, and only a suspect result pays for the rest.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from refnn.conformance.case import Case
from refnn.conformance.formats import Format
from refnn.conformance.noise import ROUNDING, Rounding, noisy
from refnn.conformance.reference import Deviation, Reference
from refnn.core.arrays import Array, Arrays
from refnn.kernels.steps import Steps

STAGES = (2, 8, 32)  # how many noisy runs to decide with
HEADROOM = 1.5
COMFORTABLE = 0.5  # a margin above this goes on to the next stage
COARSE = 0.5  # a tolerance above this share of the values' size says little
COARSE_HEADROOM = 8  # there, noise saturates and understates what rounding can do
QUALITIES = ("conclusive", "coarse", "inconclusive")


class Bound(NamedTuple):
    """A tolerance for each element, which is not finite where there is no verdict."""

    tolerance: Array
    coarse: Array


Bounds = Callable[[int], dict[str, Bound]]  # given the number of runs


@dataclass(frozen=True)
class Verdict:
    """`margin` is the largest error over its tolerance. Above 1, the result is wrong."""

    margin: float = 0.0
    quality: str = "conclusive"
    detail: str = ""
    # For each wrong array, its error over its tolerance.
    ratios: Arrays = field(default_factory=dict, repr=False, compare=False)

    @property
    def passed(self) -> bool:
        return self.margin <= 1


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: verdict.margin)


class Expectation:
    """The reference's output or gradients for one case, and how far rounding can move them."""

    def __init__(
        self,
        case: Case,
        gradients: bool = False,
        deviations: Sequence[Deviation] = (),
        training: bool = False,
    ) -> None:
        self.case, self.gradients = case, gradients
        self._reference = Reference(case, deviations, training)
        self._keyless_is_nan = bool(deviations)
        self.exact = self._results({})
        self._rng = np.random.default_rng([case.seed, 1])
        self._runs = 0
        self._spread: Arrays = {}
        self._bounds: dict[int, dict[str, Bound]] = {}

    def judge(self, results: Arrays, rows: Array | None = None) -> Verdict:
        """Hold results against the reference. Of an output, `rows` count: by default the core."""
        if rows is None and not self.gradients:
            rows = self.case.core_rows()
        return compare(results, self.exact, self.bounds, rows)

    def judge_pair(self, first: Array, second: Array, rows: Array | None = None) -> Verdict:
        """Hold two of a backend's outputs against each other; each may be off by the tolerance."""

        def doubled(runs: int) -> dict[str, Bound]:
            bound = self.bounds(runs)["y"]
            return {"y": Bound(2 * bound.tolerance, bound.coarse)}

        core = self.case.core_rows()
        return compare({"y": second}, {"y": first}, doubled, core if rows is None else core & rows)

    @np.errstate(all="ignore")
    def bounds(self, runs: int = STAGES[-1]) -> dict[str, Bound]:
        while runs not in self._bounds:
            steps = noisy(self._reference.setup.steps, self.gradients, self._keyless_is_nan)
            token = ROUNDING.set(Rounding(self.case.format, self._rng))
            try:
                results = self._results(steps)
            finally:
                ROUNDING.reset(token)
            for name, exact in self.exact.items():
                deviation = self._pooled(name, np.abs(results[name] - exact))
                self._spread[name] = np.maximum(self._spread.get(name, 0), deviation)  # keeps NaN
            self._runs += 1
            if self._runs in STAGES:
                self._bounds[self._runs] = {name: self._bound(name) for name in self.exact}
        return self._bounds[runs]

    def _results(self, steps: Steps) -> Arrays:
        return self._reference.results(self.gradients, self.case.seed, steps)

    def _pooled(self, name: str, x: Array) -> Array:
        """A gradient has one tolerance, as the errors of its rows have heavy tails."""
        if not self.gradients:
            return x
        if "in_proj" not in name:
            return x.max(initial=0)
        # Queries, keys and values: one's gradient can be far smaller than another's.
        thirds = x.reshape(3, -1).max(1)
        return np.repeat(thirds, len(x) // 3).reshape(-1, *[1] * (x.ndim - 1))

    def _bound(self, name: str) -> Bound:
        spread, exact = self._spread[name], self.exact[name]
        if self.gradients:
            return bound_for(spread, spread, self._pooled(name, np.abs(exact)), self.case.format)
        return row_bound(spread, exact, self.case.format)


def row_bound(spread: Array, exact: Array, format: Format) -> Bound:
    """An element gets its own spread or its row's, whichever is larger."""
    typical = _rms(spread)
    return bound_for(np.maximum(spread, typical), typical, _rms(exact), format)


def bound_for(spread: Array, typical: Array, size: Array, format: Format) -> Bound:
    # Below this, hardware may flush to zero. The noise has float16's subnormals itself.
    floor = 2.0**-24 if format.name == "float16" else format.smallest * 2.0**format.bits
    coarse = (HEADROOM * typical > COARSE * size) | ((size > 0) & (floor > COARSE * size))
    return Bound(HEADROOM * spread * np.where(coarse, COARSE_HEADROOM, 1) + floor, coarse)


def _rms(x: Array) -> Array:
    return np.sqrt((x * x).mean(-1, keepdims=True))


def compare(got: Arrays, want: Arrays, bounds: Bounds, rows: Array | None = None) -> Verdict:
    for runs in STAGES:
        verdict = compare_once(got, want, bounds(runs), rows)
        if verdict.margin <= COMFORTABLE:
            break
    return verdict


@np.errstate(all="ignore")
def compare_once(
    got: Arrays, want: Arrays, bounds: dict[str, Bound], rows: Array | None
) -> Verdict:
    margin, detail, ratios = 0.0, "", {}
    shares = np.zeros(3)  # of each quality
    for name, expected in want.items():
        tolerance, coarse = bounds[name]
        counted = (
            np.ones(expected.shape, bool)
            if rows is None
            else rows[..., None] & np.ones(expected.shape, bool)
        )
        judged = counted & np.isfinite(tolerance)
        ratio = np.abs(got[name] - expected) / tolerance
        ratio = np.where(judged, np.where(np.isnan(ratio), np.inf, ratio), 0)  # NaN cannot pass
        if counted.any() and (len(want) == 1 or expected.any()):
            counts = [(judged & ~coarse).sum(), (judged & coarse).sum(), (counted & ~judged).sum()]
            shares += np.array(counts) / counted.sum()
        largest = float(ratio.max(initial=0))
        if largest > 1:
            ratios[name] = ratio
        if largest > margin:
            margin, at = largest, np.unravel_index(ratio.argmax(), ratio.shape)
            detail = (
                f"{describe(name)}[{', '.join(map(str, at))}] is {got[name][at]:.9g}, expected "
                f"{expected[at]:.9g} ± {np.broadcast_to(tolerance, ratio.shape)[at]:.2g}"
            )
    quality = "conclusive" if shares[0] >= shares.sum() / 2 else QUALITIES[1 + shares[1:].argmax()]
    if rows is not None and rows.size and not rows.any():
        quality = "inconclusive"
    return Verdict(margin, quality, detail, ratios)


def describe(name: str) -> str:
    """What a result is called in messages and files."""
    return {"y": "y", "x": "dx"}.get(name, f"grads.{name}")
