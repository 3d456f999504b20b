"""Turn failed trials into findings: one for each root cause, diagnosed, with its smallest case."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from refnn.conformance.case import Case
from refnn.conformance.diagnosis import Candidate, Diagnosis, diagnose
from refnn.conformance.judge import Expectation
from refnn.conformance.locate import lower_precision, wrong_parts
from refnn.conformance.report import Example, Finding
from refnn.conformance.subject import Observation
from refnn.conformance.trial import WRONG_VALUES, Trial

MOST_FAILURES_EXAMINED = 16


class Evidence(Protocol):
    """What more can be learned of a backend. A live one offers more than a folder of results."""

    def observations(self, trial: Trial) -> Sequence[Observation]:
        """The calls that a trial made."""

    def fresh(self, failed: Sequence[Trial], gradients: bool) -> Iterable[Observation]:
        """Results on other cases than those of `failed`, the likeliest to fail first."""

    def smallest(self, failed: Sequence[Trial]) -> tuple[Trial, Case]: ...

    def conditions(self, failed: Sequence[Trial], diagnosed: bool) -> list[str]:
        """Sentences on when or where the fault first shows."""

    def step(self, failed: Sequence[Trial], failures: Sequence[Observation]) -> list[str]:
        """Sentences on which step of the encoder it lies in."""

    def dropout_matches(self, failed: Sequence[Trial]) -> list[Candidate]: ...


def findings(trials: Iterable[Trial], evidence: Evidence) -> list[Finding]:
    groups: dict[tuple[str, str, str], list[Trial]] = defaultdict(list)
    for trial in sorted(trials, key=lambda trial: trial.prop.level):  # core first
        if trial.kind:
            key = trial.prop.layer, "core", trial.kind
            # What breaks core cases breaks edge cases too, and is no second finding.
            if trial.prop.level == "edge" and key not in groups:
                key = trial.prop.layer, "edge", trial.prop.name
            groups[key].append(trial)
    for layer in ("encoder", "dense"):
        if (layer, "core", "stale") in groups:  # old weights give wrong values everywhere
            groups[layer, "core", "stale"] += groups.pop((layer, "core", WRONG_VALUES), [])
    return [
        _finding(layer, level, failed, evidence) for (layer, level, _), failed in groups.items()
    ]


def _finding(layer: str, level: str, failed: list[Trial], evidence: Evidence) -> Finding:
    properties = list(dict.fromkeys(trial.prop.name for trial in failed))
    failed = [t for t in failed if t.prop.level == level and t.kind == failed[0].kind]
    headlines = [trial.violation and trial.violation.headline for trial in failed]
    commonest = Counter(headlines).most_common(1)[0][0]
    smallest, case = evidence.smallest(
        [t for t, h in zip(failed, headlines, strict=True) if h == commonest]
    )
    if smallest.violation is None:
        headline, names, notes = _wrong_values(failed, evidence)
    elif smallest.kind == "dropout":
        headline, names, notes = _worded(
            Diagnosis(evidence.dropout_matches(failed)), smallest.violation.headline
        )
    else:
        known = smallest.violation.deviation
        headline, names, notes = smallest.violation.headline, [known] * bool(known), []
    if level == "core":
        notes += evidence.conditions([smallest, *failed], bool(names))
        notes.append(f"Smallest failing case: {_in_words(case)}.")
    return Finding(layer, level, headline, properties, Example.of(smallest, case), names, notes)


def _in_words(case: Case) -> str:
    """Its shape, the options that are not defaults, and its masks, in full if they are tiny."""
    parts = [f"x of shape {case.x.shape}"]
    parts += [
        f"{option.name}={value}"
        for option in dataclasses.fields(case.config)
        if (value := getattr(case.config, option.name)) != option.default
    ]
    for name, mask in case.masks.items():
        digits: Any = {"float_kind": "{:.3g}".format}
        values = np.array2string(mask, 999, separator=", ", formatter=digits).split()
        shown = " ".join(values) if mask.size <= 9 else f"{mask.dtype}{list(mask.shape)}"
        parts.append(f"{name}={shown}")
    return ", ".join(parts)


def _wrong_values(failed: list[Trial], evidence: Evidence) -> tuple[str, list[str], list[str]]:
    examined = _varied(failed)
    observed = [seen for trial in examined for seen in evidence.observations(trial)]
    if not observed:
        return "results are wrong", [], ["The backend broke down before they could be diagnosed."]
    failures = [
        seen
        for seen in observed
        if not Expectation(seen.case, seen.gradients).judge(seen.results).passed
    ]
    if not failures:
        note = "The failing cases passed when run again: results depend on earlier calls or chance."
        return "results are not repeatable", [], [note]
    diagnosis = diagnose(failures, lambda gradients: evidence.fresh(examined, gradients))
    subject = "gradients are" if diagnosis.gradients_only else "output is"
    headline, names, notes = _worded(diagnosis, f"the {subject} wrong, and no known deviation fits")
    if not diagnosis.matches:
        if parts := wrong_parts(failures):
            notes.append(f"Only these are wrong: {', '.join(parts)}.")
        if failed[0].prop.layer == "encoder" and len(parts) != 1:
            notes += evidence.step(examined, failures)
        if lower := lower_precision(failures):
            notes.append(
                f"The errors are within {lower}'s rounding: look for an approximation, or for a "
                "step in lower precision."
            )
    return headline, names, notes


def _varied(failed: list[Trial]) -> list[Trial]:
    """A few failures, from each property in turn: those of agreement, if it has any."""
    by_property: dict[str, list[Trial]] = defaultdict(list)
    for trial in failed:
        by_property[trial.prop.name].append(trial)
    direct = [ts for name, ts in by_property.items() if name.endswith((".output", ".gradients"))]
    turns: Iterator[Trial | None] = itertools.chain(
        *itertools.zip_longest(*(direct or by_property.values()))
    )
    return [trial for trial in turns if trial][:MOST_FAILURES_EXAMINED]


def _worded(diagnosis: Diagnosis, unknown: str) -> tuple[str, list[str], list[str]]:
    """A headline, the deviations' names, and notes."""

    def text(candidate: Candidate) -> str:
        return ", and with ".join(deviation.text for deviation in candidate)

    if len(diagnosis.matches) == 1:
        (match,) = diagnosis.matches
        subject = "the gradients match" if diagnosis.gradients_only else "matches"
        note = "Its gradients are wrong too, and are not those of that forward pass."
        names = [deviation.name for deviation in match]
        return (
            f"{subject} the reference with {text(match)}",
            names,
            [note] * diagnosis.gradients_unexplained,
        )
    if diagnosis.matches:
        notes = [f"It matches the reference with {text(match)}." for match in diagnosis.matches[:4]]
        return "several known deviations fit, and no case tells them apart", [], notes
    if len(diagnosis.partial) == 1:
        seen = text(diagnosis.partial[0])
        note = f"The failing cases match the reference with {seen}, but other cases do not."
        return unknown, [], [note]
    return unknown, [], []
