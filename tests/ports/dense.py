"""The irrep Dense layer, forward and backward, in small overridable steps."""

import math
from typing import NamedTuple

import numpy as np

from .numerics import Numerics, rows


class Block(NamedTuple):
    """One irrep: its degree, its parity sign, and its place on the parity axis."""

    degree: int
    sign: str
    plane: int

    @property
    def name(self):
        return f"{self.degree}{self.sign}"

    @property
    def where(self):
        return ..., self.plane, slice(self.degree**2, (self.degree + 1) ** 2), slice(None)


class Dense(Numerics):
    def dense_forward(self, case):
        self.prepare(case)
        x = self.load(case.x)
        y = np.zeros((*x.shape[:-1], self.config.features), self.work)
        for block in self.blocks(x):
            y[block.where] = self.block_product(block, x[block.where])
        if self.config.use_bias:
            y = self.step(y)
            self.add_scalar_bias(y, self.params["0+.bias"])
        return self.result(y)

    def dense_backward(self, case, dy):
        self.prepare(case)
        x, dy = self.load(case.x), self.load(dy)
        dx = np.zeros_like(x)
        self.grads = {name: np.zeros_like(value) for name, value in self.params.items()}
        for block in self.blocks(x):
            dx[block.where] = self.block_input_grad(block, dy[block.where])
            grad = self.kernel_grad(block, x[block.where], dy[block.where])
            self.grads[self.kernel_name(block)] += grad
        if self.config.use_bias:
            self.grads["0+.bias"] = self.scalar_bias_grad(dy)
        return self.gradients(dx)

    def blocks(self, x):
        planes, components = x.shape[-3:-1]
        return [
            Block(degree, self.sign(planes, plane, degree), plane)
            for plane in range(planes)
            for degree in range(math.isqrt(components))
        ]

    def sign(self, planes, plane, degree):
        return "+-"[plane if planes == 2 else degree % 2]

    def kernel_name(self, block):
        return block.name + ".kernel"

    def kernel(self, block):
        return self.params[self.kernel_name(block)]

    def block_product(self, block, x):
        return self.matmul(x, self.kernel(block))

    def block_input_grad(self, block, dy):
        return self.matmul(dy, self.kernel(block).T)

    def kernel_grad(self, block, x, dy):
        return self.matmul(rows(x).T, rows(dy))

    def add_scalar_bias(self, y, bias):
        y[..., 0, 0, :] += bias

    def scalar_bias_grad(self, dy):
        return self.column_sums(dy[..., 0, 0, :])
