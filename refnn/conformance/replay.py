"""Run one stored case again."""

import os
from typing import Any

from refnn.conformance.calling.loading import load_backend, names_of
from refnn.conformance.calling.subject import near_misses, subjects_of
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.recipe import parse_recipe
from refnn.conformance.explaining.findings import findings
from refnn.conformance.explaining.live import LiveEvidence
from refnn.conformance.files.case_file import read_case
from refnn.conformance.reporting.report import PropertyResult, Report
from refnn.conformance.runner import all_properties, plan_for, reason_to_skip
from refnn.conformance.targets.shared.property import Property
from refnn.conformance.trial import broken_down, run_trial
from refnn.weights.files import FilePath


def replay(backend: Any, source: FilePath, products: str | None = None) -> Report:
    """Run a case file, or a case as a finding prints it, under the property that it failed.

    A file that names no property, such as a golden vector, has its output and gradients judged.
    """
    source, loaded = os.fspath(source), load_backend(backend)
    case, properties = _case_and_properties(source)
    subject = subjects_of(loaded, products).get(case.layer)
    results, failed, found = [], [], []
    for prop in properties:
        reason, trials = reason_to_skip(subject, prop, case.dtype), broken_down(prop, source)
        if subject and not reason and (trial := run_trial(subject, prop, source, case)):
            trials.append(trial)
        results.append(PropertyResult.of(prop, trials, reason or "the limits exclude this case"))
        failed += [trial for trial in trials if trial.kind]
    if subject and failed:
        found = findings(failed, LiveEvidence(subject, plan_for(subject, case.dtype, 0, 0.1), case))
    name, replay_prefix = names_of(backend)
    return Report(
        name,
        case.dtype,
        case.seed,
        True,
        results,
        found,
        {},
        replay_prefix,
        notes=near_misses(loaded),
    )


def _case_and_properties(source: str) -> tuple[Case, list[Property]]:
    (name, _, axes), known = source.partition(","), all_properties()
    if name in known and not os.path.exists(source):
        case = parse_recipe(known[name].target, axes).build()
    elif not os.path.exists(source):
        raise ValueError(
            f"there is no file {source}; expected a case file, or a case as a finding prints it, "
            "such as attention.output,keys=3"
        )
    else:
        case, metadata = read_case(source)
        if "property" not in metadata:
            names = ["output"] if case.dy is None else ["output", "gradients"]
            return case, [case.target.properties[name] for name in names]
        if (name := metadata["property"]) not in known:
            raise ValueError(f"{source} names the unknown property {name[:80]!r}")
    prop = known[name]
    if not (
        prop.target is case.target
        and case.dy is not None
        and prop.fits(case.target.recipe_of(case))
    ):
        raise ValueError(
            f"{source} lacks the sizes, options or arrays that the property {name!r} needs"
        )
    return case, [prop]
