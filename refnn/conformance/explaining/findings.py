"""Turn a target's failed trials into findings: one for each cause, with its smallest case."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from refnn.conformance.calling.observation import Observation
from refnn.conformance.calling.subject import RAISED
from refnn.conformance.cases.case import Case
from refnn.conformance.explaining.agreement import agrees
from refnn.conformance.explaining.diagnosis import Diagnosis, Fresh, diagnose, in_words
from refnn.conformance.explaining.screen import Candidate
from refnn.conformance.judging.verdict import hasty
from refnn.conformance.reporting.report import Example, Finding
from refnn.conformance.targets.shared.deviation import CATALOGUE
from refnn.conformance.trial import WRONG_VALUES, Trial

MOST_FAILURES_EXAMINED = 16
Key = tuple[str, str]  # the level and the kind of failures that have one cause
VALUES, DROPOUT, STALE = (("core", kind) for kind in (WRONG_VALUES, "dropout", "stale"))


class Evidence(Protocol):
    """What more can be learned of a backend. A live one offers more than a folder of results."""

    def observations(self, trial: Trial) -> Sequence[Observation]:
        """The calls that a trial made."""

    def fresh(self, failed: Sequence[Trial], gradients: bool) -> Iterable[Observation]:
        """Results on other cases than those of `failed`, the likeliest to fail first."""

    def smallest(self, failed: Sequence[Trial]) -> tuple[Trial, Case, list[str]]:
        """With sentences on what makes it pass."""

    def hints(
        self, failed: Sequence[Trial], failures: Sequence[Observation], is_named: bool
    ) -> list[str]:
        """Sentences on where the fault lies."""

    def explained(self, failed: Sequence[Trial]) -> list[Candidate]:
        """What the failed properties' own ways of explaining give."""

    def limits(self, failed: Sequence[Trial]) -> dict[str, Any]:
        """Further limits under which the failures go away, if there are any."""


class Wording(NamedTuple):
    headline: str
    names: list[str]
    notes: list[str]


@hasty()
def findings(trials: Iterable[Trial], evidence: Evidence) -> list[Finding]:
    groups = _by_cause(trials)
    found = {key: _finding(key[0], failed, evidence) for key, failed in groups.items()}
    if VALUES in found and DROPOUT in found:
        _join_views(found, all(t.prop.needs.startswith("train") for t in groups[VALUES]))
    refusals = [key for key in found if key[0] == "core" and key[1].startswith(RAISED)]
    lacking = refusals + ([VALUES] if VALUES in found and _may_be_lacking(found[VALUES]) else [])
    limits = evidence.limits([t for key in lacking for t in groups[key]]) if lacking else {}
    # One option with a fault that has no name is more likely broken than lacking.
    if limits and (refusals or found[VALUES].diagnoses or len(limits) > 1):
        found[lacking[-1]] = dataclasses.replace(found[lacking[-1]], limits=limits)
    return list(found.values())


def _by_cause(trials: Iterable[Trial]) -> dict[Key, list[Trial]]:
    groups: dict[Key, list[Trial]] = defaultdict(list)
    for trial in sorted(trials, key=lambda trial: trial.prop.level):  # core first
        if trial.kind:
            key = "core", trial.kind
            # What breaks core cases breaks edge cases too, and is no second finding.
            if trial.prop.level == "edge" and key not in groups:
                key = "edge", trial.prop.name
            groups[key].append(trial)
    if STALE in groups:  # old results give wrong values everywhere
        for key in [key for key in groups if key != STALE and not key[1].startswith(RAISED)]:
            groups[STALE] += groups.pop(key)
    return groups


def _join_views(found: dict[Key, Finding], only_in_training: bool) -> None:
    """Wrong values and wrong dropout are one fault, unless each has a name of its own."""
    is_named = bool(found[DROPOUT].diagnoses)
    if only_in_training or not is_named:
        is_dropouts = is_named or (only_in_training and not found[VALUES].diagnoses)
        kept, other = (DROPOUT, VALUES) if is_dropouts else (VALUES, DROPOUT)
        properties = list(dict.fromkeys(found[kept].properties + found.pop(other).properties))
        found[kept] = dataclasses.replace(found[kept], properties=properties)


def _may_be_lacking(finding: Finding) -> bool:
    """A kernel that ignores many options at once matches no deviation."""
    return all(CATALOGUE[name].lacks for name in finding.diagnoses)


def _finding(level: str, failed: list[Trial], evidence: Evidence) -> Finding:
    properties = list(dict.fromkeys(trial.prop.name for trial in failed))
    failed = [t for t in failed if t.prop.level == level and t.kind == failed[0].kind]
    headlines = [trial.violation and trial.violation.headline for trial in failed]
    commonest = Counter(headlines).most_common(1)[0][0]
    smallest, case, cures = evidence.smallest(
        [t for t, h in zip(failed, headlines, strict=True) if h == commonest]
    )
    if (violation := smallest.violation) is None:
        wording = _wrong_values([smallest, *failed], evidence)
    elif violation.deviation or level == "edge":
        wording = Wording(
            violation.headline, [violation.deviation] if violation.deviation else [], []
        )
    else:
        wording = worded(Diagnosis(evidence.explained(failed)), violation.headline)
    notes = wording.notes + (
        [f"Smallest failing case: {_in_words(case)}.", *cures] if level == "core" else []
    )
    return Finding(
        case.layer,
        level,
        wording.headline,
        properties,
        Example.of(smallest, case),
        wording.names,
        notes,
    )


