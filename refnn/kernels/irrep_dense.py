"""The irrep Dense: one kernel W for each degree l and parity p, shared by its 2l + 1 components.

forward     y[l, p] = x[l, p] W[l, p]            and + b where (l, p) = 0+
backward    dx[l, p] = dy[l, p] W[l, p]ᵀ         dW[l, p] = Σ_m x[l, p, m]ᵀ dy[l, p, m]
            db = Σ dy[0+]

A rotation mixes the components m of one block, and W mixes the features, so the two commute.
"""

import math
from collections.abc import Sequence

from refnn.execution.tracing import Array, Arrays, accumulate, empty, put, token_sum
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
    leading, features = x.shape[:-3], params["0+.kernel"].shape[1]
    y = _by_component(empty((*x.shape[:-1], features), x))  # (P, M, N, out)
    x = _by_component(x)  # (P, M, N, in)
    for name, p, m in layout:
        W = params[name + ".kernel"]
        y = put(y, (p, m), x[p, m] @ W)  # (2l + 1, N, out)
    if "0+.bias" in params:
        y = accumulate(y, SCALARS, params["0+.bias"])
    return _restored(y, leading), (x, params, layout)


def irrep_dense_backward(saved: Saved, dy: Array) -> Arrays:
    x, params, layout = saved
    leading = dy.shape[:-3]
    dx = _by_component(empty((*dy.shape[:-1], x.shape[-1]), dy))  # (P, M, N, in)
    dy = _by_component(dy)  # (P, M, N, out)
    grads = {}
    for name, p, m in layout:
        W = params[name + ".kernel"]
        dx = put(dx, (p, m), dy[p, m] @ W.T)
        grads[name + ".kernel"] = (x[p, m].swapaxes(1, 2) @ dy[p, m]).sum(0)  # (in, out)
    if "0+.bias" in params:
        grads["0+.bias"] = token_sum(dy[SCALARS])  # (out,)
    return {"x": _restored(dx, leading), **grads}


DENSE_STEPS = {"dense": Step(irrep_dense_forward, irrep_dense_backward)}
