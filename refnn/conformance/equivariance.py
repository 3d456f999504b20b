"""Assert that a function of irrep features commutes with rotations, with no reference for it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from refnn import irreps
from refnn.conformance.assertions import narrowest, require
from refnn.conformance.judging.rounding import Arithmetic, Rounding
from refnn.conformance.judging.verdict import Bound, Bounds, Verdict, compare, row_bound, worst
from refnn.core.arrays import Array, Seed, generator, is_float
from refnn.weights.foreign import as_numpy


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
    format = narrowest(dtype, y, x)
    x, y = x.astype(np.float64), y.astype(np.float64)
    if not np.isfinite(y).all():  # such elements would have no tolerance, and go unjudged
        raise AssertionError("the function's result holds NaN or ∞")
    if not np.array_equal(y, again := call(x)):
        # Its own scatter would pass for the effect of rounding, and widen the tolerance.
        scatter = np.abs(again - y).max() / max(np.abs(y).max(), format.smallest)
        if not scatter <= 16 * 2.0**-format.bits:  # sums in another order stay below this
            raise AssertionError(
                "the function answers the same input in two ways, which differ by "
                f"{scatter:.2g} of the result's size; turn off dropout and other randomness"
            )
    degree = max(
        irreps.layout_of(x.shape)[1], irreps.layout_of(y.shape, "the function's result")[1]
    )
    turns = [irreps.wigner_d(irreps.random_rotation(rng), degree) for _ in range(3)]
    actions: list[tuple[str, Callable[[Array], Array]]]
    actions = [("rotation", functools.partial(_rotated, d)) for d in turns]
    # In float64, the Wigner matrices' own error would show.
    rounding = Rounding(Arithmetic(dataclasses.replace(format, bits=min(format.bits, 45))), rng)
    verdicts = []
    for name, act in actions + [("reflection", irreps.reflect)] * reflection:
        moved = act(x)
        got = call(moved)
        bounds = _bounds_by_rounding(call, [(x, y), (moved, got)], rounding)
        verdict = compare({"y": got}, {"y": act(y)}, bounds)
        verdicts.append(require(verdict, f"the function does not commute with {name}", format))
    return worst(verdicts)


def _bounds_by_rounding(
    call: Callable[[Array], Array], pairs: list[tuple[Array, Array]], rounding: Rounding
) -> Bounds:
    """How far the outputs in `pairs` move, together, when their inputs are rounded anew."""
    size = np.abs(pairs[0][1])
    shifts: list[Any] = []

    def shift(x: Array, y: Array) -> Array:
        # Separate roundings cancel in a long sum, whose own error is as large as a common factor's.
        factor = 1 + rounding.jitter(rounding.grid.unit / 2, (*x.shape[:-3], 1, 1, 1))
        return np.abs(call(rounding.rounded(factor * x)) - y)

    def bounds(runs: int) -> dict[str, Bound]:
        shifts.extend(sum(shift(*pair) for pair in pairs) for _ in range(runs - len(shifts)))
        # Both results are rounded themselves, even where the input hardly moves them.
        own = 2 * rounding.grid.unit * np.maximum(size, rounding.format.smallest)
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
