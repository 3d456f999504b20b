"""Correct layer normalisation kernels."""

import numpy as np

from tests.kernel_ports.common import RowKernel, store, tiles


class PlainLayerNorm(RowKernel):
    """Correct: the mean, then the variance, of whole rows."""

    target = "layer_norm"

    def moments(self, x):
        mean = x.mean(-1, keepdims=True)
        return mean, np.square(x - mean).mean(-1, keepdims=True)

    def rstd(self, case, variance):
        return 1 / np.sqrt(variance + float(case.config.eps))

    def statistics(self, case, x):
        mean, variance = self.moments(x)
        return mean, self.rstd(case, variance)

    def saved_statistics(self, case, x):
        return self.statistics(case, x)

    def affine(self, y, weight, bias):
        y = y if weight is None else y * weight
        return y if bias is None else y + bias

    def sum_rows(self, x):
        return x.sum(0)

    def input_gradient(self, dy, weight, unit, rstd):
        g = dy if weight is None else dy * weight
        return rstd * (g - g.mean(-1, keepdims=True) - unit * (g * unit).mean(-1, keepdims=True))

    def layer_norm_forward(self, case):
        x = self.rows(case, "x", case.x)
        mean, rstd = self.statistics(case, x)
        y = self.affine((x - mean) * rstd, self.param(case, "weight"), self.param(case, "bias"))
        return store(y.reshape(case.x.shape), case.dtype)

    def layer_norm_backward(self, case, dy):
        x, dy = self.rows(case, "x", case.x), self.rows(case, "dy", dy)
        mean, rstd = self.saved_statistics(case, x)
        unit = (x - mean) * rstd
        dx = self.input_gradient(dy, self.param(case, "weight"), unit, rstd)
        terms = {"weight": dy * unit, "bias": dy}
        grads = {name: store(self.sum_rows(terms[name]), case.dtype) for name in case.params}
        return store(dx.reshape(case.x.shape), case.dtype), grads


class TwoPassLayerNorm(PlainLayerNorm):
    """Correct: two tiled passes over a row; parameter gradients are summed in two stages."""

    block = 128
    block_rows = 32

    def moments(self, x):
        width = x.shape[-1]
        parts = [x[:, cols] for cols in tiles(width, self.block)]
        mean = sum(part.sum(-1, keepdims=True) for part in parts) / width
        return mean, sum(self.squares(part, mean, width) for part in parts) / width

    def squares(self, part, mean, width):
        return np.square(part - mean).sum(-1, keepdims=True)

    def partial_sums(self, x):
        return np.add.reduceat(x, np.arange(0, len(x), self.block_rows))

    def sum_rows(self, x):
        return self.partial_sums(x).sum(0)


class WelfordLayerNorm(TwoPassLayerNorm):
    """Correct: one pass, which merges the moments of each tile into running ones."""

    block = 64

    def merge(self, a, b):
        (count_a, mean_a, m2_a), (count_b, mean_b, m2_b) = a, b
        count, gap = count_a + count_b, mean_b - mean_a
        m2 = m2_a + m2_b + gap * gap * (count_a * count_b / count)
        return count, mean_a + gap * (count_b / count), m2

    def moments(self, x):
        state = None
        for cols in tiles(x.shape[-1], self.block):
            part = x[:, cols]
            mean = part.mean(-1, keepdims=True)
            tile = part.shape[-1], mean, self.squares(part, mean, x.shape[-1])
            state = tile if state is None else self.merge(state, tile)
        count, mean, m2 = state
        return mean, m2 / count
