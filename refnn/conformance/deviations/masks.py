"""Deviations of the masks."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refnn.conformance.case import causal_mask
from refnn.conformance.deviations.tools import change, deviation
from refnn.conformance.reference import Setup
from refnn.core.arrays import Array, Arrays
from refnn.kernels.steps import Step

SRC, PADDING = "src_mask", "src_key_padding_mask"


def _edit(setup: Setup, names: tuple[str, ...], kind: str, edit: Callable[[Array], Any]) -> None:
    """Edit those of the named masks whose dtype is of `kind`: "b", "f" or "bf"."""
    for name, mask in setup.case.masks.items():
        if name in names and mask.dtype.kind in kind:
            change(setup, **{name: edit(mask)})


def _edit_3d(setup: Setup, edit: Callable[[Array], Array]) -> None:
    """Edit a 3-D mask, seen as (batch, head, query, key)."""
    case = setup.case
    if case.src_mask is not None and case.src_mask.ndim == 3:
        edited = np.broadcast_to(edit(per_head := case.per_head(case.src_mask)), per_head.shape)
        change(setup, src_mask=edited.reshape(case.src_mask.shape))


def _causal_as(setup: Setup, pattern: Callable[[Array], Array]) -> None:
    if setup.case.config.is_causal:
        change(setup, is_causal=False, src_mask=pattern(causal_mask(setup.case.x.shape[1])))


def _with_sentinel(setup: Setup, combine: Callable[[Array, Array], Array]) -> None:
    """Let boolean masks block with `combine(scores, blocked)` in place of −∞."""
    step = setup.steps["mask"]
    added = [name for name, mask in setup.case.masks.items() if mask.dtype != bool]

    def forward(scores: Array, masks: Arrays) -> tuple[Array, Any]:
        scores, saved = step.forward(scores, {n: m for n, m in masks.items() if n in added})
        for name in sorted(masks.keys() - added):
            scores = combine(scores, masks[name] == -np.inf)
        return scores, saved

    setup.steps["mask"] = Step(forward, step.backward)


@deviation("a boolean src_mask inverted: True means keep")
def src_mask_inverted(setup: Setup) -> None:
    _edit(setup, (SRC,), "b", np.invert)


@deviation("a boolean padding mask inverted: True means keep")
def padding_mask_inverted(setup: Setup) -> None:
    _edit(setup, (PADDING,), "b", np.invert)


@deviation("a float mask cast to boolean, so that every nonzero entry blocks")
def float_mask_cast_to_bool(setup: Setup) -> None:
    _edit(setup, (SRC, PADDING), "f", lambda mask: mask != 0)


@deviation("a float mask's finite entries ignored")
def float_mask_bias_ignored(setup: Setup) -> None:
    _edit(setup, (SRC, PADDING), "f", lambda mask: mask < -1e4)


@deviation("a boolean src_mask added to the scores as 0 and 1")
def bool_mask_added(setup: Setup) -> None:
    _edit(setup, (SRC,), "b", lambda mask: mask.astype(np.float32))


@deviation("a float mask added before the scores are scaled")
def mask_added_before_scaling(setup: Setup) -> None:
    root = math.sqrt(setup.case.x.shape[-1] // setup.case.config.nhead)
    _edit(setup, (SRC, PADDING), "f", lambda mask: mask.astype(np.float64) / root)


@deviation("−10⁴ added to blocked scores, in place of −∞")
def sentinel_added(setup: Setup) -> None:
    _with_sentinel(setup, lambda scores, blocked: scores - np.float32(1e4) * blocked)


@deviation("blocked scores set to −10⁴, in place of −∞")
def sentinel_filled(setup: Setup) -> None:
    _with_sentinel(setup, lambda scores, blocked: np.where(blocked, -1e4, scores))


@deviation("src_mask ignored")
def src_mask_ignored(setup: Setup) -> None:
    change(setup, src_mask=None)


@deviation("src_mask transposed: (key, query)")
def src_mask_transposed(setup: Setup) -> None:
    _edit(setup, (SRC,), "bf", lambda mask: mask.swapaxes(-1, -2))


@deviation("a 3-D mask indexed by h * batch + b, not b * nhead + h")
def mask_head_major(setup: Setup) -> None:
    _edit_3d(setup, lambda m: m.reshape(m.shape[1], m.shape[0], *m.shape[2:]).swapaxes(0, 1))


@deviation("the first head's 3-D mask used for every head")
def mask_of_first_head(setup: Setup) -> None:
    _edit_3d(setup, lambda mask: mask[:, :1])


@deviation("is_causal ignored")
def causal_ignored(setup: Setup) -> None:
    change(setup, is_causal=False)


@deviation("the causal mask lost when there is a padding mask")
def causal_lost_with_padding(setup: Setup) -> None:
    if setup.case.src_key_padding_mask is not None:
        causal_ignored(setup)


@deviation("a causal mask that lets each query see the next token")
def causal_sees_next(setup: Setup) -> None:
    _causal_as(setup, lambda mask: np.triu(mask, 2))


@deviation("a causal mask that hides each query's own token")
def causal_hides_self(setup: Setup) -> None:
    _causal_as(setup, lambda mask: ~mask.T)


@deviation("a causal mask that hides the past, not the future")
def causal_reversed(setup: Setup) -> None:
    _causal_as(setup, np.transpose)


@deviation("the padding mask ignored")
def padding_ignored(setup: Setup) -> None:
    change(setup, src_key_padding_mask=None)


@deviation("the padding mask lost when there is a src_mask")
def padding_lost_with_src_mask(setup: Setup) -> None:
    if setup.case.src_mask is not None:
        padding_ignored(setup)


@deviation("padding reduced to a length, as if it always came last")
def padding_assumed_last(setup: Setup) -> None:
    _edit(setup, (PADDING,), "b", np.sort)
