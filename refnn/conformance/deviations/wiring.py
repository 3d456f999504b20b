"""Deviations in how the steps are joined, and options that are not honoured."""

from typing import Any

from refnn.conformance.deviations.tools import before, change, deviation
from refnn.conformance.reference import Setup
from refnn.core.arrays import Array
from refnn.kernels.steps import Step


@deviation("pre-norm and post-norm swapped")
def norm_order_swapped(setup: Setup) -> None:
    change(setup, norm_first=not setup.case.config.norm_first)


@deviation("norm_first ignored: always post-norm")
def always_post_norm(setup: Setup) -> None:
    change(setup, norm_first=False)


@deviation("norm_first ignored: always pre-norm")
def always_pre_norm(setup: Setup) -> None:
    change(setup, norm_first=True)


@deviation("the pre-norm residual taken after the norm, not before it")
def residual_after_norm(setup: Setup) -> None:
    if setup.case.config.norm_first:
        _skip_from_norm(setup, "norm1", "residual1")
        _skip_from_norm(setup, "norm2", "residual2")


def _skip_from_norm(setup: Setup, norm_name: str, residual_name: str) -> None:
    norm, passed = setup.steps[norm_name], {}

    def norm_forward(*inputs: Any) -> tuple[Array, Any]:
        passed["y"], saved = norm.forward(*inputs)
        return passed["y"], saved

    def residual_backward(_: None, dy: Array) -> tuple[Array, Array]:
        passed["dy"] = dy
        return 0 * dy, dy

    setup.steps[norm_name] = Step(norm_forward, lambda s, dy: norm.backward(s, dy + passed["dy"]))
    setup.steps[residual_name] = Step(lambda _, h: (passed["y"] + h, None), residual_backward)


@deviation("no residual connection around attention")
def attention_residual_omitted(setup: Setup) -> None:
    before(setup, "residual1", lambda x: 0 * x)


@deviation("no residual connection around the feed-forward block")
def feed_forward_residual_omitted(setup: Setup) -> None:
    before(setup, "residual2", lambda x: 0 * x)


@deviation("the query, key and value biases left out")
def in_proj_bias_omitted(setup: Setup) -> None:
    before(setup, "in_proj", lambda bias: 0 * bias, position=2)


@deviation("the bias of attention's output projection left out")
def out_proj_bias_omitted(setup: Setup) -> None:
    before(setup, "out_proj", lambda bias: 0 * bias, position=2)


@deviation("the weight of attention's output projection transposed")
def out_proj_transposed(setup: Setup) -> None:
    before(setup, "out_proj", lambda weight: weight.T, position=1)
