"""Assertions for a user's own tests, with tolerances from the judge."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refnn.conformance.calling.observation import Observation, Violation
from refnn.conformance.calling.results import observed
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.formats import Format, checked_products, format_of
from refnn.conformance.explaining.findings import Wording, explanation
from refnn.conformance.judging.direction import below_rounding, is_coarse
from refnn.conformance.judging.verdict import Verdict
from refnn.conformance.targets.shared.anything import as_given, case_of
from refnn.conformance.targets.shared.functions import require_trustworthy
from refnn.core.arrays import is_float
from refnn.weights.foreign import as_numpy


def assert_matches(
    y: Any,
    reference: Any = None,
    *inputs: Any,
    dtype: Any = None,
    products: str | None = None,
    strict: bool = False,
    **keywords: Any,
) -> Verdict:
    """Assert that `y` is `reference(*inputs, **keywords)`, as far as rounding in `dtype` allows.

    `reference` is a refnn module that holds your weights, or a function written with NumPy. `dtype`
    is the one you computed in; by default, the narrowest of those of `y` and the first input.
    Padded positions and queries with no key count only under `strict`. The result's `margin` is the
    error over its tolerance.
    """
    __tracebackhide__ = True
    reference = keywords.pop("layer") if reference is None and "layer" in keywords else reference
    inputs = inputs or ((keywords.pop("x"),) if "x" in keywords else ())
    args = [
        as_numpy(x, "x") if n == 0 and isinstance(x, list) else as_given(x)
        for n, x in enumerate(inputs)
    ]
    outputs = tuple(as_numpy(x, "y") for x in y) if isinstance(y, tuple) else as_numpy(y, "y")
    format = narrowest(dtype, outputs[0] if isinstance(y, tuple) else outputs, *args[:1])
    case = case_of(reference, format, args, {name: as_given(x) for name, x in keywords.items()})
    seen = _observed(outputs, case.but(products=checked_products(products)), "forward")
    if strict:
        seen.expectation.rows = None
    return _require_right(seen, "the output is wrong")


def assert_gradients_match(
    dx: Any,
    grads: Mapping[str, Any],
    reference: Any = None,
    x: Any = None,
    dy: Any = None,
    *inputs: Any,
    dtype: Any = None,
    products: str | None = None,
    **keywords: Any,
) -> Verdict:
    """Like `assert_matches`, for the gradients of `x` and of each parameter, given `dy`.

    `x` and `dx` may be tuples. Further `inputs` follow them, and get no gradient.
    """
    __tracebackhide__ = True
    reference = keywords.pop("layer") if reference is None and "layer" in keywords else reference
    if not isinstance(grads, Mapping):
        raise TypeError(f"grads is a {type(grads).__name__}; expected a dict of arrays by name")
    xs, dxs = (
        [as_numpy(a, name) for a in (value if isinstance(value, tuple) else [value])]
        for name, value in (("x", x), ("dx", dx))
    )
    if len(xs) != len(dxs):
        raise ValueError(f"dx has {len(dxs)} arrays; expected one for each of the {len(xs)} in x")
    format, dy = narrowest(dtype, dxs[0], xs[0]), as_numpy(dy, "dy")
    variables = [n for n, array in enumerate(xs) if is_float(array.dtype)]
    case = case_of(
        reference,
        format,
        [*xs, *map(as_given, inputs)],
        {name: as_given(value) for name, value in keywords.items()},
        variables,
    )
    if dy.shape != (shape := case.target.output_shape(case)):
        raise ValueError(f"dy has shape {dy.shape}; expected the output's shape, {shape}")
    if len(dxs) > len(case.target.inputs) and hasattr(case.config, "mask_gradient"):
        case = case.but(mask_gradient=True)
    case = case.but(dy=format.rounded(dy), products=checked_products(products))
    dxs = ([dxs[n] for n in variables] or [np.zeros(1)]) if case.target.is_users else dxs
    return _require_right(_observed((*dxs, grads), case, "backward"), "a gradient is wrong")


def narrowest(dtype: Any, *arrays: Any) -> Format:
    if dtype is not None:
        return format_of(dtype)
    formats = [
        format_of(a.dtype) for a in arrays if isinstance(a, np.ndarray) and is_float(a.dtype)
    ]
    return min(formats or [format_of("float32")], key=lambda format: format.bits)


def _observed(result: Any, case: Case, function: str) -> Observation:
    __tracebackhide__ = True
    if case.target.is_users:
        require_trustworthy(case, function == "backward")
    try:
        return observed(result, case, function)
    except Violation as violation:
        raise AssertionError(str(violation)) from None


def examined(seen: Observation) -> tuple[Verdict, Wording | None]:
    """The verdict on one result that cannot be had again, and what explains a failure."""
    verdict = seen.verdict
    if is_coarse(seen.expectation) and seen.is_finite:
        directed = below_rounding(seen.expectation, seen.results, verdict)
        verdict = directed if verdict.passed else dataclasses.replace(verdict, cause=directed.cause)
    if verdict.passed:
        return dataclasses.replace(verdict, accuracy=seen.expectation.accuracy(seen.results)), None
    return verdict, explanation([seen], None, verdict.cause)


def _require_right(seen: Observation, complaint: str) -> Verdict:
    __tracebackhide__ = True
    verdict, wording = examined(seen)
    sentences: list[str] = []
    if wording:
        names = f" [{', '.join(wording.names)}]" if wording.names else ""
        sentences = [f"Diagnosis: {wording.headline}{names}.", *wording.notes]
    return require(verdict, complaint, seen.case.format, sentences, stacklevel=4)


def require(
    verdict: Verdict,
    complaint: str,
    format: Format,
    sentences: Sequence[str] = (),
    stacklevel: int = 3,
) -> Verdict:
    __tracebackhide__ = True
    if not verdict.passed:
        wrong = sum(int((ratio > 1).sum()) for ratio in verdict.ratios.values())
        extent = (
            f", which is {verdict.margin:.3g} times the tolerance; {wrong} elements are outside it"
            if wrong
            else ""
        )
        raise AssertionError(
            "\n".join(
                [f"{complaint}, judged in {format.name}: {verdict.detail}{extent}", *sentences]
            )
        )
    if verdict.not_finite:
        raise AssertionError(
            f"no verdict: {verdict.not_finite} elements hold NaN or ∞ where the reference is "
            f"finite, though a step on the way to them may overflow in {format.name}"
        )
    if verdict.quality == "inconclusive":
        raise AssertionError(
            f"no verdict: most of the result is masked, or not finite in {format.name}"
        )
    if verdict.quality == "coarse":
        warnings.warn(
            (
                f"rounding in {format.name} alone can move most of this result by half its size, "
                "so the pass says little"
            ),
            stacklevel=stacklevel,
        )
    elif verdict.unjudged:
        warnings.warn(
            (
                f"{verdict.unjudged} elements have no verdict, as they or a step on the way to "
                f"them may not be finite in {format.name}"
            ),
            stacklevel=stacklevel,
        )
    return dataclasses.replace(verdict, ratios={})
