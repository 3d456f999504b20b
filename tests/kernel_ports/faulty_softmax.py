"""Softmax kernels with one bug each."""

import numpy as np

from tests.kernel_ports.common import read_with_unit_last_stride
from tests.kernel_ports.softmax import Exp2Softmax, OnlineSoftmax, PlainSoftmax


class MaxSeesZeroPadding(PlainSoftmax):
    """A row is padded to a power of two with 0, not -inf, for its maximum."""

    def row_max(self, x):
        width, top = x.shape[-1], super().row_max(x)
        return np.maximum(top, 0) if width & (width - 1) else top


class MaxOverFirstWarp(Exp2Softmax):
    """The maximum is not reduced across warps, so it covers the first 32 columns."""

    def row_max(self, x):
        return super().row_max(x[:, :32])

    def weights(self, x):
        with np.errstate(over="ignore", invalid="ignore"):
            return super().weights(x)


class LeadingInfTileGivesNan(OnlineSoftmax):
    """A row whose first tile is all -inf computes -inf - -inf."""

    def shift(self, top):
        return top

    def weights(self, x):
        with np.errstate(invalid="ignore"):
            return np.where(np.isneginf(x).all(-1, keepdims=True), 0, super().weights(x))


class BackwardDotOverOneBlock(OnlineSoftmax):
    """The backward pass sums y * dy over one block of 1,024 columns."""

    def row_dot(self, y, dy):
        return super().row_dot(y[:, :1024], dy[:, :1024])


class ColumnStrideIgnored(PlainSoftmax):
    """The last axis of x is assumed to have stride 1."""

    def load(self, case, name, array):
        return super().load(case, name, read_with_unit_last_stride(array) if name == "x" else array)
