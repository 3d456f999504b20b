"""The target `linear`, and the deviations of any linear map."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from refnn.conformance.calling.observation import Caller
from refnn.conformance.cases.axes import Choice, Size
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.plan import Group, Planner
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.reference import Setup
from refnn.conformance.judging.verdict import Verdict
from refnn.conformance.targets.shared import deviation as tools
from refnn.conformance.targets.shared.deviation import TILES, backward_from, before, whole_tiles
from refnn.conformance.targets.shared.one_step import OneStep
from refnn.conformance.targets.shared.property import holds, some
from refnn.conformance.targets.shared.values import FAMILIES, Values, by_name
from refnn.core.arrays import Array
from refnn.execution.tracing import as_rows
from refnn.kernels.linear import LINEAR
from refnn.kernels.steps import Step, Steps


def positive(values: Values) -> None:
    """Terms of one sign, whose sum stalls in a narrow accumulator."""
    for array in values.arrays.values():
        np.abs(array, out=array)


class LinearTarget(OneStep):
    families = FAMILIES | by_name(positive)
    small_operand = ("x", "bias")

    def plan(self, planner: Planner) -> list[Group]:
        long_sums = [planner.deal(["positive"], in_features=n) for n in (300, 4133)]
        return [*super().plan(planner), long_sums]

    def steps(self, case: Case) -> Steps:
        return {"linear": LINEAR}


TARGET = LinearTarget(
    "linear",
    inputs={"x": "... in_features"},
    params={"weight": "features in_features", "bias": "features"},
    output="... features",
    axes=[Size("in_features"), Size("features"), Choice("bias", (True, False))],
)


@holds(TARGET, "a zero input gives the bias", some(12))
def zero_input(subject: Caller, case: Case) -> Verdict:
    return subject.observe(case.but(x=np.zeros_like(case.x))).verdict


@holds(TARGET, "the order of the input's features does not matter", some(12))
def permutation(subject: Caller, case: Case) -> Verdict:
    order = np.random.default_rng(case.seed).permutation(case.x.shape[-1])
    twin = case.but(x=case.x[..., order], **{"params.weight": case.params["weight"][:, order]})
    return Expectation(case).judge_pair(subject.forward(case), subject.forward(twin))


deviation = functools.partial(tools.deviation, "linear", step="linear")


@deviation("a linear map's bias left out")
def bias_omitted(setup: Setup, site: str) -> None:
    before(setup, site, lambda bias: 0 * bias, position=2)


@deviation("a square weight transposed")
def square_weight_transposed(setup: Setup, site: str) -> None:
    before(setup, site, lambda w: w.T if w.shape[0] == w.shape[1] else w, position=1)


@deviation("the bias added once for each tile of {number} input features", numbers=TILES)
def bias_added_per_tile(setup: Setup, site: str, tile: int) -> None:
    step = setup.steps[site]

    def forward(x: Array, weight: Array, bias: Array | None) -> tuple[Array, Any]:
        return step.forward(x, weight, None if bias is None else bias * -(-x.shape[-1] // tile))

    setup.steps[site] = Step(forward, step.backward)


Kept = Callable[[Array, int, int], Array]  # of the index, the size and the tile
LOSSES: dict[str, tuple[str, Kept]] = {
    "partial_tile": ("the last, partial tile of {number}", lambda i, n, t: i < whole_tiles(n, t)),
    "past_first_tile": ("all after the first {number}", lambda i, n, t: i < t),
    "before_last_tile": (
        "all but the last tile of {number}",
        lambda i, n, t: i >= (n - 1) // t * t,
    ),
}


def _terms_lost(kept: Kept, setup: Setup, site: str, tile: int) -> None:
    before(setup, site, lambda x: x * kept(np.arange(x.shape[-1]), x.shape[-1], tile))


def _rows_lost(kept: Kept, setup: Setup, site: str, tile: int) -> None:
    def backward(right: Any, dy: Array, y: Array, *inputs: Any) -> Any:
        rows = as_rows(dy)
        counted = rows * kept(np.arange(len(rows)), len(rows), tile)[:, None]
        return right[0], *step.backward(step.forward(*inputs)[1], counted.reshape(dy.shape))[1:]

    step = setup.steps[site]
    backward_from(setup, site, backward)


for _name, (_text, _kept) in LOSSES.items():
    deviation(
        f"{_text} input features left out of a linear map's sums",
        f"terms_lost_{_name}",
        numbers=TILES,
    )(functools.partial(_terms_lost, _kept))
    deviation(
        f"{_text} rows left out of the parameters' gradients",
        f"rows_lost_{_name}",
        step=r"linear\d?|in_proj|out_proj|norm\d?",
        numbers=(*TILES, 1),
        shows_in="gradients",
    )(functools.partial(_rows_lost, _kept))
