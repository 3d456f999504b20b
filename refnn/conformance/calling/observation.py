"""What one call of a backend gives: results to judge, or a violation."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from refnn.conformance.cases.case import Case
from refnn.conformance.cases.limits import Limits
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.verdict import Verdict
from refnn.core.arrays import Array, Arrays

Given = Sequence[Any] | Callable[[Array], Sequence[Any]]


class Violation(Exception):
    """A fault that needs no tolerance to see.

    Violations of one `kind` are one finding. `deviation` names the known one that it is, if any.
    """

    def __init__(self, kind: str, headline: str, detail: str = "", deviation: str = "") -> None:
        super().__init__(f"{headline}: {detail}" if detail else headline)
        self.kind, self.headline, self.detail, self.deviation = kind, headline, detail, deviation


class NotApplicable(Exception):
    """A property cannot use this case, as when it is outside the backend's limits."""


@dataclass(frozen=True, eq=False)
class Observation:
    """One call's results, in float64.

    `given` holds the deviations that are known and no fault, such as the mask that dropout drew.
    `forward` is the output that came with gradients, from the same draw.
    """

    case: Case
    results: Arrays
    gradients: bool = False
    given: Sequence[Any] = ()
    training: bool = False
    dtype: Any = None  # of the output as it came
    forward: "Observation | None" = None

    @property
    def output(self) -> Array:
        return (self.forward or self).results["y"]

    @property
    def is_finite(self) -> bool:
        return all(
            np.isfinite(x).all() for name, x in self.results.items() if name not in self.extras
        )

    @property
    def extras(self) -> list[str]:
        return [name for name in self.case.target.extras if name in self.results]

    def expecting(
        self, deviations: Sequence[Any] = (), ready: Sequence[Arrays] = ()
    ) -> Expectation:
        deviations = [*self.given, *deviations]
        return Expectation(self.case, self.gradients, deviations, self.training, self.extras, ready)

    @functools.cached_property
    def expectation(self) -> Expectation:
        return self.expecting()

    @functools.cached_property
    def verdict(self) -> Verdict:
        if self.forward and not self.forward.verdict.passed:
            return self.forward.verdict
        return self.expectation.judge(self.results)


class Caller(Protocol):
    """What a property needs of the backend under test. `Subject` documents it."""

    limits: Limits
    observations: list[Observation]

    def has(self, function: str) -> bool: ...

    def forward(self, case: Case, function: str = "forward") -> Array: ...

    def backward(self, case: Case) -> Arrays: ...

    def observe(
        self,
        case: Case,
        function: str = "forward",
        layouts: Mapping[str, str] | None = None,
        *,
        watch: bool = False,
        given: Given = (),
    ) -> Observation: ...
