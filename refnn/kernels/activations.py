"""Activations: y = f(x) for each element, so dx = dy f'(x).

relu        f = max(x, 0)      f' = 1 where x > 0, else 0
gelu        f = x Φ(x)         f' = Φ(x) + x φ(x)
gelu_tanh   f = x s            f' = s + 2 x s (1 − s) u'
            where s = (1 + tanh u) / 2 and u = √(2/π) (x + 0.044715 x³)
silu        f = x s            f' = s + x s (1 − s)        where s = 1 / (1 + exp(−x))
"""

import math

import numpy as np

from refnn.execution.tracing import (
    Array,
    logistic,
    normal_cdf,
    normal_pdf,
    positive_part,
)
from refnn.kernels.steps import Step

_LINEAR_TERM = math.sqrt(2 / math.pi)
_CUBIC_TERM = 0.044715 * _LINEAR_TERM


def relu_forward(x: Array) -> tuple[Array, Array]:
    return positive_part(x), x > 0


def relu_backward(is_positive: Array, dy: Array) -> Array:
    return dy * is_positive


def gelu_forward(x: Array) -> tuple[Array, tuple[Array, Array]]:
    cdf = normal_cdf(x)
    return x * cdf, (x, cdf)


def gelu_backward(saved: tuple[Array, Array], dy: Array) -> Array:
    x, cdf = saved
    return dy * (cdf + x * normal_pdf(x))


def gelu_tanh_forward(x: Array) -> tuple[Array, tuple[Array, Array]]:
    s = 0.5 + 0.5 * np.tanh(x * (_LINEAR_TERM + _CUBIC_TERM * x * x))
    return x * s, (x, s)


def gelu_tanh_backward(saved: tuple[Array, Array], dy: Array) -> Array:
    x, s = saved
    w = 2 * s * (1 - s) * x  # 0 where x² would overflow, so multiply by it first
    return dy * (s + w * _LINEAR_TERM + w * x * x * (3 * _CUBIC_TERM))


def silu_forward(x: Array) -> tuple[Array, tuple[Array, Array]]:
    s = logistic(x)
    return x * s, (x, s)


def silu_backward(saved: tuple[Array, Array], dy: Array) -> Array:
    x, s = saved
    return dy * (s + s * (1 - s) * x)


ACTIVATIONS = {
    "relu": Step(relu_forward, relu_backward),
    "gelu": Step(gelu_forward, gelu_backward),
    "gelu_tanh": Step(gelu_tanh_forward, gelu_tanh_backward),
    "silu": Step(silu_forward, silu_backward),
}
