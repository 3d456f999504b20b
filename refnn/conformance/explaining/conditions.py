"""Find what the cases with a fault have in common, and those without it lack."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from refnn.conformance.cases.case import Case
from refnn.conformance.targets.shared.deviation import Law

Axes = dict[str, Any]
Test = tuple[str, Callable[[Axes], Any]]


def separating(wrong: Sequence[Case], right: Sequence[Case]) -> Law | None:
    """The simplest condition, of one test or two, that holds for all of `wrong` and none of
    `right`.
    """
    inside, outside = (list(map(_axes, cases)) for cases in (wrong, right))
    shared = [test for test in _tests(inside) if all(map(test[1], inside))]
    refuted = {
        test: frozenset(n for n, axes in enumerate(outside) if not test[1](axes)) for test in shared
    }
    # Two tests fit by chance more easily, so they need more cases.
    for count in (1, 2) if len(wrong) >= 6 and len(right) >= 8 else (1,):
        for tests in itertools.combinations([test for test in shared if refuted[test]], count):
            if len(frozenset().union(*map(refuted.__getitem__, tests))) == len(outside):
                text = " and ".join(text for text, _ in tests)
                return Law(text, functools.partial(_hold, tests))
    return None


def _axes(case: Case) -> Axes:
    return case.target.axes_of(case) | {"the input's size": case.first.size}


def _hold(tests: Sequence[Test], case: Case) -> bool:
    return all(test(_axes(case)) for _, test in tests)


def _tests(inside: Sequence[Axes]) -> Iterator[Test]:
    names = [name for name in inside[0] if all(name in axes for axes in inside)]
    sizes = [name for name in names if type(inside[0][name]) is int]

    def test(text: str, name: str, relation: Callable[[Any, Any], Any], other: Any) -> Test:
        return (
            text,
            lambda axes: (
                name in axes
                and relation(axes[name], axes.get(other, other) if name in sizes else other)
            ),
        )

    for name in (name for name in names if name not in sizes):
        yield test(f"{name} is {inside[0][name]}", name, operator.eq, inside[0][name])
        yield test(f"there is a {name}", name, operator.ne, "none")
    for name in sizes:
        least = min(axes[name] for axes in inside)
        yield test(f"{name} is {least}", name, operator.eq, least)
        yield test(f"{name} ≥ {least}", name, operator.ge, least)
    for a, b in itertools.permutations(sizes, 2):
        for sign, relation in ((">", operator.gt), ("=", operator.eq), ("≠", operator.ne)):
            yield test(f"{a} {sign} {b}", a, relation, b)
    for name in sizes:
        most = max(axes[name] for axes in inside)
        yield test(f"{name} ≤ {most}", name, operator.le, most)
        yield test(f"{name} is no power of 2", name, lambda n, _: n & (n - 1), 0)
        for step in (2, 4, 8, 16, 32, 64, 128):
            yield test(f"{name} is no multiple of {step}", name, operator.mod, step)
            yield test(f"{name} is a multiple of {step}", name, lambda n, step: n % step == 0, step)
