"""Check a backend: run the properties, then explain what failed."""

import difflib
import fnmatch
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any

from refnn.conformance.ahead import Ahead, computing_ahead
from refnn.conformance.calling.loading import load_backend, names_of
from refnn.conformance.calling.subject import Subject, near_misses, subjects_of
from refnn.conformance.cases.formats import format_of
from refnn.conformance.cases.plan import Plan, plan
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.explaining.findings import findings
from refnn.conformance.explaining.live import LiveEvidence
from refnn.conformance.judging.verdict import hasty
from refnn.conformance.reporting.coverage import covered, untried
from refnn.conformance.reporting.report import LACKS, PropertyResult, Report
from refnn.conformance.targets import TARGETS
from refnn.conformance.targets.shared.functions import require_trustworthy
from refnn.conformance.targets.shared.property import Property
from refnn.conformance.trial import WRONG_VALUES, Trial, broken_down, run_trial
from refnn.supervision import JOURNAL

Progress = Callable[[str, int, int], None]  # what is running, cases done, cases in all
Patterns = str | Iterable[str] | None
MOST_EFFORT = 100
COSTLY = 2**19  # values in a case that is not worth running once the target has failed
EARLIER_FAILURE = "an earlier property failed"


def check(
    backend: Any,
    dtype: Any = "float32",
    seed: int = 0,
    fail_fast: bool = False,
    *,
    strict: bool = False,
    effort: float = 1.0,
    only: Patterns = None,
    products: str | None = None,
    expected_failures: Patterns = None,
    explore: float = 0,
    progress: Progress | None = None,
    on_failure: Callable[[str], None] | None = None,
) -> Report:
    """Hold a backend to every property that it has the functions for, and diagnose its failures.

    backend: an object or module with the contract's functions, or what `refnn check` takes.
    fail_fast: stop after the first property that fails.
    strict: let edge properties decide the verdict too.
    effort: multiplies the number of cases. Below 1, some families and sizes are left out.
    only, expected_failures: names of properties, or patterns such as "dense.*".
    products: the format that matrix products round their operands to, such as "tf32".
    explore: seconds for Hypothesis to search, after the planned cases.
    on_failure: gets a line on each target's first failure, as soon as that is known.
    """
    dtype = format_of(dtype).name
    check_numbers(seed, effort, explore)
    loaded = load_backend(backend)  # first, as it may define targets
    requests, subjects = matching(only or None), subjects_of(loaded, products)
    expected = {name for names in matching(expected_failures or ()).values() for name in names}
    # Of a target that the backend lacks, only what was asked for and nothing else could meet.
    served = {
        p: [n for n in names if n.partition(".")[0] in subjects] for p, names in requests.items()
    }
    wanted = {
        name for p, names in requests.items() for name in served[p] or (names if only else ())
    }
    properties = [prop for name, prop in all_properties().items() if name in wanted]
    reasons = {
        prop: reason_to_skip(subjects.get(prop.target.name), prop, dtype) for prop in properties
    }
    plans = {
        p.target.name: plan_for(subjects[p.target.name], dtype, seed, effort)
        for p in properties
        if not reasons[p]
    }
    recipes = {p: [] if reasons[p] else p.select(plans[p.target.name]) for p in properties}
    for name in (name for name in plans if TARGETS[name].is_users):
        usual = max(
            plans[name].recipes[:16], key=lambda recipe: (recipe.family == "plain", recipe.size)
        )
        require_trustworthy(usual.build(), subjects[name].has("backward"))
    total, done, progress = sum(map(len, recipes.values())), 0, progress or (lambda *_: None)
    on_failure = on_failure or (lambda _: None)
    share = explore / max(sum(prop.is_direct and not reasons[prop] for prop in properties), 1)

    trials: dict[Property, list[Trial]] = {prop: broken_down(prop) for prop in properties}
    failing: set[str] = set()  # the targets with a failure that decides the verdict
    with computing_ahead(recipes, subjects) as ahead:
        for prop in (prop for prop in properties if recipes[prop]):
            subject = subjects[prop.target.name]
            decides = (strict or prop.level == "core") and prop.name not in expected
            is_settled = prop.target.name in failing and not prop.is_direct
            if is_settled and min(recipe.size for recipe in recipes[prop]) > COSTLY:
                reasons[prop] = EARLIER_FAILURE
                continue
            for trial in _trials(subject, prop, recipes[prop], ahead):
                trials[prop].append(trial)
                progress(prop.name, done + len(trials[prop]), total)
                if trial.kind and decides and prop.target.name not in failing:
                    failing.add(prop.target.name)
                    cause = "".join(f"{known.name}: " for known in trial.verdict.cause)
                    detail = trial.violation or trial.verdict.detail
                    on_failure(f"{prop.name} fails: {cause}{detail}")
            done += len(recipes[prop])
            if share and prop.is_direct and not any(trial.kind for trial in trials[prop]):
                from refnn.conformance.exploring import explored  # Hypothesis hooks into gc

                progress(f"exploring {prop.name}", done, total)
                trials[prop] += explored(subject, prop, dtype, share)
            reasons[prop] = _reason_for_no_case(subject)
            if fail_fast and decides and any(trial.kind for trial in trials[prop]):
                waiting = (other for other in properties if recipes[other] and not reasons[other])
                reasons |= dict.fromkeys(waiting, EARLIER_FAILURE)
                break

    results = [
        PropertyResult.of(p, trials[p], reasons[p] or "the limits exclude their cases")
        for p in properties
    ]
    found, coverage, notes = [], {}, near_misses(loaded)
    for name, planned in plans.items():
        own = [trial for prop in properties if prop.target.name == name for trial in trials[prop]]
        ran = [t.source for t in own if t.prop.is_direct and isinstance(t.source, Recipe)]
        if failed := [trial for trial in own if trial.kind]:
            progress("shrinking and diagnosing", total, total)
            found += findings(failed, LiveEvidence(subjects[name], planned))
        if ran:
            coverage[name] = covered(ran)
            notes += [] if any(t.prop.is_direct for t in failed) else untried(planned.limits, ran)
    if any(subjects[name].compiles for name in coverage):
        notes.append("The backend declares that it compiles, so it got fewer shapes than others.")
    if not subjects:
        notes.append(
            "The backend has no function such as attention_forward. The targets are "
            f"{', '.join(TARGETS)}."
        )
    notes += [
        f"{r.name} passes; remove its expected failure."
        for r in results
        if r.status == "passed" and r.name in _listed(expected_failures)
    ]
    ran_at_all = {result.name for result in results if result.status != "not checked"}
    limits = {
        key: values
        for subject in subjects.values()
        for key, values in subject.limits.summary().items()
    }
    label, replay_prefix = names_of(backend)
    return Report(
        label,
        dtype,
        int(seed),
        strict,
        results,
        found,
        limits,
        replay_prefix + (f" --products={products}" if products else ""),
        coverage,
        notes,
        sorted(expected),
        [pattern for pattern, names in requests.items() if only and ran_at_all.isdisjoint(names)],
    )


