"""Find the limits under which a backend passes, where it fails only on options that it lacks."""

from collections.abc import Sequence
from typing import Any

from refnn.conformance.calling.subject import Subject
from refnn.conformance.cases.plan import Plan
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.trial import Trial, run_trial

SAMPLE, LARGEST = 24, 2**15


def limits_to_declare(subject: Subject, plan: Plan, failed: Sequence[Trial]) -> dict[str, Any]:
    """Start from the narrowest limits, and lift each one that the backend can do without."""
    limits, target = subject.limits, subject.target
    props = list(dict.fromkeys(trial.prop for trial in failed if trial.prop.is_direct))
    own = [t.source for t in failed if isinstance(t.source, Recipe) and t.source.size < LARGEST]
    pool = [
        *own[:SAMPLE],
        *(recipe for recipe in plan.recipes if recipe.size < LARGEST and recipe.family == "plain"),
    ]
    known: dict[str, bool] = {}

    def is_right(recipe: Recipe) -> bool:
        if str(recipe) not in known:
            known[str(recipe)] = not any(
                trial and trial.kind for trial in (run_trial(subject, p, recipe) for p in props)
            )
        return known[str(recipe)]

    def passes(more: dict[str, Any], forced: dict[str, Any] | None = None) -> bool:
        try:
            narrowed = limits.narrowed(more | (forced or {}))
        except ValueError:
            return False
        return all(
            is_right(narrowed.fit(recipe)) for recipe in pool[: 2 * SAMPLE : 2 if forced else 1]
        )

    choices = {
        n: list(limits.allowed[n]) for n, axis in target.limit_keys.items() if axis.kind == "choice"
    }
    choices = {
        name: sorted(
            values, key=[*target.limit_keys[name].usual, *target.limit_keys[name].others].index
        )
        for name, values in choices.items()
        if len(values) > 1
    }
    more: dict[str, Any] = {name: values[:1] for name, values in choices.items()}
    restrictions = [
        r
        for r in target.restrictions
        if not r.keys() & (limits.declared.keys() | limits.ties.keys())
    ]
    more |= {
        name: value
        for restriction in restrictions
        for name, value in restriction.items()
        if name not in more
    }
    if not props or not own or not passes(more):
        return {}
    for restriction in restrictions:
        lifted = {n: v for n, v in more.items() if n not in restriction}
        lifted |= {
            n: v
            for other in restrictions
            for n, v in other.items()
            if other is not restriction and more.get(n) == v
        }
        more = lifted if passes(lifted) else more
    for name, values in choices.items():
        for value in values[1:]:
            if passes(more, {name: [value]}):
                more[name] = [*more[name], value]
    more = {name: values for name, values in more.items() if values != choices.get(name)}
    return (
        {n: v[0] if isinstance(v, list) and len(v) == 1 else v for n, v in more.items()}
        if passes(more)
        else {}
    )
