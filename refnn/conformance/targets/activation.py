"""The target `activation`, and the deviations of any activation."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refnn.conformance.calling.observation import Caller
from refnn.conformance.cases.axes import Choice, Size
from refnn.conformance.cases.case import Case
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.reference import Setup
from refnn.conformance.judging.verdict import Verdict
from refnn.conformance.targets.shared import deviation as tools
from refnn.conformance.targets.shared.deviation import backward_from, before, derived, plain
from refnn.conformance.targets.shared.one_step import OneStep, permuted_features
from refnn.conformance.targets.shared.property import holds, some
from refnn.conformance.targets.shared.values import FAMILIES, Values, by_name
from refnn.core.arrays import Array
from refnn.execution.tracing import logistic, normal_cdf, positive_part
from refnn.kernels.activations import ACTIVATIONS
from refnn.kernels.steps import Step, Steps


def tails(values: Values) -> None:
    """Around −2, where GELUs differ most."""
    values.first[...] = values.first / 4 - values.rng.uniform(1.5, 3)


def spread(values: Values) -> None:
    """Past where exp and tanh saturate or overflow."""
    factors = {"float16": [4, 12], "float64": [4, 12, 100, 1000]}.get(
        values.recipe.dtype, [4, 12, 100]
    )
    values.first[...] *= values.rng.choice(factors, values.first.shape)


def zeros(values: Values) -> None:
    """ReLU's kink."""
    values.first[values.rng.random(values.first.shape) < 0.5] = 0


class ActivationTarget(OneStep):
    families = by_name(FAMILIES["plain"], spread, tails, zeros, FAMILIES["tiny"])

    def steps(self, case: Case) -> Steps:
        return {"activation": ACTIVATIONS[case.config.activation]}


TARGET = ActivationTarget(
    "activation",
    inputs={"x": "... features"},
    axes=[Size("features"), Choice("activation", ("relu", "gelu", "gelu_tanh"), opt_in=["silu"])],
)
holds(TARGET, "permuting the features permutes the output", some(12), "permutation")(
    permuted_features
)


@holds(TARGET, "f(x) − f(−x) = x", some(12))
def odd_part(subject: Caller, case: Case) -> Verdict:
    positive = case.but(x=np.abs(case.x))
    mirrored = subject.forward(case.but(x=-positive.x)) + positive.x
    return Expectation(positive).judge_pair(subject.forward(positive), mirrored)


deviation = functools.partial(tools.deviation, "activation", step="activation")
GELUS = ("gelu", "gelu_tanh")


def _is(setup: Setup, site: str, *names: str) -> bool:
    return any(setup.steps[site] is ACTIVATIONS[name] for name in names)


def _replacing(name: str, text: str, of: tuple[str, ...], step: Step, **traits: Any) -> None:
    def edit(setup: Setup, site: str) -> None:
        if _is(setup, site, *of):
            setup.steps[site] = step

    deviation(text, name, **traits)(edit)


_replacing("gelu_tanh", "tanh-approximate GELU", ("gelu",), ACTIVATIONS["gelu_tanh"], subtle=True)
_replacing(
    "gelu_sigmoid",
    "sigmoid-approximate GELU, x σ(1.702 x)",
    ("gelu",),
    derived(lambda x: x * logistic(1.702 * x)),
    subtle=True,
)
_replacing(
    "gelu_erf_unscaled",
    "erf(x) in place of erf(x / √2) in GELU",
    ("gelu",),
    derived(lambda x: x * normal_cdf(math.sqrt(2) * x)),
)
_replacing(
    "always_relu",
    "activation ignored: always ReLU",
    tuple(ACTIVATIONS),
    ACTIVATIONS["relu"],
    lacks=True,
)
_replacing(
    "always_gelu",
    "activation ignored: always exact GELU",
    tuple(ACTIVATIONS),
    ACTIVATIONS["gelu"],
    lacks=True,
)
_replacing(
    "gelu_tanh_exact",
    "exact GELU in place of the tanh form",
    ("gelu_tanh",),
    ACTIVATIONS["gelu"],
    lacks=True,
    subtle=True,
    rank=1,
)
_replacing("gelu_as_silu", "SiLU in place of GELU", ("gelu",), ACTIVATIONS["silu"])
_replacing(
    "activation_omitted",
    "the activation left out",
    tuple(ACTIVATIONS),
    Step(lambda x: (x, None), lambda _, dy: dy),
)


def _family(
    name: str,
    text: str,
    of: tuple[str, ...],
    starts: tuple[float, ...],
    formula: Callable[[Array, float], Array],
) -> None:
    def edit(setup: Setup, site: str, number: float) -> None:
        if _is(setup, site, *of):
            setup.steps[site] = derived(lambda x: formula(x, number))

    deviation(text, name, fitted=starts)(edit)


def _tanh_form(x: Array, linear: float, cubic: float) -> Array:
    return x * (0.5 + 0.5 * np.tanh(linear * (x + cubic * x * x * x)))


