"""Hold each element against its tolerance."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from refnn.conformance.cases.formats import Format
from refnn.core.arrays import Array, Arrays

STAGES = (1, 3, 8, 32)  # how many noisy runs to decide with
HEADROOM = 1.5
COMFORTABLE = 0.7  # a margin above this goes on to the next stage
HOPELESS = 100  # after 3 runs, a margin above this stays above 1 after all of them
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
    """`margin` is the largest error over its tolerance. Above 1, the result is wrong.

    `unjudged` counts the elements with no verdict, and `not_finite` those of them that hold NaN or
    ∞ where the reference is finite. `accuracy` is the RMS error over that of rounding once.
    """

    margin: float = 0.0
    quality: str = "conclusive"
    detail: str = ""
    # For each wrong array, its error over its tolerance.
    ratios: Arrays = field(default_factory=dict, repr=False, compare=False)
    unjudged: int = 0
    not_finite: int = 0
    accuracy: float | None = None
    habit: str = ""  # of hardware, without which the result would fail
    cause: tuple[Any, ...] = field(default=(), repr=False, compare=False)  # seen below rounding
    is_plain: bool = field(default=False, repr=False)  # more noisy runs cannot make it pass

    @property
    def passed(self) -> bool:
        return self.margin <= 1


NO_VERDICT = Verdict(quality="inconclusive")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: verdict.margin)


def rms(x: Array) -> Array:
    """Of each row."""
    x = np.atleast_1d(x)
    return np.sqrt(np.vecdot(x, x) / max(x.shape[-1], 1))[..., None]


def floor_of(format: Format) -> float:
    """Below this, hardware may flush to zero. The noise has float16's subnormals itself."""
    return 2.0**-24 if format.name == "float16" else format.smallest * 2.0**format.bits


def row_bound(spread: Array, exact: Array, format: Format) -> Bound:
    """An element gets its own spread or its row's, whichever is larger."""
    typical = rms(spread)
    return bound_for(np.maximum(spread, typical), typical, rms(exact), format)


def bound_for(spread: Array, typical: Array, size: Array, format: Format) -> Bound:
    floor = floor_of(format)
    coarse = (HEADROOM * typical > COARSE * size) | ((size > 0) & (floor > COARSE * size))
    return Bound(spread * np.where(coarse, COARSE_HEADROOM * HEADROOM, HEADROOM) + floor, coarse)


def counted_in(shape: tuple[int, ...], rows: Array | None) -> Array:
    """Which elements of a result count, given the `rows` that do."""
    fits = rows is not None and rows.shape == shape[: rows.ndim]
    rows = rows if rows is not None and fits else np.ones((), bool)
    return np.broadcast_to(rows.reshape(rows.shape + (1,) * (len(shape) - rows.ndim)), shape)


def compare(got: Arrays, want: Arrays, bounds: Bounds, rows: Array | None = None) -> Verdict:
    return in_stages(lambda runs: compare_once(got, want, bounds(runs), rows))


def in_stages(judge: Callable[[int], Verdict]) -> Verdict:
    """More runs only widen a tolerance, so a pass after a few is a pass after all."""
    for runs in STAGES:
        verdict = judge(runs)
        if verdict.margin <= COMFORTABLE:
            break
        if _HASTY.get() and verdict.margin > (30 * HOPELESS if runs == 1 else HOPELESS / 4):
            clear = {
                n: r * (r > HOPELESS / 10)
                for n, r in verdict.ratios.items()
                if r.max() > HOPELESS / 10
            }
            return replace(verdict, ratios=clear or verdict.ratios)
        if verdict.is_plain or _is_widespread(verdict, runs):
            break
    return verdict


_HASTY: ContextVar[bool] = ContextVar("hasty", default=False)


@contextlib.contextmanager
def hasty(is_on: bool = True) -> Iterator[None]:
    """Reject after few runs.

    That may rarely be unjust, so it is for a backend known to be wrong.
    """
    token = _HASTY.set(is_on)
    try:
        yield
    finally:
        _HASTY.reset(token)


def _is_widespread(verdict: Verdict, runs: int) -> bool:
    """Whether most of many elements are so far out that more runs cannot bring them in.

    One rare flip of a gate, which a later run may have too, can move all of a gradient.
    """
    return verdict.margin > HOPELESS and any(
        runs >= STAGES[1 if name == "y" else 2]
        and ratio.size >= 4096
        and (ratio > HOPELESS / 10).mean() > 0.5
        for name, ratio in verdict.ratios.items()
    )


@np.errstate(all="ignore")
def compare_once(
    got: Arrays, want: Arrays, bounds: dict[str, Bound], rows: Array | None
) -> Verdict:
    margin, detail, ratios, unjudged, not_finite = 0.0, "", {}, 0, 0
    shares, is_whole = np.zeros(3), True  # of each quality; whether every result has a verdict
    for name, expected in want.items():
        tolerance, coarse = bounds[name]
        ratio = np.asarray(np.abs(got[name] - expected) / tolerance).reshape(expected.shape)
        largest, count = float(ratio.max(initial=0)), ratio.size
        if rows is None and largest < np.inf and np.isfinite(tolerance).all():
            rough = count * np.count_nonzero(coarse) / max(coarse.size, 1)
            counts = np.array([count - rough, rough, 0])
        else:
            counted = counted_in(expected.shape, rows)
            judged = counted & np.isfinite(tolerance).reshape(
                np.shape(tolerance) if expected.ndim else ()
            )
            ratio = np.where(judged, np.where(np.isnan(ratio), np.inf, ratio), 0)  # NaN cannot pass
            largest, count, left = (
                float(ratio.max(initial=0)),
                int(counted.sum()),
                counted & ~judged,
            )
            counts = np.array([(judged & ~coarse).sum(), (judged & coarse).sum(), left.sum()])
            unjudged += int(counts[2])
            is_whole &= not 0 < count == counts[2]
            not_finite += int((left & np.isfinite(expected) & ~np.isfinite(got[name])).sum())
        if count and (len(want) == 1 or expected.any()):
            shares += counts / count
        if largest > 1:
            ratios[name] = ratio
        if largest > margin:
            margin, at = largest, np.unravel_index(ratio.argmax(), ratio.shape)
            allowed = np.broadcast_to(tolerance, ratio.shape or (1,))[at or 0]
            detail = (
                f"{name}[{', '.join(map(str, at))}] is {got[name][at]:.9g}, expected "
                f"{expected[at]:.9g} ± {allowed:.2g}"
            )
    quality = "conclusive" if shares[0] >= shares.sum() / 2 else QUALITIES[1 + shares[1:].argmax()]
    if not_finite or not is_whole or (rows is not None and rows.size and not rows.any()):
        quality = "inconclusive"
    return Verdict(margin, quality, detail, ratios, unjudged, not_finite)
