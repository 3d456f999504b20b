"""Faulty layer norm, linear, softmax and activation kernels."""

import numpy as np

from tests.kernel_ports.activation import CUBIC, ROOT_2_OVER_PI, PlainActivation
from tests.kernel_ports.common import divide_or_zero, finite_or_zero
from tests.kernel_ports.layer_norm import PlainLayerNorm, TwoPassLayerNorm, WelfordLayerNorm
from tests.kernel_ports.linear import SplitKLinear, TiledLinear
from tests.kernel_ports.softmax import PlainSoftmax


class LayerNormEpsOutsideRoot(PlainLayerNorm):
    """eps is added to the standard deviation, not to the variance."""

    def rstd(self, case, variance):
        return 1 / (np.sqrt(variance) + float(case.config.eps))


class LayerNormMergeAssumesEqualCounts(WelfordLayerNorm):
    """Welford's merge counts a ragged last tile as a full one when it moves the mean."""

    def merge(self, a, b):
        count, _, m2 = super().merge(a, b)
        return count, a[1] + (b[1] - a[1]) * (self.block / (a[0] + self.block)), m2


class LayerNormBiasNeedsWeight(PlainLayerNorm):
    """The bias is added only where there is a weight."""

    def affine(self, y, weight, bias):
        return y if weight is None else super().affine(y, weight, bias)


class LayerNormGradMeansOverPaddedWidth(TwoPassLayerNorm):
    """The input gradient's two means divide by the width rounded up to a power of 2."""

    def input_gradient(self, dy, weight, unit, rstd):
        g = dy if weight is None else dy * weight
        padded = 1 << (dy.shape[-1] - 1).bit_length()
        sums = g.sum(-1, keepdims=True) + unit * (g * unit).sum(-1, keepdims=True)
        return rstd * (g - sums / padded)


class LinearBiasPerSplit(SplitKLinear):
    """Every split of the inner axis adds the bias."""

    split = 256

    def project(self, x, weight, bias):
        splits = -(-x.shape[1] // self.split)
        return super().project(x, weight, None if bias is None else bias * splits)


class LinearBiasGradClampsRows(TiledLinear):
    """Past one tile, the bias gradient clamps row indices, so the last row fills a ragged tile."""

    def bias_gradient(self, case, dy):
        if len(dy) <= self.block:
            return dy.sum(0)
        index = np.arange(len(dy) + -len(dy) % self.block)
        return dy[np.minimum(index, len(dy) - 1)].sum(0)


class SoftmaxMaxStartsAtZero(PlainSoftmax):
    """The running maximum starts at 0, so a very negative row underflows."""

    def row_max(self, x):
        return np.maximum(super().row_max(x), 0)


class SoftmaxPadsWithZero(PlainSoftmax):
    """Lanes up to the next power of 2 load 0 instead of -inf, and count in the sum."""

    def weights(self, x):
        width = x.shape[-1]
        x = np.pad(x, ((0, 0), (0, (1 << (width - 1).bit_length()) - width)))
        w = self.exp(x - finite_or_zero(self.row_max(x)))
        return divide_or_zero(w, w.sum(-1, keepdims=True))[:, :width]


class ActivationTanhOverflows(PlainActivation):
    """tanh is (exp(2x) - 1) / (exp(2x) + 1), which is NaN for large x."""

    def tanh(self, x):
        e = np.exp(2 * x)
        with np.errstate(invalid="ignore"):
            return (e - 1) / (e + 1)


class ActivationCubicSlopeLacksThree(PlainActivation):
    """The tanh GELU's slope lacks the factor 3 of the cubic term's derivative."""

    def gelu_tanh_slope(self, x):
        x = np.clip(x, -20, 20)
        t = self.tanh(ROOT_2_OVER_PI * (x + CUBIC * x * x * x))
        return 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * ROOT_2_OVER_PI * (1 + CUBIC * x * x)
