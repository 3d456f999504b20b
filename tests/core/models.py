"""Modules as a user would write them."""

import autograd.numpy as anp
import numpy as np

import refnn
from refnn import initializers
from tests.layers.helpers import randomized


class Scale(refnn.Module):
    weight: np.ndarray = refnn.Parameter(lambda self, shape: shape[-1:], initializers.normal())

    def __call__(self, x):
        return x * self.weight


class Affine(refnn.Module):
    weight: refnn.Parameter
    bias: refnn.Parameter = None

    def __call__(self, x):
        return x * self.weight + (0 if self.bias is None else self.bias)


class Net(refnn.Module):
    first: refnn.Module
    blocks: tuple
    heads: dict
    power: int = 2

    def __call__(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(block(x))  # used twice, so its gradients add
        return anp.sin(self.heads["a"](x)) * self.heads["b"][0](x) ** self.power


BLANK = Net(
    refnn.Linear(4),
    [Scale(), refnn.TransformerEncoderLayer(2, 3, activation="gelu")],
    {"a": refnn.Linear(1), "b": (refnn.Linear(2), "a label")},
)
X = np.random.default_rng(0).normal(size=(2, 3, 5))
NET = randomized(BLANK.init(X, rng=0), np.random.default_rng(1))
