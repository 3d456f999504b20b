"""JAX's `dot_product_attention`, softmax and activations, and Flax's layer norm, jitted."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax
import numpy as np

from refnn.backends.flax import ACTIVATIONS
from refnn.backends.masks import attention_mask
from refnn.conformance.cases.case import Case
from refnn.conformance.targets import WIDEST
from refnn.core.arrays import Array


def _attention(config: Any, fixed: Any, q: Any, k: Any, v: Any) -> Any:
    """JAX's arrays are (batch, sequence, head, d), and True keeps in its mask."""
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    options = {
        "scale": config.scale,
        "is_causal": config.is_causal,
        "local_window_size": config.window,
    }
    return jax.nn.dot_product_attention(q, k, v, **fixed, **options).swapaxes(1, 2)


def _layer_norm(config: Any, _: Any, x: Any, weight: Any = None, bias: Any = None) -> Any:
    norm = nn.LayerNorm(
        config.eps, use_scale=weight is not None, use_bias=bias is not None, use_fast_variance=False
    )
    return norm.apply(
        {"params": {n: p for n, p in (("scale", weight), ("bias", bias)) if p is not None}}, x
    )


def _softmax(config: Any, _: Any, x: Any) -> Any:
    """In float16, its gradient is wrong once the sum of a row reaches 256."""
    return jax.nn.softmax(x.astype(np.float32) if x.dtype == np.float16 else x).astype(x.dtype)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "attention": _attention,
    "layer_norm": _layer_norm,
    "softmax": _softmax,
    "activation": lambda config, _, x: ACTIVATIONS[config.activation](x),
}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(target: str, config: Any, fixed: Any, arrays: Any, dy: Any) -> Any:
    def function(arrays: Any) -> Any:
        return _FUNCTIONS[target](config, fixed, **arrays)

    return function(arrays) if dy is None else jax.vjp(function, arrays)[1](dy)[0]


class Jax:
    # Its attention has a softmax in float32 whatever the dtype, and cannot run in float16 on a CPU.
    limits: ClassVar[dict[str, Any]] = WIDEST | {
        "attention": {
            **dict.fromkeys(("softcap", "key_lengths", "mask_gradient"), False),
            **{
                "value_dim": "head_dim",
                "align": "top_left",
                "dropout": 0.0,
                "dtype": ("float32", "bfloat16"),
            },
        }
    }
    compiles = True

    def _call(self, case: Case, dy: Array | None = None) -> Any:
        arrays = {name: case.inputs[name] for name in case.target.inputs} | case.params
        fixed = {}
        if (
            case.masks
            and (mask := attention_mask(case.but(is_causal=False, window=None))) is not None
        ):
            fixed = (
                {"mask": ~mask} if mask.dtype == bool else {"bias": mask.astype(case.format.dtype)}
            )
        arrays, dy = jax.tree.map(lambda x: x.astype(case.format.dtype), (arrays, dy))
        with jax.enable_x64(case.dtype == "float64"), jax.default_matmul_precision("highest"):
            result = jax.device_get(_run(case.layer, case.config, fixed, arrays, dy))
        return result if dy is None else (*map(result.pop, case.target.inputs), result)

    attention_forward = layer_norm_forward = softmax_forward = activation_forward = _call
    attention_backward = layer_norm_backward = softmax_backward = activation_backward = _call
