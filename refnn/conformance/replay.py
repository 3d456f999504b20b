"""Run one stored case again."""

import os
from typing import Any

from refnn.conformance.build import build
from refnn.conformance.case import Case
from refnn.conformance.case_file import read_case
from refnn.conformance.limits import axes_of
from refnn.conformance.loading import load_backend, names_of
from refnn.conformance.properties import PROPERTIES, Property
from refnn.conformance.recipe import Recipe, parse_recipe
from refnn.conformance.report import Example, Finding, PropertyResult, Report
from refnn.conformance.runner import reason_to_skip
from refnn.conformance.subject import Subject
from refnn.conformance.trial import run_trial
from refnn.weights.files import FilePath


def replay(backend: Any, source: FilePath) -> Report:
    """Run a case file, or a case as a finding prints it, under the property that it failed.

    A file that names no property, such as a golden vector, has its output and gradients judged.
    """
    source = os.fspath(source)
    case, properties = _case_and_properties(source)
    subject = Subject(load_backend(backend))
    results, findings = [], []
    for prop in properties:
        reason = reason_to_skip(subject, prop, case.dtype)
        trial = None if reason else run_trial(subject, prop, source, case)
        reason = reason or "the limits exclude this case"
        results.append(PropertyResult.of(prop, [trial] if trial else [], reason))
        if trial and trial.kind:
            headline = trial.violation.headline if trial.violation else f"fails '{prop.statement}'"
            findings.append(
                Finding(prop.layer, prop.level, headline, [prop.name], Example.of(trial, case))
            )
    name, replay_prefix = names_of(backend)
    return Report(name, case.dtype, case.seed, True, results, findings, {}, replay_prefix)


def _case_and_properties(source: str) -> tuple[Case, list[Property]]:
    name, _, axes = source.partition(",")
    if name in PROPERTIES and not os.path.exists(source):
        case = build(parse_recipe(PROPERTIES[name].layer, axes))
    elif not os.path.exists(source):
        raise ValueError(
            f"there is no file {source}; expected a case file, or a case as a finding prints it, "
            "such as encoder.output,length=3"
        )
    else:
        case, metadata = read_case(source)
        if "property" not in metadata:
            names = ["output", "gradients"][: 1 + (case.dy is not None)]
            return case, [PROPERTIES[f"{case.layer}.{name}"] for name in names]
        if (name := metadata["property"]) not in PROPERTIES:
            raise ValueError(f"{source} names the unknown property {name[:80]!r}")
    prop = PROPERTIES[name]
    if not (prop.layer == case.layer and case.dy is not None and prop.fits(_recipe(case))):
        raise ValueError(
            f"{source} lacks the sizes, options or arrays that the property {name!r} needs"
        )
    return case, [prop]


def _recipe(case: Case) -> Recipe:
    """The sizes and options of a case, which is all that a property asks about."""
    axes = axes_of(case)
    if case.layer == "encoder":
        axes["mask"] = "causal" if case.config.is_causal else axes["src_mask"]
        axes["padding"] = axes["src_key_padding_mask"]
    return Recipe(case.layer, case.dtype, axes=axes)
