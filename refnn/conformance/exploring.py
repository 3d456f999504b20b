"""Let Hypothesis search for a failing case, steered toward the largest error over its tolerance."""

import contextlib
import time
from pathlib import Path

import hypothesis
from hypothesis.database import DirectoryBasedExampleDatabase

from refnn.conformance.calling.subject import Subject
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.cases.strategies import recipes
from refnn.conformance.targets.shared.property import Property
from refnn.conformance.trial import Trial, run_trial

ROUND = 300  # examples; Hypothesis starts to steer after the first half
DATABASE = Path(".hypothesis", "refnn")


class _TimeIsUp(BaseException):
    """Hypothesis would take an `Exception` for a failure."""


class _Failed(Exception):
    pass


def explored(subject: Subject, prop: Property, dtype: str, seconds: float) -> list[Trial]:
    """The trials that passed, and the simplest that failed, which the next search tries first."""
    passed: list[Trial] = []
    failed: list[Trial] = []
    end = time.monotonic() + seconds

    @hypothesis.settings(
        database=DirectoryBasedExampleDatabase(DATABASE / f"{prop.name}-{dtype}"),
        max_examples=ROUND,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        phases=[phase for phase in hypothesis.Phase if phase.name != "explain"],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(recipes(dtype, subject.limits).filter(prop.fits))
    def search(recipe: Recipe) -> None:
        if time.monotonic() > end + (max(seconds, 10) if failed else 0):  # shrinking gets more
            raise _TimeIsUp
        if trial := run_trial(subject, prop, recipe):
            (failed if trial.kind else passed).append(trial.without_arrays())
            if trial.kind:
                raise _Failed
            hypothesis.target(trial.verdict.margin)

    with contextlib.suppress(_TimeIsUp, _Failed, hypothesis.errors.Flaky):
        while True:
            search()
    return passed + failed[-1:]
