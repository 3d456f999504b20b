"""Softmax over the last axis.

forward     pⱼ  = exp(sⱼ − m) / Σₖ exp(sₖ − m)        m = maxₖ sₖ
backward    dsⱼ = pⱼ (dpⱼ − Σₖ pₖ dpₖ)

Subtracting m changes nothing but keeps exp from overflowing. A row of −∞ alone gives zeros.
"""

import numpy as np

from refnn.execution.tracing import Array, constant, row_dot, row_sum
from refnn.kernels.steps import Step


def softmax_forward(scores: Array) -> tuple[Array, Array]:
    # A finite start avoids −∞ − (−∞).
    peak = constant(scores).max(-1, keepdims=True, initial=np.finfo(scores.dtype).min)  # (..., 1)
    weights = np.exp(scores - peak)  # (..., keys)
    total = row_sum(weights)  # (..., 1): at least 1, or 0 for a row of −∞
    weights /= total + (total == 0)
    return weights, weights


def softmax_backward(weights: Array, dweights: Array) -> Array:
    dscores = dweights - row_dot(weights, dweights)
    dscores *= weights
    return dscores


SOFTMAX = Step(softmax_forward, softmax_backward)
