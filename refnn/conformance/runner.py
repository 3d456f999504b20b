"""Check a backend: run the properties, then explain what failed."""

import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any

from refnn.conformance.findings import findings
from refnn.conformance.formats import format_of
from refnn.conformance.live import LiveEvidence
from refnn.conformance.loading import load_backend, names_of
from refnn.conformance.plan import plan
from refnn.conformance.program import Program
from refnn.conformance.properties import Pool, Property, properties_matching
from refnn.conformance.recipe import Recipe
from refnn.conformance.report import PropertyResult, Report
from refnn.conformance.subject import FUNCTIONS, Subject
from refnn.conformance.trial import WRONG_VALUES, Trial, run_trial, without_arrays

Progress = Callable[[str, int, int], None]  # what is running, cases done, cases in all
MOST_EFFORT = 100


def check(
    backend: Any,
    dtype: Any = "float32",
    seed: int = 0,
    fail_fast: bool = False,
    *,
    strict: bool = False,
    effort: float = 1.0,
    only: str | Sequence[str] | None = None,
    progress: Progress | None = None,
) -> Report:
    """Hold a backend to every property that it has the functions for, and diagnose its failures.

    backend: an object or module with the contract's functions, or what `refnn check` takes.
    fail_fast: stop after the first property that fails.
    strict: let edge properties decide the verdict too.
    effort: multiplies the number of cases. Below 1, some families and sizes are left out.
    only: names of properties, or patterns such as "dense.*".
    """
    dtype, properties = format_of(dtype).name, properties_matching(only)
    check_seed_and_effort(seed, effort)
    subject = Subject(load_backend(backend))
    layers = {name.partition("_")[0] for name in subject.functions}
    pools = {
        layer: Pool(plan(layer, dtype, subject.limits, int(seed), effort), subject.limits, effort)
        for layer in layers & {prop.layer for prop in properties}
    }
    reasons = {prop.name: reason_to_skip(subject, prop, dtype) for prop in properties}
    recipes = {p.name: [] if reasons[p.name] else p.select(pools[p.layer]) for p in properties}
    total, done = sum(map(len, recipes.values())), 0
    progress = progress or (lambda *_: None)

    results, failed, stopped = [], [], False
    for prop in properties:
        trials = []
        if not stopped:
            for trial in _trials(subject, prop, recipes[prop.name]):
                trials.append(trial)
                progress(prop.name, done + len(trials), total)
        done += len(recipes[prop.name])
        fallback = "an earlier property failed" if stopped else _reason_for_no_case(subject)
        results.append(PropertyResult.of(prop, trials, reasons[prop.name] or fallback))
        failed += [trial for trial in trials if trial.kind]
        stopped |= fail_fast and results[-1].status == "failed" and (strict or prop.level == "core")
    if failed:
        progress("shrinking and diagnosing", total, total)
    name, replay_prefix = names_of(backend)
    return Report(
        name,
        dtype,
        int(seed),
        strict,
        results,
        findings(failed, LiveEvidence(subject, pools)),
        subject.limits.summary(),
        replay_prefix,
    )


def check_seed_and_effort(seed: Any, effort: Any) -> None:
    if isinstance(seed, bool) or not isinstance(seed, Integral) or seed < 0:
        raise ValueError(f"seed is {seed!r}; expected a non-negative integer")
    if not isinstance(effort, Real) or math.isnan(effort) or not 0 < float(effort) <= MOST_EFFORT:
        raise ValueError(f"effort is {effort!r}; expected a number above 0, up to {MOST_EFFORT}")


def reason_to_skip(subject: Subject, prop: Property, dtype: str) -> str:
    if not subject.functions:
        return f"the backend has none of {', '.join(FUNCTIONS)}"
    if not subject.limits.allows("dtype", dtype):
        return f"the limits exclude {dtype}"
    if not any(name.startswith(prop.layer) for name in subject.functions):
        return f"the backend has no {prop.layer}_forward"
    if not subject.has(prop.layer, prop.needs):
        return f"the backend has no {prop.layer}_{prop.needs}"
    if isinstance(subject.backend, Program) and prop.name.endswith(".inputs_unchanged"):
        return "a program cannot reach the caller's arrays"
    return ""


def _reason_for_no_case(subject: Subject) -> str:
    if isinstance(subject.backend, Program) and subject.backend.given_up:
        return "the program broke down too often"
    return "the limits exclude their cases"


def _trials(subject: Subject, prop: Property, recipes: list[Recipe]) -> Iterator[Trial]:
    # Rejecting a result takes every noisy run, and a few failures are enough to diagnose.
    left = 12 if prop.name.endswith((".output", ".gradients")) else 2
    for recipe in recipes:
        if trial := run_trial(subject, prop, recipe):
            yield without_arrays(trial)
            left -= trial.kind in (WRONG_VALUES, "dropout")
            if not left:
                return
