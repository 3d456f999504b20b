"""The target `dense`: e3x's irrep Dense."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from autograd import make_vjp

from refnn.conformance.calling.observation import Caller
from refnn.conformance.cases.axes import EDGES, Choice, Size
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.plan import Group, Planner
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.reference import Setup
from refnn.conformance.judging.verdict import Verdict
from refnn.conformance.targets.shared import deviation as tools
from refnn.conformance.targets.shared.deviation import TILES, tie, whole_tiles
from refnn.conformance.targets.shared.irreps import POINTS, add_equivariance, wrong_blocks
from refnn.conformance.targets.shared.layer import LayerTarget
from refnn.conformance.targets.shared.property import holds, some
from refnn.core.arrays import Array, Arrays
from refnn.execution.tracing import put
from refnn.irreps import Block, blocks, layout_of
from refnn.kernels.steps import Step
from refnn.layers.irrep_dense import IrrepDense

BIAS = "0+.bias"


@dataclasses.dataclass(frozen=True)
class DenseConfig:
    """The options of `refnn.IrrepDense`."""

    features: int
    use_bias: bool = True
    precision: str | None = None


class DenseTarget(LayerTarget):
    layer, config, rows = IrrepDense, DenseConfig, "points"
    small_operand = ("x", "bias")

    def plan(self, planner: Planner) -> list[Group]:
        deal, families = planner.deal, itertools.cycle(list(self.families)[1:])
        degrees = self.axes["max_degree"].usual
        options = [
            deal(["plain", next(families)], max_degree=n, **fixed)
            for n in degrees
            for fixed in planner.every("parities", "use_bias")
        ]
        pairs = zip((1, *EDGES, 5, 260), (5, *EDGES[::-1], 260, 1), strict=True)
        widths = [
            deal(["plain", "sparse"], in_features=n_in, features=n_out) for n_in, n_out in pairs
        ]
        equal = [
            deal(["plain"], in_features=n, features=n, points=n, max_degree=math.isqrt(n) - 1)
            for n in (1, 2, 4, 9, 16)
        ]
        return [
            options,
            widths,
            equal,
            planner.each_size(["plain"], "points", "max_degree", "in_features", "features"),
        ]

    def wide(self, planner: Planner) -> Group:
        return [
            planner.deal(
                ["plain"], points=64, leading_axes=1, max_degree=2, in_features=16, features=32
            )
        ]

    def beside(self, large: Mapping[str, Any]) -> dict[str, Any]:
        return {"max_degree": 1, "points": 2, "leading_axes": 1}

    def _leading(self, recipe: Recipe) -> tuple[int, ...]:
        return (*self.shape(["..."], recipe), recipe["parities"], (recipe["max_degree"] + 1) ** 2)

    def size(self, recipe: Recipe) -> int:
        kernels = recipe["parities"] * (recipe["max_degree"] + 1) * recipe["in_features"]
        widths = recipe["in_features"] + recipe["features"]
        return math.prod(self._leading(recipe)) * widths + kernels * recipe["features"]

    def case(self, recipe: Recipe, rng: np.random.Generator) -> Case:
        width, features = recipe["in_features"], recipe["features"]
        arrays = {"x": rng.standard_normal((*self._leading(recipe), width))}
        for block in blocks(recipe["parities"], recipe["max_degree"]):
            arrays[f"{block.name}.kernel"] = rng.standard_normal((width, features)) / width**0.5
        if recipe["use_bias"]:
            arrays[BIAS] = rng.choice([-1, 1], features) * rng.uniform(0.5, 1.5, features)
        params = self.filled(recipe, rng, arrays)
        config = DenseConfig(features, recipe["use_bias"])
        return Case(recipe.dtype, config, params.pop("x"), params, seed=recipe.seed)

    def axes_of(self, case: Case) -> dict[str, Any]:
        axes = super().axes_of(case)
        return axes | {"max_degree": math.isqrt(axes.pop("components")) - 1}

    def output_shape(self, case: Case) -> tuple[int, ...]:
        return (*case.x.shape[:-1], case.config.features)

    def hints(self, subject: Any, failures: Sequence[Any]) -> list[str]:
        return wrong_blocks(failures)


TARGET = DenseTarget(
    "dense",
    inputs={"x": "... parities components in_features"},
    output="... parities components features",
    axes=[
        POINTS,
        Choice("parities", (1, 2)),
        Size("max_degree", range(7), (8, 11), least=0, simplest=0),
        Size("in_features", (2, 3, 4, 7), (1031, 4133)),
        Size("features", (2, 3, 4, 7), (1031, 4133)),
        Choice("use_bias", (True, False)),
    ],
)
add_equivariance(TARGET, lambda r: r["max_degree"], lambda r: r["parities"] > 1)


@holds(
    TARGET,
    "a zero input gives the bias on 0+, and zeros elsewhere",
    some(12, lambda r: r["use_bias"]),
)
def bias_on_scalars(subject: Caller, case: Case) -> Verdict:
    return subject.observe(case.but(x=np.zeros_like(case.x))).verdict


@holds(
    TARGET,
    "nothing mixes across degree, parity or m",
    some(16, lambda r: r["max_degree"] or r["parities"] > 1),
)
def no_mixing(subject: Caller, case: Case) -> Verdict:
    components = case.x.shape[-3:-1]
    chosen = np.random.default_rng(case.seed).integers(math.prod(components))
    alone = (np.arange(math.prod(components)) == chosen).reshape(components)
    lit, dark = case.but(x=case.x * alone[..., None]), case.but(x=np.zeros_like(case.x))
    others = np.broadcast_to(~alone, case.x.shape[:-1])
    return Expectation(lit).judge_pair(subject.forward(dark), subject.forward(lit), others)


@holds(TARGET, "any leading axes act as one", some(12, lambda r: r["leading_axes"] != 1))
def leading_axes(subject: Caller, case: Case) -> Verdict:
    flat = case.but(x=case.x.reshape(-1, *case.x.shape[-3:]), dy=None)
    first, second = subject.forward(case), subject.forward(flat)
    return Expectation(case).judge_pair(first, second.reshape(first.shape))


deviation = functools.partial(tools.deviation, "dense")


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
        tie(
            setup,
            {f"params.{name}.kernel": f"params.{other}.kernel" for name, other in others.items()},
        )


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
    tie(
        setup,
        {f"params.{b.name}.kernel": f"params.0{'+-'[b.parity]}.kernel" for b in _blocks(setup)},
    )


@deviation("the even parity's kernels used for the odd parity too")
def kernel_shared_across_parities(setup: Setup) -> None:
    tie(
        setup,
        {
            f"params.{b.name}.kernel": f"params.{b.name[:-1]}+.kernel"
            for b in _blocks(setup)
            if b.parity
        },
    )


@deviation("the kernels of the two parities swapped")
def parities_swapped(setup: Setup) -> None:
    _swap_parities(setup, _blocks(setup))


@deviation("the parity axis read as (proper, pseudo), not (even, odd)")
def parities_as_proper_and_pseudo(setup: Setup) -> None:
    _swap_parities(setup, (block for block in _blocks(setup) if block.degree % 2))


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


@deviation("the kernel of degree {number} used for every higher degree", numbers=(2, 1, 3, 4, 5, 6))
def kernel_of_last_degree(setup: Setup, last: int) -> None:
    layout, parities = _blocks(setup), setup.case.x.shape[-3]
    beyond = layout[(last + 1) * parities :]
    tie(
        setup,
        {
            f"params.{b.name}.kernel": f"params.{layout[last * parities + b.parity].name}.kernel"
            for b in beyond
        },
    )


@deviation("the last, partial tile of {number} input features left out", numbers=TILES)
def dense_partial_tile_dropped(setup: Setup, tile: int) -> None:
    width = setup.case.x.shape[-1]
    _around(setup, lambda dense, x, p: dense(x * (np.arange(width) < whole_tiles(width, tile)), p))
