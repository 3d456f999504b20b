"""The embedding: each index picks one row of a table W.

forward     y[t] = W[i[t]]
backward    dW[r] = Σ dy[t] over the tokens t with i[t] = r

Picking rows and adding them back are linear, and each is the other's transpose.
"""

import numpy as np
from autograd.extend import def_linear, defvjp, primitive

from refnn.kernels.traceable import Array, cast

Saved = tuple[Array, int]


def embedding_forward(weight: Array, indices: Array) -> tuple[Array, Saved]:
    return weight[indices], (indices, len(weight))  # (..., features)


def embedding_backward(saved: Saved, dy: Array) -> Array:
    indices, rows = saved
    return _add_rows(dy, indices, rows)  # (rows, features)


@primitive
def _add_rows(dy: Array, indices: Array, rows: int) -> Array:
    # In half precision, the sum for a frequent token would soon stop growing.
    working = np.promote_types(dy.dtype, np.float32)
    total = np.zeros((rows, dy.shape[-1]), working)
    np.add.at(total, indices, cast(dy, working))  # `+=` would count a repeated index once
    return cast(total, dy.dtype)


defvjp(_add_rows, lambda _, dy, indices, rows: lambda g: g[indices])
def_linear(_add_rows)
