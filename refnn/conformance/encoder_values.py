"""Families of values for the encoder, each designed to provoke one kind of fault.

A family edits `values`, which holds "x" and all twelve parameters at unit scale. Every parameter
is drawn, since default initialisation (zero biases, unit scales) hides faults.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from refnn.conformance.formats import Format
from refnn.conformance.recipe import Recipe
from refnn.core.arrays import Array, Arrays
from refnn.kernels.layer_norm import layer_norm_forward

IN_WEIGHT, IN_BIAS = "self_attn.in_proj_weight", "self_attn.in_proj_bias"
OUT_PROJ = "self_attn.out_proj"


@dataclass
class Draft:
    recipe: Recipe
    format: Format
    rng: np.random.Generator
    values: Arrays

    def scale(self, factor: float, *prefixes: str) -> None:
        for name in self.values:
            if name.startswith(prefixes):
                self.values[name] = self.values[name] * factor

    def pick(self, *choices: float) -> float:
        return choices[self.recipe.seed % len(choices)]

    def scale_logits(self, peak: float, unscaled: bool = False) -> None:
        """Scale queries and keys so that the largest logit is `peak`."""
        x, width = self.values["x"], self.recipe["d_model"]
        if self.recipe["norm_first"]:
            scale, bias = self.values["norm1.weight"], self.values["norm1.bias"]
            x, _ = layer_norm_forward(x, scale, bias, self.recipe["layer_norm_eps"] or 1e-30)
        qk = x @ self.values[IN_WEIGHT][: 2 * width].T + self.values[IN_BIAS][: 2 * width]
        heads = qk.reshape(*x.shape[:2], 2, self.recipe["nhead"], self.recipe["head_dim"])
        q, k = heads.transpose(2, 0, 3, 1, 4)
        largest = np.abs(q @ k.swapaxes(-1, -2)).max(initial=0)
        largest /= 1 if unscaled else np.sqrt(self.recipe["head_dim"])
        for name in (IN_WEIGHT, IN_BIAS):
            self.values[name][: 2 * width] *= np.sqrt(peak / max(largest, 1e-2))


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


def plain(draft: Draft) -> None:
    """Unit scale throughout."""


def attention(draft: Draft) -> None:
    """The feed-forward block is off, and attention outweighs its residual."""
    draft.scale(0, "linear2")
    draft.scale(0.25, IN_BIAS, "norm1.bias")  # they add the same to every value
    draft.scale(8, f"{OUT_PROJ}.weight")


def feed_forward(draft: Draft) -> None:
    """Attention is off, and the feed-forward block outweighs its residual."""
    draft.scale(0, OUT_PROJ)
    draft.scale(8, "linear2")


def norms(draft: Draft) -> None:
    """Both blocks are off, which leaves the residuals and, under post-norm, the norms."""
    draft.scale(0, OUT_PROJ, "linear2")


def activation_tails(draft: Draft) -> None:
    """Each output reads one hidden unit, around −2 where GELUs differ most, or far out."""
    feed_forward(draft)
    width, hidden = draft.values["linear2.weight"].shape
    draft.values["linear2.weight"] = 32 * np.eye(hidden)[np.arange(width) % hidden]
    if draft.pick(True, True, False) and draft.recipe["bias"]:
        draft.scale(0.1, "linear1")
        draft.values["linear1.bias"] -= draft.rng.uniform(1.5, 3)
    else:
        draft.scale(draft.rng.choice([3, 12]), "linear1")
        draft.scale(1 / 8, "linear2")


def steady_gates(draft: Draft) -> None:
    """Hidden units stay far from ReLU's kink, so that rounding cannot flip their gradients."""
    hidden = draft.recipe["dim_feedforward"]
    draft.values["linear1.bias"] += np.resize([4, -4, 4], hidden) * draft.recipe["bias"]
    draft.scale(0.5, "linear1.weight")


