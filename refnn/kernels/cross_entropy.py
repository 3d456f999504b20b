"""Cross-entropy of logits z against labels c, averaged over N rows.

forward     loss = mean(log Σₖ exp(zₖ − m) − (z_c − m))        m = maxₖ zₖ
backward    dzₖ = dloss (pₖ − [k = c]) / N                     p = softmax(z)

The sum is at least 1, so its log is finite where log(p_c) would be −∞.
"""

import numpy as np

from refnn.execution.tracing import Array, as_rows, constant, row_sum

Saved = tuple[Array, Array]


def cross_entropy_forward(logits: Array, labels: Array) -> tuple[Array, Saved]:
    shifted = logits - constant(logits).max(-1, keepdims=True)  # (..., classes)
    weights = np.exp(shifted)
    total = row_sum(weights)  # (..., 1)
    picked = as_rows(shifted)[np.arange(labels.size), labels.ravel()]  # (N,)
    losses = np.log(total).reshape(-1) - picked  # (N,)
    return (losses / labels.size).sum(), (weights / total, labels)


def cross_entropy_backward(saved: Saved, dloss: Array) -> Array:
    probabilities, labels = saved
    is_label = labels[..., None] == np.arange(probabilities.shape[-1])  # (..., classes)
    return (probabilities - is_label) * (dloss / labels.size)
