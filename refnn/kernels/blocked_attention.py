"""Attention a few queries at a time, so that memory grows with the length and not its square.

Queries do not depend on each other, so `attention_forward` runs unchanged on each block.
"""

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np

from refnn.kernels.attention import attention_backward, attention_forward, masks_in
from refnn.kernels.blocks import Block, Blocked, blocked_backward, blocked_forward, even_slices
from refnn.kernels.dropout import Drop
from refnn.kernels.steps import Step, Tape
from refnn.kernels.traceable import Array, Arrays, Index, constant

SCORES_PER_BLOCK = 2**18  # stays in cache
FEWEST_QUERIES = 32  # below this, matrix products are slow
LONGEST_KEPT = 512  # past this length, the backward pass recomputes the weights


def plan_blocks(arrays: Arrays) -> list[Block]:
    batch, nhead, length, _ = arrays["q"].shape
    queries_per_block = min(length, max(FEWEST_QUERIES, SCORES_PER_BLOCK // length))
    heads_per_block = SCORES_PER_BLOCK // (queries_per_block * length)
    masks = {name: constant(mask) for name, mask in masks_in(arrays).items()}
    spans: dict[str, slice] = {}
    blocks: list[Block] = []
    for queries in itertools.product(
        even_slices(batch, heads_per_block // nhead),
        even_slices(nhead, heads_per_block),
        even_slices(length, queries_per_block),
    ):
        rows = {name: _broadcast_index(mask, queries) for name, mask in masks.items()}
        if repr(rows) not in spans:  # heads and sequences often share their masks
            spans[repr(rows)] = _visible_keys([masks[name][rows[name]] for name in masks], length)
        keys = spans[repr(rows)]
        reads = {"q": queries, "k": (*queries[:2], keys), "v": (*queries[:2], keys)}
        reads |= {name: (*index, keys) for name, index in rows.items()}  # type: ignore[misc]
        blocks.append(Block(len(blocks), reads, queries))
    return blocks


def _broadcast_index(mask: Array, index: tuple[slice, ...]) -> Index:
    return tuple(
        part if size > 1 else slice(None) for part, size in zip(index, mask.shape[:3], strict=True)
    )


def _visible_keys(masks: list[Array], length: int) -> slice:
    """The keys from the first to the last that any query sees; under a causal mask, about half."""
    visible = np.ones(length, bool)
    for mask in masks:
        visible &= mask.max((0, 1, 2)) > -np.inf
    return slice(int(visible.argmax()), length - int(visible[::-1].argmax()))


def blocked_attention_forward(tape: Tape, arrays: Arrays, drop: Drop) -> tuple[Array, Any]:
    q = arrays["q"]
    batch, nhead, length, _ = q.shape
    if batch * nhead * length * length <= SCORES_PER_BLOCK:
        out, saved = attention_forward(tape, arrays, drop)
        return out, (None, saved)

    def forward(inputs: Arrays, number: int, keep: bool) -> tuple[Array, Any]:
        return attention_forward(tape.blank(keep), inputs, drop.fork(number))

    job = Blocked(forward, arrays, plan_blocks(arrays))
    out, kept = blocked_forward(
        job, np.empty(q.shape, q.dtype), tape.keep and length <= LONGEST_KEPT
    )
    return out, (job, kept)


def blocked_attention_backward(saved: Any, dout: Array, wanted: Collection[str]) -> Arrays:
    job, kept = saved
    if job is None:
        return attention_backward(kept, dout, wanted)
    return blocked_backward(job, kept, dout, lambda one, d: attention_backward(one, d, wanted))


BLOCKED_ATTENTION = Step(blocked_attention_forward, blocked_attention_backward)
