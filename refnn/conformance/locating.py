"""Find the first part of a whole model whose recorded output is wrong, and name the deviation."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refnn.conformance.assertions import examined, narrowest
from refnn.conformance.calling.observation import Violation
from refnn.conformance.calling.results import did_you_mean, observed
from refnn.conformance.cases.case import Case, blocks
from refnn.conformance.cases.formats import checked_products
from refnn.conformance.judging.noise import ROUNDING, noisy
from refnn.conformance.targets.shared.anything import Call, as_given, floats_among
from refnn.core import calls, tree
from refnn.core.arrays import Array, Arrays
from refnn.core.module import Module
from refnn.core.names import printable
from refnn.kernels.steps import Step, Steps
from refnn.weights.foreign import as_numpy

OUTPUT = "output"  # the name of the whole model's
SCORES = ("scores", "softcap", "mask")  # whose blocked entries may hold anything


@dataclass(frozen=True)
class Location:
    """`margins` holds each recorded output's largest error over its tolerance, in the order of the
    model.
    """

    dtype: str
    margins: dict[str, float]
    first: str | None = None
    headline: str = ""
    diagnoses: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)  # outputs with no conclusive verdict

    @property
    def passed(self) -> bool:
        return self.first is None and not self.unjudged

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        width = max(map(len, self.margins))
        lines = [f"Error over tolerance in {self.dtype}; above 1 is wrong:"]
        for name, margin in self.margins.items():
            remark = "wrong" if margin > 1 else "no verdict" if name in self.unjudged else ""
            lines.append(f"  {name:{width}}  {margin:8.3g}  {remark}".rstrip())
        if self.first is None:
            lines.append(
                "PASSED: every recorded output is right."
                if self.passed
                else "INCONCLUSIVE: nothing is wrong, but not all was judged."
            )
        else:
            names = f" [{', '.join(self.diagnoses)}]" if self.diagnoses else ""
            lines.append(f"FAILED: the first wrong output is {self.first}: {self.headline}{names}")
        return "\n".join(map(printable, lines + [f"  {note}" for note in self.notes]))


class _Reached(Exception):
    """Ends a run at the output that is being judged."""


class Stretch(Call):
    """The model from the port's recorded outputs up to the next one, `focus`.

    Without a focus it runs whole, and `order` notes each name that it passes, with its shape.
    """

    def __init__(
        self,
        model: Module,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        recorded: Arrays,
        focus: str = "",
        hidden: Arrays | None = None,
    ) -> None:
        super().__init__(model, args, keywords, floats_among(model, args))
        self.recorded, self.focus, self.hidden = recorded, focus, {} if hidden is None else hidden
        self.order: list[str] = []

    def _passing(self, name: str, y: Any) -> Any:
        """What the next step gets: the port's own output, where it recorded one."""
        self.order.append(name)
        if (
            name.endswith("mask")
            and not self.focus
            and name.removesuffix("mask") + "scores" in self.order
        ):
            self.hidden |= {
                name.removesuffix("mask") + step: blocks(y)
                for step in SCORES
                if name.removesuffix("mask") + step in self.recorded
            }
        if name == self.focus:
            raise _Reached(np.where(self.hidden[name], 0, y) if name in self.hidden else y)
        if name not in self.recorded or np.shape(y) != self.recorded[name].shape or not self.focus:
            return y
        return (
            np.where(self.hidden[name], y, self._ported(name))
            if name in self.hidden
            else self._ported(name)
        )

    def _ported(self, name: str) -> Array:
        y = self.recorded[name].astype(np.float64)
        if self.padding is not None and y.ndim == 3 and y.shape[:2] == np.shape(self.padding):
            y[blocks(np.asarray(self.padding))] = 0  # a port may leave anything there
        return y if (rounding := ROUNDING.get(None)) is None else noisy(rounding.rounded(y))

    def steps(self, case: Case) -> Steps:
        """Those since the last recorded output."""
        start = max(
            (
                n + 1
                for n, name in enumerate(self.order)
                if name in self.recorded and name != self.focus
            ),
            default=0,
        )
        return {
            name: step
            for name, step in super().steps(case).items()
            if name in self.order[start:] or name.endswith("attention")
        }

    def model(self, params: Arrays, steps: Steps, local: bool) -> Any:
        def passing(name: str, step: Step, *inputs: Any) -> tuple[Any, Any]:
            y, saved = step.forward(*inputs)
            return self._passing(name, y), saved

        every = {**Call.steps(self, None), **steps}  # type: ignore[arg-type]
        # A recorded attention step needs its whole input. The others are only noted, in blocks.
        is_whole = any(name in every for name in self.recorded)
        watched = {
            n: Step(functools.partial(passing, n, s), s.backward)
            for n, s in every.items()
            if n in self.recorded or (not self.order_is_known and not n.endswith("attention"))
        }
        return super().model(params, {**steps, **watched}, local and not is_whole)

    order_is_known = False

    def called(self, model: Any, args: Sequence[Any]) -> Any:
        names = {id(part): at[:-1] for at, part in tree.walk(model)}

        def observer(part: Module, call: Callable[[], Any]) -> Any:
            if (name := names.get(id(part))) is None or part is model:
                return call()
            if self.focus and name in self.recorded and not f"{self.focus}.".startswith(f"{name}."):
                self.order.append(name)
                return self._ported(name)
            return self._passing(name, call())

        scope, order = calls.Scope(model, args, self.keywords), self.order
        scope.observer, token, self.order = observer, calls.SCOPE.set(scope), []
        try:
            return self._passing(OUTPUT, super().called(model, args))
        except _Reached as reached:
            return reached.args[0]
        finally:
            calls.SCOPE.reset(token)
            self.order, self.order_is_known = order if self.order_is_known else self.order, True


