"""Dropout: its deviations, and the properties of every target that has it."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from refnn.conformance.calling.observation import Caller, Violation
from refnn.conformance.cases.case import Case
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.reference import Setup
from refnn.conformance.judging.verdict import NO_VERDICT, Verdict, worst
from refnn.conformance.targets.shared import deviation as tools
from refnn.conformance.targets.shared.deviation import Deviation, after, given, wrong_backward
from refnn.conformance.targets.shared.property import holds, some
from refnn.core.arrays import Array
from refnn.execution.tracing import row_sum
from refnn.kernels.dropout import Drop
from refnn.kernels.steps import Step

if TYPE_CHECKING:
    from refnn.conformance.targets.target import Target

RARE = 1e-9  # a rate that takes a backend's path for dropout, and drops nothing
SKIP = Step(lambda x, *_: (x, None), lambda _, dy: dy)
deviation = functools.partial(tools.deviation, "dropout", shows_in="dropout", step="dropout")
on_weights = functools.partial(deviation, step="attention_dropout")


def keeping(keep: Array | bool) -> Deviation:
    """The reference with the mask that a backend was seen to use."""

    def forward(x: Array, drop: Drop) -> tuple[Array, Any]:
        factor = keep / (1 - drop.rate) if drop.rate else 1.0
        return x * factor, factor

    def edit(setup: Setup, site: str) -> None:
        setup.steps[site] = Step(forward, lambda factor, dy: dy * factor)

    return given(edit, step="dropout")


def _rate(setup: Setup) -> float:
    return setup.case.config.dropout if setup.training else 0.0


def _redrawn(setup: Setup, site: str, mask: Callable[[Any, Array, Drop], Array]) -> None:
    """Multiply by `mask(draw, x, drop)`, where `draw(like, drop)` is the step's own."""
    step = setup.steps[site]

    def forward(x: Array, drop: Drop) -> tuple[Array, Any]:
        factor = (
            mask(lambda like, d: step.forward(np.ones(like.shape, x.dtype), d)[0], x, drop)
            if drop.rate
            else 1
        )
        return x * factor, factor

    setup.steps[site] = Step(forward, lambda factor, dy: dy * factor)


@deviation("dropout left on in inference")
def dropout_in_inference(setup: Setup, site: str) -> None:
    setup.training = True


@on_weights("dropout on the attention weights left on in inference")
def attention_dropout_in_inference(setup: Setup, site: str) -> None:
    if not setup.training:
        setup.training = True
        setup.steps |= {name: SKIP for name in setup.steps if "dropout" in name and name != site}


@deviation("dropout that does not divide by 1 − p")
def dropout_not_rescaled(setup: Setup, site: str) -> None:
    rate = _rate(setup)
    after(setup, site, lambda y: y * (1 - rate))


on_weights(
    "dropout on the attention weights that does not divide by 1 − p",
    name="attention_dropout_not_rescaled",
)(dropout_not_rescaled)


@deviation("dropout that divides by p, not by 1 − p")
def dropout_scaled_by_rate(setup: Setup, site: str) -> None:
    if rate := _rate(setup):
        after(setup, site, lambda y: y * ((1 - rate) / rate))


@deviation("p taken as the probability of keeping an element")
def dropout_rate_is_keep(setup: Setup, site: str) -> None:
    _redrawn(setup, site, lambda draw, x, drop: draw(x, drop._replace(rate=1 - drop.rate)))


@on_weights("the softmax's normaliser computed after dropping")
def normalized_after_dropout(setup: Setup, site: str) -> None:
    if _rate(setup):
        after(setup, site, lambda kept: kept / (row_sum(kept) + (row_sum(kept) == 0)))


@on_weights("the softmax's normaliser computed after dropping, and the result divided by 1 − p")
def normalized_after_dropout_and_rescaled(setup: Setup, site: str) -> None:
    normalized_after_dropout(setup, site)
    if 0 < (rate := _rate(setup)) < 1:
        after(setup, site, lambda y: y / (1 - rate))


@on_weights("one attention dropout mask shared by all heads")
def dropout_shared_across_heads(setup: Setup, site: str) -> None:
    _redrawn(setup, site, lambda draw, x, drop: draw(x[:, :1], drop))


@on_weights("one attention dropout mask shared by the whole batch and all heads, as in Flax")
def dropout_shared_across_batch(setup: Setup, site: str) -> None:
    _redrawn(setup, site, lambda draw, x, drop: draw(x[:1, :1], drop))


@deviation("the same dropout mask at every call, as from a constant seed")
def dropout_seed_constant(setup: Setup, site: str) -> None:
    seed = (list(setup.steps).index(site),)
    _redrawn(setup, site, lambda draw, x, drop: draw(x, drop._replace(seed=seed)))


