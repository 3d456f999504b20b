"""Deviations of indexing, in an array of the case, in the output of a step or in a result."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refnn.conformance.cases.case import Case
from refnn.conformance.judging.reference import Setup
from refnn.conformance.targets.shared import deviation as tools
from refnn.conformance.targets.shared.deviation import (
    TILES,
    after,
    through,
    whole_tiles,
)
from refnn.conformance.targets.shared.general import VALUES, deviation, each_result
from refnn.core.arrays import Array
from refnn.execution.tracing import replace

# Each maps the index i on an axis of size n to the one used, or to −1 for none.
Index = Callable[[Array, int, int], Array]
INDEXING: dict[str, tuple[str, Sequence[int], Index]] = {
    "past_index": (
        "the entries of {0} from {1} {number} on {2}",
        TILES,
        lambda i, n, t: np.where(i < t, i, -1),
    ),
    "partial_tile": (
        "the last, partial tile of {number} along {1} of {0} {2}",
        TILES,
        lambda i, n, t: np.where(i < whole_tiles(n, t), i, -1),
    ),
    "all_but_last_tile": (
        "all but the last tile of {number} along {1} of {0} {2}",
        (*TILES[:6], 1),
        lambda i, n, t: np.where(i >= (n - 1) // t * t, i, -1),
    ),
    "last_entry": (
        "the last {number} along {1} of {0} {2}",
        (1,),
        lambda i, n, t: np.where(i < n - t, i, -1),
    ),
    "after_first": (
        "all but the first {number} along {1} of {0} {2}",
        (1,),
        lambda i, n, t: np.where(i < t, i, -1),
    ),
    "index_wraps": (
        "the index along {1} of {0} taken modulo {number}",
        (*TILES, 1, 2),
        lambda i, n, t: i % t,
    ),
    "index_shifted": (
        "the index along {1} of {0} off by {number}",
        (1, -1),
        lambda i, n, t: (i + t) % n,
    ),
    "index_reversed": (
        "the order along {1} of {0} multiplied by {number}",
        (-1,),
        lambda i, n, t: n - 1 - i,
    ),
}


def _labelled(case: Case, name: str, array: Array) -> tuple[list[str], tuple[int, ...]]:
    """The axes of an array and their sizes, with any leading ones as one."""
    labels = list(case.target.labels(name, array.ndim))
    if labels[:1] != ["..."]:
        return labels, array.shape
    cut = array.ndim - len(labels) + 1
    return ["row", *labels[1:]], (math.prod(array.shape[:cut]), *array.shape[cut:])


def _indexed(
    case: Case, name: str, label: str, index: Index, number: int
) -> Callable[[Array], Array] | None:
    def formula(x: Array) -> Array:
        labels, shape = _labelled(case, name, x)
        if label not in labels:
            return x
        before: Any = (slice(None),) * (axis := labels.index(label))
        used = index(np.arange(shape[axis]), shape[axis], number)
        return replace(x.reshape(shape)[(*before, used)], (*before, used < 0), 0).reshape(x.shape)

    if name in case.arrays:
        labels, shape = _labelled(case, name, case.arrays[name])
        size = shape[labels.index(label)] if label in labels else 0
        if np.array_equal(index(np.arange(size), max(size, 1), number), np.arange(size)):
            return None
    return formula


def _axes(case: Case) -> list[tuple[str, str]]:
    arrays = list(case.arrays.items())[:40]
    return [(name, label) for name, array in arrays for label in _labelled(case, name, array)[0]]


def _result_axes(case: Case) -> list[tuple[str, str]]:
    labels = [*case.target.output, *(label for _, label in _axes(case))]
    return [("the result", label.replace("...", "row")) for label in dict.fromkeys(labels)]


def _read(index: Index, setup: Setup, site: tuple[str, str], number: int) -> None:
    if formula := _indexed(setup.case, *site, index, number):
        through(setup, site[0], formula)


def _written(index: Index, setup: Setup, site: tuple[str, str], number: int) -> None:
    case = setup.case.but(dy=None)
    each_result(
        setup, lambda name, x: (_indexed(case, name, site[1], index, number) or np.asarray)(x)
    )


for _name, (_text, _tried, _index) in INDEXING.items():
    for _suffix, _verb, _edit, _sites, _rank in (
        ("read", "ignored", _read, _axes, 3),
        ("written", "left at zero", _written, _result_axes, 2),
    ):
        _said = _text.format("{site[0]}", "{site[1]}", _verb, number="{number}")
        deviation(_said, f"{_name}_{_suffix}", sites=_sites, numbers=_tried, rank=_rank)(
            functools.partial(_edit, _index)
        )


def _step_axes(case: Case) -> list[tuple[str, int]]:
    steps = tools.steps_of_kind(case.target.steps(case), VALUES + "|attention")
    return (
        [
            (name, axis)
            for name in steps[:16]
            for axis in range(4 if name.endswith(("scores", "softmax", "mix", "attention")) else 3)
        ]
        if len(steps) > 1
        else []
    )


def _stored_by(index: Index, setup: Setup, site: tuple[str, int], number: int) -> None:
    def formula(y: Array) -> Array:
        before: Any = (slice(None),) * site[1]
        used = index(np.arange(size := y.shape[site[1]]), max(size, 1), number)
        return replace(y[(*before, used)], (*before, used < 0), 0)

    after(setup, site[0], formula)


for _name in ("past_index", "partial_tile", "index_wraps", "last_entry"):
    _text, _tried, _index = INDEXING[_name]
    _said = _text.format(
        "the output of {site[0]}", "axis {site[1]}", "left at zero", number="{number}"
    )
    deviation(_said, f"{_name}_in_step", sites=_step_axes, numbers=_tried[:6], rank=4)(
        functools.partial(_stored_by, _index)
    )


@deviation(
    "the last, partial group of {number} elements of the whole result left at zero",
    numbers=(4, 8, 2, *TILES[:4], 256, 1024),
    rank=3,
)
def flat_tail_written(setup: Setup, group: int) -> None:
    def cut(_: str, x: Array) -> Array:
        return x * (np.arange(x.size) < whole_tiles(x.size, group)).reshape(x.shape)

    each_result(setup, cut)


def _axis_pairs(case: Case) -> list[tuple[str, str, str]]:
    found = []
    for name, array in [*list(case.arrays.items())[:40], ("the result", case.first)]:
        labels = _labelled(case, name if name in case.arrays else "y", array)[0]
        found += [(name, *pair) for pair in itertools.permutations(dict.fromkeys(labels), 2)]
    return found


@deviation("the axes {site[1]} and {site[2]} of {site[0]} swapped in memory", sites=_axis_pairs)
def axes_swapped(setup: Setup, site: tuple[str, str, str]) -> None:
    case = setup.case

    def swapped(name: str, x: Array) -> Array:
        labels, shape = _labelled(case, name, x)
        if not set(site[1:]) <= set(labels):
            return x
        a, b = map(labels.index, site[1:])
        order = np.arange(x.size).reshape(shape).swapaxes(a, b).ravel()
        return x.reshape(-1)[order if a < b else np.argsort(order)].reshape(x.shape)

    if site[0] in case.arrays:
        through(setup, site[0], functools.partial(swapped, site[0]))
    else:
        each_result(setup, swapped)
