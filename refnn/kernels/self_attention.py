"""Multi-head self-attention, for B sequences of T tokens of width D = H d.

forward     q, k, v = x W_inᵀ + b_in, cut into thirds, and each third into H heads
            y = concat(attention(q, k, v) of each head) W_outᵀ + b_out
backward    the same chain in reverse; cutting and joining are each other's gradient
"""

import numpy as np

from refnn.execution.tracing import Array, Arrays, empty, put
from refnn.kernels.attention import ATTENTION, ATTENTION_STEPS
from refnn.kernels.dropout import Drop
from refnn.kernels.linear import LINEAR
from refnn.kernels.steps import Tape

SELF_ATTENTION_STEPS = {
    "in_proj": LINEAR,
    "attention": ATTENTION,
    **ATTENTION_STEPS,
    "out_proj": LINEAR,
}


def split_heads(x: Array, head_size: int) -> Array:
    """(B, T, H d) -> (B, H, T, d)"""
    batch, length, width = x.shape
    return x.reshape(batch, length, width // head_size, head_size).swapaxes(1, 2)


def merge_heads(*groups: Array) -> Array:
    """n arrays of (B, H, T, d) -> (B, T, n H d)"""
    batch, heads, length, head_size = groups[0].shape
    merged = empty((batch, length, len(groups), heads, head_size), groups[0])
    for n, group in enumerate(groups):
        merged = put(merged, np.s_[:, :, n], group.swapaxes(1, 2))
    return merged.reshape(batch, length, len(groups) * heads * head_size)


def self_attention_forward(
    tape: Tape, x: Array, arrays: Arrays, nhead: int, drop: Drop, prefix: str = ""
) -> Array:
    """`arrays` holds any masks, and the parameters under names that start with `prefix`."""
    width = x.shape[-1]
    weight, bias = arrays[prefix + "in_proj_weight"], arrays.get(prefix + "in_proj_bias")
    qkv = tape.forward("in_proj", x, weight, bias)  # (B, T, 3 D)
    heads = split_heads(qkv, width // nhead)  # (B, 3 H, T, d)
    q, k, v = heads[:, :nhead], heads[:, nhead : 2 * nhead], heads[:, 2 * nhead :]
    masks = {name: mask for name, mask in arrays.items() if name.endswith("_mask")}
    out = tape.forward("attention", q, k, v, masks, drop, tape.steps)  # (B, H, T, d)
    weight, bias = arrays[prefix + "out_proj.weight"], arrays.get(prefix + "out_proj.bias")
    return tape.forward("out_proj", merge_heads(out), weight, bias)  # (B, T, D)


def self_attention_backward(
    tape: Tape, dy: Array, nhead: int, prefix: str = ""
) -> tuple[Array, Arrays]:
    """The gradient of x, and those of the parameters and of any learned masks."""
    grads: Arrays = {}
    dout, grads[prefix + "out_proj.weight"], grads[prefix + "out_proj.bias"] = tape.backward(
        "out_proj", dy
    )
    dq, dk, dv, dmasks = tape.backward("attention", split_heads(dout, dy.shape[-1] // nhead))
    dqkv = merge_heads(dq, dk, dv)  # (B, T, 3 D)
    dx, grads[prefix + "in_proj_weight"], grads[prefix + "in_proj_bias"] = tape.backward(
        "in_proj", dqkv
    )
    return dx, grads | dmasks
