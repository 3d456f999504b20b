"""Faults that carry state from call to call or write into the caller's arrays."""

import numpy as np

from .correct import Plain
from .encoder import IN_PROJ


class Caching(Plain):
    """A correct backend with a cache that outlives the call."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.cache = {}

    def cached(self, name, value):
        """The first value seen under this name with this shape and dtype."""
        return self.cache.setdefault((name, value.shape, self.case.dtype), value)


class StalePadding(Caching):
    """The converted padding mask is cached by shape."""

    def padding_bias(self):
        bias = super().padding_bias()
        return None if bias is None else self.cached("padding", bias)


class StalePackedWeight(Caching):
    """The repacked input projection is cached by shape and misses weight updates."""

    def linear(self, name, x):
        if name == IN_PROJ:
            self.params[name + "weight"] = self.cached(name, self.params[name + "weight"])
        return super().linear(name, x)


class NormGradNotCleared(Caching):
    """The buffer that accumulates a norm scale's gradient is zeroed only when allocated."""

    def norm_scale_grad(self, name, unit, dy):
        grad = super().norm_scale_grad(name, unit, dy)
        buffer = self.cached(name, np.zeros_like(grad))
        buffer += grad
        return buffer


class DenseStaleKernels(Caching):
    """Kernels are cached by name and shape and miss weight updates."""

    def kernel(self, block):
        return self.cached(block.name, super().kernel(block))


class ResidualOverwritesInput(Plain):
    """With norm_first, the first residual is added in place, into the caller's input."""

    def sublayer(self, norm, block, x):
        y = super().sublayer(norm, block, x)
        if self.config.norm_first and norm == "norm1":
            self.case.x[...] = y
        return y


class BackwardOverwritesCotangent(Plain):
    """The backward reuses the caller's dy as the buffer for dx."""

    def encoder_backward(self, case, dy):
        dx, grads = super().encoder_backward(case, dy)
        dy[...] = dx
        return dx, grads
