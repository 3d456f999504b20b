"""The result of a check."""

import math
import shlex
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from refnn.conformance.cases.case import Case
from refnn.conformance.judging.verdict import QUALITIES
from refnn.conformance.targets.shared.property import Property
from refnn.conformance.trial import Trial
from refnn.core.arrays import Arrays

LACKS = "the backend has no "  # starts the reason for which a property is not checked


@dataclass(frozen=True)
class PropertyResult:
    """`status` is "passed", "failed", "inconclusive" or "not checked", which has a `reason`.

    `margin` is the largest error over its tolerance. Of the `cases` run, the `coarse` and the
    `inconclusive` do not count towards a pass, and `unjudged` counts elements with no verdict.
    `accuracy` is the median over cases of the RMS error over that of rounding the exact result
    once.
    """

    name: str
    level: str
    status: str
    cases: int = 0
    failures: int = 0
    coarse: int = 0
    inconclusive: int = 0
    margin: float = 0.0
    reason: str = ""
    unjudged: int = 0
    accuracy: float | None = None

    @staticmethod
    def of(prop: Property, trials: Sequence[Trial], reason: str = "") -> "PropertyResult":
        if not trials:
            return PropertyResult(prop.name, prop.level, "not checked", reason=reason)
        counts = Counter("failed" if trial.kind else trial.verdict.quality for trial in trials)
        conclusive, coarse, inconclusive = (counts[quality] for quality in QUALITIES)
        status = "failed" if counts["failed"] else "passed" if conclusive else "inconclusive"
        verdicts = [trial.verdict for trial in trials]
        numbers = (
            len(trials),
            counts["failed"],
            coarse,
            inconclusive,
            max(v.margin for v in verdicts),
        )
        accuracies = [
            v.accuracy for v in verdicts if v.accuracy is not None and v.quality == "conclusive"
        ]
        accuracy = statistics.median(accuracies) if accuracies else None
        return PropertyResult(
            prop.name, prop.level, status, *numbers, "", sum(v.unjudged for v in verdicts), accuracy
        )


@dataclass(frozen=True)
class Example:
    """The smallest failing case of a finding."""

    property: str
    source: str  # what `refnn replay` takes
    detail: str
    case: Case = field(repr=False)
    ratios: Arrays = field(repr=False)  # for each wrong array, its error over its tolerance

    @staticmethod
    def of(trial: Trial, case: Case) -> "Example":
        name, source = trial.prop.name, trial.source
        source = source if isinstance(source, str) else f"{name},{source}"
        return Example(name, source, trial.verdict.detail, case, trial.verdict.ratios)


@dataclass(frozen=True)
class Finding:
    """One root cause, however many properties it fails. `layer` is its target's name.

    Under the further `limits`, if it has any, the backend was seen to pass.
    """

    layer: str
    level: str
    headline: str
    properties: list[str]
    example: Example
    diagnoses: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    limits: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    backend: str
    dtype: str
    seed: int
    strict: bool
    results: list[PropertyResult]
    findings: list[Finding]
    limits: dict[str, Any] = field(default_factory=dict)
    replay_prefix: str = ""  # the command that replays a case, but for the case
    covered: dict[str, dict[str, list[Any]]] = field(default_factory=dict)  # each target's axes
    notes: list[str] = field(default_factory=list)
    expected: Sequence[str] = ()  # the properties that may fail
    unmet: Sequence[str] = ()  # what was asked for by name, and could not run

    def counts(self, level: str) -> bool:
        """Whether properties of this level decide the verdict."""
        return self.strict or level == "core"

    def decides(self, item: PropertyResult | Finding) -> bool:
        if isinstance(item, Finding):
            return any(
                self.decides(result) for result in self.results if result.name in item.properties
            ) and self.counts(item.level)
        return self.counts(item.level) and (
            item.name not in self.expected or item.status == "passed"
        )

    @property
    def verdict(self) -> str:
        """One of "passed", "failed", "inconclusive" and "not checked"."""
        statuses = {result.status for result in self.results if self.decides(result)}
        order = ("failed",) if self.unmet else ("failed", "inconclusive", "passed")
        return next((status for status in order if status in statuses), "not checked")

    @property
    def passed(self) -> bool:
        """False too when nothing was checked, or a property had no conclusive case."""
        return self.verdict == "passed"

    @property
    def diagnoses(self) -> list[str]:
        """The names of the known deviations that explain the failures."""
        return list(
            dict.fromkeys(name for f in self.findings if self.decides(f) for name in f.diagnoses)
        )

    @property
    def margin(self) -> float:
        """The largest error over its tolerance, in the properties that decide the verdict."""
        return max((r.margin for r in self.results if self.decides(r)), default=0.0)

    def replay_command(self, finding: Finding) -> str:
        return self.replay_prefix and f"{self.replay_prefix} {shlex.quote(finding.example.source)}"

    def __bool__(self) -> bool:
        return self.passed  # so that `assert check(backend)` can fail

    def __str__(self) -> str:
        from refnn.conformance.reporting.render import as_text

        return as_text(self)

    def to_json(self) -> dict[str, Any]:
        """The report as plain data. An infinite margin is None."""

        def number(x: float) -> float | None:
            return x if math.isfinite(x) else None

        findings = [
            {name: value for name, value in vars(finding).items() if name != "example"}
            | {name: getattr(finding.example, name) for name in ("property", "detail")}
            | {"case": finding.example.source, "replay": self.replay_command(finding)}
            for finding in self.findings
        ]
        plain = (
            "backend",
            "dtype",
            "seed",
            "strict",
            "verdict",
            "passed",
            "diagnoses",
            "limits",
            "covered",
            "notes",
        )
        return {name: getattr(self, name) for name in plain} | {
            "margin": number(self.margin),
            "properties": [
                vars(r) | {"margin": number(r.margin), "expected_failure": r.name in self.expected}
                for r in self.results
            ],
            "findings": findings,
        }
