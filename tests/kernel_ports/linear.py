"""Correct linear layers."""

import numpy as np

from tests.kernel_ports.common import RowKernel, store, tiles


class PlainLinear(RowKernel):
    """Correct: one matrix product for each result."""

    target = "linear"

    def matmul(self, a, b):
        return a @ b

    def project(self, x, weight, bias):
        y = self.matmul(x, weight.T)
        return y if bias is None else y + bias

    def bias_gradient(self, case, dy):
        return dy.sum(0)

    def linear_forward(self, case):
        x = self.rows(case, "x", case.x)
        y = self.project(x, self.param(case, "weight"), self.param(case, "bias"))
        return store(y.reshape(*case.x.shape[:-1], y.shape[-1]), case.dtype)

    def linear_backward(self, case, dy):
        x, dy = self.rows(case, "x", case.x), self.rows(case, "dy", dy)
        dx = self.matmul(dy, self.param(case, "weight"))
        grads = {"weight": store(self.matmul(dy.T, x), case.dtype)}
        if "bias" in case.params:
            grads["bias"] = store(self.bias_gradient(case, dy), case.dtype)
        return store(dx.reshape(case.x.shape), case.dtype), grads


class TiledLinear(PlainLinear):
    """Correct: each product adds tiles of its inner axis to one accumulator."""

    block = 32

    def inner_tiles(self, size):
        return tiles(size, self.block)

    def matmul(self, a, b):
        out = np.zeros((a.shape[0], b.shape[1]), a.dtype)
        for inner in self.inner_tiles(a.shape[1]):
            out += a[:, inner] @ b[inner]
        return out


class SplitKLinear(TiledLinear):
    """Correct: a long inner axis is split, and the partial products are added at the end."""

    block = 64
    split = 512

    def matmul(self, a, b):
        tiled = super().matmul
        return sum(tiled(a[:, run], b[run]) for run in tiles(a.shape[1], self.split))
