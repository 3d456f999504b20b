"""Hypothesis strategies that draw every option, size and parameter of both layers."""

from collections.abc import Mapping
from typing import Any

from hypothesis import strategies as st

from refnn.conformance.build import FAMILIES, build
from refnn.conformance.case import Case
from refnn.conformance.formats import format_of
from refnn.conformance.limits import Limits
from refnn.conformance.recipe import SIMPLEST, Recipe

__all__ = ["dense_cases", "encoder_cases"]

# Both sides of the sizes at which kernels change tiles.
EDGES = tuple(size + step for size in (16, 32, 64, 128) for step in (-1, 0, 1))
EPSILONS = (1e-5, 1e-3, 1e-5, 1e-6, 0.1, 1e-5, 1e-12, 0.0)
SMALL: dict[str, tuple[Any, ...]] = {
    "batch": (1, 2, 3),
    "length": (1, 2, 3, 4, 5, 7, 9),
    "nhead": (1, 2, 3, 4),
    "head_dim": (1, 2, 3, 4, 5, 6),
    "dim_feedforward": (1, 3, 4, 7, 8, 12),
    "layer_norm_eps": EPSILONS,
    "dropout": (0.0,),
    "leading_axes": (0, 1, 2, 3),
    "points": (1, 2, 3, 5),
    "max_degree": (0, 1, 2, 3, 4, 5, 6),
    "in_features": (1, 2, 3, 4, 7),
    "features": (1, 2, 3, 4, 7),
}
_STRETCHED = {
    "encoder": ("length", "head_dim", "dim_feedforward"),
    "dense": ("points", "in_features", "features"),
}


def encoder_cases(
    dtype: Any = "float32", limits: Mapping[str, Any] | None = None, family: str | None = None
) -> st.SearchStrategy[Case]:
    """Core cases of the encoder layer, inside `limits`, from one family of values or from all."""
    return recipes("encoder", format_of(dtype).name, Limits(limits), family).map(build)


def dense_cases(
    dtype: Any = "float32", limits: Mapping[str, Any] | None = None, family: str | None = None
) -> st.SearchStrategy[Case]:
    """Cases of the irrep Dense, inside `limits`, from one family of values or from all."""
    return recipes("dense", format_of(dtype).name, Limits(limits), family).map(build)


@st.composite
def recipes(
    draw: st.DrawFn, layer: str, dtype: str, limits: Limits, family: str | None = None
) -> Recipe:
    # Every draw is among fewer than 100 choices. Hypothesis mixes larger integers from the
    # modules that happen to be imported into wider ranges, and a seed would not fix the cases.
    axes = {
        axis: draw(st.sampled_from(SMALL.get(axis) or limits.allowed[axis]))
        for axis in SIMPLEST[layer]
    }
    if stretched := draw(st.sampled_from((None, None, None, *_STRETCHED[layer]))):
        axes[stretched] = draw(st.sampled_from(EDGES))
    family = family or draw(st.sampled_from(FAMILIES[layer]))
    seed = 100 * draw(st.integers(0, 99)) + draw(st.integers(0, 99))
    return well_posed(Recipe(layer, dtype, family, seed, axes), limits)


def well_posed(recipe: Recipe, limits: Limits) -> Recipe:
    """The nearest recipe inside the limits whose norms do not divide 0 by 0."""
    # Very narrow rows are often constant, and a backend may set padded ones to zero.
    if recipe.layer == "encoder" and (recipe["d_model"] < 3 or recipe["padding"] != "none"):
        least = 1e-5 if recipe["d_model"] < 3 else 1e-6
        recipe = recipe.but(layer_norm_eps=max(recipe["layer_norm_eps"], least))
    return limits.fit(recipe)
