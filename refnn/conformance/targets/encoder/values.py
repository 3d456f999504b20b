"""Families of values for the encoder, each designed to provoke one kind of fault.

A family edits arrays that hold "x" and all twelve parameters at unit scale. Every parameter
is drawn, since default initialisation (zero biases, unit scales) hides faults.
"""

import numpy as np

from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.targets.shared.values import Family, Values, by_name, plain
from refnn.core.arrays import Array, Arrays
from refnn.kernels.layer_norm import layer_norm_forward

IN_WEIGHT, IN_BIAS = "self_attn.in_proj_weight", "self_attn.in_proj_bias"
OUT_PROJ = "self_attn.out_proj"


def scale_logits(values: Values, peak: float, unscaled: bool = False) -> None:
    """Scale queries and keys so that the largest logit is `peak`."""
    x, width = values.arrays["x"], values.recipe["d_model"]
    if values.recipe["norm_first"]:
        scale, bias = values.arrays["norm1.weight"], values.arrays["norm1.bias"]
        x, _ = layer_norm_forward(x, scale, bias, values.recipe["layer_norm_eps"] or 1e-30)
    qk = x @ values.arrays[IN_WEIGHT][: 2 * width].T + values.arrays[IN_BIAS][: 2 * width]
    heads = qk.reshape(*x.shape[:2], 2, values.recipe["nhead"], values.recipe["head_dim"])
    q, k = heads.transpose(2, 0, 3, 1, 4)
    largest = np.abs(q[:, :, :600] @ k.swapaxes(-1, -2)).max(initial=0)
    largest /= 1 if unscaled else np.sqrt(values.recipe["head_dim"])
    for name in (IN_WEIGHT, IN_BIAS):
        values.arrays[name][: 2 * width] *= np.sqrt(peak / max(largest, 1e-2))


def unit_values(recipe: Recipe, rng: np.random.Generator) -> Arrays:
    width, hidden = recipe["d_model"], recipe["dim_feedforward"]
    values = {"x": rng.standard_normal((recipe["batch"], recipe["length"], width))}
    for weight, bias, shape in [
        (IN_WEIGHT, IN_BIAS, (3 * width, width)),
        (f"{OUT_PROJ}.weight", f"{OUT_PROJ}.bias", (width, width)),
        ("linear1.weight", "linear1.bias", (hidden, width)),
        ("linear2.weight", "linear2.bias", (width, hidden)),
    ]:
        values[weight] = rng.standard_normal(shape) / np.sqrt(shape[1])
        values[bias] = 0.5 * rng.standard_normal(shape[0]) * recipe["bias"]
    for norm in ("norm1", "norm2"):
        scale = rng.uniform(0.5, 1.5, width) * rng.choice([1, 1, 1, -1], width)
        values[f"{norm}.weight"] = scale if recipe["bias"] or recipe["norm_scale"] else scale**0
        values[f"{norm}.bias"] = 0.5 * rng.standard_normal(width) * recipe["bias"]
    return values


def attention(values: Values) -> None:
    """The feed-forward block is off, and attention outweighs its residual."""
    values.scale(0, "linear2")
    values.scale(0.25, IN_BIAS, "norm1.bias")  # they add the same to every value
    values.scale(8, f"{OUT_PROJ}.weight")


def feed_forward(values: Values) -> None:
    """Attention is off, and the feed-forward block outweighs its residual."""
    values.scale(0, OUT_PROJ)
    values.scale(8, "linear2")


def norms(values: Values) -> None:
    """Both blocks are off, which leaves the residuals and, under post-norm, the norms."""
    values.scale(0, OUT_PROJ, "linear2")


def activation_tails(values: Values) -> None:
    """Each output reads one hidden unit, around −2 where GELUs differ most, or far out."""
    feed_forward(values)
    width, hidden = values.arrays["linear2.weight"].shape
    values.arrays["linear2.weight"] = 32 * np.eye(hidden)[np.arange(width) % hidden]
    if values.pick(True, True, False) and values.recipe["bias"]:
        values.scale(0.1, "linear1")
        values.arrays["linear1.bias"] -= values.rng.uniform(1.5, 3)
    else:
        values.scale(values.rng.choice([3, 12]), "linear1")
        values.scale(1 / 8, "linear2")


def steady_gates(values: Values) -> None:
    """Hidden units stay far from ReLU's kink, so that rounding cannot flip their gradients."""
    hidden = values.recipe["dim_feedforward"]
    values.arrays["linear1.bias"] += np.resize([4, -4, 4], hidden) * values.recipe["bias"]
    values.scale(0.5, "linear1.weight")


