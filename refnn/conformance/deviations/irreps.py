"""Deviations of the irrep Dense."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from autograd import make_vjp

from refnn.conformance.deviations import tools
from refnn.conformance.deviations.tools import tie
from refnn.conformance.reference import Setup
from refnn.core.arrays import Array, Arrays
from refnn.execution.tracing import put
from refnn.irreps import Block, blocks, layout_of
from refnn.kernels.steps import Step

deviation = functools.partial(tools.deviation, layer="dense")
BIAS = "0+.bias"


def _blocks(setup: Setup) -> tuple[Block, ...]:
    return blocks(*layout_of(setup.case.x.shape))


def _count(block: Block) -> int:
    return block.components.stop - block.components.start


def _around(setup: Setup, formula: Callable[[Callable[..., Array], Array, Arrays], Array]) -> None:
    """Replace the step by `formula(dense, x, params)`, where `dense(x, params)` is the old one."""
    step = setup.steps["dense"]

    def apply(x: Array, params: Arrays, layout: Any) -> Array:
        return formula(
            lambda x, params: step.forward(x, params, layout)[0], x, dict(params.items())
        )

    def backward(inputs: tuple[Any, ...], dy: Array) -> Arrays:
        x, params, layout = inputs
        # Autograd's own arrays lack the judge's noise, so the parameters bring it to the products.
        params = {name: value.view(type(dy)) for name, value in params.items()}
        dx, grads = make_vjp(apply, (0, 1))(x, params, layout)[0](dy)
        return {"x": dx, **grads}

    setup.steps["dense"] = Step(lambda *inputs: (apply(*inputs), inputs), backward)


def _extra_bias(setup: Setup, *where: Any) -> None:
    """Add the bias at these parities and components too."""
    extra = np.zeros((*setup.case.x.shape[-3:-1], 1), bool)
    extra[where] = True
    extra[0, 0] = False
    if setup.case.config.use_bias:
        _around(setup, lambda dense, x, params: dense(x, params) + params[BIAS] * extra)


def _scale_kernels(setup: Setup, scale: Callable[[Block], float]) -> None:
    factors = {block.name + ".kernel": scale(block) for block in _blocks(setup)}
    _around(setup, lambda dense, x, p: dense(x, {n: p[n] * factors.get(n, 1) for n in p}))


def _swap_parities(setup: Setup, swapped: Iterable[Block]) -> None:
    if setup.case.x.shape[-3] == 2:
        others = {b.name: b.name[:-1] + "-+"[b.parity] for b in swapped}
        tie(setup, {f"{name}.kernel": f"{other}.kernel" for name, other in others.items()})


@deviation("the bias added to every component")
def bias_everywhere(setup: Setup) -> None:
    _extra_bias(setup, ...)


@deviation("the bias added to every degree of the first parity")
def bias_on_every_degree(setup: Setup) -> None:
    _extra_bias(setup, 0)


@deviation("the bias added to the pseudoscalars, 0-, too")
def bias_on_pseudoscalars(setup: Setup) -> None:
    _extra_bias(setup, slice(None), 0)


@deviation("the bias added to the vectors, degree 1, too")
def bias_on_vectors(setup: Setup) -> None:
    _extra_bias(setup, slice(None), slice(1, 4))


@deviation("the bias left out")
def dense_bias_omitted(setup: Setup) -> None:
    _around(setup, lambda dense, x, p: dense(x, {n: p[n] * (n != BIAS) for n in p}))


@deviation("the kernel of degree 0 used for every degree")
def kernel_shared_across_degrees(setup: Setup) -> None:
    tie(setup, {f"{b.name}.kernel": f"0{'+-'[b.parity]}.kernel" for b in _blocks(setup)})


@deviation("the even parity's kernels used for the odd parity too")
def kernel_shared_across_parities(setup: Setup) -> None:
    tie(setup, {f"{b.name}.kernel": f"{b.name[:-1]}+.kernel" for b in _blocks(setup) if b.parity})


@deviation("the kernels of the two parities swapped")
def parities_swapped(setup: Setup) -> None:
    _swap_parities(setup, _blocks(setup))


@deviation("the parity axis read as (proper, pseudo), not (even, odd)")
def parities_as_proper_and_pseudo(setup: Setup) -> None:
    _swap_parities(setup, (block for block in _blocks(setup) if int(block.name[:-1]) % 2))


@deviation("square kernels transposed: (out, in)")
def square_kernels_transposed(setup: Setup) -> None:
    if setup.case.x.shape[-1] == setup.case.config.features:
        _around(setup, lambda dense, x, p: dense(x, {n: p[n].T for n in p}))


@deviation("kernels that differ across m: each degree's first component takes the degree below's")
def kernel_differs_across_m(setup: Setup) -> None:
    layout, parities = _blocks(setup), setup.case.x.shape[-3]

    def formula(dense: Callable[..., Array], x: Array, params: Arrays) -> Array:
        y = dense(x, params)
        for below, block in zip(layout, layout[parities:], strict=False):
            first = np.s_[..., block.parity, block.components.start, :]
            y = put(y, first, x[first] @ params[below.name + ".kernel"])
        return y

    _around(setup, formula)


@deviation("e3nn's normalisation: kernels divided by √in_features")
def e3nn_normalization(setup: Setup) -> None:
    _scale_kernels(setup, lambda block: 1 / math.sqrt(setup.case.x.shape[-1]))


@deviation("kernels divided by √(2l + 1)")
def kernel_scaled_by_degree(setup: Setup) -> None:
    _scale_kernels(setup, lambda block: 1 / math.sqrt(_count(block)))


@deviation("a plain reshape between the (m, feature) layout and e3nn's (feature, m)")
def layout_reshaped(setup: Setup) -> None:
    def relaid(x: Array, inward: bool) -> Array:
        result = 0 * x
        for block in _blocks(setup):
            index = np.s_[..., block.parity, block.components, :]
            part, flipped = x[index], (*x.shape[:-3], x.shape[-1], _count(block))
            moved = part.reshape(flipped).swapaxes(-1, -2) if inward else part.swapaxes(-1, -2)
            result = put(result, index, moved.reshape(part.shape))
        return result

    _around(setup, lambda dense, x, params: relaid(dense(relaid(x, True), params), False))


@deviation("each kernel's gradient averaged over m, not summed", shows_in="gradients")
def kernel_gradient_averaged(setup: Setup) -> None:
    counts = {block.name + ".kernel": _count(block) for block in _blocks(setup)}
    tools.wrong_backward(setup, "dense", lambda g: {n: g[n] / counts.get(n, 1) for n in g})


@deviation("the bias's gradient summed over every component", shows_in="gradients")
def bias_gradient_from_everywhere(setup: Setup) -> None:
    step = setup.steps["dense"]

    def backward(saved: Any, dy: Array) -> Arrays:
        return step.backward(saved, dy) | {BIAS: dy.sum(tuple(range(dy.ndim - 1)))}

    setup.steps["dense"] = Step(step.forward, backward)
