"""The target `layer_norm`, and the deviations of any layer norm."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from refnn.conformance.cases.axes import EDGES, LARGE, Choice, Number, Size
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.judging.reference import Setup
from refnn.conformance.targets.shared import deviation as tools
from refnn.conformance.targets.shared.deviation import (
    TILES,
    Law,
    backward_from,
    before,
    derived,
    plain,
    specimen,
    whole_tiles,
)
from refnn.conformance.targets.shared.one_step import OneStep, permuted_features, shifted_rows
from refnn.conformance.targets.shared.property import holds, some
from refnn.conformance.targets.shared.values import FAMILIES, Values, by_name
from refnn.core.arrays import Array
from refnn.execution.tracing import constant, row_sum, token_sum
from refnn.kernels.layer_norm import LAYER_NORM
from refnn.kernels.steps import Step, Steps

EPSILONS = (1e-5, 1e-3, 1e-5, 1e-6, 0.1, 1e-5, 1e-12, 0.0)


def tiny_variance(values: Values) -> None:
    """A variance near ε, or below it."""
    eps = min(max(values.recipe["eps"], values.pick(1e-5, 1e-6)), 1)
    values.first[...] *= eps**0.5 * values.rng.choice([0.3, 1, 1, 2])


def offset(values: Values) -> None:
    """Rows lie far from zero beside their spread, where a one-pass variance cancels."""
    shift = 2.0 ** (values.format.bits * values.pick(0.3, 0.45, 0.55))
    values.first[...] += shift * values.rng.choice([-1, 1], (*values.first.shape[:-1], 1))


def constant_rows(values: Values) -> None:
    if values.recipe["eps"] >= 1e-5:  # else 0 / 0 is right, at least in float16
        values.first.reshape(-1, values.first.shape[-1])[::2] = values.pick(0, 0, 0.5)


class LayerNormTarget(OneStep):
    families = by_name(FAMILIES["plain"], offset, tiny_variance, FAMILIES["large"], constant_rows)

    def well_posed(self, recipe: Recipe) -> Recipe:
        """Very narrow rows are often constant."""
        return recipe.but(eps=max(recipe["eps"], 1e-5)) if recipe["features"] < 3 else recipe

    def steps(self, case: Case) -> Steps:
        return {"norm": LAYER_NORM}

    def arguments(self, case: Case) -> tuple[Any, ...]:
        return (case.config.eps,)


TARGET = LayerNormTarget(
    "layer_norm",
    inputs={"x": "... features"},
    params={"weight": "features", "bias": "features"},
    axes=[
        Size("features", (2, 3, 4, 5, 7, 12), (1, *EDGES, 260, 768, *LARGE, 16411)),
        Choice("weight", (True, False)),
        Choice("bias", (True, False)),
        Number("eps", EPSILONS),
    ],
)
holds(TARGET, "permuting the features permutes the output", some(12), "permutation")(
    permuted_features
)
holds(TARGET, "adding a constant to a row changes nothing", some(12), "shift")(shifted_rows)

deviation = functools.partial(tools.deviation, "layer_norm", step="norm")
of_gradients = functools.partial(deviation, shows_in="gradients")


def reform(setup: Setup, site: str, **changes: Any) -> None:
    """Change parts of the formula. Changes add up, as real ports often have two."""
    form = setup.forms[site] = setup.forms.get(site, {}) | changes

    def part(name: str, value: Array, *others: Any) -> Array:
        return form[name](value, *others) if name in form else value

    def norm(x: Array, weight: Array | None, bias: Array | None, eps: float) -> Array:
        n, counted = x.shape[-1], form.get("counted", lambda x: x)
        count = form.get("count", lambda n: n)(n)
        mean = part("mean", row_sum(counted(x)) / count)
        centered = x - mean
        variance = part("moments", row_sum(counted(centered * centered)) / count, x, mean)
        variance, eps = part("variance", variance, n), part("eps", eps)  # type: ignore[arg-type,assignment]
        y = centered / form.get("root", lambda variance, eps: np.sqrt(variance + eps))(
            variance, eps
        )
        if "affine" in form and weight is not None and bias is not None:
            return form["affine"](y, weight, bias)
        y = y if weight is None else y * weight
        return y if bias is None else y + bias

    setup.steps[site] = derived(norm)


def _reforming(name: str, text: str, traits: dict[str, Any] | None = None, **changes: Any) -> None:
    deviation(text, name, **traits or {})(lambda setup, site: reform(setup, site, **changes))


SUBTLE, GRADIENTS = {"subtle": True}, {"shows_in": "gradients"}
_reforming(
    "eps_outside_root",
    "ε added outside the layer norm's square root",
    SUBTLE,
    root=lambda v, eps: np.sqrt(v) + eps,
)
_reforming(
    "eps_as_floor", "max(σ², ε) in place of σ² + ε", root=lambda v, eps: np.sqrt(np.maximum(v, eps))
)
_reforming(
    "root_omitted",
    "a layer norm that divides by the variance, with no root",
    root=lambda v, eps: v + eps,
)
_reforming(
    "unbiased_variance",
    "N − 1 in the layer norm's variance",
    SUBTLE,
    variance=lambda v, n: v * (n / (n - 1) if n > 1 else np.nan),
)
_reforming(
    "variance_not_averaged", "a variance that is a sum, not a mean", variance=lambda v, n: v * n
)
_reforming(
    "rms_norm",
    "RMS norm in place of layer norm: the mean is not subtracted",
    SUBTLE,
    mean=lambda mean: 0 * mean,
)
_reforming(
    "variance_not_centered",
    "mean(x²) in place of the layer norm's variance",
    moments=lambda v, x, mean: v + mean * mean,
)
_reforming(
    "bias_before_weight",
    "the layer norm's bias added before its weight multiplies",
    affine=lambda y, w, b: (y + b) * w,
)
_reforming(
    "norm_statistics_detached",
    "the layer norm's mean and variance treated as constants",
    GRADIENTS,
    mean=constant,
    variance=lambda v, n: constant(v),
)
_reforming(
    "norm_variance_detached",
    "the layer norm's variance treated as a constant",
    GRADIENTS,
    variance=lambda v, n: constant(v),
)
_reforming(
    "norm_mean_detached", "the layer norm's mean treated as a constant", GRADIENTS, mean=constant
)
_reforming(
    "constant_row_nan_gradient",
    "a layer norm that goes through std(x), whose gradient is NaN on a constant row",
    GRADIENTS | {"fragile": True},
    variance=lambda v, n: np.sqrt(v) * np.sqrt(v),
)


@deviation("the layer norm's ε ignored, and {number} used", fitted=(1e-4, 1e-7, 1e-2), lacks=True)
def eps_fixed(setup: Setup, site: str, eps: float) -> None:
    reform(setup, site, eps=lambda _: abs(eps))


specimen("eps_fixed_1e5", "layer_norm_eps ignored, and 1e-5 used", "eps_fixed", 1e-5)
specimen("eps_fixed_1e6", "layer_norm_eps ignored, and Flax's 1e-6 used", "eps_fixed", 1e-6)
specimen("eps_omitted", "no ε in the layer norms", "eps_fixed", 0.0, lacks=False)


@deviation("the layer norm's ε multiplied by {number}", fitted=(2.0, 0.3))
def eps_scaled(setup: Setup, site: str, factor: float) -> None:
    reform(setup, site, eps=lambda eps: eps * abs(factor))


@deviation("a one-pass variance, mean(x²) − mean(x)², which cancels far from zero", fragile=True)
def one_pass_variance(setup: Setup, site: str) -> None:
    def stored(x: Array) -> Array:
        return x + (setup.case.format.rounded(plain(x)) - plain(x))

    def moments(_: Array, x: Array, mean: Array) -> Array:
        return stored(row_sum(x * x) / x.shape[-1]) - stored(mean * mean)

    reform(setup, site, moments=moments)


BLOCKS = (*TILES, Law("the next power of two", lambda case: 0))


def _padded(n: int, tile: int) -> int:
    return -(-n // tile) * tile if tile else 1 << (n - 1).bit_length()


@deviation(
    "idle lanes counted in the variance, as a row is padded to a multiple of {number}",
    numbers=BLOCKS,
)
def idle_lanes_in_variance(setup: Setup, site: str, tile: int) -> None:
    def moments(variance: Array, x: Array, mean: Array) -> Array:
        return variance + mean * mean * (_padded(x.shape[-1], tile) / x.shape[-1] - 1)

    reform(setup, site, moments=moments)


@deviation(
    "the layer norm's sums divided by the width padded to a multiple of {number}", numbers=BLOCKS
)
def padded_width_divides(setup: Setup, site: str, tile: int) -> None:
    reform(setup, site, count=lambda n: _padded(n, tile))


@deviation("the layer norm's statistics taken from the first {number} features", numbers=TILES)
def statistics_of_first_tile(setup: Setup, site: str, tile: int) -> None:
    reform(setup, site, counted=lambda x: x[..., :tile], count=lambda n: min(n, tile))


@deviation("the layer norm's sums stopping after {number} features", numbers=TILES)
def statistics_stop(setup: Setup, site: str, tile: int) -> None:
    reform(setup, site, counted=lambda x: x[..., :tile])


@deviation(
    "the last, partial tile of {number} features left out of the layer norm's sums", numbers=TILES
)
def statistics_without_partial_tile(setup: Setup, site: str, tile: int) -> None:
    reform(setup, site, counted=lambda x: x[..., : whole_tiles(x.shape[-1], tile)])


@deviation("the layer norms' biases left out")
def norm_bias_omitted(setup: Setup, site: str) -> None:
    before(setup, site, lambda bias: 0 * bias, position=2)


@deviation("the layer norms' weights left out")
def norm_weight_omitted(setup: Setup, site: str) -> None:
    before(setup, site, lambda weight: 0 * weight + 1, position=1)


@deviation("1 + weight as the layer norm's scale, as in Gemma")
def norm_weight_plus_one(setup: Setup, site: str) -> None:
    before(setup, site, lambda weight: weight + 1, position=1)


@deviation("a layer norm left out")
def norm_omitted(setup: Setup, site: str) -> None:
    setup.steps[site] = Step(
        lambda x, w, b, _: (x, (w, b)), lambda s, dy: (dy, *(p if p is None else 0 * p for p in s))
    )


def _gradient(name: str, text: str, position: int, formula: Callable[..., Array]) -> None:
    """One gradient is `formula(dy, x, normalized, std, weight, y)`."""

    def backward(right: Any, dy: Array, y: Array, x: Array, weight: Any, _: Any, eps: float) -> Any:
        normalized, std, *_ = LAYER_NORM.forward(x, None, None, eps)[1]
        found = list(right)
        if right[position] is not None:
            found[position] = formula(dy, x, normalized, std, 1 if weight is None else weight, y)
        return tuple(found)

    of_gradients(text, name)(lambda setup, site: backward_from(setup, site, backward))


def _dx(g: Array, in_means: Array, normalized: Array, std: Array) -> Array:
    n = g.shape[-1]
    return (g - row_sum(in_means) / n - normalized * row_sum(in_means * normalized) / n) / std


_gradient(
    "norm_gradient_without_weight",
    "the layer norm's weight left out of the input's gradient",
    0,
    lambda dy, x, h, std, w, y: _dx(dy, dy, h, std),
)
_gradient(
    "norm_gradient_means_without_weight",
    "the layer norm's weight left out of the two means in its gradient",
    0,
    lambda dy, x, h, std, w, y: _dx(dy * w, dy, h, std),
)
_gradient(
    "norm_gradient_weight_last",
    "the layer norm's weight applied after the means in its gradient",
    0,
    lambda dy, x, h, std, w, y: w * _dx(dy, dy, h, std),
)
_gradient(
    "norm_gradient_without_std",
    "1 / σ left out of the layer norm's gradient",
    0,
    lambda dy, x, h, std, w, y: _dx(dy * w, dy * w, h, std) * std,
)
_gradient(
    "norm_gradient_from_output",
    "the layer norm's output taken for x̂ in the input's gradient",
    0,
    lambda dy, x, h, std, w, y: _dx(dy * w, dy * w, y, std),
)
_gradient(
    "norm_weight_gradient_from_input",
    "x in place of x̂ in the gradient of the layer norm's weight",
    1,
    lambda dy, x, h, std, w, y: token_sum(dy * x),
)
_gradient(
    "norm_weight_gradient_from_centered",
    "x − μ in place of x̂ in the gradient of the layer norm's weight",
    1,
    lambda dy, x, h, std, w, y: token_sum(dy * h * std),
)
_gradient(
    "norm_weight_gradient_from_output",
    "y in place of x̂ in the gradient of the layer norm's weight",
    1,
    lambda dy, x, h, std, w, y: token_sum(dy * y),
)


@of_gradients("a layer norm whose backward pass uses ε = {number}", fitted=(1e-5, 0.0, 1e-2))
def eps_fixed_in_backward(setup: Setup, site: str, eps: float) -> None:
    def backward(right: Any, dy: Array, y: Array, *inputs: Any) -> Any:
        return LAYER_NORM.backward(LAYER_NORM.forward(*inputs[:3], abs(eps))[1], dy)

    backward_from(setup, site, backward)


@deviation("the layer norm's variance held in float16, where it overflows", shows_in="edge")
def variance_overflow(setup: Setup, site: str) -> None:
    def overflowing(variance: Array, n: int) -> Array:
        too_large = plain(variance) > setup.case.format.largest
        return variance + np.where(too_large, np.inf, 0).astype(variance.dtype)

    reform(setup, site, variance=overflowing)
