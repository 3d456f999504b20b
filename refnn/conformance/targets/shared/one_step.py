"""A target that is one of refnn's steps on its own."""

from typing import Any

import numpy as np

from refnn.conformance.calling.observation import Caller
from refnn.conformance.cases.case import Case
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.reference import Request
from refnn.conformance.judging.verdict import Verdict
from refnn.conformance.targets.target import Target
from refnn.core.arrays import Arrays


class OneStep(Target):
    """The step takes x, then each parameter or None, then `arguments`."""

    is_users = False

    def arguments(self, case: Case) -> tuple[Any, ...]:
        return ()

    def results(self, request: Request) -> Arrays:
        case = request.case
        (step,) = {**self.steps(case), **request.steps}.values()
        y, saved = step.forward(case.x, *map(case.params.get, self.params), *self.arguments(case))
        if not request.gradients:
            return {"y": y}
        found = step.backward(saved, case.dy)
        dx, *grads = found if isinstance(found, tuple) else (found,)
        named = zip(self.params, grads, strict=False)
        return {"dx": dx} | {f"grads.{name}": g for name, g in named if name in case.params}


def permuted_features(subject: Caller, case: Case) -> Verdict:
    """For a target whose output and parameters all have the input's last axis."""
    order = np.random.default_rng(case.seed).permutation(case.x.shape[-1])
    second = subject.forward(case.mapped(lambda array: array[..., order]))[..., np.argsort(order)]
    return Expectation(case).judge_pair(subject.forward(case), second)


def shifted_rows(subject: Caller, case: Case) -> Verdict:
    shift = np.where(np.random.default_rng(case.seed).random((*case.x.shape[:-1], 1)) < 0.5, -6, 6)
    shifted = case.but(x=case.format.rounded(case.x + shift))
    back = case.but(x=case.format.rounded(shifted.x - shift))  # exact
    return Expectation(shifted).judge_pair(subject.forward(shifted), subject.forward(back))
