"""The irrep Dense: one kernel W for each degree l and parity p, shared by its 2l + 1 components.

forward     y[l, p] = x[l, p] W[l, p]            and + b where (l, p) = 0+
backward    dx[l, p] = dy[l, p] W[l, p]ᵀ         dW[l, p] = Σ_m x[l, p, m]ᵀ dy[l, p, m]
            db = Σ dy[0+]

A rotation mixes the components m of one block, and W mixes the features, so the two commute.
"""

import math
from collections.abc import Sequence

from refnn.execution.tracing import Array, Arrays, accumulate, matmul_by_block, outer_sum, token_sum
from refnn.kernels.steps import Step

Layout = Sequence[tuple[str, int, slice]]  # each block's name, parity index and components
Saved = tuple[Array, Arrays, Layout]
SCALARS = (0, 0)  # where 0+ lies on the parity and component axes


def _by_component(x: Array) -> Array:
    """(..., P, M, F) -> a view (P, M, N, F), so that each component is one (N, F) matrix."""
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]).transpose((1, 2, 0, 3))


def _restored(x: Array, leading: tuple[int, ...]) -> Array:
    """(P, M, N, F) -> (..., P, M, F)"""
    return x.transpose((2, 0, 1, 3)).reshape(*leading, *x.shape[:2], x.shape[3])


def irrep_dense_forward(x: Array, params: Arrays, layout: Layout) -> tuple[Array, Saved]:
    leading, x = x.shape[:-3], _by_component(x)  # (P, M, N, in)
    W = [((p, m), params[name + ".kernel"]) for name, p, m in layout]  # each (in, out)
    y = matmul_by_block(x, W)  # x @ W: (P, M, N, out)
    if "0+.bias" in params:
        y = accumulate(y, SCALARS, params["0+.bias"])
    return _restored(y, leading), (x, params, layout)


def irrep_dense_backward(saved: Saved, dy: Array) -> Arrays:
    x, params, layout = saved
    leading, dy = dy.shape[:-3], _by_component(dy)  # (P, M, N, out)
    transposed = [((p, m), params[name + ".kernel"].T) for name, p, m in layout]
    dx = matmul_by_block(dy, transposed)  # dy @ Wᵀ: (P, M, N, in)
    grads = {name + ".kernel": outer_sum(x[p, m], dy[p, m]) for name, p, m in layout}  # Σ xᵀ dy
    if "0+.bias" in params:
        grads["0+.bias"] = token_sum(dy[SCALARS])  # (out,)
    return {"x": _restored(dx, leading), **grads}


DENSE_STEPS = {"dense": Step(irrep_dense_forward, irrep_dense_backward)}
