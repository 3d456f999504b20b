"""Softmax over the last axis.

forward     pⱼ  = exp(sⱼ − m) / Σₖ exp(sₖ − m)        m = maxₖ sₖ
backward    dsⱼ = pⱼ (dpⱼ − Σₖ pₖ dpₖ)

Subtracting m changes nothing but keeps exp from overflowing or vanishing, so a row of moderate
scores does without it. A row of −∞ alone gives zeros.
"""

import numpy as np

from refnn.execution.tracing import Array, needed_shift, row_dot, row_sum
from refnn.kernels.steps import Step


def softmax_forward(scores: Array) -> tuple[Array, Array]:
    peak = needed_shift(scores)  # (..., 1): m, or None if no row needs it
    weights = np.exp(scores if peak is None else scores - peak)  # (..., keys)
    total = row_sum(weights)  # (..., 1): 0 for a row of −∞
    weights /= total + (total == 0)
    return weights, weights


def softmax_backward(weights: Array, dweights: Array) -> Array:
    dscores = dweights - row_dot(weights, dweights)
    dscores *= weights
    return dscores


SOFTMAX = Step(softmax_forward, softmax_backward)
