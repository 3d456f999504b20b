"""Deviations of the encoder's backward pass alone. Those of the norms are in layer_norm.py."""

import functools
import math

from refnn.conformance.deviations import tools
from refnn.conformance.deviations.activation import replace_gelu
from refnn.conformance.deviations.tools import wrong_backward
from refnn.conformance.reference import Setup
from refnn.core.arrays import Array, Arrays
from refnn.kernels.activations import (
    gelu_forward,
    gelu_tanh_backward,
    gelu_tanh_forward,
    relu_forward,
)
from refnn.kernels.steps import Step

deviation = functools.partial(tools.deviation, shows_in="gradients")


@deviation("the attention weights treated as constants, as by a fused step with no gradient")
def attention_weights_detached(setup: Setup) -> None:
    wrong_backward(setup, "softmax", lambda dscores: 0 * dscores)


@deviation("a softmax gradient of p dp, without the term − p Σ p dp")
def softmax_gradient_without_sum(setup: Setup) -> None:
    step = setup.steps["softmax"]
    setup.steps["softmax"] = Step(lambda s: (step.forward(s)[0],) * 2, lambda p, dp: p * dp)


@deviation("1 / √d missing from the gradients of queries and keys")
def scale_missing_in_backward(setup: Setup) -> None:
    root = math.sqrt(setup.case.x.shape[-1] // setup.case.config.nhead)
    wrong_backward(setup, "scores", lambda dq, dk: (dq * root, dk * root))


@deviation("a GELU slope of Φ(x), without the term x φ(x)")
def gelu_gradient_without_density(setup: Setup) -> None:
    replace_gelu(setup, Step(gelu_forward, lambda saved, dy: dy * saved[1]))


@deviation("the tanh approximation's slope for exact GELU")
def gelu_gradient_tanh(setup: Setup) -> None:
    step = Step(gelu_forward, lambda s, dy: gelu_tanh_backward(gelu_tanh_forward(s[0])[1], dy))
    replace_gelu(setup, step)


def _relu_slope_at_zero(setup: Setup, slope: float) -> None:
    def backward(x: Array, dy: Array) -> Array:
        return dy * (x > 0) + dy * (x == 0) * slope

    if setup.case.config.activation == "relu":
        setup.steps["activation"] = Step(lambda x: (relu_forward(x)[0], x), backward)


@deviation("a ReLU slope of 1 at 0")
def relu_slope_one_at_zero(setup: Setup) -> None:
    _relu_slope_at_zero(setup, 1)


@deviation("a ReLU slope of ½ at 0, as maximum(x, 0) has in PyTorch and JAX")
def relu_slope_half_at_zero(setup: Setup) -> None:
    _relu_slope_at_zero(setup, 0.5)


@deviation("no gradient through the residual connection around attention")
def residual_gradient_dropped(setup: Setup) -> None:
    wrong_backward(setup, "residual1", lambda dx, dbranch: (0 * dx, dbranch))


@deviation("the parameters' gradients averaged over the batch, not summed")
def gradients_averaged(setup: Setup) -> None:
    def average(results: Arrays) -> None:
        for name in results.keys() & setup.case.params.keys():
            results[name] = results[name] / max(len(setup.case.x), 1)

    setup.afterwards.append(average)


# The next two break the contract, so the guard around a backend names them with no search.
@deviation("a parameter's gradient missing", shows_in="contract")
def gradient_missing(setup: Setup) -> None:
    def drop(results: Arrays) -> None:
        results.pop("linear1.weight", None)

    setup.afterwards.append(drop)


@deviation("a weight's gradient transposed", shows_in="contract")
def weight_gradient_transposed(setup: Setup) -> None:
    def transpose(results: Arrays) -> None:
        if "x" in results:
            results["self_attn.in_proj_weight"] = results["self_attn.in_proj_weight"].T

    setup.afterwards.append(transpose)
