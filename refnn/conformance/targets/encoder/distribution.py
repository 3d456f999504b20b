"""Test whether two sets of outputs with dropout on come from one distribution.

Each token's output depends only on random numbers of its own, so tokens are independent samples.
Single features show rates and scales. Differences between features, tokens, sequences and calls
show masks that are shared. Each is compared by a Kolmogorov–Smirnov test, with slack for rounding,
against the Dvoretzky–Kiefer–Wolfowitz bound, which holds at any sample size.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from refnn.conformance.cases.case import Case
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.reference import Reference
from refnn.conformance.judging.verdict import STAGES, Verdict, worst
from refnn.conformance.targets.encoder.target import TARGET
from refnn.conformance.targets.shared.deviation import Deviation
from refnn.core.arrays import Array

TOKENS = 2**14
MOST_CALLS = 2048
# Of one comparison. A default run makes fewer than 1,000, and an effort of 100 under 100,000.
FALSE_ALARM_RATE = 1e-11


def samples(call: Callable[[], Array], case: Case, multiple: int = 1) -> Array:
    """(calls, batch, sequence, feature), zero at padded positions."""
    calls = min(max(TOKENS // math.prod(case.x.shape[:2]), 2), MOST_CALLS) // 2 * 2
    rows = TARGET.core_rows(case)[..., None]
    return np.array([np.where(rows, call(), 0) for _ in range(multiple * calls)])


def judge_distribution(
    got: Array, case: Case, deviations: Sequence[Deviation] = (), training: bool = True
) -> Verdict:
    reference, rng = Reference(case, deviations, training), np.random.default_rng([case.seed, 2])
    want = samples(lambda: reference.results(False, rng)["y"], case, multiple=2)
    tolerance = Expectation(case, False, deviations, training).bounds(STAGES[1])["y"].tolerance
    # The largest of thousands of tolerances is far more than one element needs.
    slack = float(np.quantile(tolerance[TARGET.core_rows(case)], 0.99))
    if not np.isfinite(slack) or not np.isfinite(want).all():
        return Verdict(quality="inconclusive")
    if not np.isfinite(got).all():
        return Verdict(np.inf, detail="y is not finite with dropout on")
    verdicts = []
    for (label, a), (_, b) in zip(_statistics(got, case), _statistics(want, case), strict=True):
        a, b = np.sort(a, None), np.sort(b, None)
        distance = max(_lead(a, b, slack), _lead(b, a, slack))
        bound = _sampling_error(len(a)) + _sampling_error(len(b))
        detail = (
            f"the distribution of {label} is off by {distance:.2f}, expected at most {bound:.2f} "
            f"(mean {a.mean():.3g} and deviation {a.std():.3g}, expected {b.mean():.3g} and "
            f"{b.std():.3g})"
        )
        verdicts.append(Verdict(distance / bound, "conclusive", detail))
    verdict = worst(verdicts)
    return Verdict(
        verdict.margin, "coarse" if slack > np.ptp(want) / 2 else "conclusive", verdict.detail
    )


def _lead(a: Array, b: Array, slack: float) -> float:
    """How far the distribution function of `a` runs ahead of that of `b`, shifted by `slack`."""
    at = np.linspace(0, len(a) - 1, min(len(a), 512)).astype(int)
    ahead = np.searchsorted(a, a[at], "right") / len(a)
    return max(float((ahead - np.searchsorted(b, a[at] + slack, "right") / len(b)).max()), 0)


def _sampling_error(count: int) -> float:
    # Two sides of two samples; the factor e allows for samples that differ in distribution.
    return math.sqrt(math.log(4 * math.e / FALSE_ALARM_RATE) / (2 * count))


def _statistics(y: Array, case: Case) -> Iterator[tuple[str, Array]]:
    _, batch, length, width = y.shape
    powers = [2**n for n in range(8)]
    for feature in sorted({0, 1 % width, width - 1}):
        yield f"feature {feature}", y[..., feature]
    for apart in sorted({*powers, width // case.config.nhead}):
        if apart < width:
            yield f"feature 0 minus feature {apart}", y[..., 0] - y[..., apart]
    pairs = [(0, "calls", 1), (1, "sequences", 1), *((2, "tokens", apart) for apart in powers)]
    for axis, name, apart in pairs:
        size = (len(y), batch, length)[axis]
        first = np.array([n for n in range(size - apart) if n // apart % 2 == 0], int)  # disjoint
        if len(first):
            difference = y[..., 0].take(first, axis) - y[..., 0].take(first + apart, axis)
            yield f"the difference of {name} {apart} apart", difference
