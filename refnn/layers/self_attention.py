"""Multi-head self-attention on its own."""

import dataclasses

from refnn.core.arrays import Array, Arrays
from refnn.core.parameter import Parameter
from refnn.kernels.dropout import Drop
from refnn.kernels.self_attention import (
    SELF_ATTENTION_STEPS,
    self_attention_backward,
    self_attention_forward,
)
from refnn.kernels.steps import Steps, Tape
from refnn.layers import options
from refnn.layers.initializers import by_width, xavier_uniform, zeros
from refnn.layers.parts import width
from refnn.layers.sequence_layer import SequenceLayer


class SelfAttention(SequenceLayer):
    """softmax(q kᵀ / √d + masks) v for each of `nhead` heads, between two linear maps.

    Its parameters are those of `torch.nn.MultiheadAttention`. `dropout` acts on the weights.
    """

    nhead: int
    dropout: float = 0.0
    bias: bool = True
    is_causal: bool = False
    _: dataclasses.KW_ONLY
    in_proj_weight: Array = Parameter(lambda _, s: (3 * s[-1], s[-1]), xavier_uniform)
    in_proj_bias: Array = Parameter(lambda _, s: (3 * s[-1],), zeros, when="bias")
    out_proj_weight: Array = Parameter(
        lambda _, s: (s[-1], s[-1]), init_for=by_width, name="out_proj.weight"
    )
    out_proj_bias: Array = Parameter(width, zeros, when="bias", name="out_proj.bias")

    def _check_options(self) -> None:
        options.check(self, bias=options.flag)
        super()._check_options()

    def _default_steps(self) -> Steps:
        return SELF_ATTENTION_STEPS

    def _chain(self, tape: Tape, arrays: Arrays, drop: Drop) -> Array:
        return self_attention_forward(tape, arrays["x"], arrays, self.nhead, drop)

    def _chain_backward(self, tape: Tape, dy: Array) -> Arrays:
        dx, grads = self_attention_backward(tape, dy, self.nhead)
        return {"x": dx, **grads}
