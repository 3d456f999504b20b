"""The target `softmax`, and the deviations of any softmax."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refnn.conformance.calling.observation import Caller, Violation
from refnn.conformance.cases.axes import EDGES, LARGE, Size
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.plan import Group, Planner
from refnn.conformance.judging.reference import Setup
from refnn.conformance.judging.verdict import NO_VERDICT, Verdict
from refnn.conformance.targets.shared import deviation as tools
from refnn.conformance.targets.shared.deviation import (
    TILES,
    Law,
    backward_from,
    before,
    derived,
    plain,
    specimen,
    whole_tiles,
)
from refnn.conformance.targets.shared.one_step import OneStep, permuted_features, shifted_rows
from refnn.conformance.targets.shared.property import holds, some
from refnn.conformance.targets.shared.values import FAMILIES, Values, by_name, hiding
from refnn.core.arrays import Array
from refnn.execution.tracing import row_sum
from refnn.kernels.softmax import SOFTMAX
from refnn.kernels.steps import Steps


def masked(values: Values) -> None:
    """Some entries are −∞, and in some rows whole tiles are."""
    x = values.first
    hidden = hiding(x.shape, values.rng)
    np.put_along_axis(
        hidden, (values.rng.random(x.shape) - hidden).argmax(-1)[..., None], False, -1
    )
    x[hidden] = -np.inf


def sharp_logits(values: Values) -> None:
    """Up to and past where exp overflows."""
    values.first[...] *= values.pick(5, 20, 100)


def far_rows(values: Values) -> None:
    """Whole rows lie where exp overflows or underflows."""
    shifts = [-1000, -200, 200] if values.recipe.dtype == "float64" else [-200, -20, 200]
    values.first[...] += values.rng.choice(shifts, (*values.first.shape[:-1], 1))


def flat(values: Values) -> None:
    """Equal terms, whose sum stalls in a narrow accumulator."""
    values.first[...] *= values.pick(0, 0.1)


class SoftmaxTarget(OneStep):
    families = by_name(FAMILIES["plain"], masked, sharp_logits, far_rows, flat)
    telling = ("plain", "masked")

    def plan(self, planner: Planner) -> list[Group]:
        long = [planner.deal(list(self.families)[1:], features=n, rows=17) for n in (70, 300, 4133)]
        return [*super().plan(planner), long]

    def steps(self, case: Case) -> Steps:
        return {"softmax": SOFTMAX}


TARGET = SoftmaxTarget(
    "softmax",
    inputs={"x": "... features"},
    axes=[Size("features", others=(1, *EDGES, 260, *LARGE, 16411))],
)
holds(TARGET, "permuting the features permutes the output", some(12), "permutation")(
    permuted_features
)
holds(TARGET, "adding a constant to a row changes nothing", some(12), "shift")(shifted_rows)


@holds(TARGET, "a row of −∞ alone gives zeros", some(4), level="edge")
def blocked_rows(subject: Caller, case: Case) -> Verdict:
    if not subject.observe(case).verdict.passed:
        return NO_VERDICT
    if (y := subject.forward(case.but(x=np.full_like(case.x, -np.inf)))).any():
        name = "keyless_query_nan" if np.isnan(y).all() else ""
        raise Violation(
            "convention", "a row of −∞ alone does not give zeros", f"it gives {y.flat[0]}", name
        )
    return Verdict()


deviation = functools.partial(tools.deviation, "softmax", step="softmax")


def _peak(scores: Array) -> Array:
    return plain(scores).max(-1, keepdims=True, initial=-1e30)


def _divided(weights: Array, total: Array) -> Array:
    return weights / (total + (total == 0))


def _range_of(setup: Setup) -> tuple[float, float]:
    """Where exp neither underflows nor overflows."""
    return -700 if setup.case.dtype == "float64" else -80, math.log(setup.case.format.largest)


def _lost_where(setup: Setup, site: str, is_lost: Callable[[Array], Array]) -> None:
    before(setup, site, lambda s: s + np.where(is_lost(plain(s)), np.nan, 0).astype(s.dtype))


@deviation("a softmax that does not subtract the largest score, and overflows", fragile=True)
def no_max_subtraction(setup: Setup, site: str) -> None:
    lowest, highest = _range_of(setup)
    _lost_where(
        setup,
        site,
        lambda scores: (
            (_peak(scores) > highest - math.log(scores.shape[-1] or 1)) | (_peak(scores) < lowest)
        ),
    )


@deviation("a softmax whose running maximum starts at 0, and underflows", fragile=True)
def maximum_starts_at_zero(setup: Setup, site: str) -> None:
    _lost_where(setup, site, lambda s: (_peak(s) < _range_of(setup)[0]) & (_peak(s) > -1e30))


@deviation(
    "NaN where the first tile of {number} scores is all blocked", numbers=TILES[:6], fragile=True
)
def blocked_first_tile_nan(setup: Setup, site: str, tile: int) -> None:
    _lost_where(setup, site, lambda scores: (scores[..., :tile] == -np.inf).all(-1, keepdims=True))


@deviation("exp2 in the softmax, without the factor log₂ e")
def exp2_without_log2e(setup: Setup, site: str) -> None:
    before(setup, site, lambda scores: scores * math.log(2))


@deviation(
    "{number} added to the softmax's denominator, after the maximum is subtracted",
    fitted=(1e-3, 1e-6),
)
def denominator_shifted(setup: Setup, site: str, extra: float) -> None:
    def softmax(scores: Array) -> Array:
        weights = np.exp(scores - _peak(scores))
        return _divided(weights, row_sum(weights) + extra)

    setup.steps[site] = derived(softmax)


def _with_zero_scores(setup: Setup, site: str, count: Callable[[int], int]) -> None:
    def softmax(scores: Array) -> Array:
        extra = count(scores.shape[-1])
        peak = np.maximum(_peak(scores), 0) if extra else _peak(scores)
        weights = np.exp(scores - peak)
        return _divided(weights, row_sum(weights) + (extra * np.exp(-peak) if extra else 0))

    setup.steps[site] = derived(softmax)


@deviation("1 added to the softmax's denominator")
def softmax_plus_one(setup: Setup, site: str) -> None:
    _with_zero_scores(setup, site, lambda n: 1)


@deviation(
    "the last tile left unmasked: idle lanes up to a multiple of {number} count with score 0",
    numbers=(*TILES, Law("the next power of two", lambda case: 0)),
)
def idle_lanes_in_softmax(setup: Setup, site: str, tile: int) -> None:
    _with_zero_scores(setup, site, lambda n: -n % tile if tile else (1 << (n - 1).bit_length()) - n)


def _online(name: str, text: str, numerator: str, denominator: str) -> None:
    """Each sum takes its terms from the "final" maximum, the "running" one or the tile's "own"."""

    def edit(setup: Setup, site: str, tile: int) -> None:
        def softmax(scores: Array) -> Array:
            values, index = np.maximum(plain(scores), -1e30), np.arange(scores.shape[-1])
            own = np.maximum.reduceat(values, index[::tile], -1)
            peaks = {"own": own, "running": np.maximum.accumulate(own, -1)}
            terms = {n: np.exp(scores - peak[..., index // tile]) for n, peak in peaks.items()}
            terms["final"] = np.exp(scores - _peak(scores))
            return _divided(terms[numerator], row_sum(terms[denominator]))

        setup.steps[site] = derived(softmax)

    deviation(f"an online softmax over tiles of {{number}} that {text}", name, numbers=TILES)(edit)


_online("tiles_not_rescaled", "does not rescale earlier tiles", "running", "running")
_online("only_denominator_rescaled", "rescales only its denominator", "running", "final")
_online("only_numerator_rescaled", "does not rescale its denominator", "final", "running")
_online("tiles_use_own_maximum", "subtracts each tile's own maximum", "own", "own")
specimen(
    "online_softmax_not_rescaled",
    "an online softmax that does not rescale earlier tiles of 32 keys",
    "tiles_not_rescaled",
    32,
)


@deviation("each tile of {number} scores normalised on its own", numbers=TILES)
def tiles_normalized_apart(setup: Setup, site: str, tile: int) -> None:
    def softmax(scores: Array) -> Array:
        index = np.arange(scores.shape[-1])
        peaks = np.maximum.reduceat(np.maximum(plain(scores), -1e30), index[::tile], -1)
        weights = np.exp(scores - peaks[..., index // tile])
        members = (index[:, None] // tile == np.arange(peaks.shape[-1])).astype(scores.dtype)
        return _divided(weights, (weights @ members)[..., index // tile])

    setup.steps[site] = derived(softmax)


def _summing(name: str, text: str, stop: Callable[[int, int], int]) -> None:
    def edit(setup: Setup, site: str, tile: int) -> None:
        def softmax(scores: Array) -> Array:
            weights = np.exp(scores - _peak(scores))
            return _divided(weights, row_sum(weights[..., : stop(scores.shape[-1], tile)]))

        setup.steps[site] = derived(softmax)

    def edit_backward(setup: Setup, site: str, tile: int) -> None:
        def backward(right: Any, dp: Array, p: Array, scores: Array) -> Array:
            return p * (dp - row_sum((p * dp)[..., : stop(p.shape[-1], tile)]))

        backward_from(setup, site, backward)

    deviation(f"a softmax whose sum {text}", f"sum_{name}", numbers=TILES)(edit)
    deviation(
        f"a softmax gradient whose Σ p dp {text}",
        f"gradient_sum_{name}",
        numbers=TILES,
        shows_in="gradients",
    )(edit_backward)


_summing("stops_early", "stops after {number} terms", lambda n, tile: tile)
_summing("without_partial_tile", "leaves out the last, partial tile of {number}", whole_tiles)


@deviation("a softmax over the wrong axis")
def softmax_over_queries(setup: Setup, site: str) -> None:
    def softmax(s: Array) -> Array:
        return (
            SOFTMAX.forward(s.swapaxes(-1, -2))[0].swapaxes(-1, -2)
            if s.ndim > 1
            else SOFTMAX.forward(s)[0]
        )

    setup.steps[site] = derived(softmax)


def _gradient(name: str, text: str, formula: Callable[[Array, Array], Array]) -> None:
    def edit(setup: Setup, site: str) -> None:
        backward_from(setup, site, lambda right, dp, p, scores: formula(p, dp))

    deviation(text, name, shows_in="gradients")(edit)


_gradient(
    "attention_weights_detached",
    "the attention weights treated as constants, as by a fused step with no gradient",
    lambda p, dp: 0 * dp,
)
_gradient(
    "softmax_gradient_without_sum",
    "a softmax gradient of p dp, without the term − p Σ p dp",
    lambda p, dp: p * dp,
)
_gradient(
    "softmax_gradient_diagonal",
    "a softmax gradient of p (1 − p) dp: the Jacobian's diagonal alone",
    lambda p, dp: p * (1 - p) * dp,
)
_gradient(
    "softmax_gradient_unweighted_sum",
    "Σ dp in place of Σ p dp in the softmax's gradient",
    lambda p, dp: p * (dp - row_sum(dp)),
)
_gradient(
    "softmax_gradient_of_logarithm",
    "log-softmax's gradient, dp − p Σ dp, for the softmax",
    lambda p, dp: dp - p * row_sum(dp),
)
