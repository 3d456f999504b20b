"""The irrep Dense: one kernel W for each degree l and parity p, shared by its 2l + 1 components.

forward     y[l, p] = x[l, p] W[l, p]            and + b where (l, p) = 0+
backward    dx[l, p] = dy[l, p] W[l, p]ᵀ         dW[l, p] = Σ_m x[l, p, m]ᵀ dy[l, p, m]
            db = Σ dy[0+]

A rotation mixes the components m of one block, and W mixes the features, so the two commute.
"""

import math
from collections.abc import Sequence

from refnn.execution.tracing import Array, Arrays, accumulate, empty, matmul, put, token_sum
from refnn.kernels.steps import Step

Layout = Sequence[tuple[str, int, slice]]  # each block's name, parity index and components
Saved = tuple[Array, Array, Layout, bool]
SCALARS = (0, 0)  # where 0+ lies on the parity and component axes


def _by_component(x: Array) -> Array:
    """(..., P, M, F) -> a view (P, M, N, F), so that each component is one (N, F) matrix."""
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]).transpose((1, 2, 0, 3))


def _restored(x: Array, leading: tuple[int, ...]) -> Array:
    """(P, M, N, F) -> (..., P, M, F)"""
    return x.transpose((2, 0, 1, 3)).reshape(*leading, *x.shape[:2], x.shape[3])


def irrep_dense_forward(x: Array, params: Arrays, layout: Layout) -> tuple[Array, Saved]:
    leading, x = x.shape[:-3], _by_component(x)  # (P, M, N, in)
    W = empty((*x.shape[:2], *params["0+.kernel"].shape), x)  # (P, M, in, out)
    for name, p, m in layout:
        W = put(W, (p, m), params[name + ".kernel"])  # for each component of the block
    y = matmul(x, W)  # x @ W: (P, M, N, out)
    if has_bias := "0+.bias" in params:
        y = accumulate(y, SCALARS, params["0+.bias"])
    return _restored(y, leading), (x, W, layout, has_bias)


def irrep_dense_backward(saved: Saved, dy: Array) -> Arrays:
    x, W, layout, has_bias = saved
    leading, dy = dy.shape[:-3], _by_component(dy)  # (P, M, N, out)
    dx = matmul(dy, W.swapaxes(2, 3))  # dy @ Wᵀ: (P, M, N, in)
    dW = x.swapaxes(2, 3) @ dy  # (P, M, in, out)
    grads = {name + ".kernel": dW[p, m].sum(0) for name, p, m in layout}
    if has_bias:
        grads["0+.bias"] = token_sum(dy[SCALARS])  # (out,)
    return {"x": _restored(dx, leading), **grads}


DENSE_STEPS = {"dense": Step(irrep_dense_forward, irrep_dense_backward)}
