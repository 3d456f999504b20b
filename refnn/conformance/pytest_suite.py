"""Turn a backend into pytest tests, one for each property and dtype."""

import contextlib
import dataclasses
import fnmatch
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from refnn.conformance.calling.loading import load_backend, names_of
from refnn.conformance.calling.program import Program
from refnn.conformance.calling.subject import near_misses, subjects_of
from refnn.conformance.cases.formats import checked_products, format_of
from refnn.conformance.runner import all_properties, check, check_numbers, matching, reason_to_skip


class StaleExpectedFailure(UserWarning):
    """A property that was expected to fail has passed."""


def suite(
    backend: Any,
    dtypes: Any = ("float32",),
    *,
    expected_failures: Mapping[str, str] | None = None,
    seed: int = 0,
    strict: bool = False,
    effort: float = 1.0,
    only: str | Sequence[str] | None = None,
    products: str | None = None,
    explore: float = 0,
) -> Callable[..., None]:
    """Assign the result to a name that starts with `test_`, in a file that pytest collects.

    Tests have ids such as "encoder.output-float16". `expected_failures` maps a property's name or
    an id, which may have wildcards, to the reason. A property that cannot be checked is skipped,
    unless `only` names it or no other can be. An edge finding is an expected failure unless
    `strict`. `explore` is the seconds that Hypothesis gets in each test of the output or the
    gradients.
    """
    import pytest

    check_numbers(seed, effort, explore)
    checked_products(products)
    dtypes = [format_of(d).name for d in (dtypes if isinstance(dtypes, list | tuple) else [dtypes])]

    def opened() -> Any:
        """A `Program` starts in each test."""
        return (
            backend
            if isinstance(backend, Program) and not backend.is_open
            else contextlib.nullcontext()
        )

    with opened():
        subjects = subjects_of(loaded := load_backend(backend))
    requests = matching(only)
    known = {
        name: prop
        for name, prop in all_properties().items()
        if any(name in names for names in requests.values())
    }
    runnable = {
        name
        for name, p in known.items()
        for d in dtypes
        if p.level == "core" and not reason_to_skip(subjects.get(p.target.name), p, d)
    }
    required = {
        names[0]
        for pattern, names in requests.items()
        if pattern in names
        or (runnable.isdisjoint(names) and any(known[n].level == "core" for n in names))
    }
    every = {f"{name}-{dtype}": (name, dtype) for dtype in dtypes for name in known}
    tests = {
        id: test
        for id, test in every.items()
        if known[test[0]].target.name in subjects or test[0] in required
    }
    reasons: dict[str, str] = {}
    for pattern, reason in (expected_failures or {}).items():
        matched = [id for id, (name, _) in every.items() if fnmatch.filter([id, name], pattern)]
        if not matched:
            raise ValueError(f"expected_failures has {pattern!r}, which matches no test's id")
        if not isinstance(reason, str) or not reason.strip():
            raise ValueError(f"expected_failures[{pattern!r}] is {reason!r}; expected a reason")
        reasons |= dict.fromkeys(matched, reason)

    @pytest.mark.parametrize("conformance", tests)
    def test(conformance: str) -> None:
        __tracebackhide__ = True
        name, dtype = tests[conformance]
        with opened():
            report = check(
                loaded,
                dtype,
                seed,
                strict=True,
                effort=effort,
                only=name,
                products=products,
                explore=explore,
            )
        label, replay_prefix = names_of(backend)
        report = dataclasses.replace(
            report,
            backend=label,
            replay_prefix=replay_prefix + (f" --products={products}" if products else ""),
        )
        (result,) = report.results
        if result.status == "not checked":
            message = " ".join([f"not checked, as {result.reason}.", *near_misses(loaded)])
            pytest.fail(message, pytrace=False) if name in required else pytest.skip(message)
        if result.status == "passed":
            if conformance in reasons:
                message = (
                    f"{conformance} passes; remove its expected failure: {reasons[conformance]}"
                )
                warnings.warn(message, StaleExpectedFailure, stacklevel=1)
        elif conformance in reasons:
            pytest.xfail(reasons[conformance])
        elif result.level == "edge" and not strict:
            pytest.xfail(
                "edge: " + "; ".join([f.headline for f in report.findings] or [result.status])
            )
        else:
            pytest.fail(str(report), pytrace=False)

    return test
