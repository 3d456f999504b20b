"""Inverted dropout with rate p: each element is kept with probability 1 − p.

forward     y  = x keep / (1 − p)
backward    dx = dy keep / (1 − p)
"""

from typing import NamedTuple

import numpy as np

from refnn.execution.tracing import Array
from refnn.kernels.steps import Step


class Drop(NamedTuple):
    """A rate and a seed. With a seed in place of a generator, a step can run twice alike."""

    rate: float = 0.0
    seed: tuple[int, ...] = ()

    def fork(self, branch: int) -> "Drop":
        """The same rate, with random numbers independent of every other branch's."""
        # NumPy reads a seed as if padded with zeros, so 0 would not make a new stream.
        return Drop(self.rate, (*self.seed, branch + 1)) if self.rate else self


NO_DROP = Drop()
Saved = tuple[Array, float] | None


def dropout_forward(x: Array, drop: Drop) -> tuple[Array, Saved]:
    if drop.rate == 0:
        return x, None
    keep = np.random.default_rng(drop.seed).random(x.shape, np.float32) >= drop.rate
    scale = 1 / (1 - drop.rate) if drop.rate < 1 else 0.0
    y = x * keep
    y *= scale
    return y, (keep, scale)


def dropout_backward(saved: Saved, dy: Array) -> Array:
    if saved is None:
        return dy
    keep, scale = saved
    dx = dy * keep
    dx *= scale
    return dx


DROPOUT = Step(dropout_forward, dropout_backward)
