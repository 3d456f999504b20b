"""Hypothesis strategies that draw every option, size and family of a target."""

from typing import Any

from hypothesis import strategies as st

from refnn.conformance.cases.limits import Limits
from refnn.conformance.cases.recipe import Recipe

LARGEST = 2**17  # values in a case; past this, a size that was stretched stays small


@st.composite
def recipes(draw: st.DrawFn, dtype: str, limits: Limits, family: str | None = None) -> Recipe:
    target = limits.target
    recipe = Recipe(target, dtype, family or draw(st.sampled_from(list(target.families))))
    for name, axis in target.axes.items():
        values: Any = limits.allowed[name] if axis.kind == "choice" else axis.usual
        if axis.kind == "size":
            values = range(axis.simplest, max(axis.usual) + 1)
        simplest_first = dict.fromkeys([v for v in values if v == axis.simplest] + list(values))
        recipe = recipe.but(**{name: draw(st.sampled_from(list(simplest_first)))})
    stretchable = [name for name, axis in target.sizes.items() if axis.others]
    for name in draw(st.lists(st.sampled_from(stretchable), max_size=3)) if stretchable else ():
        axis = target.axes[name]
        larger = recipe.but(**{name: draw(st.integers(axis.simplest, min(max(axis.others), 200)))})
        recipe = larger if larger.size <= LARGEST else recipe
    return limits.fit(target.well_posed(recipe.but(seed=draw(st.integers(0, 9999)))))