ROOT = math.sqrt(2 / math.pi)
_family(
    "relu_leaks",
    "a ReLU with slope {number} below 0",
    ("relu",),
    (0.01, 0.2),
    lambda x, a: positive_part(x) - a * positive_part(-x),
)
_family(
    "gelu_cubic_constant",
    "{number} in place of 0.044715 in GELU's tanh form",
    ("gelu_tanh",),
    (0.0, 0.1, 0.4),
    lambda x, c: _tanh_form(x, ROOT, c),
)
_family(
    "gelu_linear_constant",
    "{number} in place of √(2/π) in GELU's tanh form",
    ("gelu_tanh",),
    (0.6, 1.0),
    lambda x, c: _tanh_form(x, c, 0.044715),
)
_family(
    "gelu_argument_scaled",
    "x Φ({number} x) as GELU",
    ("gelu",),
    (0.7, 1.3),
    lambda x, c: x * normal_cdf(c * x),
)
_family(
    "sigmoid_gate",
    "x σ({number} x) as the activation",
    (*GELUS, "silu"),
    (1.5, 0.9),
    lambda x, c: x * logistic(c * x),
)


@deviation("an activation whose exp overflows, and gives NaN", fragile=True)
def activation_overflows(setup: Setup, site: str) -> None:
    highest = math.log(setup.case.format.largest) if setup.case.dtype == "float64" else 88
    exponent = {"gelu_tanh": lambda x: 2 * ROOT * (x + 0.044715 * x**3), "silu": lambda x: x}
    for name in filter(lambda name: _is(setup, site, name), list(exponent)):
        before(
            setup,
            site,
            lambda x, f=exponent[name]: (  # type: ignore[misc]
                x + np.where(np.abs(f(plain(x))) > highest, np.nan, 0).astype(x.dtype)
            ),
        )


def _slope_of(name: str, x: Array) -> Array:
    step = ACTIVATIONS[name]
    return step.backward(step.forward(x)[1], 1.0)


def _slope(
    name: str,
    text: str,
    of: tuple[str, ...],
    slope: Callable[[Array, Array, str], Array],
    **traits: Any,
) -> None:
    """The backward pass multiplies by `slope(x, y, the activation's name)`."""

    def edit(setup: Setup, site: str) -> None:
        for own in [known for known in of if _is(setup, site, known)]:
            backward_from(setup, site, lambda right, dy, y, x, own=own: dy * slope(x, y, own))

    deviation(text, name, shows_in="gradients", **traits)(edit)


SMOOTH = (*GELUS, "silu")
_slope(
    "gelu_gradient_without_density",
    "a GELU slope of Φ(x), without the term x φ(x)",
    ("gelu",),
    lambda x, y, _: normal_cdf(x),
)
_slope(
    "gate_treated_as_constant",
    "the slope of x s(x) taken as s(x)",
    SMOOTH[1:],
    lambda x, y, own: ACTIVATIONS[own].forward(x)[1][1],
)
_slope(
    "gelu_gradient_tanh",
    "the tanh approximation's slope for exact GELU",
    ("gelu",),
    lambda x, y, _: _slope_of("gelu_tanh", x),
    subtle=True,
)
_slope(
    "gelu_tanh_gradient_exact",
    "exact GELU's slope for the tanh form",
    ("gelu_tanh",),
    lambda x, y, _: _slope_of("gelu", x),
    subtle=True,
)
_slope("gradient_of_relu", "ReLU's slope for a smooth activation", SMOOTH, lambda x, y, _: x > 0)
_slope(
    "slope_at_output",
    "the activation's slope taken at its output, not its input",
    SMOOTH,
    lambda x, y, own: _slope_of(own, y),
)
_slope("relu_slope_one_at_zero", "a ReLU slope of 1 at 0", ("relu",), lambda x, y, _: x >= 0)
_slope(
    "relu_slope_half_at_zero",
    "a ReLU slope of ½ at 0, as maximum(x, 0) has in PyTorch and JAX",
    ("relu",),
    lambda x, y, _: (np.sign(x) + 1) / 2,
)


@deviation(
    "the term x s′(x) of the activation's slope multiplied by {number}",
    fitted=(0.5, 2.0),
    shows_in="gradients",
)
def slope_term_scaled(setup: Setup, site: str, factor: float) -> None:
    for own in [known for known in SMOOTH if _is(setup, site, known)]:

        def backward(right: Array, dy: Array, y: Array, x: Array, own: str = own) -> Array:
            gated = dy * ACTIVATIONS[own].forward(x)[1][1]
            return gated + factor * (right - gated)

        backward_from(setup, site, backward)


@deviation(
    "{number} in place of 3 × 0.044715 in the slope of GELU's tanh form",
    fitted=(0.044715, 0.0),
    shows_in="gradients",
)
def gelu_slope_constant(setup: Setup, site: str, constant: float) -> None:
    def backward(right: Array, dy: Array, y: Array, x: Array) -> Array:
        s = ACTIVATIONS["gelu_tanh"].forward(x)[1][1]
        return dy * (s + 2 * s * (1 - s) * x * ROOT * (1 + constant * x * x))

    if _is(setup, site, "gelu_tanh"):
        backward_from(setup, site, backward)