def locate(
    outputs: Mapping[str, Any],
    model: Module,
    *inputs: Any,
    dtype: Any = None,
    products: str | None = None,
    **keywords: Any,
) -> Location:
    """Judge what a port recorded while it computed `model(*inputs, **keywords)`.

    `outputs` maps a part's name, such as "layers.3", or a step's, such as "layers.3.softmax", to
    its output. The whole model's is "output". Each is judged from the port's own outputs before it.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a refnn module")
    if not isinstance(outputs, Mapping) or not outputs:
        raise ValueError(
            f"outputs is {outputs!r:.80}; expected a dict of arrays by name, with at least one"
        )
    recorded = {name: as_numpy(y, f"outputs[{name!r}]") for name, y in outputs.items()}
    args, keywords = (
        list(map(as_given, inputs)),
        {name: as_given(x) for name, x in keywords.items()},
    )
    format, products = narrowest(dtype, *recorded.values()), checked_products(products)
    params = (whole := Stretch(model, args, keywords, recorded)).first_case(format).params
    params = {name: p.astype(np.float64) for name, p in params.items()}  # once for all stretches
    if unknown := [name for name in recorded if name not in whole.order]:
        hint = (
            did_you_mean(whole.order, unknown)
            or f"expected names such as {', '.join(whole.order[-4:])}"
        )
        raise ValueError(f"outputs has names that the model lacks; {hint}")
    if twice := [name for name in recorded if whole.order.count(name) > 1]:
        raise ValueError(f"the model runs {twice[0]} more than once; record the parts around it")
    location = Location(format.name, {})
    for name in (name for name in whole.order if name in recorded):
        stretch, got = Stretch(model, args, keywords, recorded, name, whole.hidden), recorded[name]
        case = stretch.first_case(format, params).but(products=products)
        got = (
            np.where(whole.hidden[name], 0, got)
            if name in whole.hidden and got.shape == stretch.result_shape
            else got
        )
        try:
            seen = observed(got, case, "forward")
        except Violation as violation:
            raise ValueError(f"outputs[{name!r}] has the wrong shape: {violation.detail}") from None
        verdict, wording = examined(seen) if location.first is None else (seen.verdict, None)
        location.margins[name] = verdict.margin if math.isfinite(verdict.margin) else math.inf
        if verdict.passed and verdict.quality != "conclusive":
            location.unjudged.append(name)
        if wording:
            notes = [*wording.notes, verdict.detail.replace("y[", f"{name}[", 1)]
            location = dataclasses.replace(
                location,
                first=name,
                headline=wording.headline,
                diagnoses=wording.names,
                notes=notes,
            )
    return location
