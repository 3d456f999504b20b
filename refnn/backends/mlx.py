"""MLX's `nn.TransformerEncoderLayer` on the CPU, with the options that it lacks added."""

import itertools
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from refnn.backends.masks import four_dimensional, merged
from refnn.conformance.cases.case import Case
from refnn.conformance.targets import WIDEST
from refnn.conformance.targets.layer_norm import EPSILONS
from refnn.core.arrays import Array, Arrays

_ACTIVATIONS = {"relu": nn.relu, "gelu": nn.gelu, "gelu_tanh": nn.gelu_approx, "silu": nn.silu}
_BLOCKS = {
    "self_attn.out_proj": "attention.out_proj",
    "linear1": "linear1",
    "linear2": "linear2",
    "norm1": "ln1",
    "norm2": "ln2",
}
# MLX's names for each of refnn's parameters, which stacks them.
_NAMES = {
    f"self_attn.in_proj_{leaf}": [f"attention.{p}_proj.{leaf}" for p in ("query", "key", "value")]
    for leaf in ("weight", "bias")
} | {
    f"{ours}.{leaf}": [f"{theirs}.{leaf}"]
    for (ours, theirs), leaf in itertools.product(_BLOCKS.items(), ("weight", "bias"))
}


def to_array(array: Array, dtype: str = "float32") -> Any:
    """A copy as an MLX array of the named dtype. A boolean array stays boolean."""
    if array.dtype == bool:
        return mx.array(array)
    return mx.array(array.astype(np.float64), getattr(mx, dtype))


def from_array(array: Any) -> Array:
    """A NumPy array; bfloat16 comes exactly, in float32."""
    return np.array(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)


def to_weights(params: Arrays, dtype: str = "float32") -> list[tuple[str, Any]]:
    """refnn's parameters as the pairs that `load_weights` takes."""
    return [
        (theirs, to_array(part, dtype))
        for name, array in params.items()
        for theirs, part in zip(_NAMES[name], np.split(array, len(_NAMES[name])), strict=True)
    ]


def from_weights(tree: Any) -> Arrays:
    """refnn's parameters from a layer's `parameters()`, or their gradients from its gradients."""
    flat = dict(tree_flatten(tree))
    return {
        name: np.concatenate([from_array(flat[part]) for part in parts])
        for name, parts in _NAMES.items()
        if parts[0] in flat
    }


def to_mask(
    length: int,
    nhead: int,
    is_causal: bool = False,
    src_mask: Array | None = None,
    src_key_padding_mask: Array | None = None,
    dtype: str = "float32",
) -> Any:
    """refnn's masks as the one `mask` of MLX's attention, in which True keeps."""
    masks = four_dimensional(length, nhead, is_causal, src_mask, src_key_padding_mask)
    if len(masks) == is_causal:
        return "causal" if is_causal else None
    mask = merged(masks)
    return to_array(~mask if mask.dtype == bool else mask, dtype)


def to_module(config: Any, params: Arrays, dtype: str = "float32") -> Any:
    """MLX's layer with these parameters, in eval mode. `config` is a refnn layer, or a case's.

    The stock layer has no eps option and a fixed set of biases, so its parts are replaced.
    """
    width, hidden = params["linear2.weight"].shape
    layer = nn.TransformerEncoderLayer(
        width, config.nhead, hidden, 0.0, _ACTIVATIONS[config.activation], config.norm_first
    )
    norm = width, config.layer_norm_eps, "norm1.weight" in params, config.bias
    layer.ln1, layer.ln2 = nn.LayerNorm(*norm), nn.LayerNorm(*norm)
    layer.attention = nn.MultiHeadAttention(width, config.nhead, bias=config.bias)
    layer.linear1 = nn.Linear(width, hidden, config.bias)
    layer.linear2 = nn.Linear(hidden, width, config.bias)
    layer.dropout1 = layer.dropout2 = _Dropout(config.dropout)
    return layer.load_weights(to_weights(params, dtype)).eval()


class _Dropout(nn.Module):
    """`nn.Dropout`, which refuses a rate of 1, for every rate."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.drop = nn.Dropout(rate) if rate < 1 else mx.zeros_like

    def __call__(self, x: Any) -> Any:
        return self.drop(x) if self.training else x


def _add_dropout_sites(layer: Any) -> None:
    """The stock layer drops neither attention's weights nor the feed-forward block's output."""
    attention, dropout = layer.attention, layer.dropout1

    def attend(x: Any, _keys: Any, _values: Any, mask: Any) -> Any:
        q, k, v = (
            mx.unflatten(attention[f"{name}_proj"](x), -1, (attention.num_heads, -1)).swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        # The fused kernel has no dropout, but with the identity for values it gives its weights.
        length = x.shape[1]
        identity = mx.broadcast_to(mx.eye(length, dtype=x.dtype), (*q.shape[:3], length))
        scale = q.shape[-1] ** -0.5
        weights = mx.fast.scaled_dot_product_attention(q, k, identity, scale=scale, mask=mask)
        return attention.out_proj((dropout(weights) @ v).swapaxes(1, 2).flatten(-2))

    layer.attention, layer.linear2 = attend, nn.Sequential(layer.linear2, dropout)


class Mlx:
    """With `stock_dropout`, training has only the two sites of MLX's own layer."""

    # nn.LayerNorm refuses an eps of 0.
    limits: ClassVar[dict[str, Any]] = WIDEST | {"layer_norm_eps": [e for e in EPSILONS if e > 0]}

    def __init__(self, stock_dropout: bool = False) -> None:
        self.stock_dropout = stock_dropout
        self._seeds = itertools.count()

    def encoder_forward(self, case: Case) -> Array:
        with mx.stream(mx.cpu):
            layer, x, mask = _prepared(case)
            return from_array(layer(x, mask))

    def encoder_train(self, case: Case) -> Array:
        with mx.stream(mx.cpu):
            layer, x, mask = _prepared(case)
            if not self.stock_dropout:
                _add_dropout_sites(layer)
            mx.random.seed(next(self._seeds))  # so that a check can be repeated
            return from_array(layer.train()(x, mask))

    def encoder_backward(self, case: Case, dy: Array) -> tuple[Array, Arrays]:
        with mx.stream(mx.cpu):
            layer, x, mask = _prepared(case)

            def loss(x: Any, params: Any) -> Any:
                return (layer.update(params)(x, mask) * to_array(dy, case.dtype)).sum()

            dx, grads = mx.grad(loss, (0, 1))(x, layer.parameters())
            return from_array(dx), from_weights(grads)


def _prepared(case: Case) -> tuple[Any, Any, Any]:
    """The layer, its input and its mask."""
    config, dtype = case.config, case.dtype
    mask = to_mask(case.x.shape[1], config.nhead, config.is_causal, **case.masks, dtype=dtype)
    return to_module(config, case.params, dtype), to_array(case.x, dtype), mask
