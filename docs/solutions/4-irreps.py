"""Solutions to the exercises of notebook 4, in their order."""

import numpy as np

from refnn import irreps


def half_turn():
    return np.diag([1, 1, -1, -1, 1])  # only xz and yz change sign


def average_d():
    return np.diag([1, 0, 0, 0, 0, 0, 0, 0, 0])


def overlap(c):
    return (3 * c * c - 1) / 2


def dense_backward(case, dy):
    dx, grads = np.zeros_like(case.x), {}
    for name, p, m in irreps.blocks(*irreps.layout_of(case.x.shape)):
        kernel = case.params[name + ".kernel"]
        x, g = case.x[..., p, m, :], dy[..., p, m, :]
        dx[..., p, m, :] = g @ kernel.T
        grads[name + ".kernel"] = x.reshape(-1, x.shape[-1]).T @ g.reshape(-1, g.shape[-1])
    if "0+.bias" in case.params:
        grads["0+.bias"] = dy[..., 0, 0, :].reshape(-1, dy.shape[-1]).sum(0)
    return dx, grads
