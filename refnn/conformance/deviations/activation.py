"""Deviations of the activation."""

import math

from refnn.conformance.deviations.tools import derived, deviation
from refnn.conformance.reference import Setup
from refnn.execution.tracing import normal_cdf
from refnn.irreps import sigmoid
from refnn.kernels.activations import ACTIVATIONS
from refnn.kernels.steps import Step


def replace_gelu(setup: Setup, step: Step) -> None:
    if setup.case.config.activation == "gelu":
        setup.steps["activation"] = step


@deviation("tanh-approximate GELU")
def gelu_tanh(setup: Setup) -> None:
    replace_gelu(setup, ACTIVATIONS["gelu_tanh"])


@deviation("sigmoid-approximate GELU, x σ(1.702 x)")
def gelu_sigmoid(setup: Setup) -> None:
    replace_gelu(setup, derived(lambda x: x * sigmoid(1.702 * x)))


@deviation("erf(x) in place of erf(x / √2) in GELU")
def gelu_erf_unscaled(setup: Setup) -> None:
    replace_gelu(setup, derived(lambda x: x * normal_cdf(math.sqrt(2) * x)))


@deviation("activation ignored: always ReLU")
def always_relu(setup: Setup) -> None:
    setup.steps["activation"] = ACTIVATIONS["relu"]


@deviation("activation ignored: always exact GELU")
def always_gelu(setup: Setup) -> None:
    setup.steps["activation"] = ACTIVATIONS["gelu"]
