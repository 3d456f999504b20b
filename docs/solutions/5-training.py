"""Solutions to the exercises of notebook 5, in their order."""

import numpy as np


def uniform_loss(classes):
    return np.log(classes)


def first_step(w, g, lr, weight_decay):
    return (1 - lr * weight_decay) * w - lr * np.sign(g)


def inverted(forces):
    return -forces  # the output is a 1- irrep


def soft_loss_backward(case, dy):
    shifted = case.z - case.z.max(-1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    dz = np.exp(log_p) * case.q.sum(-1, keepdims=True) - case.q  # p − q, if q adds up to 1
    return dy[:, None] * dz, -dy[:, None] * log_p
