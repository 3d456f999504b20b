"""Attention a few queries at a time, so that memory grows with the length and not its square.

Queries do not depend on each other, so the kernel runs unchanged on each block.
"""

import itertools
from functools import partial
from typing import Any

import numpy as np

from refnn.execution.blocks import Block, Blocked, blocked_backward, blocked_forward, even_slices
from refnn.execution.extremes import careful_attention, is_ordinary
from refnn.execution.tracing import Array, Arrays, Index, constant, empty
from refnn.kernels.attention import (
    ATTENTION,
    ATTENTION_STEPS,
    attention_backward,
    attention_forward,
)
from refnn.kernels.dropout import Drop
from refnn.kernels.steps import Step, Steps

SCORES_PER_BLOCK = 2**18  # stays in cache
FEWEST_QUERIES = 32  # below this, matrix products are slow
LONGEST_KEPT = 512  # past this many keys, the backward pass recomputes the weights
_UNMIXED = ATTENTION_STEPS["mix"]._replace(forward=lambda *inputs: (inputs[0], inputs))


def executed_attention(in_blocks: bool, keep: bool) -> Step:
    """The attention step, safe at the extremes. With `keep`, it prepares for a backward pass."""

    def forward(q: Array, k: Array, v: Array, masks: Arrays, drop: Drop, steps: Steps) -> Any:
        attend = attention_forward if is_ordinary(q, k, v) else careful_attention
        if not in_blocks or q[..., :1].size * k.shape[2] <= SCORES_PER_BLOCK:
            out, saved = attend(q, k, v, masks, drop, steps)
            return out, (None, saved)

        def run(steps: Steps, arrays: Arrays, number: int) -> tuple[Array, Any]:
            own = {name: arrays[name] for name in masks}
            return attend(arrays["q"], arrays["k"], arrays["v"], own, drop.fork(number), steps)

        arrays, blocks = {"q": q, "k": k, "v": v, **masks}, _plan(q.shape, k.shape[2], masks)
        job, out = (
            Blocked(partial(run, steps), arrays, blocks),
            empty((*q.shape[:3], v.shape[3]), q),
        )
        out, kept = blocked_forward(job, out, keep and k.shape[2] <= LONGEST_KEPT)
        if steps["mix"] is ATTENTION_STEPS["mix"]:  # a backward pass needs its inputs alone
            job = job._replace(forward=partial(run, {**steps, "mix": _UNMIXED}))
        return out, (job, kept)

    return Step(forward, _backward)


def _backward(saved: Any, dout: Array) -> Any:
    job, kept = saved
    if job is None:
        return ATTENTION.backward(kept, dout)

    def by_name(saved: Any, dout: Array) -> Arrays:
        dq, dk, dv, dmasks = attention_backward(saved, dout)
        return {"q": dq, "k": dk, "v": dv, **dmasks}

    grads = blocked_backward(job, kept, dout, by_name)
    return grads.pop("q"), grads.pop("k"), grads.pop("v"), grads


def _plan(shape: tuple[int, ...], key_count: int, masks: Arrays) -> list[Block]:
    batch, nhead, length, _ = shape
    queries_per_block = min(length, max(FEWEST_QUERIES, SCORES_PER_BLOCK // key_count))
    heads_per_block = SCORES_PER_BLOCK // (queries_per_block * key_count)
    masks = {name: constant(mask) for name, mask in masks.items()}
    spans: dict[str, slice] = {}
    blocks: list[Block] = []
    for queries in itertools.product(
        even_slices(batch, heads_per_block // nhead),
        even_slices(nhead, heads_per_block),
        even_slices(length, queries_per_block),
    ):
        rows = {name: _broadcast_index(mask, queries) for name, mask in masks.items()}
        if repr(rows) not in spans:  # heads and sequences often share their masks
            spans[repr(rows)] = _visible_keys([masks[n][rows[n]] for n in masks], key_count)
        keys = spans[repr(rows)]
        reads = {"q": queries, "k": (*queries[:2], keys), "v": (*queries[:2], keys)}
        reads |= {name: _broadcast_index(mask, (*queries, keys)) for name, mask in masks.items()}
        blocks.append(Block(len(blocks), reads, queries))
    return blocks


def _broadcast_index(mask: Array, index: tuple[slice, ...]) -> Index:
    return tuple(
        part if size > 1 else slice(None) for part, size in zip(index, mask.shape, strict=False)
    )


def _visible_keys(masks: list[Array], count: int) -> slice:
    """The keys from the first to the last that any query sees; under a causal mask, about half."""
    visible = np.ones(count, bool)
    for mask in masks:
        visible &= mask.max((0, 1, 2)) > -np.inf
    return slice(int(visible.argmax()), count - int(visible[::-1].argmax()))
