"""The case that an assertion means: any module or function, with its arguments."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from refnn.conformance.cases.case import Case, blocks
from refnn.conformance.cases.formats import Format
from refnn.conformance.judging.reference import Request
from refnn.conformance.targets.shared.functions import results_of
from refnn.conformance.targets.target import TARGETS, Target
from refnn.core import tree
from refnn.core.arrays import Array, Arrays, is_float
from refnn.core.module import Module
from refnn.kernels.steps import Steps
from refnn.layers.layer import Layer
from refnn.weights.foreign import from_torch

PADDING = "src_key_padding_mask"


class Call(Target):
    """A target of one call. `variables` are the positions of the arguments that are its inputs."""

    def __init__(
        self,
        reference: Callable[..., Any],
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        variables: Sequence[int],
    ) -> None:
        names = ["x"] if len(variables) == 1 else [f"x{n + 1}" for n in range(len(variables))]
        super().__init__("_call", reference, inputs=dict.fromkeys(names or ["x"], "... features"))
        del TARGETS[self.name]
        self.args, self.keywords, self.variables = args, keywords, variables
        self.layers: dict[str, Any] = {}
        if isinstance(reference, Module):
            self.layers = {at: part for at, part in tree.walk(reference) if isinstance(part, Layer)}
        self.padding = keywords.get(
            PADDING, args[2] if len(args) > 2 and self.layers and np.ndim(args[2]) == 2 else None
        )
        self.result_shape: tuple[int, ...] = ()

    def first_case(self, format: Format, params: Arrays | None = None) -> Case:
        """`params` are the module's, if they have been rounded already."""
        if params is None:
            own = self.reference.parameters() if isinstance(self.reference, Module) else {}
            params = {name: format.rounded(p) for name, p in own.items()}
        inputs = [self.args[n] for n in self.variables] or [np.zeros(1)]
        case = Case(format.name, self.config(), *inputs).floats_mapped(format.rounded)
        case, inputs = case.but(params=params), [x.astype(float) for x in case.inputs.values()]
        params = {name: p.astype(float, copy=False) for name, p in params.items()}
        self.result_shape = np.shape(self._output({}, True, inputs, params))
        return case

    def output_shape(self, case: Case) -> tuple[int, ...]:
        return self.result_shape

    def axes_of(self, case: Case) -> dict[str, Any]:
        return {"features": case.first.shape[-1]} if case.first.ndim else {}

    def size(self, recipe: Any) -> int:
        weights = sum(p.size for p in self.reference.parameters().values()) if self.layers else 0  # type: ignore[union-attr]
        tokens = int(np.prod(self.result_shape[:-1]))
        return (
            tokens * self.result_shape[-1:][0] * 4 * max(len(self.layers), 1)
            + min(weights, tokens * 10**4)
            if self.result_shape
            else 1
        )

    def core_rows(self, case: Case) -> Array | None:
        """Not the padded tokens."""
        if self.padding is None or len(self.result_shape) not in (3, 4):
            return None
        real = ~blocks(np.asarray(self.padding))
        rows = real if len(self.result_shape) == 3 else real[:, None]
        return (
            np.broadcast_to(rows, self.result_shape[:-1])
            if real.shape == (self.result_shape[0], self.result_shape[-2])
            else None
        )

    def steps(self, case: Case) -> Steps:
        return {
            at + name: step
            for at, layer in self.layers.items()
            for name, step in layer.steps.items()
        }

    def _output(self, steps: Steps, local: bool, inputs: Sequence[Array], params: Arrays) -> Any:
        args = list(self.args)
        for position, x in zip(self.variables, inputs, strict=False):
            args[position] = x
        return self.called(self.model(params, steps, local), args)

    def model(self, params: Arrays, steps: Steps, local: bool) -> Any:
        """A copy that computes in the dtype of `params`, with some steps replaced."""
        if not isinstance(self.reference, Module):
            return self.reference
        model = self.reference._holding(params)
        for at, layer in tree.walk(model):
            if at in self.layers:
                own = {name: steps[at + name] for name in layer.steps if at + name in steps}
                vars(layer).update(
                    vars(layer.with_steps(own, local=local)) if own else {}, dtype=None
                )
        return model

    def called(self, model: Any, args: Sequence[Any]) -> Any:
        return model(*args, **self.keywords)

    def results(self, request: Request) -> Arrays:
        return results_of(functools.partial(self._output, request.steps, request.local), request)


def as_given(value: Any) -> Any:
    """A framework's tensor as an array, and anything else as it is."""
    return (
        np.asarray(from_torch(value, "an argument"))
        if hasattr(value, "__array__") and np.ndim(value)
        else value
    )


def floats_among(reference: Any, args: Sequence[Any]) -> list[int]:
    """The positions of the arguments that a backend rounds. A module's later ones are its masks."""
    found = [n for n, x in enumerate(args) if isinstance(x, np.ndarray) and is_float(x.dtype)]
    return [
        n for n in found if n == 0 or not (isinstance(reference, Module) or blocks(args[n]).any())
    ]


def case_of(
    reference: Any,
    format: Format,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    variables: Sequence[int] | None = None,
) -> Case:
    if not callable(reference) or type(reference).__module__.startswith(
        ("torch.", "flax.", "jax", "mlx.")
    ):
        got = f"{type(reference).__module__}.{type(reference).__name__}"
        raise TypeError(
            f"reference is a {got}; expected a refnn module, or a function written with NumPy"
        )
    if isinstance(reference, Module) and reference._declared and not reference.parameters():
        reference(*args, **keywords)  # says that it has no parameters, unless it needs none
    if case := _built_in(reference, format, args, keywords):
        return case
    variables = floats_among(reference, args) if variables is None else variables
    return Call(reference, args, keywords, variables).first_case(format)


def _built_in(
    reference: Any, format: Format, args: Sequence[Any], keywords: Mapping[str, Any]
) -> Case | None:
    cases = (
        target.case_of(reference, format.name, args, keywords) for target in list(TARGETS.values())
    )
    if (case := next(filter(None, cases), None)) is None:
        return None
    numbers = {n: a for n, a in case.arrays.items() if n not in case.masks or is_float(a.dtype)}
    return case.but(**{name: format.rounded(array) for name, array in numbers.items()})
