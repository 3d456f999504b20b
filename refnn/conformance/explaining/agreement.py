"""Whether an observation bears a deviation out."""

import dataclasses

import numpy as np

from refnn.conformance.calling.observation import Observation
from refnn.conformance.calling.reference_backend import ReferenceBackend
from refnn.conformance.explaining.screen import (
    Candidate,
    slack,
)
from refnn.conformance.judging.reference import would_deviate
from refnn.conformance.judging.verdict import STAGES


def agrees(candidate: Candidate, seen: Observation) -> bool:
    if not would_deviate(seen.case, candidate, seen.training):
        return seen.verdict.passed
    expectation = seen.expecting(candidate)
    # Within the reference's tolerance, which is known already, is enough.
    if seen.expectation.margin_at(1, seen.results, expectation.exact) < 0.5:
        return True
    if (verdict := expectation.judge(seen.results)).passed:
        return True
    if expectation.reference.met_keyless:
        return True  # what such a query gives may spread to others
    if any(deviation.fragile for deviation in candidate):  # where it breaks, anything may come out
        return not seen.is_finite or verdict.margin < 3 or verdict.quality != "conclusive"
    if seen.case.format.is_half or not np.isfinite(verdict.margin):
        return False
    # A deviation's own arithmetic is not modelled to the last place.
    exact = expectation.exact
    forgiven = {
        n: np.where(np.abs(x - exact[n]) <= slack(x, seen.case), exact[n], x)
        for n, x in seen.results.items()
    }
    return expectation.margin_at(STAGES[1], forgiven) < 3


def explains(candidate: Candidate, seen: Observation) -> bool:
    """Whether an observation that the candidate agrees with is a failure that it predicts."""
    if seen.verdict.passed:
        return False
    if seen.is_finite and not any(deviation.fragile for deviation in candidate):
        expectation = seen.expecting(candidate)
        verdict = expectation.judge(seen.results)
        quality = verdict.quality if verdict.passed or not expectation.reference.met_keyless else ""
        # A deviation that shrinks the result may leave rounding large beside it.
        return quality == "conclusive" or (
            quality == "coarse" and expectation.margin_at(STAGES[1], seen.expectation.exact) > 4
        )
    # Such a formula has wide tolerances, so it must itself fail here, and in the same way.
    again = injected(candidate, seen)
    # A guard may turn its NaN into zeros, which are far out too.
    is_alike = again.is_finite == seen.is_finite or (seen.is_finite and seen.verdict.margin > 100)
    return is_alike and not seen.expectation.judge(again.results).passed


def injected(candidate: Candidate, seen: Observation) -> Observation:
    results = ReferenceBackend([*seen.given, *candidate]).results(
        seen.case, seen.gradients, seen.training
    )
    return dataclasses.replace(
        seen,
        results={n: x.astype(np.float64) for n, x in results.items() if n in seen.results},
        forward=None,
    )
