"""Assertions for a user's own tests, with tolerances from the judge."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from refnn import irreps
from refnn.conformance.case import CONFIGS, Case
from refnn.conformance.case_file import checked
from refnn.conformance.formats import Format, format_of
from refnn.conformance.judge import Bound, Bounds, Expectation, Verdict, compare, row_bound, worst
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
    function: Callable[[Any], Any],
    x: Any,
    *,
    dtype: Any = None,
    reflection: bool = True,
    rng: Seed = 0,
) -> Verdict:
    """Assert that a function from irrep features to irrep features commutes with rotations.

    With `reflection`, it must commute with point inversion too. The function gets PyTorch tensors
    if `x` is one, and else NumPy arrays. No reference exists for such a function, so the
    tolerance is how far its own output moves when its input is rounded anew.
    """
    __tracebackhide__ = True
    given, x, rng = x, as_numpy(x, "x"), generator(rng)
    irreps.layout_of(x.shape)
    if not is_float(x.dtype):
        raise TypeError(f"x has dtype {x.dtype}; expected floating point, which can be rotated")
    storage = x.dtype

    def result(features: Array) -> Array:
        if hasattr(given, "new_tensor"):
            argument = given.new_tensor(features, requires_grad=given.requires_grad)
        else:
            argument = features.astype(storage)
        return as_numpy(function(argument), "the function's result")

    def call(features: Array) -> Array:
        return result(features).astype(np.float64)

    y = result(x.astype(np.float64))
    format = _format(dtype, y, x)
    x, y = x.astype(np.float64), y.astype(np.float64)
    if not np.isfinite(y).all():  # such elements would have no tolerance, and go unjudged
        raise AssertionError("the function's result holds NaN or ∞")
    degree = max(
        irreps.layout_of(x.shape)[1], irreps.layout_of(y.shape, "the function's result")[1]
    )
    turns = [irreps.wigner_d(irreps.random_rotation(rng), degree) for _ in range(3)]
    actions: list[tuple[str, Callable[[Array], Array]]]
    actions = [("rotation", functools.partial(_rotated, d)) for d in turns]
    # In float64, the Wigner matrices' own error would show.
    rounding = Rounding(dataclasses.replace(format, bits=min(format.bits, 45)), rng)
    verdicts = []
    for name, act in actions + [("reflection", irreps.reflect)] * reflection:
        moved = act(x)
        got = call(moved)
        bounds = _bounds_by_rounding(call, [(x, y), (moved, got)], rounding)
        verdict = compare({"y": got}, {"y": act(y)}, bounds)
        verdicts.append(_require(verdict, f"the function does not commute with {name}", format))
    return worst(verdicts)


def _bounds_by_rounding(
    call: Callable[[Array], Array], pairs: list[tuple[Array, Array]], rounding: Rounding
) -> Bounds:
    """How far the outputs in `pairs` move, together, when their inputs are rounded anew."""
    size = np.abs(pairs[0][1])
    shifts: list[Any] = []

    def shift(x: Array, y: Array) -> Array:
        # Separate roundings cancel in a long sum, whose own error is as large as a common factor's.
        factor = 1 + rounding.jitter(rounding.unit / 2, (*x.shape[:-3], 1, 1, 1))
        return np.abs(call(rounding.rounded(factor * x)) - y)

    def bounds(runs: int) -> dict[str, Bound]:
        shifts.extend(sum(shift(*pair) for pair in pairs) for _ in range(runs - len(shifts)))
        # Both results are rounded themselves, even where the input hardly moves them.
        own = 2 * rounding.unit * np.maximum(size, rounding.format.smallest)
        spread = _by_block(np.max(shifts, 0) + own)
        return {"y": row_bound(spread, _by_block(size), rounding.format)}

    return bounds


def _rotated(d: Array, features: Array) -> Array:
    components = features.shape[-2]
    return irreps.rotate(features, d[:components, :components])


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
