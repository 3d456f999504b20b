"""Deviations that any target can have: of a step, of an array of the case, or of a result."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from refnn.conformance.cases.case import Case
from refnn.conformance.cases.formats import format_of
from refnn.conformance.judging.noise import ROUNDING
from refnn.conformance.judging.reference import Setup
from refnn.conformance.judging.rounding import Arithmetic, Rounding
from refnn.conformance.targets.shared import deviation as tools
from refnn.conformance.targets.shared.deviation import (
    after,
    change,
    plain,
    recognized,
    through,
    tie,
    wrong_backward,
)
from refnn.core.arrays import Array, Arrays
from refnn.execution.tracing import replace

deviation = functools.partial(tools.deviation, "any", rank=2)
VALUES = r"norm\d?|linear\d?|in_proj|out_proj|scores|softmax|mix|activation|residual\d|dense"
FACTORS = (0.5, 2.0)


def _floats(case: Case) -> list[str]:
    return [name for name, x in case.arrays.items() if x.dtype.kind == "f" and name != "dy"]


def each_result(setup: Setup, edit: Callable[[str, Array], Array]) -> None:
    def edit_all(results: Arrays) -> None:
        results.update({name: edit(name, result) for name, result in results.items()})

    setup.afterwards.append(edit_all)


@deviation("the result multiplied by {number}", fitted=FACTORS, subtle=True)
def result_scaled(setup: Setup, factor: float) -> None:
    each_result(setup, lambda _, result: result * factor)


@deviation("the output of {site} multiplied by {number}", step=VALUES, fitted=FACTORS, subtle=True)
def step_scaled(setup: Setup, site: str, factor: float) -> None:
    after(setup, site, lambda y: y * factor)


@deviation("{site} multiplied by {number}", sites=_floats, fitted=FACTORS)
def array_scaled(setup: Setup, name: str, factor: float) -> None:
    def scaled(x: Array) -> Array:
        blocked = (
            plain(x) <= -6e4 if name not in setup.case.target.inputs else np.zeros(x.shape, bool)
        )
        return replace(x, blocked) * factor + np.where(blocked, plain(x), 0)

    through(setup, name, scaled)


@deviation(
    "the gradient of the first input of {site} multiplied by {number}",
    step=VALUES + "|softcap",
    fitted=FACTORS,
    shows_in="gradients",
)
def gradient_scaled(setup: Setup, site: str, factor: float) -> None:
    def scaled(first: Any, *others: Any) -> Any:
        return (
            first
            if isinstance(first, dict)
            else (first * factor, *others)
            if others
            else first * factor
        )

    wrong_backward(setup, site, scaled)


@deviation(
    "the gradient of {site} alone multiplied by {number}",
    sites=lambda case: list(case.target.inputs),
    fitted=FACTORS,
    shows_in="gradients",
    subtle=True,
    rank=3,
)
def input_gradient_scaled(setup: Setup, name: str, factor: float) -> None:
    each_result(setup, lambda key, result: result * factor if key == f"d{name}" else result)


@deviation("{number} added to the result", fitted=(0.25, -0.25), rank=3)
def result_shifted(setup: Setup, shift: float) -> None:
    each_result(setup, lambda _, result: result + shift)


def _clamped(x: Array, limit: float) -> Array:
    outside = np.abs(plain(x)) > abs(limit)
    return replace(x, outside) + (outside * np.sign(plain(x)) * abs(limit)).astype(x.dtype)


CLAMPS = (6.0, 1.0, 3.0, 10.0, 20.0, 50.0, 88.0, 1e3, 1e4)


@deviation("the output of {site} clamped to ±{number}", step=VALUES, fitted=CLAMPS)
def step_clamped(setup: Setup, site: str, limit: float) -> None:
    after(setup, site, lambda y: _clamped(y, limit))


@deviation(
    "{site} clamped to ±{number}", sites=lambda case: list(case.target.inputs), fitted=CLAMPS
)
def array_clamped(setup: Setup, name: str, limit: float) -> None:
    through(
        setup,
        name,
        lambda x: (
            x + (_clamped(plain(x), limit) - plain(x))
            if np.isinf(plain(x)).any()
            else _clamped(x, limit)
        ),
    )


@np.errstate(all="ignore")
def _stored(x: Array, dtype: str) -> Array:
    exact, format = plain(x), format_of(dtype)
    if isinstance(rounding := ROUNDING.get(None), Rounding):  # a backend's may round the other way
        exact = exact * (1 + rounding.jitter(2.0**-format.bits, exact.shape))
    return x + np.nan_to_num(format.rounded(exact).astype(x.dtype) - plain(x), posinf=0, neginf=0)


NARROWER = ("float16", "bfloat16", "float32")


@deviation("the output of {site} rounded to {number}", step=VALUES, numbers=NARROWER)
def step_rounded(setup: Setup, site: str, dtype: str) -> None:
    after(setup, site, lambda y: _stored(y, dtype))


@deviation(
    "{site} rounded to {number}", sites=lambda case: [*_floats(case), "dy"], numbers=NARROWER
)
def array_rounded(setup: Setup, name: str, dtype: str) -> None:
    if name in setup.case.arrays:
        through(setup, name, lambda x: _stored(x, dtype))


@deviation("the result rounded to {number}", numbers=NARROWER)
def result_rounded(setup: Setup, dtype: str) -> None:
    each_result(setup, lambda _, result: _stored(result, dtype))


def _options(case: Case) -> list[tuple[str, Any]]:
    """Each option with each value that it might be stuck at."""
    found = [
        (name, value)
        for name, axis in case.target.axes.items()
        if axis.kind == "choice"
        and name not in ("bias", "use_bias", "norm_scale", "mask_gradient")
        and type(getattr(case.config, name, ())) is type(axis.simplest)
        for value in (*axis.usual, *axis.others)
    ]
    return found + [(name, None) for name in case.target.optional]


@deviation("{site[0]} ignored, and {site[1]} used", sites=_options, rank=1, lacks=True)
def option_ignored(setup: Setup, site: tuple[str, Any]) -> None:
    change(setup, **dict([site]))


def _numbers(case: Case) -> list[str]:
    axes = case.target.axes.items()
    return (
        [name for name, axis in axes if axis.kind == "number" and axis.most > 1]
        if case.target.is_users
        else []
    )


@deviation(
    "{site} ignored, and {number} used",
    sites=_numbers,
    fitted=(1e-5, 0.0, 1e-3, 1.0, 1e4),
    rank=1,
    lacks=True,
)
def number_ignored(setup: Setup, name: str, number: float) -> None:
    change(setup, **{name: number})


def _pairs(case: Case) -> list[tuple[str, str]]:
    def kind(name: str) -> Any:
        array = case.arrays[name]
        return name.startswith("params."), array.ndim, case.target.labels(name, array.ndim)[:-1]

    names = [name for name in _floats(case) if name not in case.target.optional]
    return [(a, b) for a, b in itertools.permutations(names[:16], 2) if kind(a) == kind(b)]


@deviation("{site[1]} used in place of {site[0]}", sites=_pairs)
def array_replaced(setup: Setup, site: tuple[str, str]) -> None:
    tie(setup, dict([site]))


@deviation(
    "{site[0]} and {site[1]} swapped",
    sites=lambda case: [pair for pair in _pairs(case) if pair[0] < pair[1]],
)
def arrays_swapped(setup: Setup, site: tuple[str, str]) -> None:
    tie(setup, dict([site, site[::-1]]))


@deviation("a square weight's gradient transposed", shows_in="gradients", rank=1)
def square_gradient_transposed(setup: Setup) -> None:
    each_result(
        setup, lambda n, x: x.T if n.startswith("grads.") and x.shape == x.shape[::-1] else x
    )


@deviation("{site} left out", step=r"norm\d?|activation|softmax", rank=1)
def step_skipped(setup: Setup, site: str) -> None:
    setup.steps[site] = tools.derived(
        lambda x, *others: sum((0 * p for p in others if np.ndim(p)), x * 1)
    )


@deviation(
    "a backward pass that hands the gradient through {site} unchanged",
    step=r"norm\d?|activation|softmax",
    shows_in="gradients",
    rank=1,
)
def gradient_passed_through(setup: Setup, site: str) -> None:
    tools.backward_from(
        setup, site, lambda right, dy, *_: (dy, *right[1:]) if isinstance(right, tuple) else dy
    )


def _computing(products: str | None, habit: str = "") -> Callable[[Setup], None]:
    def edit(setup: Setup) -> None:
        if products or setup.case.dtype == "float16":
            setup.arithmetic = Arithmetic(setup.case.format, products, habit)

    return edit


def _in_memory_order(setup: Setup) -> None:
    setup.case = setup.case.mapped(
        lambda x: x if x.dtype.kind == "i" else x.ravel("K").reshape(x.shape)
    )


def _remembering(edit: Callable[[Setup, dict[Any, Any]], None]) -> Callable[[Setup], None]:
    """For --inject: a fault with a memory, which lasts as long as the process."""
    memory: dict[Any, Any] = {}
    return lambda setup: edit(setup, memory)


def _reuse_weights(setup: Setup, memory: dict[Any, Any]) -> None:
    key = tuple((name, p.shape) for name, p in setup.case.params.items())
    change(setup, params=memory.get(key, setup.case.params))
    memory.clear()
    memory[key] = setup.case.params


def _accumulate(setup: Setup, memory: dict[Any, Any]) -> None:
    def added(name: str, result: Array) -> Array:
        if name.startswith("grads.") and name in memory and memory[name].shape == result.shape:
            result = result + memory[name]
        memory[name] = result
        return result

    each_result(setup, added)


recognized("tf32_products", "TF32 products", _computing("tf32"), "arithmetic")
recognized("bfloat16_products", "bfloat16 products", _computing("bfloat16"), "arithmetic")
recognized(
    "subnormals_flushed",
    "subnormal operands of products flushed to zero",
    _computing(None, "flushing"),
    "edge",
)
recognized("strides_ignored", "arrays read as if they were C-ordered", _in_memory_order)
recognized("previous_call_reused", "the previous call's weights", _remembering(_reuse_weights))
recognized(
    "results_accumulate", "gradients added to those of the previous call", _remembering(_accumulate)
)
