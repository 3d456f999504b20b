"""Activation kernels with one bug each."""

from typing import ClassVar

import numpy as np

from tests.kernel_ports.activation import BlockedActivation, PlainActivation


class ReluSlopeOneAtZero(PlainActivation):
    """ReLU's gradient passes where x is exactly 0."""

    def relu_slope(self, x):
        return (x >= 0).astype(x.dtype)


class GeluBackwardUsesTanhForm(PlainActivation):
    """The exact GELU is differentiated as the tanh one."""

    def gelu_slope(self, x):
        return self.gelu_tanh_slope(x)


class TanhFromExpOverflows(PlainActivation):
    """tanh is (e^2x - 1) / (e^2x + 1), which is inf / inf for large x."""

    def tanh(self, x):
        with np.errstate(invalid="ignore"):
            grown = np.exp(2 * x)
            return (grown - 1) / (grown + 1)


class SiluSlopeOverflows(PlainActivation):
    """SiLU's slope multiplies by e^-x, which gives inf * 0 for very negative x."""

    limits: ClassVar = {"activation": ["relu", "gelu", "gelu_tanh", "silu"]}

    def silu_slope(self, x):
        with np.errstate(invalid="ignore"):
            grown = np.exp(-x)
            gate = 1 / (1 + grown)
            return gate * (1 + x * (grown * gate))


class VectorTailSkipped(BlockedActivation):
    """Above one block, elements go four at a time and the remainder is not written."""

    def blocks(self, size):
        return super().blocks(size - size % 4 if size > self.block else size)
