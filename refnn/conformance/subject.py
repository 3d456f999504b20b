"""The backend under test, behind a guard that turns its misbehaviour into violations."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from refnn.conformance.case import Case
from refnn.conformance.judge import describe
from refnn.conformance.limits import Limits
from refnn.core.arrays import Array, Arrays, is_float

FUNCTIONS = (
    *("encoder_forward", "encoder_backward", "encoder_train"),
    *("dense_forward", "dense_backward"),
)


class Violation(Exception):
    """A fault that needs no tolerance to see.

    Violations of one `kind` are one finding. `deviation` names the known one that it is, if any.
    """

    def __init__(self, kind: str, headline: str, detail: str = "", deviation: str = "") -> None:
        super().__init__(f"{headline}: {detail}" if detail else headline)
        self.kind, self.headline, self.detail, self.deviation = kind, headline, detail, deviation


class OutsideLimits(Exception):
    """A property would need a case that the backend has declared it does not support."""


@dataclass(frozen=True)
class Observation:
    """One call's results, in float64, by the names that `Reference` uses."""

    case: Case
    results: Arrays

    @staticmethod
    def of(case: Case, result: Any, gradients: bool) -> "Observation":
        """From what a backend's function returned, if that keeps to the contract."""
        if gradients:
            return Observation(case, checked_gradients(result, case))
        return Observation(case, {"y": checked_result(result, "y", case.output_shape)})

    @property
    def gradients(self) -> bool:
        return "y" not in self.results


class Subject:
    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.functions = [name for name in FUNCTIONS if callable(getattr(backend, name, None))]
        self.limits = Limits(getattr(backend, "limits", None))
        self.observations: list[Observation] = []  # since the last trial began

    def has(self, layer: str, function: str) -> bool:
        return f"{layer}_{function}" in self.functions

    def forward(self, case: Case, function: str = "forward") -> Array:
        """The output of `function`, which is "forward" or "train"."""
        seen = Observation.of(case, self.call(function, case)[0], gradients=False)
        if not getattr(case.config, "dropout", 0):
            self.observations.append(seen)
        return seen.results["y"]

    def backward(self, case: Case) -> Arrays:
        self.observations.append(
            Observation.of(case, self.call("backward", case)[0], gradients=True)
        )
        return self.observations[-1].results

    def call(self, function: str, case: Case) -> tuple[Any, Case]:
        """The backend's result as it came, and the copy of the case that it was given."""
        if not self.limits.admits(case):
            raise OutsideLimits
        name = f"{case.layer}_{function}"
        given = (case if function == "backward" else case.but(dy=None)).mapped(np.array)
        try:
            with np.errstate(all="ignore"):
                arguments = (given, given.dy) if function == "backward" else (given,)
                return getattr(self.backend, name)(*arguments), given
        except (Violation, OutsideLimits):
            raise
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{Path(frame.filename).name}, line {frame.lineno}"
            kind = type(error).__name__
            headline = f"{name} raises {kind} on a valid case"
            raise Violation(
                f"{kind} in {where}", headline, f"{str(error)[:500]} ({where})"
            ) from error


def checked_result(result: Any, name: str, shape: tuple[int, ...]) -> Array:
    label = describe(name)
    try:
        array = np.asarray(result)
    except Exception as error:  # a framework's tensor may refuse in its own way
        headline = f"{label} is a {type(result).__name__} that numpy.asarray cannot take"
        raise Violation("not an array", headline, str(error)[:500]) from error
    if not (is_float(array.dtype) or array.dtype.kind in "iu"):
        got = "None" if result is None else f"a {type(result).__name__} of dtype {array.dtype}"
        raise Violation("not an array", f"{label} is {got}", "expected an array of real numbers")
    if array.shape != shape and not (isinstance(result, list) and array.size == 0 and 0 in shape):
        transposed = name not in ("x", "y") and array.shape == shape[::-1]
        raise Violation(
            "shape",
            f"{label} has the wrong shape",
            f"it is {array.shape}, expected {shape}",
            "weight_gradient_transposed" * (transposed and "weight" in name),
        )
    return array.astype(np.float64).reshape(shape)


def checked_gradients(result: Any, case: Case) -> Arrays:
    if not (
        isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)
    ):
        headline = f"{case.layer}_backward returns a {type(result).__name__}"
        raise Violation("not a pair", headline, "expected (dx, grads), where grads is a dict")
    given = {**result[1], "x": result[0]}
    inputs = {"x": case.x, **case.params}
    if missing := [describe(name) for name in inputs if given.get(name) is None]:
        detail = f"no {', '.join(missing)}"
        known = "gradient_missing" * (case.layer == "encoder")
        raise Violation("missing", "a gradient is missing", detail, known)
    return {name: checked_result(given[name], name, x.shape) for name, x in inputs.items()}