def _in_words(case: Case) -> str:
    """Its shapes, the options that are not defaults, and its masks, in full if they are tiny."""
    parts = [f"{name} of shape {case.inputs[name].shape}" for name in case.target.inputs]
    for option in dataclasses.fields(case.config):
        if (value := getattr(case.config, option.name)) != option.default:
            parts.append(
                f"{option.name}={value:.4g}"
                if isinstance(value, float)
                else f"{option.name}={value}"
            )
    for name, mask in case.masks.items():
        digits: Any = {"float_kind": "{:.3g}".format}
        values = np.array2string(mask, 999, separator=", ", formatter=digits).split()
        parts.append(
            f"{name}={' '.join(values) if mask.size <= 9 else f'{mask.dtype}{list(mask.shape)}'}"
        )
    return ", ".join(parts)


def _wrong_values(failed: list[Trial], evidence: Evidence) -> Wording:
    examined = _varied([trial for trial in failed if not trial.verdict.cause])
    observed = [seen for trial in examined for seen in evidence.observations(trial)]
    failures = [
        seen
        for seen in observed
        if not seen.verdict.passed and (seen.forward is None or seen.forward.verdict.passed)
    ]
    causes = [trial for trial in failed if trial.verdict.cause]
    if causes and not failures:
        return worded(
            Diagnosis([causes[0].verdict.cause], gradients_only=causes[0].prop.needs == "backward"),
            "",
        )
    if not observed:
        return Wording(f"it fails: {failed[0].prop.statement}", [], [])
    if not failures:
        if not any(trial.prop.is_direct for trial in examined):
            return Wording(f"it fails: {failed[0].prop.statement}", [], [])
        note = "The failing cases passed when run again: results depend on earlier calls or chance."
        return Wording("results are not repeatable", [], [note])
    wording = explanation(
        failures,
        lambda gradients: evidence.fresh(examined, gradients),
        causes[0].verdict.cause if causes else (),
    )
    return wording._replace(
        notes=wording.notes + evidence.hints(failed, failures, bool(wording.names))
    )


@hasty()
def explanation(
    failures: Sequence[Observation], fresh: Fresh | None, cause: Candidate = ()
) -> Wording:
    """`cause` is what the test of direction saw, which is surer than a search where it fits."""
    outputs = [seen for seen in failures if not seen.gradients]
    if cause and all(agrees(cause, seen) for seen in outputs or failures):
        diagnosis = Diagnosis([cause], gradients_only=not outputs)
    else:
        diagnosis = diagnose(failures, fresh)
    subject = "the gradients are" if diagnosis.gradients_only else "the output is"
    wording = worded(diagnosis, f"{subject} wrong, and no known deviation fits")
    if all(seen.training for seen in failures):
        wording = wording._replace(headline=f"in training, {wording.headline}")
    if not diagnosis.matches:
        wrong = {name for seen in outputs or failures for name in seen.verdict.ratios}
        if wrong < {name for seen in outputs or failures for name in seen.results}:
            wording.notes.append(f"Only these are wrong: {', '.join(sorted(wrong))}.")
        lower = {"float64": "float32", "float32": "float16"}.get(failures[0].case.dtype)
        if lower and all(
            dataclasses.replace(seen, case=seen.case.but(dtype=lower), forward=None).verdict.passed
            for seen in failures
        ):
            wording.notes.append(
                f"The errors are within {lower}'s rounding: look for an approximation, or for "
                "a step in lower precision."
            )
    return wording


def _varied(failed: list[Trial]) -> list[Trial]:
    """A few failures, from each property in turn: those of agreement, if it has any."""
    by_property = defaultdict(list)
    for trial in [trial for trial in failed if trial.prop.is_direct] or failed:
        by_property[trial.prop.name].append(trial)
    turns = itertools.chain(*itertools.zip_longest(*by_property.values()))
    return list({(t.prop, str(t.source)): t for t in turns if t}.values())[:MOST_FAILURES_EXAMINED]


def worded(diagnosis: Diagnosis, unknown: str) -> Wording:
    if len(diagnosis.matches) == 1:
        (match,) = diagnosis.matches
        subject = "the gradients match" if diagnosis.gradients_only else "matches"
        notes = (
            ["Its gradients are wrong too, and are not those of that forward pass."]
            if diagnosis.gradients_unexplained
            else []
        )
        if match[0].shows_in == "arithmetic":
            notes.append(
                f'If that is meant, declare products = "{match[0].name.removesuffix("_products")}".'
            )
        return Wording(
            f"{subject} the reference with {in_words(match)}",
            [d.name for d in match if d.name],
            notes,
        )
    if diagnosis.matches:
        notes = [
            f"It matches the reference with {in_words(match)}." for match in diagnosis.matches[:4]
        ]
        return Wording("several known deviations fit, and no case tells them apart", [], notes)
    return Wording(
        unknown,
        [],
        [
            f"The failing cases match the reference with {in_words(c)}, but other cases do not."
            for c in diagnosis.partial
        ],
    )
