"""Deviations of attention's scores, heads and backward pass."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refnn.conformance.judging.reference import Setup
from refnn.conformance.targets.shared import deviation as tools
from refnn.conformance.targets.shared.deviation import (
    after,
    before,
    change,
    derived,
    plain,
    sibling,
    wrong_backward,
)
from refnn.core.arrays import Array, Arrays
from refnn.execution.tracing import replace, row_dot
from refnn.kernels.attention import ATTENTION, attention_backward, attention_forward
from refnn.kernels.dropout import Drop
from refnn.kernels.steps import Step, Steps

deviation = functools.partial(tools.deviation, "attention", step="scores")
of_the_target = functools.partial(tools.deviation, "attention")


def scale_of(setup: Setup, q: Array) -> float:
    return getattr(setup.case.config, "scale", None) or q.shape[-1] ** -0.5


def _scaling(name: str, text: str, scale: Callable[[int, int], float], **traits: Any) -> None:
    """`scale` is a function of the number of heads and their size."""

    def edit(setup: Setup, site: str) -> None:
        before(setup, site, lambda q: q * (scale(q.shape[1], q.shape[3]) / scale_of(setup, q)))

    deviation(text, name, **traits)(edit)


_scaling(
    "scale_by_model_width",
    "scores scaled by 1 / √d_model, not by the head size",
    lambda h, d: (h * d) ** -0.5,
)
_scaling("scale_omitted", "scores not scaled", lambda h, d: 1)
_scaling("scale_without_root", "scores scaled by 1 / head size, with no root", lambda h, d: 1 / d)
_scaling("scale_ignored", "scale ignored, and 1 / √d used", lambda h, d: d**-0.5, lacks=True)
_scaling(
    "scale_of_padded_head",
    "scores scaled by the head size padded to a power of two",
    lambda h, d: (1 << (d - 1).bit_length()) ** -0.5,
)


@deviation("the scale applied twice")
def scale_applied_twice(setup: Setup, site: str) -> None:
    before(setup, site, lambda q: q * scale_of(setup, q))


@deviation("scores scaled by {number}, whatever the head size and options", fitted=(0.125, 1.0))
def scale_fixed(setup: Setup, site: str, scale: float) -> None:
    before(setup, site, lambda q: q * (scale / scale_of(setup, q)))


@deviation(
    "scores scaled by the head size padded to a multiple of {number}", numbers=(8, 16, 32, 64)
)
def scale_of_padded_tile(setup: Setup, site: str, tile: int) -> None:
    before(setup, site, lambda q: q * math.sqrt(q.shape[3] / (-(-q.shape[3] // tile) * tile)))


@deviation("queries and keys swapped")
def queries_and_keys_swapped(setup: Setup, site: str) -> None:
    after(setup, site, lambda s: s.swapaxes(-1, -2) if s.shape[-1] == s.shape[-2] else s)


@deviation("only the first {number} features of a head in its scores", numbers=tools.TILES)
def head_features_dropped(setup: Setup, site: str, tile: int) -> None:
    before(setup, site, lambda q: q * (np.arange(q.shape[-1]) < tile))


@deviation(
    "the last, partial tile of {number} features of a head left out of its scores",
    numbers=tools.TILES,
)
def head_tile_dropped(setup: Setup, site: str, tile: int) -> None:
    before(
        setup, site, lambda q: q * (np.arange(q.shape[-1]) < tools.whole_tiles(q.shape[-1], tile))
    )


@deviation("1 / √d missing from the gradients of queries and keys", shows_in="gradients")
def scale_missing_in_backward(setup: Setup, site: str) -> None:
    wrong_backward(setup, site, lambda dq, dk: (dq / scale_of(setup, dq), dk / scale_of(setup, dq)))


@deviation(
    "the gradient of the queries multiplied by {number}",
    shows_in="gradients",
    fitted=(0.5, 2.0),
    rank=3,
)
def query_gradient_scaled(setup: Setup, site: str, factor: float) -> None:
    wrong_backward(setup, site, lambda dq, dk: (dq * factor, dk))


@deviation(
    "the gradient of the keys multiplied by {number}",
    shows_in="gradients",
    fitted=(0.5, 2.0),
    rank=2,
)
def key_gradient_scaled(setup: Setup, site: str, factor: float) -> None:
    wrong_backward(setup, site, lambda dq, dk: (dq, dk * factor))


def _losing_terms(name: str, text: str, kept: Callable[[Array, int, int], Array]) -> None:
    """A fused backward pass loops over keys for dq, and over queries for dk and dv."""

    def counted(size: int, tile: int) -> Array:
        return kept(np.arange(size), size, tile)

    def over_keys(setup: Setup, site: str, tile: int) -> None:
        step = setup.steps[site]
        setup.steps[site] = Step(
            step.forward,
            lambda s, ds: (
                step.backward(s, ds * counted(ds.shape[3], tile))[0],
                step.backward(s, ds)[1],
            ),
        )

    def over_queries(setup: Setup, site: str, tile: int) -> None:
        for own in (site, sibling(site, "mix")):
            step = setup.steps[own]
            setup.steps[own] = Step(
                step.forward,
                lambda s, d, step=step: (
                    step.backward(s, d)[0],
                    step.backward(s, d * counted(d.shape[2], tile)[:, None])[1],
                ),
            )

    traits: dict[str, Any] = {"numbers": tools.TILES, "shows_in": "gradients"}
    deviation(f"dq summed over {text} keys", f"dq_from_{name}", **traits)(over_keys)
    deviation(f"dk and dv summed over {text} queries", f"dk_dv_from_{name}", **traits)(over_queries)


_losing_terms("last_tile", "only the last tile of {number}", lambda i, n, t: i >= (n - 1) // t * t)
_losing_terms("first_tile", "only the first {number}", lambda i, n, t: i < t)
_losing_terms(
    "whole_tiles", "only the whole tiles of {number}", lambda i, n, t: i < tools.whole_tiles(n, t)
)


def _sharing(name: str, text: str, key_head: Callable[[Array, int, int], Array]) -> None:
    """`key_head` is a function of a query head, the number of key heads and the size of a group."""

    def edit(setup: Setup, site: str) -> None:
        def share(x: Array, heads: int) -> Array:
            return x[:, key_head(np.arange(heads), x.shape[1], heads // x.shape[1]) % x.shape[1]]

        setup.steps[site] = derived(share)

    deviation(text, name, step=r"share_\w+")(edit)


_sharing(
    "groups_tiled",
    "grouped heads tiled, not repeated: head h uses key head h % G",
    lambda h, count, group: h % count,
)
_sharing(
    "groups_divided_by_key_heads",
    "head h using key head h // G, not h // (H / G)",
    lambda h, count, group: h // count if group > 1 else h,
)
_sharing(
    "groups_all_divided_by_key_heads",
    "head h using key head h // G, even without groups",
    lambda h, count, group: h // count,
)
_sharing(
    "groups_use_first_key_head",
    "every grouped head using the first key head",
    lambda h, count, group: h * (group == 1),
)


def _unsummed(name: str, text: str, chosen: Callable[[Array], Array]) -> None:
    def edit(setup: Setup, site: str) -> None:
        def backward(count: int, dy: Array) -> Array:
            return chosen(dy.reshape(len(dy), count, dy.shape[1] // count, *dy.shape[2:]))

        setup.steps[site] = Step(setup.steps[site].forward, backward)

    deviation(
        f"the gradients of grouped keys and values {text}",
        name,
        step=r"share_\w+",
        shows_in="gradients",
    )(edit)


_unsummed(
    "group_gradient_of_last_head",
    "taken from the group's last head, not summed",
    lambda dy: dy[:, :, -1],
)
_unsummed(
    "group_gradient_of_first_head",
    "taken from the group's first head, not summed",
    lambda dy: dy[:, :, 0],
)
for _count in (2, 4, 8):
    _unsummed(
        f"group_gradient_of_first_{_count}",
        f"summed over only the group's first {_count} heads",
        functools.partial(lambda count, dy: dy[:, :, :count].sum(2), _count),
    )
_unsummed("group_gradient_averaged", "averaged over the group, not summed", lambda dy: dy.mean(2))

on_the_cap = functools.partial(deviation, step="softcap")


@on_the_cap("softcap ignored", lacks=True)
def softcap_ignored(setup: Setup, site: str) -> None:
    setup.steps[site] = Step(lambda scores: (scores, None), lambda _, dscores: dscores)


@on_the_cap("softcap multiplied by {number}", fitted=(0.5, 2.0))
def softcap_scaled(setup: Setup, site: str, factor: float) -> None:
    before(setup, site, lambda scores: scores / factor)
    after(setup, site, lambda scores: scores * factor)


@on_the_cap("softcap applied before the scale")
def softcap_before_scale(setup: Setup, site: str) -> None:
    scale = setup.case.config.scale
    before(setup, site, lambda scores: scores / scale)
    after(setup, site, lambda scores: scores * scale)


@on_the_cap("tanh(s / softcap) not multiplied by softcap")
def softcap_not_multiplied(setup: Setup, site: str) -> None:
    after(setup, site, lambda scores: scores / setup.case.config.softcap)


@on_the_cap("softcap · tanh(s), without the division")
def softcap_not_divided(setup: Setup, site: str) -> None:
    before(setup, site, lambda scores: scores * setup.case.config.softcap)


@on_the_cap("scores clamped to ±softcap, with no tanh")
def softcap_as_clamp(setup: Setup, site: str) -> None:
    cap = setup.case.config.softcap
    setup.steps[site] = derived(
        lambda s: (
            replace(s, np.abs(plain(s)) > cap) + (np.abs(plain(s)) > cap) * np.sign(plain(s)) * cap
        )
    )


def _capping_masks(name: str, text: str, keeps_blocked: bool) -> None:
    def edit(setup: Setup, site: str) -> None:
        cap, mask = setup.steps[site], setup.steps["mask"]
        softcap_ignored(setup, site)

        def forward(scores: Array, masks: Arrays) -> tuple[Array, Any]:
            masked, saved = mask.forward(scores, masks)
            capped, kept = cap.forward(masked)
            return replace(capped, (plain(masked) == -np.inf) & keeps_blocked, -np.inf), (
                saved,
                kept,
            )

        setup.steps["mask"] = Step(
            forward, lambda s, ds: mask.backward(s[0], cap.backward(s[1], ds))
        )

    on_the_cap(text, name)(edit)


_capping_masks(
    "softcap_after_mask", "softcap applied after the masks, which unblocks every key", False
)
_capping_masks("softcap_after_bias", "softcap applied after a float mask is added", True)


@on_the_cap("the slope of softcap's tanh left out of the gradients", shows_in="gradients")
def softcap_gradient_missing(setup: Setup, site: str) -> None:
    setup.steps[site] = Step(setup.steps[site].forward, lambda _, dscores: dscores)


def _aligning(name: str, text: str, **options: Any) -> None:
    of_the_target(text, name, lacks=True)(lambda setup: change(setup, **options))


_aligning("always_top_left", "align ignored: positions count from the top left", align="top_left")
_aligning(
    "always_bottom_right",
    "align ignored: positions count from the bottom right",
    align="bottom_right",
)
_aligning("window_ignored", "window ignored", window=None)


@of_the_target("lse as a base-2 logarithm, not a natural one")
def lse_in_base_two(setup: Setup) -> None:
    def edit(results: Arrays) -> None:
        results.update({name: x / math.log(2) for name, x in results.items() if name == "lse"})

    setup.afterwards.append(edit)


@of_the_target("junk past key_lengths reaches the results, as 0 · NaN is NaN", shows_in="contract")
def junk_past_length_leaks(setup: Setup) -> None:
    setup.steps["attention"] = Step(*ATTENTION)  # without the guards of execution


@deviation(
    "that only where the backward pass recomputes the weights from the saved log-sum-exp",
    step="attention",
    shows_in="modifier",
)
def in_recomputation(setup: Setup, site: str) -> None:
    """It follows a deviation of the scores or masks, and confines it to a fused backward pass."""
    defaults = setup.case.target.steps(setup.case)
    right = {
        n: defaults[sibling(site, n)]
        for n in ("scores", "softcap", "mask")
        if sibling(site, n) in defaults
    }

    def forward(q: Array, k: Array, v: Array, masks: Arrays, drop: Drop, steps: Steps) -> Any:
        seen = {}

        def recording(scores: Array) -> tuple[Array, Any]:
            seen["peak"] = peak = plain(scores).max(-1, keepdims=True, initial=-1e30)
            seen["total"] = np.exp(scores - peak).sum(-1, keepdims=True)
            return steps["softmax"].forward(scores)

        out, _ = attention_forward(
            q, k, v, masks, drop, {**steps, **right, "softmax": Step(recording, lambda *_: None)}
        )
        return out, (seen, out, (q, k, v, masks, drop), steps)

    def backward(saved: Any, dout: Array) -> Any:
        seen, out, (q, k, v, masks, drop), steps = saved
        softmax = Step(
            lambda scores: (
                (np.exp(scores - seen["peak"]) / (seen["total"] + (seen["total"] == 0)),) * 2
            ),
            lambda p, dp: p * (dp - row_dot(dout, out)),
        )
        return attention_backward(
            attention_forward(q, k, v, masks, drop, {**steps, "softmax": softmax})[1], dout
        )

    setup.steps[site] = Step(forward, backward)
