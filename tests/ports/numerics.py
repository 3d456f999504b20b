"""Arithmetic shared by both layers: where values are rounded and how sums are taken."""

import numpy as np


def round_to(a, dtype):
    """Round to the named dtype, ties to even. bfloat16 values come back in a float32 array."""
    if dtype != "bfloat16":
        return np.asarray(a).astype(dtype)
    a = np.array(a, np.float32)
    bits = a.view(np.uint32)
    bits = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) & np.uint32(0xFFFF0000)
    return np.where(np.isnan(a), a, bits.view(np.float32))


def rows(a):
    """Flatten every axis but the last."""
    return a.reshape(-1, a.shape[-1])


class Numerics:
    """Holds the case in flight. Values live in float32, or in float64 for a float64 case.

    `store`, `inner` and `step` mark the three kinds of place where a kernel may round.
    """

    def prepare(self, case):
        self.case = case
        self.config = case.config
        self.work = np.float64 if case.dtype == "float64" else np.float32
        self.params = {name: self.load(value) for name, value in case.params.items()}
        self.saved = {}
        self.grads = {}

    def load(self, a):
        return np.array(a, self.work)

    def store(self, a):
        """A value that every implementation writes to memory."""
        return round_to(a, self.case.dtype).astype(self.work, copy=False)

    def inner(self, a):
        """A value passed between two kernels that could be fused."""
        return self.store(a)

    def step(self, a):
        """A value that stays in a register unless each operation is a kernel of its own."""
        return a

    def result(self, a):
        return round_to(a, self.case.dtype)

    def gradients(self, dx):
        return self.result(dx), {name: self.result(self.grads[name]) for name in self.params}

    def matmul(self, a, b):
        return a @ b

    def total(self, a, axis=-1):
        return a.sum(axis, keepdims=True)

    def mean(self, a):
        return self.total(a) / a.shape[-1]

    def column_sums(self, a):
        return self.total(rows(a), 0)[0]


def transpose(a):
    """Swap the last two axes."""
    return np.swapaxes(a, -1, -2)
