"""The target `tensor`: e3x's tensor product of irrep features."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from refnn.conformance.calling.observation import Caller
from refnn.conformance.cases.axes import EDGES, Choice, Size
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.plan import Group, Planner
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.reference import Setup
from refnn.conformance.judging.verdict import Verdict, worst
from refnn.conformance.targets.shared import deviation as tools
from refnn.conformance.targets.shared.deviation import after, before, through
from refnn.conformance.targets.shared.general import FACTORS
from refnn.conformance.targets.shared.irreps import POINTS, add_equivariance, wrong_blocks
from refnn.conformance.targets.shared.layer import LayerTarget
from refnn.conformance.targets.shared.property import holds, some
from refnn.core.arrays import Array
from refnn.execution.tracing import put
from refnn.irreps import Block, layout_of
from refnn.irreps.coupling import coefficients, triangles
from refnn.irreps.layout import orders_of
from refnn.irreps.paths import (
    Layouts,
    Rule,
    kernel_shape,
    layouts_in,
    parities_multiply,
    paths_into,
    product_layout,
    terms_of,
)
from refnn.kernels.steps import Step
from refnn.layers.irrep_tensor import IrrepTensor

DEGREES = ("max_degree1", "max_degree2", "max_degree")


@dataclasses.dataclass(frozen=True)
class TensorConfig:
    """The options of `refnn.IrrepTensor`. A planned case always has its `max_degree` set."""

    max_degree: int | None = None
    include_pseudotensors: bool = True


def _planned(recipe: Recipe) -> Layouts:
    first, second = ((recipe[f"parities{n}"], recipe[f"max_degree{n}"]) for n in (1, 2))
    degree = min(recipe["max_degree"], first[1] + second[1])
    return first, second, product_layout(first, second, degree, recipe["include_pseudotensors"])


def _layouts(case: Case) -> Layouts:
    return layouts_in(case.params["kernel"].shape)


class TensorTarget(LayerTarget):
    layer, config, rows = IrrepTensor, TensorConfig, "points"

    def plan(self, planner: Planner) -> list[Group]:
        deal, families = planner.deal, itertools.cycle(list(self.families)[1:])
        options = planner.every("parities1", "parities2", "include_pseudotensors")
        usual = [
            dict(zip(DEGREES, each, strict=True))
            for each in ((1, 1, 2), (2, 2, 2), (2, 1, 3), (0, 2, 2), (1, 3, 1))
        ]
        high = [
            dict(zip(DEGREES, each, strict=True)) | {"points": 2, "features": 2}
            for each in ((4, 4, 8), (3, 3, 6), (6, 1, 6), (2, 5, 7), (6, 6, 2), (8, 2, 8))
        ]
        small = dict.fromkeys(DEGREES, 1)
        return [
            [deal(["plain", next(families)], **o, **degrees) for o in options for degrees in usual],
            [deal(["plain"], **degrees) for degrees in high],
            [deal(["plain"], features=n, **small) for n in self.axes["features"].others[:-2]],
            [planner.alone(["plain"], features=n) for n in self.axes["features"].others[-2:]],
            [deal(["plain"], points=n, **small) for n in POINTS.others],
            [deal(["plain"], points=n, features=n, **small) for n in (2, 4)],
        ]

    def wide(self, planner: Planner) -> Group:
        degrees = dict.fromkeys(DEGREES, 2)
        return [planner.deal(["plain"], points=64, leading_axes=1, features=16, **degrees)]

    def beside(self, large: Mapping[str, Any]) -> dict[str, Any]:
        return {"points": 2, "leading_axes": 1, **dict.fromkeys(DEGREES, 1)}

    def well_posed(self, recipe: Recipe) -> Recipe:
        return recipe.but(max_degree=_planned(recipe)[2][1])

    def size(self, recipe: Recipe) -> int:
        a, b, c = ((degree + 1) ** 2 for _, degree in _planned(recipe))
        points = math.prod(self.shape(["..."], recipe))
        return recipe["features"] * (points * (a + b * c) + a * b * c)

    def case(self, recipe: Recipe, rng: np.random.Generator) -> Case:
        layouts, leading = _planned(recipe), self.shape(["..."], recipe)
        arrays = {
            name: rng.standard_normal((*leading, parities, (degree + 1) ** 2, recipe["features"]))
            for name, (parities, degree) in zip(self.inputs, layouts, strict=False)
        }
        # Entries that belong to no path are drawn too, as a backend must ignore them.
        kernel = rng.standard_normal((*kernel_shape(layouts), recipe["features"]))
        arrays["kernel"] = kernel / np.sqrt(paths_into(layouts))
        values = self.filled(recipe, rng, arrays)
        config = TensorConfig(layouts[2][1], recipe["include_pseudotensors"])
        params = {"kernel": values.pop("kernel")}
        return Case(recipe.dtype, config, params=params, seed=recipe.seed, **values)

    def axes_of(self, case: Case) -> dict[str, Any]:
        axes = {n: v for n, v in super().axes_of(case).items() if not n.startswith("components")}
        return axes | {n: layout[1] for n, layout in zip(DEGREES, _layouts(case), strict=True)}

    def output_shape(self, case: Case) -> tuple[int, ...]:
        leading = np.broadcast_shapes(case.x1.shape[:-3], case.x2.shape[:-3])
        parities, degree = _layouts(case)[2]
        return (*leading, parities, (degree + 1) ** 2, case.x1.shape[-1])

    def hints(self, subject: Any, failures: Sequence[Any]) -> list[str]:
        return wrong_blocks(failures)


TARGET = TensorTarget(
    "tensor",
    inputs={
        "x1": "... parities1 components1 features",
        "x2": "... parities2 components2 features",
    },
    output="... parities components features",
    axes=[
        POINTS,
        Choice("parities1", (1, 2)),
        Choice("parities2", (1, 2)),
        *(Size(name, (0, 1, 1, 2, 2, 3), (), least=0, most=21, simplest=0) for name in DEGREES),
        Size("features", (2, 3, 4, 7), (1, *EDGES, 260, 1031, 4133)),
        Choice("include_pseudotensors", (True, False)),
    ],
)
add_equivariance(
    TARGET,
    lambda r: r["max_degree1"] + r["max_degree2"],
    lambda r: r["parities1"] * r["parities2"] > 1,
)


@holds(TARGET, "the output is linear in each input", some(12))
def bilinear(subject: Caller, case: Case) -> Verdict:
    """An input's two parts add up to it exactly, and doubling and negating one is exact."""
    rng, y, expectation = np.random.default_rng(case.seed), subject.forward(case), Expectation(case)
    verdicts = []
    for name, x in case.inputs.items():
        chosen = rng.random(x.shape) < 0.5
        parts = case.but(**{name: x * chosen * -2}), case.but(**{name: x * ~chosen})
        first, second = map(subject.observe, parts)
        verdict = expectation.judge_pair(y, second.output - first.output / 2)
        # Parts that cancel have larger errors than their sum, so each may answer for itself.
        verdicts.append(verdict if verdict.passed else worst([first.verdict, second.verdict]))
    return worst(verdicts)


