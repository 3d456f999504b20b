"""Solutions to the exercises of notebook 3, in their order."""

import numpy as np


def softmax_sum(o, do):
    return (o * do).sum(-1)


def mask_gradient(ds):
    return ds.sum((0, 1))  # all sequences and heads share the mask


def key_bias_gradient(width):
    return np.zeros(width)  # it shifts a whole row of scores, which softmax ignores


def attention_backward(case, do):
    q, scale = case.q, case.config.scale
    batch, key_heads = case.k.shape[:2]
    group = q.shape[1] // key_heads
    k, v = np.repeat(case.k, group, axis=1), np.repeat(case.v, group, axis=1)
    s = scale * q @ k.swapaxes(-1, -2)
    p = np.exp(s - s.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)

    dp = do @ v.swapaxes(-1, -2)
    ds = p * (dp - (p * dp).sum(-1, keepdims=True))
    dk, dv = scale * ds.swapaxes(-1, -2) @ q, p.swapaxes(-1, -2) @ do
    dk, dv = (d.reshape(batch, key_heads, group, *d.shape[2:]).sum(2) for d in (dk, dv))
    return scale * ds @ k, dk, dv
