"""The transformer encoder layer, with mlr3torch's options and PyTorch's parameters."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from refnn.core.arrays import Array, Arrays
from refnn.core.names import below
from refnn.core.parameter import Initializer, Parameter
from refnn.execution.activations import activation_step
from refnn.kernels.dropout import Drop
from refnn.kernels.encoder import ENCODER_STEPS, Wiring, encoder_backward, encoder_forward
from refnn.kernels.steps import Steps, Tape
from refnn.layers import options
from refnn.layers.initializers import by_width, ones, xavier_uniform, zeros
from refnn.layers.layer import Layer
from refnn.layers.parts import LayerNorm, Linear, width
from refnn.layers.self_attention import SelfAttention
from refnn.layers.sequence_layer import SequenceLayer

Part = TypeVar("Part", bound=Layer)


def _by_hidden(layer: Any, input_shape: Any) -> Initializer:
    return by_width(layer, (layer.dim_feedforward,))


class TransformerEncoderLayer(SequenceLayer):
    """Self-attention and a feed-forward block, each with a residual connection and a layer norm.

    Input and output are (batch, sequence, feature), and `init` infers the number of features.

    nhead: the number of attention heads, which must divide the number of features.
    dim_feedforward: the hidden width of the feed-forward block.
    dropout: the rate on the attention weights, after attention, after the activation and after
        the feed-forward block.
    activation: "relu", "gelu" (exact), "gelu_tanh", "silu", or a function that autograd can trace.
    layer_norm_eps: added to the variance, inside the root.
    norm_first: normalise before each block (pre-norm), not after its residual (post-norm).
    bias: False removes every bias, and both layer norms' scales.
    is_causal: each position attends only to itself and earlier ones. Excludes `src_mask`.
    norm_scale: True keeps the layer norms' scales under `bias=False`, as PyTorch does.
    """

    nhead: int
    dim_feedforward: int = 2048
    dropout: float = 0.1
    activation: str | Callable[[Array], Array] = "relu"
    layer_norm_eps: float = 1e-5
    norm_first: bool = False
    bias: bool = True
    is_causal: bool = False
    norm_scale: bool = False

    _: dataclasses.KW_ONLY
    in_proj_weight: Array = Parameter(
        lambda _, s: (3 * s[-1], s[-1]), xavier_uniform, name="self_attn.in_proj_weight"
    )
    in_proj_bias: Array = Parameter(
        lambda _, s: (3 * s[-1],), zeros, when="bias", name="self_attn.in_proj_bias"
    )
    out_proj_weight: Array = Parameter(
        lambda _, s: (s[-1], s[-1]), init_for=by_width, name="self_attn.out_proj.weight"
    )
    out_proj_bias: Array = Parameter(width, zeros, when="bias", name="self_attn.out_proj.bias")
    linear1_weight: Array = Parameter(
        lambda self, s: (self.dim_feedforward, s[-1]), init_for=by_width, name="linear1.weight"
    )
    linear1_bias: Array = Parameter(
        lambda self, _: (self.dim_feedforward,), init_for=by_width, when="bias", name="linear1.bias"
    )
    linear2_weight: Array = Parameter(
        lambda self, s: (s[-1], self.dim_feedforward), init_for=_by_hidden, name="linear2.weight"
    )
    linear2_bias: Array = Parameter(width, init_for=_by_hidden, when="bias", name="linear2.bias")
    norm1_weight: Array = Parameter(width, ones, when="_has_scales", name="norm1.weight")
    norm1_bias: Array = Parameter(width, zeros, when="bias", name="norm1.bias")
    norm2_weight: Array = Parameter(width, ones, when="_has_scales", name="norm2.weight")
    norm2_bias: Array = Parameter(width, zeros, when="bias", name="norm2.bias")

    def _check_options(self) -> None:
        options.check(
            self,
            dim_feedforward=options.positive_integer,
            activation=options.activation,
            layer_norm_eps=options.non_negative,
            norm_first=options.flag,
            bias=options.flag,
            norm_scale=options.flag,
        )
        super()._check_options()

    @property
    def self_attn(self) -> SelfAttention:
        """This part as a layer of its own; so too `linear1`, `linear2`, `norm1` and `norm2`."""
        options = self.nhead, self.dropout, self.bias, self.is_causal
        return self._part("self_attn", SelfAttention, *options)

    @property
    def linear1(self) -> Linear:
        return self._part("linear1", Linear, self.dim_feedforward, self.bias)

    @property
    def linear2(self) -> Linear:
        return self._part("linear2", Linear, len(self._arrays.get("linear2.weight", ())), self.bias)

    @property
    def norm1(self) -> LayerNorm:
        return self._part("norm1", LayerNorm, self.layer_norm_eps, self._has_scales, self.bias)

    @property
    def norm2(self) -> LayerNorm:
        return self._part("norm2", LayerNorm, self.layer_norm_eps, self._has_scales, self.bias)

    def _part(self, name: str, kind: Callable[..., Part], *options: Any) -> Part:
        if not self._own:
            raise ValueError(f"{name} has no parameters yet; call init(x, rng=0) on the layer")
        marks = frozenset(
            mark.removeprefix(name + ".") for mark in self._frozen if mark.startswith(name)
        )
        part = kind(*options, dtype=self.dtype, param_dtype=self.param_dtype, _frozen=marks)
        return part._holding(below(name + ".", self._own))

    @property
    def _has_scales(self) -> bool:
        return self.bias or self.norm_scale

    def _default_steps(self) -> Steps:
        return ENCODER_STEPS | {"activation": activation_step(self.activation)}

    def _custom_steps(self) -> Collection[str]:
        replaced = super()._custom_steps()
        return replaced if isinstance(self.activation, str) else [*replaced, "activation"]

    def _allows_blocks(self) -> bool:
        return self._local and isinstance(self.activation, str)  # a function may mix sequences

    @property
    def _wiring(self) -> Wiring:
        return Wiring(self.nhead, self.norm_first, self.layer_norm_eps)

    def _chain(self, tape: Tape, arrays: Arrays, drop: Drop) -> Array:
        return encoder_forward(tape, arrays, self._wiring, drop)

    def _chain_backward(self, tape: Tape, dy: Array) -> Arrays:
        return encoder_backward(tape, dy, self._wiring)
