"""Assertions for a user's own tests, with tolerances from the judge."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from refnn import irreps
from refnn.conformance.case import CONFIGS, Case
from refnn.conformance.case_file import checked
from refnn.conformance.formats import Format, format_of
from refnn.conformance.judge import Bound, Expectation, Verdict, compare, row_bound, worst
from refnn.conformance.noise import Rounding
from refnn.conformance.reference import LAYERS
from refnn.conformance.subject import Violation, checked_gradients, checked_result
from refnn.core.arrays import Array, Seed, generator, is_float
from refnn.weights.foreign import as_numpy


def assert_matches(
    y: Any,
    layer: Any,
    x: Any,
    src_mask: Any = None,
    src_key_padding_mask: Any = None,
    *,
    dtype: Any = None,
    strict: bool = False,
) -> Verdict:
    """Assert that `y` is `layer(x, masks)`, as far as rounding in `dtype` allows.

    `layer` is a refnn encoder layer or irrep Dense that holds your weights. `dtype` is the one you
    computed in; by default, the narrower of those of `y` and `x`. Padded positions and queries
    with no key count only under `strict`. The result's `margin` is the error over its tolerance.
    """
    __tracebackhide__ = True
    y, x = as_numpy(y, "y"), as_numpy(x, "x")
    case = _case(layer, _format(dtype, y, x), x, None, src_mask, src_key_padding_mask)
    results = {"y": _or_fail(checked_result, y, "y", case.output_shape)}
    rows = np.ones(x.shape[:-1], bool) if strict else None
    return _require(Expectation(case).judge(results, rows), "the output is wrong", case.format)


def assert_gradients_match(
    dx: Any,
    grads: Mapping[str, Any],
    layer: Any,
    x: Any,
    dy: Any,
    src_mask: Any = None,
    src_key_padding_mask: Any = None,
    *,
    dtype: Any = None,
) -> Verdict:
    """Like `assert_matches`, for the gradients of `x` and of each parameter, given `dy`."""
    __tracebackhide__ = True
    dx, x, dy = as_numpy(dx, "dx"), as_numpy(x, "x"), as_numpy(dy, "dy")
    case = _case(layer, _format(dtype, dx, x), x, dy, src_mask, src_key_padding_mask)
    if not isinstance(grads, Mapping):
        raise TypeError(f"grads is a {type(grads).__name__}; expected a dict of arrays by name")
    given = {name: as_numpy(g, f"grads[{name!r}]") for name, g in grads.items() if g is not None}
    verdict = Expectation(case, gradients=True).judge(
        _or_fail(checked_gradients, (dx, given), case)
    )
    return _require(verdict, "a gradient is wrong", case.format)


def assert_equivariant(
    function: Callable[[Array], Any],
    x: Any,
    *,
    dtype: Any = None,
    reflection: bool = True,
    rng: Seed = 0,
) -> Verdict:
    """Assert that a function from irrep features to irrep features commutes with rotations.

    With `reflection`, it must commute with point inversion too. No reference exists for such a
    function, so the tolerance is how far its own output moves when its input is rounded anew.
    """
    __tracebackhide__ = True
    x, rng = as_numpy(x, "x"), generator(rng)
    irreps.layout_of(x.shape)
    format = _format(dtype, as_numpy(function(x), "the function's result"), x)
    given = x.dtype if is_float(x.dtype) else format.carrier

    def call(features: Array) -> Array:
        return as_numpy(function(features.astype(given)), "the function's result").astype(
            np.float64
        )

    x = x.astype(np.float64)
    y = call(x)
    degree = max(
        irreps.layout_of(x.shape)[1], irreps.layout_of(y.shape, "the function's result")[1]
    )
    turns = [irreps.wigner_d(irreps.random_rotation(rng), degree) for _ in range(3)]
    actions: list[tuple[str, Callable[[Array], Array]]] = [
        ("rotation", lambda a, d=d: irreps.rotate(a, d[: a.shape[-2], : a.shape[-2]]))  # type: ignore[misc]
        for d in turns
    ]
    rounding, verdicts = Rounding(format, rng), []
    for name, act in actions + [("reflection", irreps.reflect)] * reflection:
        moved = act(x)
        got, shifts = call(moved), [np.zeros_like(y)]

        def bounds(
            runs: int, pairs: Any = ((x, y), (moved, got)), shifts: Any = shifts
        ) -> dict[str, Bound]:
            while len(shifts) <= runs:
                shifts.append(sum(np.abs(call(rounding.rounded(a)) - b) for a, b in pairs))
            # Both results are rounded themselves, even where the input hardly moves them.
            spread = np.max(shifts, 0) + 2 * rounding.unit * np.abs(y)
            return {"y": row_bound(_by_block(spread), _by_block(np.abs(y)), format)}

        verdict = compare({"y": got}, {"y": act(y)}, bounds)
        verdicts.append(_require(verdict, f"the function does not commute with {name}", format))
    return worst(verdicts)


def _by_block(size: Array) -> Array:
    """The largest over the components of each degree, which a rotation mixes."""
    starts = np.arange(irreps.layout_of(size.shape)[1] + 1)
    return np.repeat(np.maximum.reduceat(size, starts**2, axis=-2), 2 * starts + 1, axis=-2)


def _format(dtype: Any, *arrays: Array) -> Format:
    if dtype is not None:
        return format_of(dtype)
    formats = [format_of(a.dtype) for a in arrays if is_float(a.dtype)] or [format_of("float32")]
    return min(formats, key=lambda format: format.bits)


def _case(layer: Any, format: Format, x: Array, dy: Array | None, *masks: Any) -> Case:
    kind = next((name for name, cls in LAYERS.items() if type(layer) is cls), None)
    if kind is None:
        got = f"{type(layer).__module__}.{type(layer).__name__}"
        raise TypeError(f"layer is a {got}; expected refnn's TransformerEncoderLayer or IrrepDense")
    if not layer.parameters():
        raise ValueError(
            "layer has no parameters; give it yours with with_parameters or refnn.load"
        )
    options = {
        field.name: getattr(layer, field.name) for field in dataclasses.fields(CONFIGS[kind])
    }
    src_mask, padding = (None if mask is None else as_numpy(mask, "a mask") for mask in masks)
    case = Case(format.name, CONFIGS[kind](**options), x, layer.parameters(), src_mask, padding, dy)
    return checked(case).mapped(lambda a: a if a.dtype == bool else format.rounded(a))


def _or_fail(check: Callable[..., Any], *arguments: Any) -> Any:
    __tracebackhide__ = True
    try:
        return check(*arguments)
    except Violation as violation:
        raise AssertionError(str(violation)) from None


def _require(verdict: Verdict, complaint: str, format: Format) -> Verdict:
    __tracebackhide__ = True
    if not verdict.passed:
        wrong = sum(int((ratio > 1).sum()) for ratio in verdict.ratios.values())
        raise AssertionError(
            f"{complaint}, judged in {format.name}: {verdict.detail}, which is "
            f"{verdict.margin:.3g} times the tolerance; {wrong} elements are outside it"
        )
    if verdict.quality == "inconclusive":
        raise AssertionError(
            f"no verdict: most of the result is masked, or not finite in {format.name}"
        )
    if verdict.quality == "coarse":
        warnings.warn(
            f"rounding in {format.name} alone can move most of this result by half its size, so "
            "the pass says little",
            stacklevel=3,
        )
    return dataclasses.replace(verdict, ratios={})
