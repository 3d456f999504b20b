"""The tensor product of irrep features, for each feature on its own.

forward     y[c] = Σ_ab W[c, b, a] x₁[a] x₂[b]        W[c, b, a] = C[a, b, c] w[path of a, b, c]
backward    dx₁[a] = Σ_bc W[c, b, a] x₂[b] dy[c]      dx₂[b] = Σ_ac W[c, b, a] x₁[a] dy[c]
            dW[c, b, a] = Σ_points dy[c] x₂[b] x₁[a]  dw[path] = Σ C dW over the path's terms

C holds the Clebsch–Gordan coefficients, and w is the kernel. The sum Σ y dy is linear in each of
x₁, x₂ and W, so each gradient is that sum with one factor left out. W is zero unless the parities
of a and b multiply to that of c, so the sums run over one such combination at a time.
"""

import math
from collections.abc import Sequence

import numpy as np

from refnn.execution.tracing import Array, accumulate, add_rows, as_rows, cast, einsum, put, zeros
from refnn.irreps.paths import Terms
from refnn.kernels.steps import Step

Saved = tuple[Array, Array, Array, Sequence[Terms], tuple[int, ...]]


def _by_feature(x: Array) -> Array:
    """(..., P, M, F) -> (F, P M, N), so that each feature is one matrix over the N points."""
    flat = x.reshape(math.prod(x.shape[:-3]), x.shape[-3] * x.shape[-2], x.shape[-1])
    return cast(flat.transpose((2, 1, 0)), x.dtype)


def _restored(x: Array, leading: tuple[int, ...], parities: int) -> Array:
    """(F, P M, N) -> (..., P, M, F)"""
    return x.transpose((2, 1, 0)).reshape(*leading, parities, x.shape[1] // parities, len(x))


def _weights(kernel: Array, terms: Terms) -> Array:
    """W, as (F, C B, A)."""
    features, (C, B, A) = kernel.shape[-1], terms.shape
    values = as_rows(kernel)[terms.paths].T * terms.coefficients  # (F, K)
    W = put(zeros((features, C * B * A), kernel), np.s_[:, terms.entries], values)
    return W.reshape(features, C * B, A)


def irrep_tensor_forward(
    x1: Array, x2: Array, kernel: Array, coupling: Sequence[Terms]
) -> tuple[Array, Saved]:
    leading, (parities, degrees, F) = x1.shape[:-3], kernel.shape[-3:]
    x1, x2, N = _by_feature(x1), _by_feature(x2), math.prod(leading)
    y = zeros((F, parities * degrees**2, N), x1)
    for terms in coupling:
        Wx1 = (_weights(kernel, terms) @ x1[:, terms.a]).reshape(F, *terms.shape[:2], N)
        y = accumulate(y, np.s_[:, terms.c], einsum("fcbn,fbn->fcn", Wx1, x2[:, terms.b]))
    return _restored(y, leading, parities), (x1, x2, kernel, coupling, leading)


def irrep_tensor_backward(saved: Saved, dy: Array) -> tuple[Array, Array, Array]:
    x1, x2, kernel, coupling, leading = saved
    dy, (F, _, N) = _by_feature(dy), x1.shape
    dx1, dx2, dkernel = zeros(x1.shape, dy), zeros(x2.shape, dy), zeros(kernel.shape, dy)
    for terms in coupling:
        W, (C, B, A) = _weights(kernel, terms), terms.shape
        first, second, dproduct = x1[:, terms.a], x2[:, terms.b], dy[:, terms.c]
        Wx1 = (W @ first).reshape(F, C, B, N)  # again, as it is far larger than the inputs
        dx2 = accumulate(dx2, np.s_[:, terms.b], einsum("fcbn,fcn->fbn", Wx1, dproduct))
        dWx1 = einsum("fcn,fbn->fcbn", dproduct, second).reshape(F, C * B, N)
        dx1 = accumulate(dx1, np.s_[:, terms.a], W.swapaxes(1, 2) @ dWx1)
        dW = (dWx1 @ first.swapaxes(1, 2)).reshape(F, C * B * A)
        by_term = (dW[:, terms.entries] * terms.coefficients).T  # (K, F)
        dkernel = dkernel + add_rows(by_term, terms.paths, kernel.size // F).reshape(kernel.shape)
    return (
        _restored(dx1, leading, kernel.shape[0]),
        _restored(dx2, leading, kernel.shape[2]),
        dkernel,
    )


TENSOR_STEPS = {"tensor": Step(irrep_tensor_forward, irrep_tensor_backward)}
