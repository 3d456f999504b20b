"""From what a backend's function returned to named arrays, if it keeps to the contract."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from refnn.conformance.calling.observation import Observation, Violation
from refnn.conformance.cases.case import Case, gradient_name
from refnn.core.arrays import Array, is_float
from refnn.weights.foreign import from_torch


def observed(result: Any, case: Case, function: str) -> Observation:
    """`result` is a tuple in the contract's order, or a dict with the names of a result file."""
    named = dict(result) if isinstance(result, Mapping) else _named(result, case, function)
    target, training, forward = case.target, function.startswith("train"), None
    if function != "backward":
        if (y := named.get("y", named.get("o"))) is None and isinstance(result, Mapping):
            detail = (
                did_you_mean(["y"], named)
                or f"it has {', '.join(map(str, list(named)[:6]))[:200] or 'no array'}"
            )
            raise Violation("no output", "a result has no array y", detail)
        y = checked_array(y, "y", shape := target.output_shape(case))
        extras = {
            n: checked_array(named[n], n, shape[:-1])
            for n in target.extras
            if named.get(n) is not None
        }
        results = {name: x.astype(np.float64) for name, x in ({"y": y} | extras).items()}
        dtype = (
            case.format.dtype if isinstance(named.get("y"), list) else y.dtype
        )  # a list has none
        forward = Observation(case, results, training=training, dtype=dtype)
        if not function.endswith("backward"):
            return forward
    arrays = [*target.differentiated(case), *(f"params.{name}" for name in case.params)]
    shapes = {gradient_name(name): case.arrays[name].shape for name in arrays}
    if missing := [name for name in shapes if named.get(name) is None]:
        hint = did_you_mean(missing, named.keys() - shapes.keys())
        detail = f"no {', '.join(missing)}" + (f"; {hint}" if hint else "")
        raise Violation("missing", "a gradient is missing", detail, "gradient_missing")
    results = {
        n: checked_array(named[n], n, shape).astype(np.float64) for n, shape in shapes.items()
    }
    return Observation(case, results, True, training=training, forward=forward)


def _named(result: Any, case: Case, function: str) -> dict[str, Any]:
    target = case.target
    if not function.endswith("backward"):
        has_extras = isinstance(result, tuple) and 1 < len(result) <= 1 + len(target.extras)
        return dict(zip(("y", *target.extras), result if has_extras else [result], strict=False))
    names = ["y"] if function == "train_backward" else []
    names += map(gradient_name, target.differentiated(case))
    is_alone = len(names) == 1 and not case.params and not isinstance(result, tuple)
    parts = list(result) if isinstance(result, tuple | list) and not is_alone else [result]
    grads = parts.pop() if parts and isinstance(parts[-1], Mapping) else None
    # A backend may return a mask's gradient, or None in its place, that the case does not ask for.
    fits = len(target.inputs) + ("y" in names) <= len(parts) <= len(names) + bool(target.optional)
    if not fits or (case.params and grads is None):
        expected = ", ".join([*names, "grads"] if case.params else names)
        came = (
            f"{type(result).__name__} of {len(result)}"
            if isinstance(result, tuple | list)
            else type(result).__name__
        )
        detail = f"expected ({expected})" + (", where grads is a dict" if case.params else "")
        raise Violation("wrong tuple", f"{target.name}_{function} returns a {came}", detail)
    return dict(zip(names, parts, strict=False)) | {
        f"grads.{n}": g for n, g in (grads or {}).items()
    }


def did_you_mean(wanted: Collection[str], given: Collection[Any]) -> str:
    """A question about the first of the `given` names that is close to a wanted one."""
    for name in sorted(map(str, given)):
        if close := difflib.get_close_matches(name.lower(), wanted, 1, 0.6):
            return f"it has {name[:80]}: did you mean {close[0]}?"
    return ""


def checked_array(result: Any, name: str, shape: tuple[int, ...]) -> Array:
    try:
        array = np.asarray(from_torch(result, name))
    except Exception as error:  # a framework's tensor may refuse in its own way
        headline = f"{name} is a {type(result).__name__} that numpy.asarray cannot take"
        raise Violation("not an array", headline, str(error)[:500]) from error
    if not (is_float(array.dtype) or array.dtype.kind in "iu"):
        got = "None" if result is None else f"a {type(result).__name__} of dtype {array.dtype}"
        raise Violation("not an array", f"{name} is {got}", "expected an array of real numbers")
    if array.shape != shape and not (isinstance(result, list) and array.size == 0 and 0 in shape):
        known = (
            "weight_gradient_transposed" if "weight" in name and array.shape == shape[::-1] else ""
        )
        raise Violation(
            "shape", f"{name} has the wrong shape", f"it is {array.shape}, expected {shape}", known
        )
    return array.reshape(shape)
