"""Deviations of attention."""

import math
from collections.abc import Callable

import numpy as np

from refnn.conformance.deviations.tools import after, before, derived, deviation
from refnn.conformance.reference import Setup
from refnn.core.arrays import Array
from refnn.execution.tracing import constant, row_sum


def _sizes(setup: Setup) -> tuple[int, int]:
    """The number of heads, and their size."""
    nhead = setup.case.config.nhead
    return nhead, setup.case.x.shape[-1] // nhead


def _scale_by(setup: Setup, scale: float) -> None:
    factor = scale * math.sqrt(_sizes(setup)[1])
    before(setup, "scores", lambda q: q * factor)


def _peak(scores: Array) -> Array:
    return np.asarray(constant(scores)).max(-1, keepdims=True, initial=-1e30)


def _normalized(weights: Array) -> Array:
    total = row_sum(weights)
    return weights / (total + (total == 0))


def _hide(setup: Setup, hidden: Callable[[Array, Array], Array]) -> None:
    positions = np.arange(setup.case.x.shape[1])
    mask = np.where(hidden(positions[:, None], positions), -np.inf, 0).astype(np.float32)
    after(setup, "mask", lambda scores: scores + mask)


@deviation("scores scaled by 1 / √d_model, not by the head size")
def scale_by_model_width(setup: Setup) -> None:
    _scale_by(setup, 1 / math.sqrt(setup.case.x.shape[-1]))


@deviation("scores not scaled")
def scale_omitted(setup: Setup) -> None:
    _scale_by(setup, 1)


@deviation("scores scaled by 1 / head size, with no root")
def scale_without_root(setup: Setup) -> None:
    _scale_by(setup, 1 / _sizes(setup)[1])


@deviation("queries and keys swapped")
def queries_and_keys_swapped(setup: Setup) -> None:
    after(setup, "scores", lambda scores: scores.swapaxes(-1, -2))


@deviation("heads split as (head size, head), not (head, head size)")
def heads_interleaved(setup: Setup) -> None:
    nhead, size = _sizes(setup)
    order = np.arange(3 * nhead * size).reshape(3, size, nhead).swapaxes(1, 2).ravel()
    after(setup, "in_proj", lambda qkv: qkv[..., order])
    before(setup, "out_proj", lambda merged: merged[..., np.argsort(order[: nhead * size])])


@deviation("the input projection read as (head, q k v), not (q k v, head)")
def qkv_packed_by_head(setup: Setup) -> None:
    nhead, size = _sizes(setup)
    order = np.arange(3 * nhead * size).reshape(nhead, 3, size).swapaxes(0, 1).ravel()
    after(setup, "in_proj", lambda qkv: qkv[..., order])


@deviation("heads split and merged by a plain reshape, with no transpose")
def heads_reshaped_without_transpose(setup: Setup) -> None:
    (batch, length, width), (nhead, size) = setup.case.x.shape, _sizes(setup)
    # For each position in (sequence, feature), where the plain reshape takes its value from.
    order = np.arange(length * width).reshape(nhead, length, size).swapaxes(0, 1).ravel()

    def split(qkv: Array) -> Array:
        thirds = qkv.reshape(-1, length, 3, width).swapaxes(1, 2).reshape(-1, 3, length * width)
        return thirds[..., order].reshape(-1, 3, length, width).swapaxes(1, 2).reshape(qkv.shape)

    def merge(out: Array) -> Array:
        return out.reshape(-1, length * width)[:, np.argsort(order)].reshape(out.shape)

    if batch * length:
        after(setup, "in_proj", split)
        before(setup, "out_proj", merge)


@deviation("a softmax that does not subtract the largest score, and overflows", fragile=True)
def no_max_subtraction(setup: Setup) -> None:
    def softmax(scores: Array) -> Array:
        peak = _peak(scores)
        lowest = -700 if setup.case.dtype == "float64" else -80
        lost = (peak > math.log(setup.case.format.largest)) | (peak < lowest)
        weights = np.exp(scores)
        return weights / row_sum(weights) * np.where(lost, np.nan, 1).astype(scores.dtype)

    setup.steps["softmax"] = derived(softmax)


@deviation("1 added to the softmax's denominator")
def softmax_plus_one(setup: Setup) -> None:
    def softmax(scores: Array) -> Array:
        peak = np.maximum(_peak(scores), 0)
        weights = np.exp(scores - peak)
        return weights / (row_sum(weights) + np.exp(-peak))

    setup.steps["softmax"] = derived(softmax)


@deviation("an online softmax that does not rescale earlier tiles of 32 keys")
def online_softmax_not_rescaled(setup: Setup) -> None:
    def softmax(scores: Array) -> Array:
        length = scores.shape[-1]
        running = np.maximum.accumulate(np.maximum(np.asarray(constant(scores)), -1e30), -1)
        tile_ends = np.minimum(np.arange(length) // 32 * 32 + 31, length - 1)
        return _normalized(np.exp(scores - running[..., tile_ends]))

    setup.steps["softmax"] = derived(softmax)


@deviation("only the first 64 keys attended to")
def keys_past_64_dropped(setup: Setup) -> None:
    _hide(setup, lambda query, key: key >= 64)


@deviation("only the first 128 keys attended to")
def keys_past_128_dropped(setup: Setup) -> None:
    _hide(setup, lambda query, key: key >= 128)


@deviation("the last, partial tile of 32 keys dropped")
def partial_tile_dropped(setup: Setup) -> None:
    whole = max(setup.case.x.shape[1] // 32 * 32, 32)
    _hide(setup, lambda query, key: key >= whole)


@deviation("a sequence length frozen at 16, as by an export: longer ones are cut into pieces")
def length_frozen(setup: Setup) -> None:
    _hide(setup, lambda query, key: query // 16 != key // 16)
