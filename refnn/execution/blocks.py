"""Evaluate a kernel block by block, without restating it.

A block names the slice of each input that it reads and the slice of the output that it writes.
The backward pass mirrors that: each block's gradients add into the slices that it read.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refnn.execution.threads import map_blocks
from refnn.execution.tracing import Array, Arrays, Index, accumulate, empty, put, zeros


class Block(NamedTuple):
    number: int
    reads: dict[str, Index]  # an input that is not named here is read whole
    writes: Index


class Blocked(NamedTuple):
    """A kernel and the blocks to run it on."""

    forward: Callable[[Arrays, int], tuple[Array, Any]]  # of the inputs and the block's number
    arrays: Arrays
    blocks: Sequence[Block]

    def run(self, block: Block) -> tuple[Array, Any]:
        sliced = {name: self.arrays[name][index] for name, index in block.reads.items()}
        return self.forward(self.arrays | sliced, block.number)


def even_slices(size: int, at_most: int) -> list[slice]:
    """Cut range(size) into slices of nearly equal length."""
    count = max(1, -(-size // max(1, at_most)))
    count += count % 2 == 1 and 1 < count < min(size, 9)  # an odd one out would leave a core idle
    return [slice(size * n // count, size * (n + 1) // count) for n in range(count)]


def batch_blocks(size: int, at_most: int, masks: Sequence[str] = ()) -> list[Block]:
    """Cut the output, "x" and these masks along their first axis; no blocks if one would do."""
    parts = even_slices(size, at_most) if size > max(at_most, 1) else []
    return [
        Block(n, {"x": part, **dict.fromkeys(masks, (part,))}, part) for n, part in enumerate(parts)
    ]


@functools.cache
def keep_freed_memory() -> None:
    """glibc gives large freed arrays back to the system, and faulting their pages in again takes up
    to a third of a backward pass. Once it has seen an array of this size freed, it keeps up to
    twice as much for reuse. The pages are never touched, so this costs nothing.
    """
    np.empty(31 * 2**20, np.uint8)


def blocked_forward(job: Blocked, y: Array, keep: bool) -> tuple[Array, list[Any]]:
    """Fill `y`. Without `keep`, a backward pass runs each block's forward again."""

    def run(block: Block) -> Any:
        nonlocal y  # a traced one is replaced, but then there are no threads
        part, saved = job.run(block)
        y = put(y, block.writes, part)
        return saved if keep else None

    kept = list(map_blocks(run, job.blocks))
    return y, kept


def blocked_backward(
    job: Blocked, kept: list[Any], dy: Array, backward: Callable[[Any, Array], Arrays]
) -> Arrays:
    # No two blocks share a slice of an input that is cut as the output is, so each writes its own.
    first = job.blocks[0]
    own = [name for name, index in first.reads.items() if index is first.writes]
    grads = {name: empty(job.arrays[name].shape, dy) for name in own}

    def run(block: Block) -> Arrays:
        parts = backward(kept[block.number] or job.run(block)[1], dy[block.writes])
        for name in own:
            grads[name] = put(grads[name], block.writes, parts.pop(name))
        return parts

    for block, parts in zip(job.blocks, map_blocks(run, job.blocks), strict=True):
        for name, part in parts.items():
            if part is not None:
                total = grads[name] if name in grads else zeros(job.arrays[name].shape, dy)
                grads[name] = accumulate(total, block.reads.get(name, ...), part)
    return grads
