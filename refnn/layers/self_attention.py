"""Multi-head self-attention on its own."""

import math
from collections.abc import Collection
from typing import Any, ClassVar

from refnn.core.arrays import Array, Arrays
from refnn.core.inference import Specs
from refnn.kernels.dropout import Drop
from refnn.kernels.self_attention import (
    SELF_ATTENTION_STEPS,
    self_attention_backward,
    self_attention_forward,
)
from refnn.kernels.steps import Steps, Tape
from refnn.layers import options
from refnn.layers.initializers import uniform, xavier_uniform, zeros
from refnn.layers.sequence_layer import SequenceLayer


def self_attention_specs(width: int, bias: bool) -> Specs:
    specs: Specs = {
        "in_proj_weight": ((3 * width, width), xavier_uniform),
        "in_proj_bias": ((3 * width,), zeros),
        "out_proj.weight": ((width, width), uniform(1 / math.sqrt(width))),
        "out_proj.bias": ((width,), zeros),
    }
    return {name: spec for name, spec in specs.items() if bias or not name.endswith("bias")}


class SelfAttention(SequenceLayer):
    """softmax(q kᵀ / √d + masks) v for each of `nhead` heads, between two linear maps.

    Its parameters are those of `torch.nn.MultiheadAttention`. `dropout` acts on the weights.
    """

    nhead: int
    dropout: float = 0.0
    bias: bool = True
    is_causal: bool = False

    _IN_PROJ: ClassVar[str] = "in_proj_weight"

    def __post_init__(self) -> None:
        options.check(
            self,
            nhead=options.positive_integer,
            dropout=options.probability,
            bias=options.flag,
            is_causal=options.flag,
        )
        super().__post_init__()

    def _parameter_specs(self, input_shape: Any) -> Specs:
        return self_attention_specs(input_shape[-1], self.bias)

    def _default_steps(self) -> Steps:
        return SELF_ATTENTION_STEPS

    def _chain(self, tape: Tape, arrays: Arrays, drop: Drop) -> Array:
        return self_attention_forward(tape, arrays["x"], arrays, self.nhead, drop)

    def _chain_backward(self, tape: Tape, dy: Array, wanted: Collection[str]) -> Arrays:
        dx, grads = self_attention_backward(tape, dy, self.nhead, wanted)
        return {"x": dx, **grads}
