"""The backend under test, for one target."""

import dataclasses
import difflib
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from refnn.conformance.calling.layouts import laid_out
from refnn.conformance.calling.observation import Given, NotApplicable, Observation, Violation
from refnn.conformance.calling.results import observed
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.formats import checked_products
from refnn.conformance.cases.limits import Limits, check_limits
from refnn.conformance.targets import TARGETS, Target
from refnn.core.arrays import Array, Arrays
from refnn.supervision import JOURNAL

FUNCTIONS = ("forward", "backward", "train", "train_backward")
RAISED = "raised"  # starts the kind of a violation in which the backend refuses a case


class OwnFailure(OSError):
    """refnn could not do its own part of a call, as on a full disk."""


def function_names() -> list[str]:
    return [f"{target}_{function}" for target in TARGETS for function in FUNCTIONS]


def subjects_of(backend: Any, products: str | None = None) -> dict[str, "Subject"]:
    """One for each target that the backend has a function of."""
    limits = check_limits(getattr(backend, "limits", None), TARGETS)
    declared = getattr(backend, "products", None)
    products = checked_products(products or (None if callable(declared) else declared))
    return {
        name: Subject(backend, Limits(target, limits), products)
        for name, target in TARGETS.items()
        if any(callable(getattr(backend, f"{name}_{function}", None)) for function in FUNCTIONS)
    }


def near_misses(backend: Any) -> list[str]:
    """Questions about the functions that are named almost as one that the backend lacks."""
    known = function_names()
    lacking = [name for name in known if not callable(getattr(backend, name, None))]
    questions = []
    for name in dir(backend):
        spelt = name.lower().replace("fwd", "forward").replace("bwd", "backward")
        close = difflib.get_close_matches(spelt, known, 1, 0.86)
        if (
            close
            and close[0] in lacking
            and name not in known
            and callable(getattr(backend, name, None))
        ):
            questions.append(f"The backend has {name}: did you mean {close[0]}?")
    return questions


@dataclasses.dataclass
class Subject:
    """A `function` is one of `FUNCTIONS`. `observations` holds those since the last trial began."""

    backend: Any
    limits: Limits
    products: str | None = None
    observations: list[Observation] = dataclasses.field(default_factory=list)
    ready: Sequence[Arrays] = ()  # the reference's runs for the next call, if computed ahead
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext  # around each call

    @property
    def target(self) -> Target:
        return self.limits.target

    @property
    def compiles(self) -> bool:
        return getattr(self.backend, "compiles", None) is True

    def has(self, function: str) -> bool:
        return callable(getattr(self.backend, f"{self.target.name}_{function}", None))

    def forward(self, case: Case, function: str = "forward") -> Array:
        return self.observe(case, function).output

    def backward(self, case: Case) -> Arrays:
        return self.observe(case, "backward").results

    def observe(
        self,
        case: Case,
        function: str = "forward",
        layouts: Mapping[str, str] | None = None,
        *,
        watch: bool = False,
        given: Given = (),
    ) -> Observation:
        """Call the backend on copies of the arrays, in C order unless `layouts` names another.

        With `watch`, changing a copy is a violation. `given` may be a function of the output.
        """
        ready, self.ready = self.ready, ()
        if not self.has(function) or not self.limits.admits(case):
            raise NotApplicable
        shown = case if function.endswith("backward") else case.but(dy=None)
        copies = {name: laid_out(x, (layouts or {}).get(name)) for name, x in shown.arrays.items()}
        copy = shown.but(params=dict(shown.params), **copies)
        seen = observed(self._call(f"{self.target.name}_{function}", copy), case, function)
        if ready and ready[0].keys() == seen.results.keys():
            vars(seen)["expectation"] = seen.expecting(ready=ready)
        for name, original in shown.arrays.items() if watch else ():
            if not np.array_equal(original, copies[name], equal_nan=original.dtype.kind == "f"):
                headline = f"{self.target.name}_{function} changes its arguments"
                raise Violation("mutation", headline, f"{name} differs after the call")
        if given := given(seen.output) if callable(given) else given:
            forward = seen.forward and dataclasses.replace(seen.forward, given=given)
            seen = dataclasses.replace(seen, given=given, forward=forward)
        if not layouts and (given or not getattr(case.config, "dropout", 0)):
            self.observations += [seen.forward, seen] if seen.forward else [seen]
        return seen

    def _call(self, name: str, case: Case) -> Any:
        if name in JOURNAL.given_up:
            raise NotApplicable
        try:
            with np.errstate(all="ignore"), self.setting(), JOURNAL.calling(name):
                return getattr(self.backend, name)(
                    *((case,) if case.dy is None else (case, case.dy))
                )
        except (Violation, NotApplicable, OwnFailure):
            raise
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where, kind = f"{Path(frame.filename).name}, line {frame.lineno}", type(error).__name__
            headline = f"{name} raises {kind} on a valid case"
            raise Violation(
                f"{RAISED} {kind} in {where}", headline, f"{str(error)[:500]} ({where})"
            ) from error
