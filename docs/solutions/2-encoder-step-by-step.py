"""Solutions to the exercises of notebook 2, in their order."""

import numpy as np


def causal_mask(length):
    return np.triu(np.full((length, length), -np.inf), 1)


def reweighted(p, mask):
    scaled = p * np.exp(mask)
    return scaled / scaled.sum(-1, keepdims=True)


def shuffled_output(y, order):
    return y[:, order]


def tiled_attention(case):
    peak, total, mixed = -np.inf, 0, 0
    for start in range(0, case.k.shape[2], 32):
        k, v = case.k[:, :, start : start + 32], case.v[:, :, start : start + 32]
        scores = case.config.scale * case.q @ k.swapaxes(-1, -2)
        new_peak = np.maximum(peak, scores.max(-1, keepdims=True))
        shrink = np.exp(peak - new_peak)  # both sums were taken against the old peak
        weights = np.exp(scores - new_peak)
        total = total * shrink + weights.sum(-1, keepdims=True)
        mixed = mixed * shrink + weights @ v
        peak = new_peak
    return mixed / total
