"""Run a chain over a batch of masked sequences: past their padding, a few sequences at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refnn.kernels.attention import masks_in
from refnn.kernels.blocked_attention import SCORES_PER_BLOCK
from refnn.kernels.blocks import Block, Blocked, blocked_backward, blocked_forward, even_slices
from refnn.kernels.dropout import Drop
from refnn.kernels.padding import forward_past_padding
from refnn.kernels.steps import Tape
from refnn.kernels.threads import cores_for
from refnn.kernels.traceable import Array, Arrays, is_traced, replace

VALUES_PER_BLOCK = 2**15  # of x; the widest intermediate is several times that
FEWEST_TOKENS = 512  # below this, reading the weights again costs more than the cache saves


def sequences_forward(
    chain: Callable[[Tape, Arrays, Drop], Array],
    tape: Tape,
    arrays: Arrays,
    drop: Drop,
    threads: bool,
) -> tuple[Array, Any]:
    def forward(inputs: Arrays, number: int, keep: bool) -> tuple[Array, Any]:
        def attempt(cleaned: Arrays) -> tuple[Array, Tape]:
            own = tape.blank(keep)
            return chain(own, cleaned, drop.fork(number)), own

        y, own, swapped = forward_past_padding(attempt, inputs)
        return y, (own, swapped)

    x = arrays["x"]
    batch, length, width = x.shape
    per_block = max(FEWEST_TOKENS, VALUES_PER_BLOCK // width) // max(length, 1)
    parts = even_slices(batch, per_block)
    # Where attention is most of the work, its own blocks keep the cores busy.
    long = length >= max(FEWEST_TOKENS, 2 * width)
    tasks = threads * max(len(parts), long * length * length // SCORES_PER_BLOCK * 4)
    with cores_for(tasks):
        if len(parts) == 1:
            y, saved = forward(arrays, 0, tape.keep)
            return y, (None, saved, tasks)
        batched = ["x", *(name for name, mask in masks_in(arrays).items() if len(mask) > 1)]
        blocks = [Block(n, dict.fromkeys(batched, part), part) for n, part in enumerate(parts)]
        job = Blocked(forward, arrays, blocks)
        y, kept = blocked_forward(job, np.empty(x.shape, x.dtype), tape.keep)
        return y, (job, kept, tasks)


def sequences_backward(chain: Callable[[Tape, Array], Arrays], saved: Any, dy: Array) -> Arrays:
    def backward(saved: tuple[Tape, Array | None], dy: Array) -> Arrays:
        tape, swapped = saved
        grads = chain(tape, dy)
        return grads if swapped is None else grads | {"x": replace(grads["x"], swapped)}

    job, kept, tasks = saved
    with cores_for(0 if is_traced(dy) else tasks):
        return backward(kept, dy) if job is None else blocked_backward(job, kept, dy, backward)
