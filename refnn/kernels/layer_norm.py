"""Layer normalisation over the last axis, of size n.

forward     μ = mean(x)    σ² = mean((x − μ)²)    x̂ = (x − μ) / √(σ² + ε)    y = γ x̂ + β
backward    dγ = Σ_tokens dy x̂        dβ = Σ_tokens dy        g = γ dy
            dx = (g − mean(g) − x̂ mean(g x̂)) / √(σ² + ε)

The two means in dx are the paths from x through μ and through σ².
"""

import numpy as np

from refnn.execution.tracing import Array, row_dot, row_sum, token_sum, unit_of_extreme_rows
from refnn.kernels.steps import Step

Saved = tuple[Array, Array, Array | None, bool]


def _normalized(x: Array, eps: Array | float) -> tuple[Array, Array]:
    n = x.shape[-1]
    centered = x - row_sum(x) / n  # (..., n)
    # Centre first: mean(x²) − μ² cancels when |μ| is much larger than σ.
    std = np.sqrt(row_dot(centered, centered) / n + eps)  # (..., 1)
    return centered / std, std


def layer_norm_forward(
    x: Array, scale: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Saved]:
    normalized, std = _normalized(x, eps)
    if (unit := unit_of_extreme_rows(x, std, eps)) is not None:
        # The squares overflowed or underflowed. x̂ is the same in any unit, with ε in its square.
        normalized, std = _normalized(x / unit, eps / unit / unit)
        std = std * unit
    y = normalized * (1 if scale is None else scale)
    if bias is not None:
        y += bias
    return y, (normalized, std, scale, bias is not None)


def layer_norm_backward(saved: Saved, dy: Array) -> tuple[Array, Array | None, Array | None]:
    normalized, std, scale, has_bias = saved
    n = dy.shape[-1]
    dscale = None if scale is None else token_sum(dy * normalized)  # (n,)
    dbias = token_sum(dy) if has_bias else None  # (n,)
    g = dy if scale is None else dy * scale  # (..., n)
    dx = g - row_sum(g) / n
    dx -= normalized * (row_dot(g, normalized) / n)
    dx /= std
    return dx, dscale, dbias


LAYER_NORM = Step(layer_norm_forward, layer_norm_backward)