def tiny_variance(values: Values) -> None:
    """Both norms see a variance near ε, or below it."""
    eps = min(max(values.recipe["layer_norm_eps"], values.pick(1e-5, 1e-6)), 1)
    size = np.sqrt(eps) * values.rng.choice([0.3, 1, 1, 2])
    values.scale(size, "x")
    if not values.recipe["norm_first"]:
        values.scale(size, IN_BIAS, f"{OUT_PROJ}.bias")
        if values.recipe["bias"] and values.rng.random() < 0.5:
            values.scale(size, "norm1", "linear1.bias", "linear2.bias")
    elif values.rng.random() < 0.5:
        values.scale(size, OUT_PROJ)


def offset(values: Values) -> None:
    """Rows lie far from zero beside their spread, where a one-pass variance cancels."""
    shift = 2.0 ** (values.format.bits * values.pick(0.3, 0.45, 0.55))
    values.arrays["x"] += shift * values.rng.choice([-1, 1], (*values.arrays["x"].shape[:2], 1))
    if not values.recipe["norm_first"]:
        values.scale(1 / shift, IN_WEIGHT)


def large(values: Values, size: float = 0) -> None:
    """Large inputs, with both blocks' outputs as large."""
    size = size or (16 if values.format.name == "float16" else values.pick(512, 2**14))
    values.scale(size, "x", OUT_PROJ)
    if values.recipe["norm_first"]:
        values.scale(size, "linear2")
    else:
        values.scale(1 / size, IN_WEIGHT)


def sharp_logits(values: Values) -> None:
    """Logits up to and past where exp overflows."""
    attention(values)
    scale_logits(values, values.pick(12, 40, 200))


def extreme_logits(values: Values) -> None:
    """Logits so far apart that a large finite number does not block a key."""
    attention(values)
    scale_logits(values, 2.5e4 if values.format.name == "float16" else 1e5, unscaled=True)


def degenerate(values: Values) -> None:
    """Constant and repeated tokens, and hidden units that are exactly zero."""
    x = values.arrays["x"]
    x[:, -1:] = x[:, :1]
    if values.recipe["layer_norm_eps"] >= 1e-5:  # else 0 / 0 is right, at least in float16
        x[:, 1:2] = values.pick(0, 0, 0.5)
        if not values.recipe["norm_first"] and values.pick(True, False):
            values.scale(0, OUT_PROJ)
    for name in ("linear1.weight", "linear1.bias"):
        values.arrays[name][::2] = 0


def _countable(values: Values, on: tuple[str, ...]) -> None:
    """Equal tokens and selecting weights, so that outputs count the elements that are kept."""
    arrays, (width, hidden) = values.arrays, values.arrays["linear2.weight"].shape
    signs = np.resize([1.0, -1.0], width)  # a norm leaves this row as it is
    values.scale(0, *arrays)
    arrays["x"] += signs
    arrays["norm1.weight"] += 1
    arrays["norm2.weight"] += 1
    arrays[IN_WEIGHT][2 * width :] = np.diag(signs)
    arrays["linear1.weight"] += np.diag(signs)[np.arange(hidden) % width]
    chosen: dict[str, Array | float] = {
        f"{OUT_PROJ}.weight": np.eye(width),
        f"{OUT_PROJ}.bias": 1,
        "linear2.weight": np.eye(hidden)[np.arange(width) % hidden],
        "linear2.bias": 1,
    }
    for name in on:
        name = name if values.recipe["bias"] else name.replace(".bias", ".weight")
        arrays[name][...] = chosen[name]


FAMILIES = by_name(
    *(plain, attention, feed_forward, norms, activation_tails, steady_gates),
    *(tiny_variance, offset, large, sharp_logits, extreme_logits, degenerate),
)
# Families that one property asks for by name.
SPECIAL_FAMILIES: dict[str, Family] = {
    "squares_overflow": lambda values: large(values, 512),
    "attention_weights": lambda values: _countable(values, (f"{OUT_PROJ}.weight",)),
    "after_attention": lambda values: _countable(values, (f"{OUT_PROJ}.bias",)),
    "after_activation": lambda values: _countable(values, ("linear2.weight",)),
    "after_feed_forward": lambda values: _countable(values, ("linear2.bias",)),
    "both_blocks": lambda values: _countable(values, (f"{OUT_PROJ}.bias", "linear2.bias")),
}
