"""The embedding: each index picks one row of a table W.

forward     y[t] = W[i[t]]
backward    dW[r] = Σ dy[t] over the tokens t with i[t] = r

Picking rows and adding them back are linear, and each is the other's transpose.
"""

from refnn.execution.tracing import Array, add_rows

Saved = tuple[Array, int]


def embedding_forward(weight: Array, indices: Array) -> tuple[Array, Saved]:
    return weight[indices], (indices, len(weight))  # (..., features)


def embedding_backward(saved: Saved, dy: Array) -> Array:
    indices, rows = saved
    return add_rows(dy, indices, rows)  # (rows, features)
