"""Deviations of attention's masks. They edit the additive masks, (batch, head, query, key)."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from refnn.conformance.judging.reference import Setup
from refnn.conformance.targets.attention.deviations import scale_of
from refnn.conformance.targets.shared import deviation as tools
from refnn.conformance.targets.shared.deviation import (
    after,
    plain,
    specimen,
    wrong_backward,
)
from refnn.core.arrays import Array, Arrays
from refnn.execution.extremes import BLOCKING
from refnn.execution.tracing import replace
from refnn.kernels.attention import LEARNED
from refnn.kernels.steps import Step

deviation = functools.partial(tools.deviation, "attention", step="mask")
SRC, PADDING, CAUSAL, WINDOW = "src_mask", "src_key_padding_mask", "causal_mask", "window_mask"
Shape = tuple[int, ...]


def _is_float(setup: Setup, name: str) -> bool:
    """Whether the case gave this mask as floats."""
    given = setup.case.inputs.get(name, setup.case.inputs.get("mask") if name == SRC else None)
    return given is not None and given.dtype.kind == "f"


def as_additive(hidden: Array) -> Array:
    return np.where(hidden, np.float32(-np.inf), np.float32(0))


def remask(setup: Setup, site: str, edit: Callable[[Arrays, Shape], Arrays]) -> None:
    """`edit` gets the masks and the scores' shape, and returns those to add."""
    step = setup.steps[site]

    def forward(scores: Array, masks: Arrays) -> tuple[Array, Any]:
        own = {name.removeprefix(LEARNED): mask for name, mask in masks.items()}
        return step.forward(scores, edit(own, scores.shape))[0], step.forward(scores, masks)[1]

    setup.steps[site] = Step(forward, step.backward)


def _editing(
    name: str,
    text: str,
    names: tuple[str, ...],
    is_float: bool | None,
    edit: Callable[[Array], Any],
    **traits: Any,
) -> None:
    """Edit those of the named masks that came as floats, as booleans, or (None) as either."""

    def apply(setup: Setup, site: str) -> None:
        chosen = [n for n in names if is_float in (None, _is_float(setup, n))]
        remask(
            setup, site, lambda masks, _: masks | {n: edit(masks[n]) for n in chosen if n in masks}
        )

    deviation(text, name, **traits)(apply)


def _transposed(mask: Array) -> Array:
    return mask.swapaxes(2, 3) if mask.shape[2] == mask.shape[3] else mask


def _head_major(mask: Array) -> Array:
    return mask.reshape(mask.shape[1], mask.shape[0], *mask.shape[2:]).swapaxes(0, 1)


BOTH = (SRC, PADDING)
_editing(
    "src_mask_inverted",
    "a boolean src_mask inverted: True means keep",
    (SRC,),
    False,
    lambda m: as_additive(m == 0),
)
_editing(
    "padding_mask_inverted",
    "a boolean padding mask inverted: True means keep",
    (PADDING,),
    False,
    lambda m: as_additive(m == 0),
)
_editing(
    "float_mask_cast_to_bool",
    "a float mask cast to boolean, so that every nonzero entry blocks",
    BOTH,
    True,
    lambda m: as_additive(m != 0),
)
_editing(
    "float_mask_bias_ignored",
    "a float mask's finite entries ignored",
    BOTH,
    True,
    lambda m: as_additive(m < -1e4),
)
_editing(
    "float_mask_negative_blocks",
    "a float mask read as blocking wherever it is negative",
    BOTH,
    True,
    lambda m: as_additive(m < 0),
)
_editing(
    "bool_mask_added",
    "a boolean src_mask added to the scores as 0 and 1",
    (SRC,),
    False,
    lambda m: (m != 0).astype(m.dtype),
)
_editing(
    "bool_padding_added",
    "a boolean padding mask added to the scores as 0 and 1",
    (PADDING,),
    False,
    lambda m: (m != 0).astype(m.dtype),
)
_editing("src_mask_ignored", "src_mask ignored", (SRC,), None, np.zeros_like, lacks=True)
_editing("src_mask_transposed", "src_mask transposed: (key, query)", (SRC,), None, _transposed)
_editing(
    "mask_head_major",
    "a 3-D mask indexed by h * batch + b, not b * nhead + h",
    (SRC,),
    None,
    _head_major,
)
_editing(
    "mask_of_first_head",
    "the first head's 3-D mask used for every head",
    (SRC,),
    None,
    lambda m: m[:, :1],
)
_editing(
    "mask_of_first_sequence",
    "the first sequence's src_mask used for every sequence",
    (SRC,),
    None,
    lambda m: m[:1],
)
_editing(
    "mask_of_first_query",
    "the first query's row of src_mask used for every query",
    (SRC,),
    None,
    lambda m: m[:, :, :1],
)
_editing("causal_ignored", "is_causal ignored", (CAUSAL,), None, np.zeros_like, lacks=True)
_editing(
    "padding_ignored",
    "the padding mask or key_lengths ignored",
    (PADDING,),
    None,
    np.zeros_like,
    lacks=True,
)
_editing(
    "padding_assumed_last",
    "padding reduced to a length, as if it always came last",
    (PADDING,),
    False,
    lambda m: np.sort(m)[..., ::-1],
)
_editing(
    "padding_of_first_sequence",
    "the first sequence's padding used for every sequence",
    (PADDING,),
    None,
    lambda m: m[:1],
)