def plan_for(subject: Subject, dtype: str, seed: int, effort: float) -> Plan:
    is_coarse = format_of(dtype).is_half or bool(subject.products)
    return plan(subject.limits, dtype, int(seed), effort, is_coarse, subject.compiles)


def all_properties() -> dict[str, Property]:
    """In the order that they run: each target's core properties, then its edge ones."""
    return {
        p.name: p
        for target in TARGETS.values()
        for p in sorted(target.properties.values(), key=lambda p: p.level)
    }


def _listed(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


def matching(patterns: Patterns) -> dict[str, list[str]]:
    """The names of the properties that each pattern matches. None matches all."""
    known = all_properties()
    found = {
        pattern: fnmatch.filter(known, pattern)
        for pattern in (["*"] if patterns is None else _listed(patterns))
    }
    for pattern in (pattern for pattern, names in found.items() if not names):
        close = ", ".join(difflib.get_close_matches(pattern, known, 3, 0.4))
        raise ValueError(
            f"no property matches {pattern!r}; `refnn list properties` shows them all"
            + (f", such as {close}" if close else "")
        )
    return found


def check_numbers(seed: Any, effort: Any, explore: Any = 0) -> None:
    if isinstance(seed, bool) or not isinstance(seed, Integral) or seed < 0:
        raise ValueError(f"seed is {seed!r}; expected a non-negative integer")
    if not isinstance(effort, Real) or math.isnan(effort) or not 0 < float(effort) <= MOST_EFFORT:
        raise ValueError(f"effort is {effort!r}; expected a number above 0, up to {MOST_EFFORT}")
    if not isinstance(explore, Real) or not 0 <= float(explore) < math.inf:
        raise ValueError(f"explore is {explore!r}; expected a number of seconds")


def reason_to_skip(subject: Subject | None, prop: Property, dtype: str) -> str:
    if subject is None or not subject.has(prop.needs):
        return f"{LACKS}{prop.target.name}_{prop.needs}"
    if not subject.limits.allows("dtype", dtype):
        return f"the limits exclude {dtype}"
    if prop.needs_memory and getattr(subject.backend, "shares_memory", True) is False:
        return "a program cannot reach the caller's arrays"
    return ""


def _reason_for_no_case(subject: Subject) -> str:
    if JOURNAL.given_up or getattr(subject.backend, "given_up", False) is True:
        return "the backend broke down"
    return "the limits exclude their cases"


def _trials(
    subject: Subject, prop: Property, recipes: Sequence[Recipe], ahead: Ahead
) -> Iterator[Trial]:
    # Rejecting a result takes every noisy run, and a few failures are enough to diagnose.
    left = most = 12 if prop.is_direct else 2
    for number, recipe in enumerate(recipes):
        with hasty(left < most):
            trial = run_trial(subject, prop, recipe, ready=ahead(prop, number))
        if trial:
            yield trial.without_arrays()
            if trial.kind in (WRONG_VALUES, "dropout"):
                left -= 1 + recipe.size // 2**18
            if left <= 0:
                return
