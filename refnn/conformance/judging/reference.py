"""Run the reference on a case: as it is or with known deviations, exactly or with noise."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from refnn.conformance.cases.case import Case
from refnn.conformance.judging.noise import ROUNDING, Noisy, noisy, plain
from refnn.conformance.judging.rounding import Arithmetic, Systematic
from refnn.conformance.judging.user_code import numpy_keeping_noise
from refnn.core.arrays import Array, Arrays
from refnn.kernels.steps import Step

if TYPE_CHECKING:
    from refnn.conformance.targets.shared.deviation import Deviation


@dataclass
class Setup:
    """What the reference is about to run, for a deviation to edit."""

    case: Case
    steps: dict[str, Step]
    training: bool
    afterwards: list[Callable[[Arrays], None]] = field(default_factory=list)  # edit the results
    forms: dict[str, dict[str, Any]] = field(default_factory=dict)  # deviations of one formula
    arithmetic: Arithmetic | None = None  # if it is not the case's
    only: Collection[str] = ()  # the results that deviate, if not all do


@dataclass
class Request:
    """One run of a target's reference. `steps` holds those that are replaced."""

    case: Case
    steps: dict[str, Step]
    local: bool  # whether they may run on blocks
    gradients: bool
    training: bool
    rng: Any
    extras: Collection[str]  # the optional results that are wanted


def _edited(
    case: Case, deviations: Sequence["Deviation"], training: bool
) -> tuple[Setup, dict[str, Step], bool]:
    """The setup, the steps that were replaced, and whether anything was."""
    defaults = case.target.steps(case) if deviations else {}
    setup = Setup(case, dict(defaults), training)
    for deviation in deviations:
        deviation.apply(setup)
    steps = {name: step for name, step in setup.steps.items() if step is not defaults.get(name)}
    is_edited = steps or setup.afterwards or setup.arithmetic or setup.case is not case
    return setup, steps, bool(is_edited or setup.training != training)


def would_deviate(case: Case, deviations: Sequence["Deviation"], training: bool) -> bool:
    return _edited(case, deviations, training)[2]


class Reference:
    """Results are dicts: "y" for the output; "dx", "grads.weight" and so on for gradients."""

    def __init__(
        self,
        case: Case,
        deviations: Sequence["Deviation"] = (),
        training: bool = False,
        dtype: Any = np.float64,
    ) -> None:
        self.original, self.deviations, self.dtype = case, deviations, dtype
        setup, self.steps, self.deviates = _edited(case, deviations, training)
        self.setup, self.met_keyless = setup, False
        self.case = setup.case.floats_mapped(lambda array: array.astype(dtype, copy=False))
        self.arithmetic = setup.arithmetic or Arithmetic(case.format, case.products)

    def leave_keyless_queries_unjudged(self) -> None:
        """Where a deviation leaves a query no key, a backend may give anything."""

        def spoiling(step: Step) -> Step:
            def forward(scores: Array) -> tuple[Array, Any]:
                keyless = np.asarray(scores).max(-1, keepdims=True, initial=-np.inf) == -np.inf
                self.met_keyless |= bool(keyless.any())
                return step.forward(
                    scores + np.where(keyless, np.nan, 0) if keyless.any() else scores
                )

            return Step(forward, step.backward)

        if self.deviates and not self.original.target.has_keyless_rows(self.original):
            self.steps |= {
                n: spoiling(s) for n, s in self.setup.steps.items() if n.endswith("softmax")
            }

    @np.errstate(all="ignore")
    def results(
        self,
        gradients: bool = False,
        rng: Any = 0,
        rounding: Systematic | None = None,
        extras: Collection[str] = (),
    ) -> Arrays:
        case, target, setup = self.case, self.case.target, self.setup
        if rounding is None and (setup.arithmetic or target.is_users):
            rounding = Systematic(setup.arithmetic or Arithmetic(case.format))
        with contextlib.ExitStack() as stack:
            if rounding is not None:
                rounding.is_backward = gradients
                stack.callback(ROUNDING.reset, ROUNDING.set(rounding))
                case = watched(case if gradients else case.but(dy=None), rounding)
                if target.is_users:
                    rounding.constants = []
                    stack.enter_context(numpy_keeping_noise())
            local = all(deviation.is_local for deviation in self.deviations)
            found = target.results(
                Request(case, self.steps, local, gradients, setup.training, rng, extras)
            )
        self.last = found
        results = {name: np.asarray(plain(x)) for name, x in found.items()}
        if rounding is not None:  # a result that only moved values is still stored
            results |= {
                n: rounding.rounded(results[n].astype(float))
                for n in found
                if not isinstance(found[n], Noisy)
            }
        for edit in reversed(setup.afterwards):
            edit(results)
        if setup.only and not results.keys() <= set(setup.only):
            given = [deviation for deviation in self.deviations if deviation.is_given]
            right = Reference(self.original, given, setup.training, self.dtype)
            others = right.results(gradients, rng, rounding, extras)
            results |= {name: x for name, x in others.items() if name not in setup.only}
        return results


def watched(case: Case, rounding: Systematic) -> Case:
    """The case on noisy arrays.

    A backend may scale or shift its inputs first, which rounds them.
    """
    changes = {}
    for name, array in case.arrays.items():
        if array.dtype.kind == "f" and name not in case.target.optional:
            array = array.astype(np.float64, copy=False)
            changes[name] = noisy(array if name.startswith("params.") else rounding.rounded(array))
    return case.but(**changes)
