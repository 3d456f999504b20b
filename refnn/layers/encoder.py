"""The transformer encoder layer, with mlr3torch's options and PyTorch's parameters."""

from collections.abc import Callable, Collection
from typing import Any, ClassVar, TypeVar

from refnn.core.arrays import Array, Arrays
from refnn.core.inference import Specs
from refnn.core.names import below
from refnn.kernels.activations import activation_step
from refnn.kernels.dropout import Drop
from refnn.kernels.encoder import ENCODER_STEPS, Wiring, encoder_backward, encoder_forward
from refnn.kernels.steps import Steps, Tape
from refnn.layers import options
from refnn.layers.layer import Layer
from refnn.layers.parts import LayerNorm, Linear, layer_norm_specs, linear_specs
from refnn.layers.self_attention import SelfAttention, self_attention_specs
from refnn.layers.sequence_layer import SequenceLayer

Part = TypeVar("Part", bound=Layer)


class TransformerEncoderLayer(SequenceLayer):
    """Self-attention and a feed-forward block, each with a residual connection and a layer norm.

    Input and output are (batch, sequence, feature), and `init` infers the number of features.

    nhead: the number of attention heads, which must divide the number of features.
    dim_feedforward: the hidden width of the feed-forward block.
    dropout: the rate on the attention weights, after attention, after the activation and after
        the feed-forward block.
    activation: "relu", "gelu" (exact), "gelu_tanh", or a function that autograd can differentiate.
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

    _IN_PROJ: ClassVar[str] = "self_attn.in_proj_weight"

    def __post_init__(self) -> None:
        options.check(
            self,
            nhead=options.positive_integer,
            dim_feedforward=options.positive_integer,
            dropout=options.probability,
            activation=options.activation,
            layer_norm_eps=options.non_negative,
            norm_first=options.flag,
            bias=options.flag,
            is_causal=options.flag,
            norm_scale=options.flag,
        )
        super().__post_init__()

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
        return self._part(
            "linear2", Linear, len(self._weights.get("linear2.weight", ())), self.bias
        )

    @property
    def norm1(self) -> LayerNorm:
        return self._part("norm1", LayerNorm, self.layer_norm_eps, self._has_scales, self.bias)

    @property
    def norm2(self) -> LayerNorm:
        return self._part("norm2", LayerNorm, self.layer_norm_eps, self._has_scales, self.bias)

    def _part(self, name: str, kind: Callable[..., Part], *options: Any) -> Part:
        if not self._weights:
            raise ValueError(f"{name} has no parameters yet; call init(x, rng=0) on the layer")
        part = kind(*options, dtype=self.dtype, param_dtype=self.param_dtype)
        return part._holding(below(name + ".", self._weights))

    @property
    def _has_scales(self) -> bool:
        return self.bias or self.norm_scale

    def _parameter_specs(self, input_shape: Any) -> Specs:
        width = input_shape[-1]
        parts = {
            "self_attn": self_attention_specs(width, self.bias),
            "linear1": linear_specs(width, self.dim_feedforward, self.bias),
            "linear2": linear_specs(self.dim_feedforward, width, self.bias),
            "norm1": layer_norm_specs(width, self._has_scales, self.bias),
            "norm2": layer_norm_specs(width, self._has_scales, self.bias),
        }
        return {f"{part}.{name}": spec for part in parts for name, spec in parts[part].items()}

    def _default_steps(self) -> Steps:
        return ENCODER_STEPS | {"activation": activation_step(self.activation)}

    def _may_use_threads(self) -> bool:
        # A function is differentiated by autograd, whose trace counter is global.
        return super()._may_use_threads() and isinstance(self.activation, str)

    @property
    def _wiring(self) -> Wiring:
        return Wiring(self.nhead, self.norm_first, self.layer_norm_eps)

    def _chain(self, tape: Tape, arrays: Arrays, drop: Drop) -> Array:
        return encoder_forward(tape, arrays, self._wiring, drop)

    def _chain_backward(self, tape: Tape, dy: Array, wanted: Collection[str]) -> Arrays:
        return encoder_backward(tape, dy, self._wiring, wanted)
