"""Faults in the formula of a forward step."""

import math

import numpy as np
from scipy.special import expit

from .correct import Plain
from .encoder import IN_PROJ

TANH_GAIN = math.sqrt(2 / math.pi)


def tanh_cdf(x):
    return 0.5 + 0.5 * np.tanh(TANH_GAIN * (x + 0.044715 * x**3))


def tanh_gelu_slope(x):
    cdf = tanh_cdf(x)
    return cdf + 2 * x * cdf * (1 - cdf) * TANH_GAIN * (1 + 3 * 0.044715 * x**2)


class ScaleByModelWidth(Plain):
    """Scores are divided by the root of the model's width, not the head's."""

    def scale(self):
        return 1 / math.sqrt(self.case.x.shape[-1])


class InterleavedHeads(Plain):
    """The feature axis is read as (head size, head) instead of (head, head size)."""

    def split_heads(self, a):
        batch, length, width = a.shape
        heads = self.config.nhead
        return a.reshape(batch, length, width // heads, heads).transpose(0, 3, 1, 2)

    def merge_heads(self, a):
        return a.transpose(0, 2, 3, 1).reshape(self.case.x.shape)


class QueryBiasSkipped(Plain):
    """The query bias is skipped along with the key bias, though only the latter cancels."""

    def linear_bias(self, name):
        bias = super().linear_bias(name).copy()
        if name == IN_PROJ:
            bias[: 2 * len(bias) // 3] = 0
        return bias


class SoftmaxWithoutShift(Plain):
    """The row maximum is not subtracted, so large scores overflow."""

    def row_max(self, scores):
        return 0


class ClampedScores(Plain):
    """Scores are clamped to [-50, 50] as a guard against overflow."""

    def scores(self, q, k):
        return np.clip(super().scores(q, k), -50, 50)


class WeakMaskFill(Plain):
    """A blocked score is lowered by 100, which a large score outweighs."""

    def additive(self, mask):
        return self.load(-100 * mask if mask.dtype == bool else mask)


class UnbiasedVariance(Plain):
    """The layer norm's variance divides by n - 1."""

    def moments(self, x):
        mean, variance = super().moments(x)
        return mean, variance * (x.shape[-1] / max(x.shape[-1] - 1, 1))


class EpsOutsideRoot(Plain):
    """The layer norm adds eps to the standard deviation instead of the variance."""

    def inverse_std(self, variance):
        return 1 / (np.sqrt(variance) + float(self.config.layer_norm_eps))


class FixedEps(Plain):
    """layer_norm_eps never reaches the kernel, which uses 1e-5."""

    def inverse_std(self, variance):
        return 1 / np.sqrt(variance + 1e-5)


class TanhGelu(Plain):
    """GELU is the tanh approximation."""

    def gelu(self, x):
        return x * tanh_cdf(x)

    def gelu_slope(self, x):
        return tanh_gelu_slope(x)


class SigmoidGelu(Plain):
    """GELU is the sigmoid approximation."""

    def gelu(self, x):
        return x * expit(1.702 * x)

    def gelu_slope(self, x):
        gate = expit(1.702 * x)
        return gate + 1.702 * x * gate * (1 - gate)


class DenseBiasOnAllDegrees(Plain):
    """The bias is broadcast over every degree, as in an ordinary dense layer."""

    def add_scalar_bias(self, y, bias):
        y[..., 0, :, :] += bias

    def scalar_bias_grad(self, dy):
        return self.column_sums(dy[..., 0, :, :])


class DenseDegreeOffByOne(Plain):
    """The first component of each degree above 0 gets the kernel of the degree below."""

    def block_product(self, block, x):
        y = super().block_product(block, x)
        if block.degree > 0:
            degree = block.degree - 1
            sign = self.sign(self.case.x.shape[-3], block.plane, degree)
            below = block._replace(degree=degree, sign=sign)
            y[..., :1, :] = super().block_product(below, x[..., :1, :])
        return y