def tiny_variance(draft: Draft) -> None:
    """Both norms see a variance near ε, or below it."""
    eps = min(max(draft.recipe["layer_norm_eps"], draft.pick(1e-5, 1e-6)), 1)
    size = np.sqrt(eps) * draft.rng.choice([0.3, 1, 1, 2])
    draft.scale(size, "x")
    if not draft.recipe["norm_first"]:
        draft.scale(size, IN_BIAS, f"{OUT_PROJ}.bias")
        if draft.recipe["bias"] and draft.rng.random() < 0.5:
            draft.scale(size, "norm1", "linear1.bias", "linear2.bias")
    elif draft.rng.random() < 0.5:
        draft.scale(size, OUT_PROJ)


def offset(draft: Draft) -> None:
    """Rows lie far from zero beside their spread, where a one-pass variance cancels."""
    shift = 2.0 ** (draft.format.bits * draft.pick(0.3, 0.45, 0.55))
    draft.values["x"] += shift * draft.rng.choice([-1, 1], (*draft.values["x"].shape[:2], 1))
    if not draft.recipe["norm_first"]:
        draft.scale(1 / shift, IN_WEIGHT)


def large(draft: Draft, size: float = 0) -> None:
    """Large inputs, with both blocks' outputs as large."""
    size = size or (16 if draft.format.name == "float16" else draft.pick(512, 2**14))
    draft.scale(size, "x", OUT_PROJ)
    if draft.recipe["norm_first"]:
        draft.scale(size, "linear2")
    else:
        draft.scale(1 / size, IN_WEIGHT)


def sharp_logits(draft: Draft) -> None:
    """Logits up to and past where exp overflows."""
    attention(draft)
    draft.scale_logits(draft.pick(12, 40, 200))


def extreme_logits(draft: Draft) -> None:
    """Logits so far apart that a large finite number does not block a key."""
    attention(draft)
    draft.scale_logits(2.5e4 if draft.format.name == "float16" else 1e5, unscaled=True)


def degenerate(draft: Draft) -> None:
    """Constant and repeated tokens, and hidden units that are exactly zero."""
    x = draft.values["x"]
    x[:, -1:] = x[:, :1]
    if draft.recipe["layer_norm_eps"] >= 1e-5:  # else 0 / 0 is right, at least in float16
        x[:, 1:2] = draft.pick(0, 0, 0.5)
        if not draft.recipe["norm_first"] and draft.pick(True, False):
            draft.scale(0, OUT_PROJ)
    for name in ("linear1.weight", "linear1.bias"):
        draft.values[name][::2] = 0


def _countable(draft: Draft, on: tuple[str, ...]) -> None:
    """Equal tokens and selecting weights, so that outputs count the elements that are kept."""
    values, (width, hidden) = draft.values, draft.values["linear2.weight"].shape
    signs = np.resize([1.0, -1.0], width)  # a norm leaves this row as it is
    draft.scale(0, *values)
    values["x"] += signs
    values["norm1.weight"] += 1
    values["norm2.weight"] += 1
    values[IN_WEIGHT][2 * width :] = np.diag(signs)
    values["linear1.weight"] += np.diag(signs)[np.arange(hidden) % width]
    chosen: dict[str, Array | float] = {
        f"{OUT_PROJ}.weight": np.eye(width),
        f"{OUT_PROJ}.bias": 1,
        "linear2.weight": np.eye(hidden)[np.arange(width) % hidden],
        "linear2.bias": 1,
    }
    for name in on:
        name = name if draft.recipe["bias"] else name.replace(".bias", ".weight")
        values[name][...] = chosen[name]


Family = Callable[[Draft], None]
FAMILIES: dict[str, Family] = {
    family.__name__: family
    for family in (
        *(plain, attention, feed_forward, norms, activation_tails, steady_gates),
        *(tiny_variance, offset, large, sharp_logits, extreme_logits, degenerate),
    )
}
# Families that one property asks for by name.
SPECIAL_FAMILIES: dict[str, Family] = {
    "squares_overflow": lambda draft: large(draft, 512),
    "attention_weights": lambda draft: _countable(draft, (f"{OUT_PROJ}.weight",)),
    "after_attention": lambda draft: _countable(draft, (f"{OUT_PROJ}.bias",)),
    "after_activation": lambda draft: _countable(draft, ("linear2.weight",)),
    "after_feed_forward": lambda draft: _countable(draft, ("linear2.bias",)),
    "both_blocks": lambda draft: _countable(draft, (f"{OUT_PROJ}.bias", "linear2.bias")),
}
