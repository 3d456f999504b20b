"""Solutions to the exercises of notebook 1, in their order."""

import numpy as np


def silu_backward(x, dy):
    s = 1 / (1 + np.exp(-x))
    return dy * (s + x * s * (1 - s))


def gain_backward(x, a, dy):
    return (dy * x * np.exp(a)).sum(-1, keepdims=True)  # a sum over the broadcast axis


def gelu_tanh_backward(case, dy):
    x, c = case.x, np.sqrt(2 / np.pi)
    t = np.tanh(c * (x + 0.044715 * x**3))
    du = c * (1 + 3 * 0.044715 * x**2)
    return dy * ((1 + t) / 2 + x / 2 * (1 - t * t) * du)
