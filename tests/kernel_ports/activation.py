"""Correct activation kernels."""

import math

import numpy as np
from scipy.special import erf

from tests.kernel_ports.common import Kernel, store, tiles

CUBIC = 0.044715
ROOT_2_OVER_PI = math.sqrt(2 / math.pi)


class PlainActivation(Kernel):
    """Correct: each function and its slope from the formula, with GELU from erf."""

    target = "activation"

    def tanh(self, x):
        return np.tanh(x)

    def sigmoid(self, x):
        small = np.exp(-np.abs(x))
        return np.where(x >= 0, 1, small) / (1 + small)

    def relu(self, x):
        return np.maximum(x, 0)

    def relu_slope(self, x):
        return (x > 0).astype(x.dtype)

    def gelu(self, x):
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))

    def gelu_slope(self, x):
        density = np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return 0.5 * (1 + erf(x * math.sqrt(0.5))) + x * density

    def gelu_tanh(self, x):
        return 0.5 * x * (1 + self.tanh(ROOT_2_OVER_PI * (x + CUBIC * x * x * x)))

    def gelu_tanh_slope(self, x):
        x = np.clip(x, -20, 20)  # the slope is constant beyond, and the cube could overflow
        t = self.tanh(ROOT_2_OVER_PI * (x + CUBIC * x * x * x))
        return 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * ROOT_2_OVER_PI * (1 + 3 * CUBIC * x * x)

    def silu(self, x):
        return x * self.sigmoid(x)

    def silu_slope(self, x):
        return self.sigmoid(x) * (1 + x * self.sigmoid(-x))

    def launch(self, function, x):
        return function(x)

    def evaluate(self, case, name):
        with np.errstate(over="ignore"):
            return self.launch(getattr(self, name), self.load(case, "x", case.x))

    def activation_forward(self, case):
        return store(self.evaluate(case, case.config.activation), case.dtype)

    def activation_backward(self, case, dy):
        slope = self.evaluate(case, case.config.activation + "_slope")
        return store(self.load(case, "dy", dy) * slope, case.dtype)


class BlockedActivation(PlainActivation):
    """Correct: flat blocks of elements, with the tanh GELU written as a sigmoid."""

    block = 1024

    def gelu_tanh(self, x):
        return x * self.sigmoid(2 * ROOT_2_OVER_PI * (x + CUBIC * x * x * x))

    def blocks(self, size):
        return tiles(size, self.block)

    def launch(self, function, x):
        flat = x.reshape(-1)
        out = np.zeros_like(flat)
        for block in self.blocks(flat.size):
            out[block] = function(flat[block])
        return out.reshape(x.shape)
