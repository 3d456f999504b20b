"""The encoder layer built from Flax's primitives, jitted."""

import functools
import itertools
from typing import Any, ClassVar

import flax.linen as nn
import jax
import numpy as np

from refnn.backends.masks import four_dimensional, merged
from refnn.conformance.cases.case import Case
from refnn.conformance.targets import WIDEST
from refnn.core.arrays import Array, Arrays
from refnn.core.names import flattened

_PROJECTIONS = ("query", "key", "value")
ACTIVATIONS = {
    "relu": nn.relu,
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_tanh": nn.gelu,
    "silu": nn.silu,
}


class EncoderLayer(nn.Module):
    """`config` is a `refnn.conformance.EncoderConfig`. The options default to the spec's way."""

    config: Any
    use_fast_variance: bool = False
    broadcast_dropout: bool = False
    float16_softmax: bool = False

    @nn.compact
    def __call__(self, x: Any, mask: Any = None, bias: Any = None, training: bool = False) -> Any:
        config = self.config
        # On a GPU, JAX's default precision for float32 is TensorFloat-32.
        linear = {"use_bias": config.bias, "precision": "highest"}
        dropout = nn.Dropout(config.dropout, deterministic=not training)

        def attend(x: Any) -> Any:
            return nn.MultiHeadDotProductAttention(
                config.nhead,
                dropout_rate=config.dropout,
                broadcast_dropout=self.broadcast_dropout,
                attention_fn=functools.partial(nn.dot_product_attention, bias=bias),
                # In float16, softmax's gradient is wrong once its sum reaches 256.
                force_fp32_for_softmax=x.dtype == np.float16 and not self.float16_softmax,
                dtype=x.dtype,
                name="self_attn",
                **linear,
            )(x, mask=mask, deterministic=not training)

        def feed_forward(x: Any) -> Any:
            hidden = nn.Dense(config.dim_feedforward, name="linear1", **linear)(x)
            hidden = dropout(ACTIVATIONS[config.activation](hidden))
            return nn.Dense(x.shape[-1], name="linear2", **linear)(hidden)

        for name, block in (("norm1", attend), ("norm2", feed_forward)):
            norm = nn.LayerNorm(
                config.layer_norm_eps,
                use_bias=config.bias,
                use_scale=config.bias or config.norm_scale,
                use_fast_variance=self.use_fast_variance,
                name=name,
            )
            x = x + dropout(block(norm(x))) if config.norm_first else norm(x + dropout(block(x)))
        return x


def to_variables(params: Arrays, nhead: int) -> dict[str, Any]:
    """refnn's parameters as the tree that `EncoderLayer.apply` takes.

    Kernels are (in, out), and attention's have an axis for the heads.
    """
    width = params["linear1.weight"].shape[1]
    tree: dict[str, Any] = {"self_attn": {name: {} for name in (*_PROJECTIONS, "out")}}
    for name, array in params.items():
        leaf = "bias" if name.endswith("bias") else "scale" if array.ndim == 1 else "kernel"
        if "in_proj" in name:
            for projection, part in zip(_PROJECTIONS, np.split(array.T, 3, -1), strict=True):
                tree["self_attn"][projection][leaf] = part.reshape(*part.shape[:-1], nhead, -1)
        elif "out_proj" in name:
            shape = (nhead, -1, width) if leaf == "kernel" else (width,)
            tree["self_attn"]["out"][leaf] = array.T.reshape(shape)
        else:
            tree.setdefault(name.partition(".")[0], {})[leaf] = array.T
    return {"params": tree}


def from_variables(variables: dict[str, Any]) -> Arrays:
    """The inverse of `to_variables`, for parameters or their gradients."""
    flat = {name: np.asarray(array) for name, array in flattened(variables["params"])}
    params = {}
    for name, array in flat.items():
        block, _, leaf = name.rpartition(".")
        ours = "bias" if leaf == "bias" else "weight"
        if block == "self_attn.query":
            stacked = np.stack([flat[f"self_attn.{p}.{leaf}"] for p in _PROJECTIONS], -3)
            params[f"self_attn.in_proj_{ours}"] = stacked.reshape(*array.shape[:-2], -1).T
        elif block == "self_attn.out":
            joined = array.reshape(-1, array.shape[-1]) if leaf == "kernel" else array
            params[f"self_attn.out_proj.{ours}"] = joined.T
        elif not block.startswith("self_attn"):
            params[f"{block}.{ours}"] = array.T
    return params


def to_mask_keywords(
    length: int,
    nhead: int,
    is_causal: bool = False,
    src_mask: Array | None = None,
    src_key_padding_mask: Array | None = None,
) -> Arrays:
    """refnn's masks as `mask` and `bias` of `nn.dot_product_attention`, or of `EncoderLayer`.

    Both broadcast to (batch, head, query, key). True keeps in Flax's `mask`, which reads a float
    as a boolean, so float masks go to `bias`.
    """
    masks = four_dimensional(length, nhead, is_causal, src_mask, src_key_padding_mask)
    keywords = {}
    if booleans := [mask for mask in masks if mask.dtype == bool]:
        keywords["mask"] = ~merged(booleans)
    if floats := [mask for mask in masks if mask.dtype != bool]:
        keywords["bias"] = merged(floats)
    return keywords


# Each shape runs a few times, so compiling is nearly all the work.
_QUICK = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
_jitted = functools.partial(jax.jit, static_argnums=0, compiler_options=_QUICK)


@_jitted
def _forward(layer: Any, variables: Any, x: Any, masks: Any, seed: Any = None) -> Any:
    rngs = {} if seed is None else {"dropout": jax.random.key(seed)}
    return layer.apply(variables, x, **masks, training=seed is not None, rngs=rngs)


@_jitted
def _backward(layer: Any, variables: Any, x: Any, masks: Any, dy: Any) -> Any:
    return jax.vjp(functools.partial(layer.apply, **masks), variables, x)[1](dy)


class Flax:
    """`options` go to `EncoderLayer`. True for each gives Flax's own default."""

    limits: ClassVar[dict[str, Any]] = WIDEST
    compiles = True

    def __init__(self, **options: bool) -> None:
        EncoderLayer(None, **options)  # refuses an unknown option now, not at every case
        self.options = options
        self._seeds = itertools.count()

    def encoder_forward(self, case: Case) -> Array:
        return self._run(_forward, case.but(dropout=0.0))

    def encoder_train(self, case: Case) -> Array:
        return self._run(_forward, case, next(self._seeds))

    def encoder_backward(self, case: Case, dy: Array) -> tuple[Array, Arrays]:
        grads, dx = self._run(_backward, case.but(dropout=0.0), dy.astype(case.format.dtype))
        return dx, from_variables(grads)

    def _run(self, function: Any, case: Case, *more: Any) -> Any:
        case = case.mapped(lambda a: a if a.dtype == bool else a.astype(case.format.dtype))
        config = case.config
        layer = EncoderLayer(config, **self.options)
        variables = to_variables(case.params, config.nhead)
        masks = to_mask_keywords(case.x.shape[1], config.nhead, config.is_causal, **case.masks)
        with jax.enable_x64(case.dtype == "float64"):
            return jax.device_get(function(layer, variables, case.x, masks, *more))
