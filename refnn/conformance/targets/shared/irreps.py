"""What the targets of irrep features share."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from refnn import irreps
from refnn.conformance.calling.observation import Caller, Observation
from refnn.conformance.cases.axes import Size
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.verdict import Bound, Verdict, compare
from refnn.conformance.targets.shared.property import holds, some
from refnn.core.arrays import Array

if TYPE_CHECKING:
    from refnn.conformance.targets.target import Target

POINTS = Size("points", (1, 2, 3, 5), (8, 9, 17, 33, 65, 129, 300, 5003), least=0)


def add_equivariance(
    target: "Target", turns: Callable[[Recipe], Any], flips: Callable[[Recipe], Any]
) -> None:
    """`turns` and `flips` say whether a recipe has vectors, and pseudotensors."""

    def acted(case: Case, action: Callable[[Array], Array]) -> Case:
        return case.but(
            **{n: case.format.rounded(action(case.inputs[n].astype(float))) for n in target.inputs}
        )

    @holds(target, "rotating the input rotates the output", some(16, turns))
    def rotation(subject: Caller, case: Case) -> Verdict:
        def turn(x: Array) -> Array:
            return irreps.wigner_d(
                irreps.random_rotation(case.seed), irreps.layout_of(x.shape)[1]
            ).T

        turned = acted(case, lambda x: turn(x) @ x)
        first, second = subject.forward(case), subject.forward(turned)
        straight, rotated, matrix = Expectation(case), Expectation(turned), turn(first)

        def bounds(runs: int) -> dict[str, Bound]:
            # Rotating the first output mixes its errors across the components of a degree.
            mixed = np.abs(matrix) @ straight.bounds(runs)["y"].tolerance
            own = rotated.bounds(runs)["y"]
            return {"y": Bound(own.tolerance + mixed, own.coarse)}

        verdict = compare({"y": second}, {"y": matrix @ first}, bounds)
        # Honest arithmetic that the plain noise does not cover passes on each side alone.
        is_right = verdict.passed or (
            straight.judge({"y": first}).habit + rotated.judge({"y": second}).habit
        )
        return verdict if verdict.passed or not is_right else rotated.judge({"y": second})

    @holds(
        target, "reflecting the input reflects the output", some(16, lambda r: turns(r) or flips(r))
    )
    def reflection(subject: Caller, case: Case) -> Verdict:
        first, second = subject.forward(case), subject.forward(acted(case, irreps.reflect))
        return Expectation(case).judge_pair(first, irreps.reflect(second))


def wrong_blocks(failures: Sequence[Observation]) -> list[str]:
    wrong, present = set(), set()
    for ratio in (seen.verdict.ratios["y"] for seen in failures if "y" in seen.verdict.ratios):
        for name, parity, components in irreps.blocks(*irreps.layout_of(ratio.shape)):
            present.add(name)
            if (ratio[..., parity, components, :] > 1).any():
                wrong.add(name)
    return (
        [f"Only these are wrong: {', '.join(sorted(wrong))}."] if wrong and wrong < present else []
    )
