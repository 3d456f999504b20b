"""Activations: y = f(x) for each element, so dx = dy f'(x).

relu        f = max(x, 0)      f' = 1 where x > 0, else 0
gelu        f = x Φ(x)         f' = Φ(x) + x φ(x)
gelu_tanh   f = x s            f' = s + 2 x s (1 − s) u'
            where s = (1 + tanh u) / 2 and u = √(2/π) (x + 0.044715 x³)
"""

import math
from collections.abc import Callable

import numpy as np
from autograd import make_vjp

from refnn.kernels.steps import Step
from refnn.kernels.traceable import (
    Array,
    cast,
    constant,
    is_traced,
    normal_cdf,
    normal_pdf,
    positive_part,
)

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


ACTIVATIONS = {
    "relu": Step(relu_forward, relu_backward),
    "gelu": Step(gelu_forward, gelu_backward),
    "gelu_tanh": Step(gelu_tanh_forward, gelu_tanh_backward),
}


def activation_step(activation: str | Callable[[Array], Array]) -> Step:
    """The step for a name, or for a function, whose backward pass autograd then derives."""
    if isinstance(activation, str):
        return ACTIVATIONS[activation]

    def forward(x: Array) -> tuple[Array, Callable[[Array], Array]]:
        try:
            pullback, y = make_vjp(activation)(x)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"activation failed under autograd ({error}); write it with autograd.numpy"
            ) from error
        if np.shape(y) != x.shape:
            raise ValueError(f"activation returned shape {np.shape(y)}; expected {x.shape}")
        if (dtype := np.asarray(constant(y)).dtype).kind in "cO":  # as from plain np.where
            raise TypeError(f"activation returned {dtype}; expected floats, from autograd.numpy")
        if is_traced(y) and not is_traced(x):
            raise TypeError(
                "activation uses a value that autograd is differentiating; expected a function "
                "of its input alone. Build a layer with a learned activation from refnn's parts."
            )
        return cast(y, x.dtype) * 1, pullback  # a copy, as the pullback may hold y

    return Step(forward, lambda pullback, dy: cast(pullback(dy), dy.dtype))
