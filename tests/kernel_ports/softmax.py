"""Correct softmax kernels; a row that is all -inf gives zeros."""

import math

import numpy as np

from tests.kernel_ports.common import RowKernel, divide_or_zero, finite_or_zero, store, tiles


class PlainSoftmax(RowKernel):
    """Correct: subtracts the maximum of the whole row."""

    target = "softmax"
    exp = staticmethod(np.exp)

    def row_max(self, x):
        return x.max(-1, keepdims=True)

    def weights(self, x):
        w = self.exp(x - finite_or_zero(self.row_max(x)))
        return divide_or_zero(w, w.sum(-1, keepdims=True))

    def row_dot(self, y, dy):
        return (y * dy).sum(-1, keepdims=True)

    def softmax_forward(self, case):
        y = self.weights(self.rows(case, "x", case.x))
        return store(y.reshape(case.x.shape), case.dtype)

    def softmax_backward(self, case, dy):
        y, dy = self.weights(self.rows(case, "x", case.x)), self.rows(case, "dy", dy)
        return store((y * (dy - self.row_dot(y, dy))).reshape(case.x.shape), case.dtype)


class Exp2Softmax(PlainSoftmax):
    """Correct: takes exponentials in base 2."""

    def exp(self, x):
        return np.exp2(x * math.log2(math.e))


class OnlineSoftmax(PlainSoftmax):
    """Correct: finds the maximum and the sum in one tiled pass."""

    block = 128

    def shift(self, top):
        return finite_or_zero(top)

    def weights(self, x):
        top = np.full((len(x), 1), -np.inf, x.dtype)
        total = np.zeros_like(top)
        for cols in tiles(x.shape[-1], self.block):
            new_top = np.maximum(top, self.row_max(x[:, cols]))
            shift = self.shift(new_top)
            total = total * np.exp(top - shift) + np.exp(x[:, cols] - shift).sum(-1, keepdims=True)
            top = new_top
        return divide_or_zero(np.exp(x - finite_or_zero(top)), total)
