"""Deviations of the layer norms."""

from typing import Any

import numpy as np

from refnn.conformance.deviations.tools import before, change, derived, deviation, tie
from refnn.conformance.reference import Setup
from refnn.core.arrays import Array
from refnn.execution.tracing import constant, row_sum

NORMS = ("norm1", "norm2")


def reform(setup: Setup, **changes: Any) -> None:
    """Change parts of the formula. Changes add up, as real ports often have two."""
    form = setup.forms["norm"] = setup.forms.get("norm", {}) | changes

    def norm(x: Array, scale: Array | None, bias: Array | None, eps: float) -> Array:
        n = x.shape[-1]
        mean = form.get("mean", lambda mean: mean)(row_sum(x) / n)
        centered = x - mean
        variance = row_sum(centered * centered) / n
        if "moments" in form:
            variance = form["moments"](row_sum(x * x) / n, mean * mean)
        variance = form.get("variance", lambda v, n: v)(variance, n)
        y = centered / form.get("root", lambda v, eps: np.sqrt(v + eps))(variance, eps)
        y = y if scale is None else y * scale
        return y if bias is None else y + bias

    setup.steps |= dict.fromkeys(NORMS, derived(norm))


@deviation("ε added outside the layer norm's square root")
def eps_outside_root(setup: Setup) -> None:
    reform(setup, root=lambda variance, eps: np.sqrt(variance) + eps)


@deviation("layer_norm_eps ignored, and 1e-5 used")
def eps_fixed_1e5(setup: Setup) -> None:
    change(setup, layer_norm_eps=1e-5)


@deviation("layer_norm_eps ignored, and Flax's 1e-6 used")
def eps_fixed_1e6(setup: Setup) -> None:
    change(setup, layer_norm_eps=1e-6)


@deviation("no ε in the layer norms")
def eps_omitted(setup: Setup) -> None:
    change(setup, layer_norm_eps=0.0)


@deviation("N − 1 in the layer norm's variance")
def unbiased_variance(setup: Setup) -> None:
    reform(setup, variance=lambda variance, n: variance * (n / (n - 1) if n > 1 else np.nan))


@deviation("a one-pass variance, mean(x²) − mean(x)², which cancels far from zero", fragile=True)
def one_pass_variance(setup: Setup) -> None:
    def stored(x: Array) -> Array:
        plain = np.asarray(constant(x))
        return x + (setup.case.format.rounded(plain) - plain)

    reform(setup, moments=lambda squares, squared: stored(squares) - stored(squared))


@deviation("RMS norm in place of layer norm: the mean is not subtracted")
def rms_norm(setup: Setup) -> None:
    reform(setup, mean=lambda mean: 0 * mean)


@deviation("norm1's parameters used in both layer norms")
def norm1_used_twice(setup: Setup) -> None:
    tie(setup, {"norm2.weight": "norm1.weight", "norm2.bias": "norm1.bias"})


@deviation("the parameters of norm1 and norm2 swapped")
def norms_swapped(setup: Setup) -> None:
    pairs = [NORMS, NORMS[::-1]]
    tie(setup, {f"{a}.{part}": f"{b}.{part}" for a, b in pairs for part in ("weight", "bias")})


@deviation("the layer norms' biases left out")
def norm_bias_omitted(setup: Setup) -> None:
    for name in NORMS:
        before(setup, name, lambda bias: 0 * bias, position=2)


@deviation("the layer norm's mean and variance treated as constants", shows_in="gradients")
def norm_statistics_detached(setup: Setup) -> None:
    reform(setup, mean=constant, variance=lambda variance, n: constant(variance))


@deviation("the layer norm's variance treated as a constant", shows_in="gradients")
def norm_variance_detached(setup: Setup) -> None:
    reform(setup, variance=lambda variance, n: constant(variance))


@deviation(
    "a layer norm that goes through std(x), whose gradient is NaN on a constant row",
    shows_in="gradients",
    fragile=True,
)
def constant_row_nan_gradient(setup: Setup) -> None:
    reform(setup, variance=lambda variance, n: np.sqrt(variance) * np.sqrt(variance))
