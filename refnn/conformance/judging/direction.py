"""The test of direction: see a known fault that is far smaller than rounding.

Let δ be what a deviation does to the reference, and e the backend's error. Then β = ⟨e, δ⟩ / ⟨δ, δ⟩
is 1 if the backend has that deviation and 0 if not, while rounding averages out of it.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from refnn.conformance.cases.formats import PRODUCTS
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.reference import Reference
from refnn.conformance.judging.verdict import Verdict
from refnn.conformance.targets.shared.deviation import Deviation, variants
from refnn.core.arrays import Arrays

FEWEST = 8192  # elements of a result
FEWEST_TOKENS = 64  # one token's error is in every element of a weight's gradient
SURE = 0.05  # the largest standard error of β at which to decide
CONSTANTS = 3  # rounding a constant may scale a step by a unit or two, in every element alike


class Fit(NamedTuple):
    slope: float  # β
    error: float  # its standard error
    gain: float  # the sum of squares that the deviation explains


def fitted(errors: Arrays, effects: Arrays) -> Fit:
    """The errors of a token, or of a feature, move together. So each counts as one sample."""
    pairs = [
        (errors[name], np.nan_to_num(effects[name]))
        for name in errors
        if errors[name].size >= FEWEST
    ]
    norm = sum(float(np.vdot(d, d)) for _, d in pairs)
    if not 0 < norm < np.inf:
        return Fit(0, np.inf, 0)
    slope = sum(float(np.vdot(e, d)) for e, d in pairs) / norm
    spread = 0.0
    for e, d in pairs:
        terms = ((e - slope * d) * d).reshape(-1, e.shape[-1])
        sums = [terms.sum(axis) for axis in (0, 1) if terms.shape[1 - axis] >= 16]
        spread += max((float(np.linalg.norm(x)) for x in sums), default=np.inf)
    return Fit(slope, spread / norm, slope * slope * norm)


def is_coarse(expectation: Expectation) -> bool:
    """Whether rounding is large enough to hide a known fault."""
    return expectation.case.format.is_half or bool(expectation.case.products)


def below_rounding(expectation: Expectation, results: Arrays, verdict: Verdict) -> Verdict:
    """`verdict`, failed if the errors point the way of a known deviation."""
    case, gradients = expectation.case, expectation.gradients
    if verdict.quality != "conclusive" or max(x.size for x in results.values()) < FEWEST:
        return verdict
    if gradients and np.prod(case.dy.shape[:-1]) < FEWEST_TOKENS:
        return verdict
    errors = expectation.in_tolerances(results, expectation.rows)
    unit = 2.0 ** -min(case.format.bits, PRODUCTS[case.products].bits if case.products else 99)

    @functools.cache
    def rounded_once() -> Arrays:
        best = {
            name: case.format.rounded(x) for name, x in expectation.exact.items() if name in results
        }
        return expectation.in_tolerances(best, expectation.rows)

    def fit(deviation: Deviation) -> Fit:
        reference = Reference(case, [*expectation.reference.deviations, deviation])
        if not reference.deviates:
            return Fit(0, np.inf, 0)
        moved = reference.results(gradients, extras=expectation.extras)
        effects = expectation.in_tolerances(moved, expectation.rows)
        found = fitted(errors, effects)
        # Values that crowd at one number, as a norm of two features gives, all round one way.
        if (
            found.error < abs(found.slope) / 10
            and fitted(rounded_once(), effects).slope / found.slope > 0.3
        ):
            return Fit(0, np.inf, 0)
        return found

    def is_present(found: Fit) -> bool:
        return found.error < SURE and abs(found.slope - 1) < 0.1 + 3 * found.error

    named, scaled = [], []
    for deviation in variants(case, gradients, lambda known: known.subtle):
        if deviation.fitted is None:
            if is_present(found := fit(deviation)):
                named.append((found, deviation))
            continue
        # A factor: the line through a small change gives it, and a second fit corrects it.
        found, change = fit(deviation.with_number(1 + 2.0**-6)), 2.0**-6
        for _ in range(3):
            change *= found.slope
            if (
                found.error * 20 > abs(found.slope)
                or abs(change) < CONSTANTS * unit
                or verdict.habit
            ):
                break
            factor = deviation.with_number(
                float(
                    f"{1 + change:.3g}"
                    if abs(change) > 0.1
                    else f"{1 + float(f'{change:.2g}'):.9g}"
                )
            )
            if is_present(found := fit(factor)):
                scaled.append((found, factor))
                break
    if (
        scaled
        and (habit := expectation.habit())
        and expectation.follows(habit, results, expectation.rows, 0)
    ):
        scaled = []  # flushing and truncating shrink a sum too
    if not named + scaled:
        return verdict
    best = max(found.gain for found, _ in named + scaled)
    # The most specific of those that explain about as much as any.
    found, cause = next(each for each in named + scaled if each[0].gain > 0.93 * best)
    detail = (
        f"the errors follow that deviation with slope {found.slope:.2f} ± {found.error:.2f}, "
        "expected 0"
    )
    ratios = {name: np.abs(error) for name, error in errors.items() if error.size >= FEWEST}
    margin = found.slope / max(found.error, 1e-3) / 10
    return dataclasses.replace(
        verdict, margin=max(margin, 1.01), detail=detail, ratios=ratios, cause=(cause,)
    )
