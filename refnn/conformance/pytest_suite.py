"""Turn a backend into pytest tests, one for each property and dtype."""

import contextlib
import dataclasses
import fnmatch
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from refnn.conformance.formats import format_of
from refnn.conformance.loading import load_backend, names_of
from refnn.conformance.program import Program
from refnn.conformance.properties import properties_matching
from refnn.conformance.render import as_text
from refnn.conformance.runner import check, check_seed_and_effort
from refnn.conformance.subject import FUNCTIONS, Subject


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
) -> Callable[..., None]:
    """Assign the result to a name that starts with `test_`, in a file that pytest collects.

    Tests have ids such as "encoder.output-float16". `expected_failures` maps a property's name or
    an id, which may have wildcards, to the reason. A property that cannot be checked is skipped,
    and an edge finding is an expected failure unless `strict`. A `Program` starts in each test.
    """
    import pytest

    check_seed_and_effort(seed, effort)
    dtypes = [format_of(d).name for d in (dtypes if isinstance(dtypes, list | tuple) else [dtypes])]
    tests = {f"{p.name}-{d}": (p.name, d) for d in dtypes for p in properties_matching(only)}
    reasons: dict[str, str] = {}
    for pattern, reason in (expected_failures or {}).items():
        matched = [id for id, (name, _) in tests.items() if fnmatch.filter([id, name], pattern)]
        if not matched:
            raise ValueError(f"expected_failures has {pattern!r}, which matches no test's id")
        if not isinstance(reason, str) or not reason.strip():
            raise ValueError(f"expected_failures[{pattern!r}] is {reason!r}; expected a reason")
        reasons |= dict.fromkeys(matched, reason)
    loaded = functools.cache(lambda: load_backend(backend))  # once in each worker, when it runs

    @pytest.mark.parametrize("conformance", tests)
    def test(conformance: str) -> None:
        __tracebackhide__ = True
        name, dtype = tests[conformance]
        unopened = isinstance(backend, Program) and not backend.is_open
        with backend if unopened else contextlib.nullcontext():
            if not Subject(loaded()).functions:  # else every test is skipped, and the run is green
                pytest.fail(f"the backend has none of {', '.join(FUNCTIONS)}", pytrace=False)
            report = check(loaded(), dtype, seed, strict=True, effort=effort, only=name)
        label, replay_prefix = names_of(backend)
        report = dataclasses.replace(report, backend=label, replay_prefix=replay_prefix)
        (result,) = report.results
        if result.status == "not checked":
            pytest.skip(f"not checked, as {result.reason}")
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
            pytest.fail(as_text(report, table=False), pytrace=False)

    return test
