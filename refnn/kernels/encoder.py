"""The transformer encoder layer: self-attention, then a feed-forward block.

    post-norm                                   pre-norm
    x = norm1(x + dropout(attention(x)))        x = x + dropout(attention(norm1(x)))
    y = norm2(x + dropout(feed_forward(x)))     y = x + dropout(feed_forward(norm2(x)))

    feed_forward(x) = linear2(dropout(activation(linear1(x))))

The backward pass is the same chain read from the bottom. Where x feeds both a branch and the
residual, its two gradients add.
"""

from typing import NamedTuple

from refnn.execution.tracing import Array, Arrays
from refnn.kernels.activations import ACTIVATIONS
from refnn.kernels.dropout import DROPOUT, Drop
from refnn.kernels.layer_norm import LAYER_NORM
from refnn.kernels.linear import LINEAR
from refnn.kernels.self_attention import (
    SELF_ATTENTION_STEPS,
    self_attention_backward,
    self_attention_forward,
)
from refnn.kernels.steps import Step, Tape

RESIDUAL = Step(lambda x, branch: (x + branch, None), lambda _, dy: (dy, dy))

ENCODER_STEPS = {
    **SELF_ATTENTION_STEPS,
    "dropout1": DROPOUT,
    "residual1": RESIDUAL,
    "norm1": LAYER_NORM,
    "linear1": LINEAR,
    "activation": ACTIVATIONS["relu"],
    "activation_dropout": DROPOUT,
    "linear2": LINEAR,
    "dropout2": DROPOUT,
    "residual2": RESIDUAL,
    "norm2": LAYER_NORM,
}


class Wiring(NamedTuple):
    nhead: int
    norm_first: bool
    eps: float


def encoder_forward(tape: Tape, arrays: Arrays, wiring: Wiring, drop: Drop) -> Array:
    """`arrays` holds "x" of shape (B, T, D), the parameters and any masks."""
    nhead, norm_first, eps = wiring

    def affine(name: str, x: Array, *options: float) -> Array:
        weight, bias = arrays.get(name + ".weight"), arrays.get(name + ".bias")
        return tape.forward(name, x, weight, bias, *options)

    x = arrays["x"]

    h = affine("norm1", x, eps) if norm_first else x
    h = self_attention_forward(tape, h, arrays, nhead, drop.fork(0), "self_attn.")
    h = tape.forward("dropout1", h, drop.fork(1))
    x = tape.forward("residual1", x, h)
    x = x if norm_first else affine("norm1", x, eps)

    h = affine("norm2", x, eps) if norm_first else x
    h = affine("linear1", h)  # (B, T, dim_feedforward)
    h = tape.forward("activation", h)
    h = tape.forward("activation_dropout", h, drop.fork(2))
    h = affine("linear2", h)  # (B, T, D)
    h = tape.forward("dropout2", h, drop.fork(3))
    x = tape.forward("residual2", x, h)
    return x if norm_first else affine("norm2", x, eps)


def encoder_backward(tape: Tape, dy: Array, wiring: Wiring) -> Arrays:
    """The gradients of "x", of the parameters (None where absent) and of any learned masks."""
    nhead, norm_first, _ = wiring
    grads: Arrays = {}

    def affine(name: str, dy: Array) -> Array:
        dx, grads[name + ".weight"], grads[name + ".bias"] = tape.backward(name, dy)
        return dx

    dx = dy if norm_first else affine("norm2", dy)
    dx, dh = tape.backward("residual2", dx)
    dh = tape.backward("dropout2", dh)
    dh = affine("linear2", dh)  # (B, T, dim_feedforward)
    dh = tape.backward("activation_dropout", dh)
    dh = tape.backward("activation", dh)
    dh = affine("linear1", dh)  # (B, T, D)
    dx = dx + (affine("norm2", dh) if norm_first else dh)

    dx = dx if norm_first else affine("norm1", dx)
    dx, dh = tape.backward("residual1", dx)
    dh = tape.backward("dropout1", dh)
    dh, attention_grads = self_attention_backward(tape, dh, nhead, "self_attn.")
    dx = dx + (affine("norm1", dh) if norm_first else dh)

    return {"x": dx, **attention_grads, **grads}
