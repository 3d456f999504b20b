"""Layer normalisation kernels with one bug each."""

import numpy as np

from tests.kernel_ports.common import read_as_contiguous
from tests.kernel_ports.layer_norm import PlainLayerNorm, TwoPassLayerNorm, WelfordLayerNorm


class VarianceFromRawSquares(PlainLayerNorm):
    """The variance is E[x^2] - E[x]^2, which cancels when the mean is large."""

    def moments(self, x):
        mean = x.mean(-1, keepdims=True)
        return mean, np.maximum((x * x).mean(-1, keepdims=True) - mean * mean, 0)


class EpsOutsideRoot(PlainLayerNorm):
    """eps is added to the standard deviation."""

    def rstd(self, case, variance):
        return 1 / (np.sqrt(variance) + float(case.config.eps))


class PaddedLanesInVariance(TwoPassLayerNorm):
    """In a row of several tiles, the last tile's empty lanes each add mean^2 to the variance."""

    def squares(self, part, mean, width):
        empty = self.block - part.shape[-1] if width > self.block else 0
        return super().squares(part, mean, width) + empty * mean * mean


class WelfordMergeAssumesEqualCounts(WelfordLayerNorm):
    """Merging takes the midpoint of two means, which is right only for equal counts."""

    def merge(self, a, b):
        count, _, m2 = super().merge(a, b)
        return count, (a[1] + b[1]) / 2, m2


class BiasNeedsWeight(TwoPassLayerNorm):
    """The bias is skipped when there is no weight."""

    def affine(self, y, weight, bias):
        return y if weight is None else super().affine(y, weight, bias)


class BackwardUsesDefaultEps(WelfordLayerNorm):
    """The backward pass recomputes rstd with an eps of 1e-5."""

    def saved_statistics(self, case, x):
        mean, variance = self.moments(x)
        return mean, 1 / np.sqrt(variance + 1e-5)


class WeightAppliedAfterProjection(TwoPassLayerNorm):
    """dx is multiplied by the weight at the end, instead of dy at the start."""

    def input_gradient(self, dy, weight, unit, rstd):
        dx = super().input_gradient(dy, None, unit, rstd)
        return dx if weight is None else dx * weight


class SecondStageReadsOneBlock(TwoPassLayerNorm):
    """Parameter gradients add only the first 64 partial sums, which cover 2,048 rows."""

    def sum_rows(self, x):
        return self.partial_sums(x)[:64].sum(0)


class BackwardIgnoresRowStride(TwoPassLayerNorm):
    """The backward pass reads dy as if it were C-ordered."""

    def load(self, case, name, array):
        return super().load(case, name, read_as_contiguous(array) if name == "dy" else array)
