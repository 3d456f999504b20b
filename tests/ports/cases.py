"""Inputs for testing the backends. Every query keeps a key, and dy is zero at padding."""

from types import SimpleNamespace

import numpy as np

from .numerics import round_to

ENCODER_DEFAULTS = {
    "nhead": 2,
    "dim_feedforward": 12,
    "dropout": 0.0,
    "activation": "gelu",
    "layer_norm_eps": 1e-5,
    "norm_first": False,
    "bias": True,
    "is_causal": False,
}


def _encoder_params(rng, width, config):
    linears = {
        "self_attn.in_proj_": (3 * width, width),
        "self_attn.out_proj.": (width, width),
        "linear1.": (config.dim_feedforward, width),
        "linear2.": (width, config.dim_feedforward),
    }
    params = {
        name + "weight": rng.normal(0, shape[1] ** -0.5, shape) for name, shape in linears.items()
    }
    if config.bias:
        params |= {name + "bias": rng.normal(0, 0.5, shape[0]) for name, shape in linears.items()}
        for name in ("norm1", "norm2"):
            params[name + ".weight"] = rng.normal(1, 0.3, width)
            params[name + ".bias"] = rng.normal(0, 0.5, width)
    return params


def _src_mask(rng, kind, copies, length, dtype):
    if kind is None:
        return None
    if kind == "window":
        return abs(np.arange(length) - np.arange(length)[:, None]) > 2
    shape = (copies, length, length) if kind.endswith("3d") else (length, length)
    blocked = rng.random(shape) < 0.4
    blocked[..., 0] = False
    if kind.startswith("bool"):
        return blocked
    return round_to(np.where(blocked, -np.inf, rng.normal(0, 2, shape)), dtype)


def encoder_case(
    dtype, seed=0, shape=(3, 6, 8), mask=None, padding=False, gain=1.0, dead_units=0, **options
):
    """`mask` is "window", "bool2d", "bool3d", "float2d" or "float3d"; `gain` scales the input."""
    rng = np.random.default_rng(seed)
    config = SimpleNamespace(**ENCODER_DEFAULTS | options)
    batch, length, width = shape
    params = _encoder_params(rng, width, config)
    for name in params.keys() & {"linear1.weight", "linear1.bias"}:
        params[name][:dead_units] = 0
    padded = (rng.random((batch, length)) < 0.4) & padding
    padded[:, 0] = False
    return SimpleNamespace(
        layer="encoder",
        dtype=dtype,
        config=config,
        x=round_to(rng.normal(0, gain, shape), dtype),
        params={name: round_to(value, dtype) for name, value in params.items()},
        src_mask=_src_mask(rng, mask, batch * config.nhead, length, dtype),
        src_key_padding_mask=padded if padding else None,
        dy=round_to(rng.normal(size=shape) * ~padded[..., None], dtype),
        compared=~padded,
    )


def dense_case(dtype, seed=0, batch=(3,), planes=2, degree=2, width=5, features=4, use_bias=True):
    rng = np.random.default_rng(seed)
    params = {
        f"{ell}{sign}.kernel": rng.normal(0, width**-0.5, (width, features))
        for ell in range(degree + 1)
        for sign in ("+-" if planes == 2 else "+-"[ell % 2])
    }
    if use_bias:
        params["0+.bias"] = rng.normal(size=features)
    leading = (*batch, planes, (degree + 1) ** 2)
    return SimpleNamespace(
        layer="dense",
        dtype=dtype,
        config=SimpleNamespace(features=features, use_bias=use_bias),
        x=round_to(rng.normal(size=(*leading, width)), dtype),
        params={name: round_to(value, dtype) for name, value in params.items()},
        dy=round_to(rng.normal(size=(*leading, features)), dtype),
        compared=...,
    )
