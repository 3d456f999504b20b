"""Scaled dot-product attention, for B sequences, H heads, T queries, S keys and head size d.

forward     s = q kᵀ / √d + masks        p = dropout(softmax(s))        o = p v
backward    dv = pᵀ do        dp = do vᵀ        dq = ds k / √d        dk = dsᵀ q / √d

`masks` is a dict of arrays that broadcast against (B, H, T, S), with −∞ where blocked.
An optional soft cap c turns the scores into c tanh(s / c), before the masks.
"""

import math

import numpy as np

from refnn.execution.tracing import Array, Arrays, summed_to
from refnn.kernels.dropout import DROPOUT, NO_DROP, Drop
from refnn.kernels.softmax import SOFTMAX
from refnn.kernels.steps import Step, Steps, Tape

LEARNED = "learned_"  # starts the name of a mask whose gradient is needed


def scores_forward(
    q: Array, k: Array, scale: float | None = None
) -> tuple[Array, tuple[Array, Array, float]]:
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    q = q * scale  # (B, H, T, d): smaller than the scores
    return q @ k.swapaxes(-1, -2), (q, k, scale)  # (B, H, T, S)


def scores_backward(saved: tuple[Array, Array, float], dscores: Array) -> tuple[Array, Array]:
    scaled_q, k, scale = saved
    dq = dscores @ k  # (B, H, T, d)
    dq *= scale
    dk = dscores.swapaxes(-1, -2) @ scaled_q  # (B, H, S, d)
    return dq, dk


def softcap_forward(scores: Array, cap: float) -> tuple[Array, Array]:
    squashed = np.tanh(scores / cap)
    return cap * squashed, squashed


def softcap_backward(squashed: Array, dscores: Array) -> Array:
    return dscores * (1 - squashed * squashed)


def mask_forward(scores: Array, masks: Arrays) -> tuple[Array, Arrays]:
    for mask in masks.values():
        scores = scores + mask
    return scores, masks


def mask_backward(masks: Arrays, dscores: Array) -> tuple[Array, Arrays]:
    """A learned mask's gradient sums ds over the axes that it was broadcast along."""
    learned = (name for name in masks if name.startswith(LEARNED))
    return dscores, {name: summed_to(dscores, masks[name].shape) for name in learned}


def mix_forward(weights: Array, v: Array) -> tuple[Array, tuple[Array, Array]]:
    return weights @ v, (weights, v)  # (B, H, T, d)


def mix_backward(saved: tuple[Array, Array], dout: Array) -> tuple[Array, Array]:
    weights, v = saved
    dweights = dout @ v.swapaxes(-1, -2)  # (B, H, T, S)
    dv = weights.swapaxes(-1, -2) @ dout  # (B, H, S, d)
    return dweights, dv


ATTENTION_STEPS = {
    "scores": Step(scores_forward, scores_backward),
    "mask": Step(mask_forward, mask_backward),
    "softmax": SOFTMAX,
    "attention_dropout": DROPOUT,
    "mix": Step(mix_forward, mix_backward),
}


def attention_forward(
    q: Array,
    k: Array,
    v: Array,
    masks: Arrays,
    drop: Drop = NO_DROP,
    steps: Steps = ATTENTION_STEPS,
) -> tuple[Array, Tape]:
    tape = Tape(steps)
    scores = tape.forward("scores", q, k)
    if "softcap" in steps:
        scores = tape.forward("softcap", scores)
    scores = tape.forward("mask", scores, masks)
    weights = tape.forward("softmax", scores)
    weights = tape.forward("attention_dropout", weights, drop)
    return tape.forward("mix", weights, v), tape


def attention_backward(tape: Tape, dout: Array) -> tuple[Array, Array, Array, Arrays]:
    dweights, dv = tape.backward("mix", dout)
    dweights = tape.backward("attention_dropout", dweights)
    dscores = tape.backward("softmax", dweights)
    dscores, dmasks = tape.backward("mask", dscores)
    if "softcap" in tape.steps:
        dscores = tape.backward("softcap", dscores)
    dq, dk = tape.backward("scores", dscores)
    return dq, dk, dv, dmasks


ATTENTION = Step(attention_forward, attention_backward)
