"""The results of a reference that is a plain function, with its gradients from autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import autograd
import numpy as np

from refnn.conformance.cases.case import Case, gradient_name
from refnn.conformance.judging.noise import ROUNDING, Noisy
from refnn.conformance.judging.reference import Reference, Request
from refnn.conformance.judging.rounding import Arithmetic, Rounding
from refnn.conformance.judging.user_code import require_noise_throughout
from refnn.core.arrays import Array, Arrays
from refnn.execution.tracing import constant


def results_of(function: Callable[[Sequence[Array], Arrays], Any], request: Request) -> Arrays:
    case = request.case
    inputs = [case.inputs[name] for name in case.target.inputs]

    def output(*arrays: Array) -> Any:
        y = function(
            arrays[: len(inputs)], dict(zip(case.params, arrays[len(inputs) :], strict=True))
        )
        if isinstance(y, tuple | list | dict) or np.asarray(constant(y)).dtype.kind not in "fV":
            raise TypeError(
                f"the reference returns a {type(constant(y)).__name__} that is no array of floats; "
                "expected one array"
            )
        return y

    arrays = [*inputs, *case.params.values()]
    if not request.gradients:
        return {"y": output(*arrays)}
    names = map(gradient_name, [*case.target.inputs, *(f"params.{name}" for name in case.params)])
    if rounding := ROUNDING.get(None):
        rounding.is_backward = False
    pullback, _ = autograd.make_vjp(output, tuple(range(len(arrays))))(*arrays)
    if rounding:
        rounding.is_backward = True
    return dict(zip(names, pullback(case.dy), strict=True))


def require_trustworthy(case: Case, gradients: bool) -> None:
    """Refuse a user's reference if the noise does not reach all of it, or autograd errs on it."""
    rng = np.random.default_rng(0)

    def moved(array: Array, step: float) -> Array:
        return array + step * (
            np.abs(np.nan_to_num(array, posinf=0, neginf=0)) + 1e-3
        ) * rng.standard_normal(array.shape)

    names = [n for n in case.arrays if n in case.target.inputs or n.startswith("params.")]
    exact = case.but(dtype="float64", products=None).floats_mapped(
        lambda array: array.astype(float)
    )

    def run() -> tuple[Any, list[float]]:
        reference = Reference(exact.but(**{n: moved(exact.arrays[n], 1e-9) for n in names}))
        reference.results(rounding=(rounding := Rounding(Arithmetic(exact.format), rng)))
        y = reference.last["y"]
        return y if isinstance(y, Noisy) else np.asarray(y), rounding.constants or []

    require_noise_throughout(run)
    if not gradients:
        return
    # Away from ties and kinks, where one-sided slopes are a matter of convention.
    exact = exact.but(**{name: moved(exact.arrays[name], 1e-3) for name in names})
    grads = Reference(exact).results(gradients=True)
    for step in (1e-6, 1e-8, 1e-4):  # a step may cross a kink, or drown in rounding
        change = {n: np.nan_to_num(moved(exact.arrays[n], step) - exact.arrays[n]) for n in names}
        ends = (
            exact.but(**{n: exact.arrays[n] + sign * change[n] for n in names}) for sign in (1, -1)
        )
        up, down = (Reference(end).results()["y"] for end in ends)
        terms = np.concatenate([(grads[gradient_name(n)] * change[n]).ravel() for n in names])
        gap = abs(((up - down) * exact.dy).sum() / 2 - terms.sum())
        if not gap > 1e-3 * np.linalg.norm(terms) + 1e-13 * np.linalg.norm(up * exact.dy):
            return
    raise ValueError(
        "autograd's gradient of the reference disagrees with finite differences, so it "
        "cannot judge "
        "yours. Autograd errs on transpose with negative axes, and on where and einsum under "
        "broadcasting; write those with swapaxes, and on arrays of one shape."
    )
