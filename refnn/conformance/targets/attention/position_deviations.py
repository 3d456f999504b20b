"""Deviations in which keys a query sees: causal masks, windows, lengths and tiles."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from refnn.conformance.judging.reference import Setup
from refnn.conformance.targets.attention.mask_deviations import (
    CAUSAL,
    PADDING,
    WINDOW,
    Shape,
    as_additive,
    deviation,
    remask,
)
from refnn.conformance.targets.attention.target import TARGET
from refnn.conformance.targets.shared import deviation as tools
from refnn.conformance.targets.shared.deviation import (
    TILES,
    specimen,
    whole_tiles,
)
from refnn.core.arrays import Array, Arrays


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
        return masks | {replaced or "further": as_additive(~sees(grid, *number))}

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