@deviation("a float mask added before the scores are scaled")
def mask_added_before_scaling(setup: Setup, site: str) -> None:
    step, chosen = (
        setup.steps[tools.sibling(site, "scores")],
        [n for n in BOTH if _is_float(setup, n)],
    )
    scales = []

    def scores(q: Array, k: Array) -> tuple[Array, Any]:
        scales.append(scale_of(setup, q))
        return step.forward(q, k)

    setup.steps[tools.sibling(site, "scores")] = Step(scores, step.backward)
    remask(
        setup,
        site,
        lambda masks, _: masks | {n: masks[n] * scales[-1] for n in chosen if n in masks},
    )
    wrong_backward(
        setup, site, lambda ds, dmasks: (ds, {n: d * scales[-1] for n, d in dmasks.items()})
    )


def _losing(name: str, text: str, lost: str, beside: str) -> None:
    def edit(setup: Setup, site: str) -> None:
        remask(
            setup,
            site,
            lambda masks, _: {n: m for n, m in masks.items() if n != lost or beside not in masks},
        )

    deviation(text, name)(edit)


_losing(
    "causal_lost_with_padding", "the causal mask lost when there is a padding mask", CAUSAL, PADDING
)
_losing(
    "padding_lost_with_src_mask", "the padding mask lost when there is a src_mask", PADDING, SRC
)


def _with_sentinel(setup: Setup, site: str, combine: Callable[[Array, Array], Array]) -> None:
    """Let boolean masks block with `combine(scores, blocked)` in place of −∞."""
    step = setup.steps[site]

    def forward(scores: Array, masks: Arrays) -> tuple[Array, Any]:
        added = {n: m for n, m in masks.items() if _is_float(setup, n.removeprefix(LEARNED))}
        scores, saved = step.forward(scores, added)
        for name in sorted(masks.keys() - added.keys()):
            scores = combine(scores, masks[name] == -np.inf)
        return scores, saved

    setup.steps[site] = Step(forward, step.backward)


SENTINELS = (-1e3, -1e4, -3e4, -5e4, -65504.0, -1e2, -1e5, -30.0, -10.0, 0.0)


@deviation("{number} added to blocked scores, in place of −∞", numbers=SENTINELS)
def finite_sentinel_added(setup: Setup, site: str, sentinel: float) -> None:
    _with_sentinel(setup, site, lambda scores, blocked: scores + np.float32(sentinel) * blocked)


@deviation("blocked scores set to {number}, in place of −∞", numbers=SENTINELS)
def finite_sentinel_filled(setup: Setup, site: str, sentinel: float) -> None:
    _with_sentinel(setup, site, lambda scores, blocked: np.where(blocked, sentinel, scores))


specimen(
    "sentinel_added", "−10⁴ added to blocked scores, in place of −∞", "finite_sentinel_added", -1e4
)
specimen(
    "sentinel_filled", "blocked scores set to −10⁴, in place of −∞", "finite_sentinel_filled", -1e4
)


@deviation("blocked weights set to zero after the softmax, which has counted them")
def masked_after_softmax(setup: Setup, site: str) -> None:
    seen: list[Any] = [True]

    def visible(masks: Arrays, shape: Shape) -> Arrays:
        seen.append(sum(masks.values(), np.zeros(shape, np.float32)) > BLOCKING)
        return {name: np.where(mask > BLOCKING, mask, 0) for name, mask in masks.items()}

    remask(setup, site, visible)
    after(setup, tools.sibling(site, "softmax"), lambda weights: weights * seen[-1])


def _unsummed(name: str, text: str, reduced: Callable[[Array, int], Array]) -> None:
    def edit(setup: Setup, site: str) -> None:
        def shrunk(ds: Array, shape: Shape) -> Array:
            for axis in (axis for axis, size in enumerate(shape) if size == 1):
                ds = reduced(ds, axis)
            return ds

        wrong_backward(
            setup,
            site,
            lambda ds, dmasks: (ds, {n: shrunk(ds, d.shape) for n, d in dmasks.items()}),
        )

    deviation(
        f"a mask's gradient {text} its broadcast axes, not summed", name, shows_in="gradients"
    )(edit)


_unsummed(
    "mask_gradient_of_first", "taken from the first index of", lambda ds, axis: ds.take([0], axis)
)
_unsummed(
    "mask_gradient_of_last", "taken from the last index of", lambda ds, axis: ds.take([-1], axis)
)
_unsummed("mask_gradient_averaged", "averaged over", lambda ds, axis: ds.mean(axis, keepdims=True))

edge = functools.partial(deviation, shows_in="edge")


def _keyless(scores: Array) -> Array:
    return (plain(scores) == -np.inf).all(-1, keepdims=True)


@edge("NaN for a query with no key, as a plain softmax gives")
def keyless_query_nan(setup: Setup, site: str) -> None:
    after(setup, site, lambda s: s + np.where(_keyless(s), np.nan, 0).astype(s.dtype))


@edge("equal weights on all keys for a query with no key")
def keyless_query_uniform(setup: Setup, site: str) -> None:
    # Not the huge negative scores that libraries use, which the judge's noise would swamp.
    after(setup, site, lambda scores: replace(scores, _keyless(scores)[..., 0], 0))


@edge("unmasked attention for a query with no key")
def keyless_query_unmasked(setup: Setup, site: str) -> None:
    def unmasked(masks: Arrays, shape: Shape) -> Arrays:
        total = sum(masks.values(), np.zeros(shape, np.float32))
        return {SRC: np.where(_keyless(total), 0, total)}

    remask(setup, site, unmasked)
