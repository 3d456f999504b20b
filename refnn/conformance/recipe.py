"""A recipe: the few choices from which a case is built, short enough to type on a command line."""

import ast
import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

from refnn.conformance.formats import format_of

MASK_KINDS = ("none", "causal", "bool_2d", "float_2d", "bool_3d", "float_3d")
PADDING_KINDS = ("none", "bool", "float")
PADDING_LAYOUTS = ("right", "holes", "left")

# Each axis at its simplest value, which is where shrinking leads.
SIMPLEST: dict[str, dict[str, Any]] = {
    "encoder": {
        "batch": 1,
        "length": 1,
        "nhead": 1,
        "head_dim": 1,
        "dim_feedforward": 1,
        "mask": "none",
        "padding": "none",
        "padding_layout": "right",
        "activation": "relu",
        "norm_first": False,
        "bias": True,
        "norm_scale": False,
        "layer_norm_eps": 1e-5,
        "dropout": 0.0,
    },
    "dense": {
        "leading_axes": 0,
        "points": 1,
        "parities": 1,
        "max_degree": 0,
        "in_features": 1,
        "features": 1,
        "use_bias": True,
    },
}
SIZES = (
    *("length", "batch", "nhead", "head_dim", "dim_feedforward"),
    *("points", "leading_axes", "max_degree", "in_features", "features"),
)
CHOICES: dict[str, tuple[Any, ...]] = {
    "mask": MASK_KINDS,
    "padding": PADDING_KINDS,
    "padding_layout": PADDING_LAYOUTS,
    "activation": ("relu", "gelu", "gelu_tanh"),
    "parities": (1, 2),
    **dict.fromkeys(("norm_first", "bias", "norm_scale", "use_bias"), (False, True)),
}
MOST_VALUES = 2**28  # in a case's input, parameters and attention weights together


@dataclass(frozen=True)
class Recipe:
    """Sizes and options (`axes`), the `family` of values to fill them with, and their `seed`."""

    layer: str
    dtype: str
    family: str = "plain"
    seed: int = 0
    axes: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, axis: str) -> Any:
        if axis == "family":
            return self.family
        if axis == "d_model":
            return self["nhead"] * self["head_dim"]
        return self.axes.get(axis, SIMPLEST[self.layer][axis])

    def but(self, **changes: Any) -> Self:
        own = {name: changes.pop(name) for name in ("family", "seed") if name in changes}
        return replace(self, axes=self.axes | changes, **own)

    @property
    def leading_shape(self) -> tuple[int, ...]:
        """A Dense input's leading axes: `points`, then 2, 3, 2, ..."""
        return tuple(self["points"] if n == 0 else 3 - n % 2 for n in range(self["leading_axes"]))

    @property
    def size(self) -> int:
        """Roughly how many values the case and its intermediates hold."""
        if self.layer == "dense":
            rows = math.prod(self.leading_shape) * self["parities"] * (self["max_degree"] + 1) ** 2
            kernels = self["parities"] * (self["max_degree"] + 1) * self["in_features"]
            return rows * (self["in_features"] + self["features"]) + kernels * self["features"]
        tokens, widths = (
            self["batch"] * self["length"],
            4 * self["d_model"] + self["dim_feedforward"],
        )
        return (tokens + self["d_model"]) * widths + tokens * self["length"] * self["nhead"]

    def __str__(self) -> str:
        simplest = SIMPLEST[self.layer]
        axes = {name: self[name] for name in simplest if self[name] != simplest[name]}
        fields = {"dtype": self.dtype, "family": self.family, "seed": self.seed, **axes}
        return ",".join(f"{name}={value}" for name, value in fields.items())


def parse_recipe(layer: str, text: str) -> Recipe:
    """The inverse of `str(recipe)`."""
    known = {"dtype": "float32", "family": "plain", "seed": 0, **SIMPLEST[layer]}
    fields = dict(known)
    for item in filter(None, text.split(",")):
        name, _, word = item.partition("=")
        if name not in known:
            raise ValueError(f"the case has {item!r}; expected NAME=VALUE for {', '.join(known)}")
        try:
            fields[name] = word if isinstance(known[name], str) else ast.literal_eval(word)
        except (ValueError, SyntaxError):
            fields[name] = word
        if not is_valid(name, fields[name]):
            raise ValueError(f"the case has {item!r}; expected {expected_for(name)}")
    dtype, family, seed = (fields.pop(name) for name in ("dtype", "family", "seed"))
    recipe = Recipe(layer, format_of(dtype).name, family, seed, fields)
    if recipe.size > MOST_VALUES:
        raise ValueError(f"the case has {recipe.size:,} values; the limit is {MOST_VALUES:,}")
    return recipe


_MAY_BE_ZERO = ("seed", "batch", "length", "points", "leading_axes", "max_degree")


def is_valid(axis: str, value: Any) -> bool:
    if axis in CHOICES:
        return any(type(value) is type(choice) and value == choice for choice in CHOICES[axis])
    if axis in ("dropout", "layer_norm_eps"):
        return type(value) in (int, float) and 0 <= value <= (1 if axis == "dropout" else 1e30)
    if axis in ("dtype", "family"):
        return isinstance(value, str)
    highest = 16 if axis == "leading_axes" else math.inf
    return type(value) is int and (axis not in _MAY_BE_ZERO) <= value <= highest


def expected_for(axis: str) -> str:
    if axis in CHOICES:
        return "one of " + ", ".join(map(repr, CHOICES[axis]))
    if axis in ("dropout", "layer_norm_eps"):
        return "a number from 0 to 1" if axis == "dropout" else "a number of at least 0"
    if axis == "leading_axes":
        return "an integer from 0 to 16"
    return f"an integer of at least {int(axis not in _MAY_BE_ZERO)}"
