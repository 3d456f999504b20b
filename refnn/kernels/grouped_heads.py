"""Grouped attention: H query heads share G key heads, and head h uses key head h // (H / G).

forward     y[h] = x[h // (H / G)]
backward    dx[g] = Σ dy[h] over the heads h of group g
"""

import numpy as np

from refnn.execution.tracing import Array
from refnn.kernels.steps import Step


def share_heads_forward(x: Array, heads: int) -> tuple[Array, int]:
    group = heads // x.shape[1]
    return (x if group == 1 else x[:, np.arange(heads) // max(group, 1)]), x.shape[1]


def share_heads_backward(key_heads: int, dy: Array) -> Array:
    batch, heads, length, size = dy.shape
    if heads == key_heads:
        return dy
    return dy.reshape(batch, key_heads, heads // key_heads, length, size).sum(2)


SHARE_HEADS = Step(share_heads_forward, share_heads_backward)
