"""The encoder's intermediate values with their tolerances, to find the first step that diverges."""

import numpy as np

from refnn.conformance.case import Case
from refnn.conformance.judge import Bound, Expectation, compare
from refnn.core.arrays import Array, Arrays
from refnn.kernels.steps import Steps


class StepExpectation(Expectation):
    def __init__(self, case: Case) -> None:
        self._blocked, self._core = case.blocked(), case.core_rows()
        super().__init__(case)

    def counted(self, name: str) -> Array:
        """Which elements of a step count. A blocked score may hold anything."""
        if name not in ("scores", "mask", "softmax", "attention"):
            return self._core[..., None]
        rows = self._core[:, None, :, None]
        return rows & ~self._blocked if name in ("scores", "mask") else rows

    def first_divergence(self, given: Arrays) -> tuple[str, str] | None:
        """The first of the given steps that is wrong, and how."""
        for name in filter(given.__contains__, self.exact):
            got, want = given[name], self.exact[name]
            if got.shape != want.shape:
                return name, f"steps.{name} has shape {got.shape}, expected {want.shape}"
            got = np.where(self.counted(name), got.astype(np.float64), 0)

            def bounds(runs: int, name: str = name) -> dict[str, Bound]:
                return {"y": self.bounds(runs)[name]}

            if not (verdict := compare({"y": got}, {"y": want}, bounds)).passed:
                return name, f"steps.{name}{verdict.detail.removeprefix('y')}"
        return None

    def _results(self, steps: Steps) -> Arrays:
        case = self._reference.case
        values = self._reference.layer.with_steps(steps).intermediates(case.x, **case.masks)
        return {name: np.where(self.counted(name), np.asarray(y), 0) for name, y in values.items()}
