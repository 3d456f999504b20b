"""One property on one case."""

from dataclasses import dataclass, replace

import numpy as np

from refnn.conformance.build import build
from refnn.conformance.case import Case
from refnn.conformance.judge import Verdict
from refnn.conformance.properties import Property
from refnn.conformance.recipe import Recipe
from refnn.conformance.subject import OutsideLimits, Subject, Violation

WRONG_VALUES = "values"


@dataclass(frozen=True)
class Trial:
    """`source` is what the case was built from: a recipe, or the path of a case file."""

    prop: Property
    source: Recipe | str
    verdict: Verdict
    violation: Violation | None = None

    @property
    def kind(self) -> str | None:
        """What went wrong, or None. Failures of one kind have one root cause."""
        if self.violation:
            return self.violation.kind
        return None if self.verdict.passed else WRONG_VALUES


def run_trial(
    subject: Subject, prop: Property, source: Recipe | str, case: Case | None = None
) -> Trial | None:
    """None if the property needs a case outside the backend's limits."""
    subject.observations = []
    case = build(source) if isinstance(source, Recipe) else case
    assert case is not None
    try:
        with np.errstate(all="ignore"):
            return Trial(prop, source, prop.test(subject, case))
    except OutsideLimits:
        return None
    except Violation as violation:
        verdict = Verdict(np.inf, detail=violation.detail)
        return Trial(prop, source, verdict, violation.with_traceback(None))


def without_arrays(trial: Trial) -> Trial:
    """The trial without its picture of the error, for keeping many."""
    return replace(
        trial,
        verdict=replace(trial.verdict, ratios=dict.fromkeys(trial.verdict.ratios, np.empty(0))),
    )
