"""Evaluate a kernel block by block, without restating it.

A block names the slice of each input that it reads and the slice of the output that it writes.
The backward pass mirrors that: each block's gradients add into the slices that it read.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refnn.kernels.threads import map_blocks
from refnn.kernels.traceable import Array, Arrays, Index, accumulate, put

# glibc gives large freed arrays back to the system, and faulting their pages in again takes up
# to a third of a backward pass. Once it has seen an array of this size freed, it keeps up to
# twice as much for reuse. The pages are never touched, so this costs nothing.
np.empty(31 * 2**20, np.uint8)


class Block(NamedTuple):
    number: int
    reads: dict[str, Index]  # an input that is not named here is read whole
    writes: Index


class Blocked(NamedTuple):
    """A kernel and the blocks to run it on."""

    forward: Callable[[Arrays, int, bool], tuple[Array, Any]]  # (inputs, block number, keep)
    arrays: Arrays
    blocks: Sequence[Block]

    def run(self, block: Block, keep: bool) -> tuple[Array, Any]:
        sliced = {name: self.arrays[name][index] for name, index in block.reads.items()}
        return self.forward(self.arrays | sliced, block.number, keep)


def even_slices(size: int, at_most: int) -> list[slice]:
    """Cut range(size) into slices of nearly equal length."""
    count = max(1, -(-size // max(1, at_most)))
    return [slice(size * n // count, size * (n + 1) // count) for n in range(count)]


def blocked_forward(job: Blocked, y: Array, keep: bool) -> tuple[Array, list[Any]]:
    """Fill `y`. Without `keep`, a backward pass runs each block's forward again."""

    def run(block: Block) -> tuple[Array, Any]:
        part, saved = job.run(block, keep)
        return part, saved if keep else None

    kept = []
    results = map_blocks(run, job.blocks)
    for block, (part, saved) in zip(job.blocks, results, strict=True):
        y = put(y, block.writes, part)
        kept.append(saved)
    return y, kept


def blocked_backward(
    job: Blocked, kept: list[Any], dy: Array, backward: Callable[[Any, Array], Arrays]
) -> Arrays:
    def run(block: Block) -> Arrays:
        saved = kept[block.number] or job.run(block, True)[1]
        return backward(saved, dy[block.writes])

    grads: Arrays = {}
    results = map_blocks(run, job.blocks)
    for block, parts in zip(job.blocks, results, strict=True):
        for name, part in parts.items():
            if part is None:
                continue
            if name in grads:
                grads[name] = accumulate(grads[name], block.reads.get(name, ...), part)
            elif name in block.reads:
                grads[name] = put(
                    np.zeros(job.arrays[name].shape, dy.dtype), block.reads[name], part
                )
            else:
                grads[name] = part
    return grads
