"""Conventions where the specs are silent and libraries disagree."""

import functools

import numpy as np

from refnn.conformance.case import additive, causal_mask
from refnn.conformance.deviations import tools
from refnn.conformance.deviations.layer_norm import reform
from refnn.conformance.deviations.tools import after, change
from refnn.conformance.reference import Setup
from refnn.core.arrays import Array, Arrays
from refnn.execution.tracing import constant, replace
from refnn.kernels.attention import ATTENTION

deviation = functools.partial(tools.deviation, shows_in="edge")


def _keyless(scores: Array) -> Array:
    return (np.asarray(constant(scores)) == -np.inf).all(-1, keepdims=True)


@deviation("NaN for a query with no key, as a plain softmax gives")
def keyless_query_nan(setup: Setup) -> None:
    after(setup, "mask", lambda s: s + np.where(_keyless(s), np.nan, 0).astype(s.dtype))


@deviation("equal weights on all keys for a query with no key")
def keyless_query_uniform(setup: Setup) -> None:
    if setup.case.keyless().any():
        padding_leaks(setup)  # else the values of padded keys are zeros
        # Not the huge negative scores that libraries use, which the judge's noise would swamp.
        after(setup, "mask", lambda scores: replace(scores, _keyless(scores)[..., 0], 0))


@deviation("unmasked attention for a query with no key")
def keyless_query_unmasked(setup: Setup) -> None:
    blocked = setup.case.blocked()
    if blocked.all(-1).any():
        mask = (blocked & ~blocked.all(-1, keepdims=True)).reshape(-1, *blocked.shape[2:])
        change(setup, src_mask=mask, src_key_padding_mask=None, is_causal=False)


@deviation("padding hidden by zero weights alone, so that NaN or ∞ there spreads")
def padding_leaks(setup: Setup) -> None:
    case = setup.case
    if case.src_key_padding_mask is None or not case.x.size:
        return
    length, setup.steps["attention"] = case.x.shape[1], ATTENTION
    others = causal_mask(length) & case.config.is_causal if case.src_mask is None else case.src_mask
    mask = (
        case.per_head(additive(others, float))
        + additive(case.src_key_padding_mask, float)[:, None, None]
    )
    change(
        setup, src_mask=mask.reshape(-1, length, length), src_key_padding_mask=None, is_causal=False
    )


@deviation("zeros as the output at padded positions")
def padded_outputs_zeroed(setup: Setup) -> None:
    padded = setup.case.padded()[..., None]

    def zero(results: Arrays) -> None:
        if "y" in results:
            results["y"] = np.where(padded, 0, results["y"])

    setup.afterwards.append(zero)


@deviation("the layer norm's variance held in float16, where it overflows")
def variance_overflow(setup: Setup) -> None:
    def overflowing(variance: Array, n: int) -> Array:
        too_large = np.asarray(constant(variance)) > setup.case.format.largest
        return variance + np.where(too_large, np.inf, 0).astype(variance.dtype)

    reform(setup, variance=overflowing)
