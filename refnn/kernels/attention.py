"""Scaled dot-product attention, for B sequences, H heads, T queries, S keys and head size d.

forward     s = q kᵀ / √d + masks        p = dropout(softmax(s))        o = p v
backward    dv = pᵀ do        dp = do vᵀ        dq = ds k / √d        dk = dsᵀ q / √d

Masks are additive here, −∞ where blocked, and broadcast against (B, H, T, S).
"""

import math
from collections.abc import Collection

from refnn.kernels.dropout import DROPOUT, Drop
from refnn.kernels.softmax import SOFTMAX
from refnn.kernels.steps import Step, Tape
from refnn.kernels.traceable import Array, Arrays, row_dot

MASKS = ("causal_mask", "src_mask", "src_key_padding_mask")


def masks_in(arrays: Arrays) -> Arrays:
    return {name: arrays[name] for name in MASKS if name in arrays}


def scores_forward(q: Array, k: Array) -> tuple[Array, tuple[Array, Array, float]]:
    scale = 1 / math.sqrt(q.shape[-1])
    q = q * scale  # (B, H, T, d): smaller than the scores
    return q @ k.swapaxes(-1, -2), (q, k, scale)  # (B, H, T, S)


def scores_backward(saved: tuple[Array, Array, float], dscores: Array) -> tuple[Array, Array]:
    scaled_q, k, scale = saved
    dq = dscores @ k  # (B, H, T, d)
    dq *= scale
    dk = dscores.swapaxes(-1, -2) @ scaled_q  # (B, H, S, d)
    return dq, dk


def mask_forward(scores: Array, masks: Arrays) -> tuple[Array, Arrays]:
    for mask in masks.values():
        scores = scores + mask
    return scores, masks


def mask_backward(masks: Arrays, dscores: Array, wanted: Collection[str]) -> tuple[Array, Arrays]:
    """A mask's gradient sums ds over the axes it was broadcast along. Few callers want it."""
    dmasks = {}
    for name in masks.keys() & wanted:
        axes = tuple(axis for axis, size in enumerate(masks[name].shape) if size == 1)
        dmasks[name] = dscores.sum(axes, keepdims=True)
    return dscores, dmasks


def mix_forward(weights: Array, v: Array) -> tuple[Array, tuple[Array, Array]]:
    return weights @ v, (weights, v)  # (B, H, T, d)


def mix_backward(saved: tuple[Array, Array], dout: Array) -> tuple[Array, Array]:
    weights, v = saved
    dweights = dout @ v.swapaxes(-1, -2)  # (B, H, T, S)
    dv = weights.swapaxes(-1, -2) @ dout  # (B, H, S, d)
    return dweights, dv


def attention_forward(tape: Tape, arrays: Arrays, drop: Drop) -> tuple[Array, tuple[Tape, Array]]:
    """`arrays` holds "q", "k", "v" and any masks."""
    scores = tape.forward("scores", arrays["q"], arrays["k"])
    scores = tape.forward("mask", scores, masks_in(arrays))
    weights = tape.forward("softmax", scores)
    weights = tape.forward("attention_dropout", weights, drop)
    out = tape.forward("mix", weights, arrays["v"])
    return out, (tape, out)


def attention_backward(saved: tuple[Tape, Array], dout: Array, wanted: Collection[str]) -> Arrays:
    tape, out = saved
    dweights, dv = tape.backward("mix", dout)
    dweights = tape.backward("attention_dropout", dweights)
    # Softmax needs Σₖ pₖ dpₖ = Σₖ pₖ (do · vₖ) = do · o: a sum over d in place of one over S.
    dscores = tape.backward("softmax", dweights, row_dot(dout, out))
    dscores, dmasks = tape.backward("mask", dscores, wanted)
    dq, dk = tape.backward("scores", dscores)
    return {"q": dq, "k": dk, "v": dv, **dmasks}


ATTENTION = Step(attention_forward, attention_backward)
ATTENTION_STEPS = {
    "scores": Step(scores_forward, scores_backward),
    "mask": Step(mask_forward, mask_backward),
    "softmax": SOFTMAX,
    "attention_dropout": DROPOUT,
    "mix": Step(mix_forward, mix_backward),
}
