"""Run a chain over a batch of masked sequences: past their padding, a few sequences at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refnn.kernels.attention import masks_in
from refnn.kernels.blocks import Block, Blocked, blocked_backward, blocked_forward, even_slices
from refnn.kernels.dropout import Drop
from refnn.kernels.padding import forward_past_padding
from refnn.kernels.steps import Tape
from refnn.kernels.traceable import Array, Arrays, replace

VALUES_PER_BLOCK = 2**15  # of x; the widest intermediate is several times that
FEWEST_TOKENS = 512  # below this, reading the weights again costs more than the cache saves


def sequences_forward(
    chain: Callable[[Tape, Arrays, Drop], Array], tape: Tape, arrays: Arrays, drop: Drop
) -> tuple[Array, Any]:
    def forward(inputs: Arrays, number: int, keep: bool) -> tuple[Array, Any]:
        def attempt(cleaned: Arrays) -> tuple[Array, Tape]:
            own = tape.blank(keep)
            return chain(own, cleaned, drop.fork(number)), own

        y, own, swapped = forward_past_padding(attempt, inputs)
        return y, (own, swapped)

    x = arrays["x"]
    batch, length, width = x.shape
    sequences_per_block = max(FEWEST_TOKENS, VALUES_PER_BLOCK // width) // max(length, 1)
    if batch <= max(sequences_per_block, 1):
        y, saved = forward(arrays, 0, tape.keep)
        return y, (None, saved)
    batched = ["x", *(name for name, mask in masks_in(arrays).items() if len(mask) > 1)]
    blocks = [
        Block(number, dict.fromkeys(batched, sequences), sequences)
        for number, sequences in enumerate(even_slices(batch, sequences_per_block))
    ]
    job = Blocked(forward, arrays, blocks, tape.parallel)
    y, kept = blocked_forward(job, np.zeros(x.shape, x.dtype), tape.keep)
    return y, (job, kept)


def sequences_backward(chain: Callable[[Tape, Array], Arrays], saved: Any, dy: Array) -> Arrays:
    def backward(saved: tuple[Tape, Array | None], dy: Array) -> Arrays:
        tape, swapped = saved
        grads = chain(tape, dy)
        return grads if swapped is None else grads | {"x": replace(grads["x"], swapped)}

    job, kept = saved
    return backward(kept, dy) if job is None else blocked_backward(job, kept, dy, backward)
