"""Deviations of attention's masks. They edit the additive masks, (batch, head, query, key)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from refnn.conformance.judging.reference import Setup
from refnn.conformance.targets.attention.deviations import scale_of
from refnn.conformance.targets.attention.target import TARGET
from refnn.conformance.targets.shared import deviation as tools
from refnn.conformance.targets.shared.deviation import (
    TILES,
    after,
    plain,
    specimen,
    whole_tiles,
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


def _additive(hidden: Array) -> Array:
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
    lambda m: _additive(m == 0),
)
_editing(
    "padding_mask_inverted",
    "a boolean padding mask inverted: True means keep",
    (PADDING,),
    False,
    lambda m: _additive(m == 0),
)
_editing(
    "float_mask_cast_to_bool",
    "a float mask cast to boolean, so that every nonzero entry blocks",
    BOTH,
    True,
    lambda m: _additive(m != 0),
)
_editing(
    "float_mask_bias_ignored",
    "a float mask's finite entries ignored",
    BOTH,
    True,
    lambda m: _additive(m < -1e4),
)
_editing(
    "float_mask_negative_blocks",
    "a float mask read as blocking wherever it is negative",
    BOTH,
    True,
    lambda m: _additive(m < 0),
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


class Grid(NamedTuple):
    """Indices that broadcast against the scores."""

    i: Array  # of the query
    p: Array  # its position among the keys
    j: Array  # of the key
    n: Array  # the number of keys that exist
    queries: int
    keys: int
    window: Any


def _replace(
    replaced: str | None, sees: Callable[..., Array], setup: Setup, site: str, *number: int
) -> None:
    """A mask, or one more if `replaced` is None, lets through just `sees(grid, number)`."""
    config, lengths = setup.case.config, setup.case.inputs.get("key_lengths")

    def masks_for(masks: Arrays, shape: Shape) -> Arrays:
        if (replaced and replaced not in masks) or (replaced == PADDING and lengths is None):
            return masks
        n = np.reshape(shape[3] if lengths is None else lengths, (-1, 1, 1, 1))
        i, j = np.arange(shape[2])[None, None, :, None], np.arange(shape[3])[None, None, None]
        p = i + n - shape[2] if getattr(config, "align", "") == "bottom_right" else i
        grid = Grid(i, p, j, n, shape[2], shape[3], getattr(config, "window", None))
        return masks | {replaced or "further": _additive(~sees(grid, *number))}

    remask(setup, site, masks_for)


def _seeing(
    name: str, text: str, replaced: str | None, sees: Callable[..., Array], **traits: Any
) -> None:
    deviation(text, name, **traits)(functools.partial(_replace, replaced, sees))


def _window(g: Grid, left: int, right: int, p: Array | None = None) -> Array:
    p = g.p if p is None else p
    return (p - left <= g.j) & (g.j <= p + right)


_seeing(
    "causal_sees_next",
    "a causal mask that lets each query see the next token",
    CAUSAL,
    lambda g: g.j <= g.p + 1,
)
_seeing(
    "causal_hides_self",
    "a causal mask that hides each query's own token",
    CAUSAL,
    lambda g: g.j < g.p,
)
_seeing(
    "causal_reversed",
    "a causal mask that hides the past, not the future",
    CAUSAL,
    lambda g: g.j >= g.p,
)
_seeing(
    "causal_from_top_left",
    "the causal mask aligned to the top left, but not the window",
    CAUSAL,
    lambda g: g.j <= g.i,
)
_seeing(
    "causal_offset_ignores_lengths",
    "the causal mask aligned to the last key, not to key_lengths",
    CAUSAL,
    lambda g: g.j <= np.where((g.p == g.i).all(), g.p, g.i + g.keys - g.queries),
)
_seeing(
    "causal_by_whole_tiles",
    "the causal mask applied by whole tiles of {number}, with the diagonal one unmasked",
    CAUSAL,
    lambda g, t: g.j // t <= g.p // t,
    numbers=TILES,
)
_seeing(
    "causal_query_index_local",
    "the query's index within its tile of {number} in the causal mask",
    CAUSAL,
    lambda g, t: g.j <= g.p - g.i + g.i % t,
    numbers=TILES,
)
_seeing(
    "causal_key_index_local",
    "the key's index within its tile of {number} in the causal mask",
    CAUSAL,
    lambda g, t: g.j % t <= g.p,
    numbers=TILES,
)
_seeing(
    "causal_indices_local",
    "indices within tiles of {number} in the causal mask",
    CAUSAL,
    lambda g, t: g.j % t <= g.p % t,
    numbers=TILES,
)
_seeing(
    "causal_loop_ignores_offset",
    "a loop over tiles of {number} keys that stops at the top-left diagonal",
    CAUSAL,
    lambda g, t: (g.j <= g.p) & (g.j // t <= g.i // t),
    numbers=TILES,
)
_seeing(
    "causal_window",
    "a causal mask that also hides keys more than {number} back",
    CAUSAL,
    lambda g, t: _window(g, t, 0),
    numbers=[t - d for t in TILES for d in (0, 1)],
)
_seeing(
    "window_left_off",
    "the window's left side off by {number}",
    WINDOW,
    lambda g, d: _window(g, g.window[0] + d, g.window[1]),
    numbers=(-1, 1),
)
_seeing(
    "window_right_off",
    "the window's right side off by {number}",
    WINDOW,
    lambda g, d: _window(g, g.window[0], g.window[1] + d),
    numbers=(-1, 1),
)
_seeing(
    "window_sides_off",
    "both sides of the window off by {number}",
    WINDOW,
    lambda g, d: _window(g, g.window[0] + d, g.window[1] + d),
    numbers=(-1, 1),
)
_seeing(
    "window_sides_swapped",
    "the window's left and right sides swapped",
    WINDOW,
    lambda g: _window(g, *g.window[::-1]),
)
_seeing(
    "window_right_ignored",
    "the window's right side ignored",
    WINDOW,
    lambda g: _window(g, g.window[0], 2**30),
)
_seeing(
    "window_symmetric",
    "the window's left side used for both",
    WINDOW,
    lambda g: _window(g, g.window[0], g.window[0]),
)
_seeing(
    "window_zero_unlimited",
    "a window's side of 0 taken as unlimited",
    WINDOW,
    lambda g: _window(g, g.window[0] or 2**30, g.window[1] or 2**30),
)
_seeing(
    "window_left_zero_unlimited",
    "a window's left side of 0 taken as unlimited",
    WINDOW,
    lambda g: _window(g, g.window[0] or 2**30, g.window[1]),
)
_seeing(
    "window_left_ignored",
    "the window's left side ignored",
    WINDOW,
    lambda g: _window(g, 2**30, g.window[1]),
)
_seeing(
    "window_start_rounded_down",
    "the window's start rounded down to a tile of {number} keys",
    WINDOW,
    lambda g, t: (g.j // t >= (g.p - g.window[0]) // t) & (g.j <= g.p + g.window[1]),
    numbers=TILES,
)


def _positioning(name: str, text: str, position: Callable[..., Array], **traits: Any) -> None:
    """The causal mask and the window both take a query to be at `position(grid, number)`."""

    def edit(setup: Setup, site: str, *number: int) -> None:
        if getattr(setup.case.config, "align", "") == "bottom_right":
            _replace(CAUSAL, lambda g, *n: g.j <= position(g, *n), setup, site, *number)
            _replace(
                WINDOW,
                lambda g, *n: _window(g, g.window[0], g.window[1], position(g, *n)),
                setup,
                site,
                *number,
            )

    deviation(text, name, **{"rank": 1} | traits)(edit)


_positioning(
    "offset_clamped", "the bottom-right offset clamped at 0", lambda g: np.maximum(g.p, g.i)
)
_positioning(
    "offset_reversed", "the bottom-right offset with the wrong sign", lambda g: 2 * g.i - g.p
)
_positioning(
    "offset_off", "the bottom-right offset off by {number}", lambda g, d: g.p + d, numbers=(1, -1)
)
_seeing(
    "window_from_top_left",
    "the window aligned to the top left, but not the causal mask",
    WINDOW,
    lambda g: _window(g, g.window[0], g.window[1], g.i),
)
_seeing(
    "lengths_off",
    "key_lengths off by {number}",
    PADDING,
    lambda g, d: g.j < g.n + d,
    numbers=(1, -1),
)
_seeing(
    "lengths_rounded_up",
    "key_lengths rounded up to a multiple of {number}",
    PADDING,
    lambda g, t: g.j // t * t < g.n,
    numbers=TILES,
)
_seeing(
    "keys_dropped",
    "only the first {number} keys attended to",
    None,
    lambda g, t: g.j < t,
    numbers=TILES,
)
_seeing(
    "partial_key_tile_dropped",
    "the last, partial tile of {number} keys dropped",
    None,
    lambda g, t: g.j < whole_tiles(g.keys, t),
    numbers=TILES,
)
_seeing(
    "only_last_key_tile",
    "only the last tile of {number} keys attended to",
    None,
    lambda g, t: g.j >= (g.keys - 1) // t * t,
    numbers=TILES,
)
_seeing(
    "keys_counted_as_queries",
    "a loop over keys that stops at the number of queries",
    None,
    lambda g: g.j < g.queries,
)
_seeing(
    "sequence_cut",
    "a sequence cut into pieces of {number} that do not see each other",
    None,
    lambda g, t: g.i // t == g.j // t,
    numbers=TILES,
)
specimen("keys_past_64_dropped", "only the first 64 keys attended to", "keys_dropped", 64)
specimen("keys_past_128_dropped", "only the first 128 keys attended to", "keys_dropped", 128)
specimen(
    "partial_tile_dropped",
    "the last, partial tile of 32 keys dropped",
    "partial_key_tile_dropped",
    32,
)
specimen(
    "length_frozen",
    "a sequence length frozen at 16, as by an export: longer ones are cut into pieces",
    "sequence_cut",
    16,
)


@tools.deviation("attention", "positions counted from the last key, not from key_lengths")
def offset_ignores_lengths(setup: Setup) -> None:
    if setup.case.config.align == "bottom_right" and setup.case.key_lengths is not None:
        others = TARGET.additive_masks(setup.case.but(mask=None, key_lengths=None))
        remask(setup, "mask", lambda masks, _: masks | others)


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
