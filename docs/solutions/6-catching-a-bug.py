"""Solutions to the exercises of notebook 6, in their order."""

import numpy as np


def fixed_normalize(x, eps):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def revealing(x):
    return x / 1000  # σ² is now below ε


def unbiased_normalize(x, eps):
    centered = x - x.mean(-1, keepdims=True)
    variance = (centered**2).sum(-1, keepdims=True) / max(x.shape[-1] - 1, 1)
    return centered / np.sqrt(variance + eps)


def encoder_forward(case):
    w, config, (batch, length, width) = case.params, case.config, case.x.shape

    def linear(h, name):
        return h @ w[name + "weight"].T + w[name + "bias"]

    def attend(h):
        qkv = linear(h, "self_attn.in_proj_").reshape(batch, length, 3, config.nhead, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        scores = q @ k.swapaxes(-1, -2) / np.sqrt(width // config.nhead)
        if config.is_causal:
            scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
        if case.src_key_padding_mask is not None:
            scores = np.where(case.src_key_padding_mask[:, None, None], -np.inf, scores)
        p = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (p / p.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(h.shape)
        return linear(mixed, "self_attn.out_proj.")

    def feed_forward(h):
        return linear(np.maximum(linear(h, "linear1."), 0), "linear2.")

    def norm(h, name):
        return fixed_normalize(h, config.layer_norm_eps) * w[name + "weight"] + w[name + "bias"]

    x = case.x
    for block, name in ((attend, "norm1."), (feed_forward, "norm2.")):
        x = x + block(norm(x, name)) if config.norm_first else norm(x + block(x), name)
    return x
