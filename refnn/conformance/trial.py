"""One property on one case."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from refnn.conformance.calling.observation import NotApplicable, Violation
from refnn.conformance.calling.subject import Subject
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.recipe import Recipe, parse_recipe
from refnn.conformance.judging.verdict import Verdict
from refnn.conformance.targets.shared.property import Property
from refnn.core.arrays import Arrays
from refnn.supervision import JOURNAL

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

    @staticmethod
    def violating(prop: Property, source: Recipe | str, violation: Violation) -> "Trial":
        violation.__cause__ = violation.__context__ = None  # their frames hold the arrays
        return Trial(
            prop, source, Verdict(np.inf, detail=violation.detail), violation.with_traceback(None)
        )

    def without_arrays(self) -> "Trial":
        """For keeping many."""
        return replace(
            self,
            verdict=replace(self.verdict, ratios=dict.fromkeys(self.verdict.ratios, np.empty(0))),
        )


def run_trial(
    subject: Subject,
    prop: Property,
    source: Recipe | str,
    case: Case | None = None,
    ready: Sequence[Arrays] = (),
) -> Trial | None:
    """None if the property cannot use the case. `ready` is for a direct property."""
    if any(past.property == prop.name for past in JOURNAL.breakdowns):
        return None
    subject.observations, JOURNAL.trial = [], (prop.name, source, prop.level == "core")
    case = case or (source.build() if isinstance(source, Recipe) else None)
    assert case is not None
    subject.ready = ready
    try:
        with np.errstate(all="ignore"):
            verdict = prop.test(subject, case.but(products=subject.products))
    except NotApplicable:
        return None
    except Violation as violation:
        return Trial.violating(prop, source, violation)
    if prop.level == "core" and not math.prod(case.target.output_shape(case)):
        verdict = replace(verdict, quality="inconclusive")
    return Trial(prop, source, verdict)


def broken_down(prop: Property, source: str = "") -> list[Trial]:
    """The trials in which an earlier process ended or hung."""
    return [
        Trial.violating(
            prop,
            source or parse_recipe(prop.target, past.source),
            Violation(past.headline, past.headline, past.detail),
        )
        for past in JOURNAL.breakdowns
        if past.property == prop.name
    ]