deviation = functools.partial(tools.deviation, "tensor")


def _scale_paths(setup: Setup, factor: Callable[[int, int, int], float]) -> None:
    """Multiply each path by a function of its three degrees."""
    degrees = [degree for _, degree in _layouts(setup.case)]
    factors = np.ones([size for degree in degrees for size in (1, degree + 1)] + [1])
    for l1, l2, l3 in triangles(*degrees):
        factors[0, l1, 0, l2, 0, l3] = factor(l1, l2, l3)
    through(setup, "params.kernel", lambda kernel: kernel * factors)


@deviation("the paths of odd l1 + l2 + l3 negated, as if a × b were b × a")
def odd_paths_negated(setup: Setup) -> None:
    _scale_paths(setup, lambda *degrees: (-1) ** sum(degrees))


@deviation(
    "the power of i left out of the coefficients: paths with l1 + l2 − l3 = 2, 3, 6, … negated"
)
def phase_omitted(setup: Setup) -> None:
    _scale_paths(setup, lambda l1, l2, l3: (-1) ** ((l1 + l2 - l3) // 2))


@deviation("the paths of odd l1 + l2 + l3 left out, as in a product of harmonics")
def odd_paths_omitted(setup: Setup) -> None:
    _scale_paths(setup, lambda *degrees: 1 - sum(degrees) % 2)


@deviation("the paths with l1 > l2 transposed from those of l2 × l1, without (−1)^(l1 + l2 + l3)")
def mirrored_paths_unsigned(setup: Setup) -> None:
    _scale_paths(setup, lambda l1, l2, l3: (-1) ** (l1 + l2 + l3) if l1 > l2 else 1)


@deviation("the output's degrees above those of both inputs left at zero")
def higher_degrees_omitted(setup: Setup) -> None:
    highest = max(degree for _, degree in _layouts(setup.case)[:2])
    _scale_paths(setup, lambda l1, l2, l3: l3 <= highest)


@deviation("each path's sign chosen so that its first coefficient is positive")
def signs_from_first_coefficient(setup: Setup) -> None:
    _scale_paths(setup, lambda *degrees: np.sign((c := coefficients(*degrees))[c != 0][0]))


def _paths(case: Case) -> list[tuple[int, int, int]]:
    found = triangles(*(degree for _, degree in _layouts(case)))
    return sorted(found, key=sum)[:65]  # all of them, up to degree 4


@deviation(
    "the path {site[0]} × {site[1]} → {site[2]} multiplied by {number}",
    sites=_paths,
    fitted=FACTORS,
)
def path_scaled(setup: Setup, site: tuple[int, int, int], factor: float) -> None:
    _scale_paths(setup, lambda *degrees: factor if degrees == site else 1)


@deviation("Wigner's 3j symbols for the coefficients: each path divided by √(2 l3 + 1)")
def wigner_3j_normalization(setup: Setup) -> None:
    _scale_paths(setup, lambda l1, l2, l3: (2 * l3 + 1) ** -0.5)


@deviation("each path multiplied by √(2 l3 + 1)")
def paths_scaled_by_degree(setup: Setup) -> None:
    _scale_paths(setup, lambda l1, l2, l3: (2 * l3 + 1) ** 0.5)


@deviation("coefficients for harmonics of norm √(2l + 1), on all three arrays")
def component_normalization(setup: Setup) -> None:
    _scale_paths(setup, lambda l1, l2, l3: ((2 * l1 + 1) * (2 * l2 + 1) / (2 * l3 + 1)) ** 0.5)


@deviation("e3nn's normalisation: each output block divided by √(its number of paths)")
def divided_by_path_count(setup: Setup) -> None:
    counts = paths_into(_layouts(setup.case))
    through(setup, "params.kernel", lambda kernel: kernel / np.sqrt(counts))


Formula = Callable[[Array], Array]
Basis = Callable[[int], tuple[Sequence[int], Any]]  # each component's order m, and its sign
PLACES = {
    "all three arrays": ("x1", "x2", "y"),
    "the inputs": ("x1", "x2"),
    "the output": ("y",),
    "x1": ("x1",),
    "x2": ("x2",),
}


def _around(setup: Setup, place: str, inward: Formula, outward: Formula) -> None:
    for name in PLACES[place]:
        if name == "y":
            after(setup, "tensor", outward)
        else:
            before(setup, "tensor", inward, position=int(name[1]) - 1)


def _in_basis(setup: Setup, place: str, basis: Basis) -> None:
    """Read and write these arrays as if the components of each degree were those of `basis`."""

    def changed(x: Array, inward: bool) -> Array:
        order, signs = list[int](), list[int]()
        for degree in range(layout_of(x.shape)[1] + 1):
            orders, sign = basis(degree)
            order += [degree**2 + orders_of(degree).index(m) for m in orders]
            signs += list(np.broadcast_to(sign, len(orders)))
        column = np.array(signs, x.dtype)[:, None]
        return (x * column)[..., np.argsort(order), :] if inward else x[..., order, :] * column

    _around(
        setup,
        place,
        functools.partial(changed, inward=True),
        functools.partial(changed, inward=False),
    )


@deviation(
    "components in the order m = −l, …, +l, as in e3nn, in {site}", sites=lambda _: list(PLACES)
)
def components_ascending(setup: Setup, place: str) -> None:
    _in_basis(setup, place, lambda degree: (range(-degree, degree + 1), 1))


@deviation("components in the order m = +l, …, −l, in {site}", sites=lambda _: list(PLACES))
def components_descending(setup: Setup, place: str) -> None:
    _in_basis(setup, place, lambda degree: (range(degree, -degree - 1, -1), 1))


@deviation("the components +m and −m exchanged, in {site}", sites=lambda _: list(PLACES))
def orders_exchanged(setup: Setup, place: str) -> None:
    _in_basis(setup, place, lambda degree: ([-m for m in orders_of(degree)], 1))


@deviation("the Condon–Shortley sign (−1)^m, in {site}", sites=lambda _: list(PLACES)[1:], rank=1)
def condon_shortley_sign(setup: Setup, place: str) -> None:
    _in_basis(setup, place, lambda n: (orders_of(n), 1 - np.array(orders_of(n)) % 2 * 2))


@deviation(
    "the parity axis read as (proper, pseudo), not (even, odd), in {site}",
    sites=lambda _: list(PLACES),
)
def tensor_parities_as_proper_and_pseudo(setup: Setup, place: str) -> None:
    def exchanged(x: Array) -> Array:
        odd = np.sqrt(np.arange(x.shape[-2])).astype(int)[:, None] % 2 == 1
        return x * ~odd + x[..., ::-1, :, :] * odd

    _around(setup, place, exchanged, exchanged)
    if len(PLACES[place]) == 3:  # the kernel has those axes too
        through(setup, "params.kernel", _exchanged_in_kernel)


def _exchanged_in_kernel(kernel: Array) -> Array:
    for axis in (0, 2, 4):
        earlier = (slice(None),) * axis
        odd, flipped = (*earlier, slice(None), np.s_[1::2]), (*earlier, np.s_[::-1], np.s_[1::2])
        kernel = put(kernel * 1, odd, kernel[flipped])
    return kernel


def _by_rule(rule: Rule, setup: Setup) -> None:
    step, layouts = setup.steps["tensor"], _layouts(setup.case)

    def forward(x1: Array, x2: Array, kernel: Array, _: Any) -> tuple[Array, Any]:
        return step.forward(x1, x2, kernel, terms_of(layouts, kernel.dtype, rule))

    setup.steps["tensor"] = Step(forward, step.backward)


def _is_proper(block: Block) -> bool:
    return block.sign == (-1) ** block.degree


RULES: dict[str, tuple[str, Rule]] = {
    "parity_ignored": ("no parity rule: every entry of the kernel is a path", lambda *_: True),
    "odd_times_odd_is_odd": (
        "odd times odd taken as odd",
        lambda a, b, c: c.sign == min(a.sign, b.sign),
    ),
    "odd_times_odd_omitted": (
        "the paths from two odd blocks left out",
        lambda a, b, c: parities_multiply(a, b, c) and max(a.sign, b.sign) > 0,
    ),
    "parity_rule_inverted": (
        "the parity rule inverted",
        lambda a, b, c: not parities_multiply(a, b, c),
    ),
    "parity_of_first_input": (
        "the parity of x1 for the product's",
        lambda a, b, c: c.sign == a.sign,
    ),
    "parity_from_index": (
        "the index on the parity axis taken for the parity, also where P = 1",
        lambda a, b, c: c.parity == a.parity ^ b.parity,
    ),
    "pseudotensor_inputs_omitted": (
        "the paths from pseudotensors left out",
        lambda a, b, c: parities_multiply(a, b, c) and _is_proper(a) and _is_proper(b),
    ),
}
for _name, (_text, _rule) in RULES.items():
    deviation(_text, _name)(functools.partial(_by_rule, _rule))


@deviation("the kernel's axes for x1 and for x2 swapped")
def kernel_axes_swapped(setup: Setup) -> None:
    if (layouts := _layouts(setup.case))[0] == layouts[1]:
        through(setup, "params.kernel", lambda kernel: kernel.transpose((2, 3, 0, 1, 4, 5, 6)))


@deviation(
    "the gradient of {site} taken as if the product were symmetric",
    sites=lambda _: ["x2", "x1"],
    shows_in="gradients",
)
def gradient_as_if_symmetric(setup: Setup, name: str) -> None:
    step, position = setup.steps["tensor"], int(name[1]) - 1

    def backward(right: Any, dy: Array, y: Array, x1: Array, x2: Array, *rest: Any) -> Any:
        kernel, coupling = rest
        signs = (1 - np.indices(kernel.shape)[1:6:2].sum(0) % 2 * 2).astype(kernel.dtype)
        wrong = step.backward(step.forward(x1, x2, kernel * signs, coupling)[1], dy)
        return tuple((wrong if n == position else right)[n] for n in range(3))

    tools.backward_from(setup, "tensor", backward)