@on_weights("no dropout on the attention weights")
def no_dropout_on_weights(setup: Setup, site: str) -> None:
    setup.steps[site] = SKIP


@deviation("a backward pass that leaves out dropout's 1 / (1 − p)", shows_in="dropout gradients")
def dropout_scale_missing_in_backward(setup: Setup, site: str) -> None:
    rate = _rate(setup)
    wrong_backward(setup, site, lambda dx: dx * (1 - rate))


@deviation("a backward pass that ignores dropout", shows_in="dropout gradients")
def dropout_ignored_in_backward(setup: Setup, site: str) -> None:
    setup.steps[site] = Step(setup.steps[site].forward, lambda _, dy: dy)


@deviation(
    "a backward pass with another dropout mask than the forward pass", shows_in="dropout gradients"
)
def dropout_redrawn_in_backward(setup: Setup, site: str) -> None:
    step = setup.steps[site]

    def backward(drop: Drop, dy: Array) -> Array:
        return step.forward(dy, drop.fork(99))[0]

    setup.steps[site] = Step(lambda x, drop: (step.forward(x, drop)[0], drop), backward)


def blaming_dropout(
    subject: Caller, case: Case, verdict: Verdict, headline: str, name: str = ""
) -> Verdict:
    """A failure is dropout's only if the backend is right on the case without it."""
    if verdict.passed:
        return verdict
    if subject.limits.admits(plain := case.but(dropout=0.0)):
        functions = [next(filter(subject.has, ("forward", "train")), "backward")]
        for function in functions + ["backward"] * (
            "gradient" in headline and subject.has("backward")
        ):
            if not (control := subject.observe(plain, function).verdict).passed:
                return control
    raise Violation("dropout", headline, verdict.detail, name)


def add_dropout_properties(
    target: "Target", absent: Callable[[Caller], Sequence[Deviation]], **traits: Any
) -> None:
    """`absent` gives the deviations that a backend has declared."""

    @holds(
        target,
        "dropout is off in inference",
        some(24, lambda r: r["dropout"], dropout=0.3),
        **traits,
    )
    def dropout_off(subject: Caller, case: Case) -> Verdict:
        verdict = Expectation(case).judge({"y": (y := subject.forward(case))})
        is_random = (
            not verdict.passed
            and not traits
            and not np.array_equal(y, subject.forward(case), equal_nan=True)
        )
        return blaming_dropout(
            subject,
            case,
            verdict,
            "dropout changes the output in inference",
            "dropout_in_inference" if is_random else "",
        )

    @holds(
        target,
        "training with dropout 0 equals inference",
        some(32, lambda r: not r["dropout"]),
        needs="train",
    )
    def dropout_zero(subject: Caller, case: Case) -> Verdict:
        return subject.observe(case, "train").verdict

    def rarely_dropping(subject: Caller, case: Case, function: str) -> Verdict:
        seen = subject.observe(case, function, given=[keeping(True)])
        if seen.verdict.passed:
            return seen.verdict
        again = subject.observe(case, function, given=[keeping(True)])
        if case.target.has_keyless_rows(case) or not all(
            np.allclose(x, again.results[n], 1e-3, 0, True) for n, x in seen.results.items()
        ):
            subject.observations.clear()
            return NO_VERDICT  # it dropped something after all
        return worst([seen.verdict, again.verdict])

    rare = some(64, lambda r: 0 < r["dropout"] <= RARE, dropout=RARE)
    statement = "every mask and option holds on the path that dropout takes"
    holds(target, statement, rare, "dropout_path", needs="train")(
        functools.partial(rarely_dropping, function="train")
    )
    statement = "the gradients are right on the path that dropout takes"
    holds(target, statement, rare, "dropout_path_gradients", needs="train_backward")(
        functools.partial(rarely_dropping, function="train_backward")
    )

    @holds(
        target,
        "dropout 1 drops everything, and is finite",
        some(8, lambda r: r["dropout"] == 1, dropout=1.0),
        needs="train",
        level="edge",
    )
    def dropout_one(subject: Caller, case: Case) -> Verdict:
        y = subject.forward(case, "train")
        verdict = Expectation(case, False, absent(subject), training=True).judge({"y": y})
        if verdict.passed:
            return verdict
        if subject.has("forward") and not subject.observe(case.but(dropout=0.0)).verdict.passed:
            return NO_VERDICT
        # It joins any core finding on dropout, as a missing site shows here too.
        raise Violation("dropout", "a dropout rate of 1 does not drop everything", verdict.detail)
