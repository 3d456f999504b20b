"""The properties of every target."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from refnn.conformance.calling.layouts import LAYOUTS
from refnn.conformance.calling.observation import Caller, NotApplicable, Violation
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.plan import Plan
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.judging.direction import below_rounding, is_coarse
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.verdict import NO_VERDICT, Verdict, worst
from refnn.conformance.targets.shared.property import Property, Selection, some

if TYPE_CHECKING:
    from refnn.conformance.targets.target import Target

LARGEST_FOR_DIRECTION = 2**20  # values in a case


def _agreement(subject: Caller, case: Case, function: str) -> Verdict:
    seen = subject.observe(case, function)
    verdict, target = seen.verdict, case.target
    if (
        seen.gradients
        and not verdict.passed
        and target.has_keyless_rows(case)
        and not seen.is_finite
    ):
        return NO_VERDICT  # NaN from a query with no key is a convention, which edge cases name
    if (
        verdict.passed
        and is_coarse(seen.expectation)
        and target.recipe_of(case).size <= LARGEST_FOR_DIRECTION
    ):
        verdict = below_rounding(seen.expectation, seen.results, verdict)
    return dataclasses.replace(verdict, accuracy=seen.expectation.accuracy(seen.results))


def output(subject: Caller, case: Case) -> Verdict:
    return _agreement(subject, case, "forward")


def gradients(subject: Caller, case: Case) -> Verdict:
    return _agreement(subject, case, "backward")


def shape_and_dtype(subject: Caller, case: Case) -> Verdict:
    seen, format = subject.observe(case), case.format
    # float16 often travels as float32: then the values must show it.
    is_carried = format.is_half and seen.dtype == np.float32 and format.holds(seen.results["y"])
    # Autocast leaves a product in its operands' format.
    if (
        seen.dtype not in (format.dtype, format.carrier)
        and not is_carried
        and seen.dtype.name != case.products
    ):
        raise Violation(
            "dtype", "y has the wrong dtype", f"it is {seen.dtype}, expected {case.dtype}"
        )
    return Verdict()


def inputs_unchanged(subject: Caller, case: Case) -> Verdict:
    for function in filter(subject.has, ("forward", "backward", "train")):
        subject.observe(case, function, watch=True)
    return Verdict()


def _functions(subject: Caller) -> list[str]:
    return list(filter(subject.has, ("forward", "backward")))


def _has_batch(recipe: Recipe) -> bool:
    target = recipe.target
    shared = all(labels[:1] == target.output[:1] for labels in target.inputs.values())
    if not shared or target.output[:1] not in (("...",), ("batch",)):
        return False
    return (
        recipe["leading_axes"] and recipe[target.rows] > 1
        if "..." in target.output
        else recipe["batch"] > 1
    )


def batch_independent(subject: Caller, case: Case) -> Verdict:
    rng, shape = np.random.default_rng(case.seed), case.target.output_shape(case)
    kept = rng.integers(shape[0])
    others = {
        n: case.format.rounded(1 + 2 * rng.standard_normal(case.inputs[n].shape))
        for n in case.target.inputs
    }
    for name, array in others.items():
        array[kept] = case.inputs[name][kept]
    changed, expectation = case.but(**others), Expectation(case)
    if case.target.is_users and not np.allclose(
        Expectation(changed).exact["y"][kept], expectation.exact["y"][kept]
    ):
        raise NotApplicable  # as for a batch norm
    rows = np.zeros(shape[:-1] or shape, bool)
    rows[kept] = True
    return expectation.judge_pair(subject.forward(case), subject.forward(changed), rows)


def new_weights(subject: Caller, case: Case) -> Verdict:
    if all(name.endswith("bias") for name in case.params):
        raise NotApplicable  # leaving it out would look the same
    rng = np.random.default_rng(case.seed)
    params = {
        n: case.format.rounded(p * rng.choice([-1, 0.5, 2], p.shape))
        for n, p in case.params.items()
    }
    first, second = subject.observe(case), subject.observe(case.but(params=params))
    is_same = first.is_finite and np.array_equal(first.results["y"], second.results["y"])
    if (
        is_same
        and not second.verdict.passed
        and not second.expectation.judge(first.expectation.exact).passed
    ):
        headline = "new weights do not take effect"
        raise Violation("stale", headline, "the output stays the same", "previous_call_reused")
    return worst([second.verdict, first.verdict])


def repeated_call(subject: Caller, case: Case) -> Verdict:
    verdicts = []
    for function in _functions(subject):
        first, again = subject.observe(case, function), subject.observe(case, function)
        verdicts += [first.verdict, again.verdict]
        for name, x in (
            again.results.items() if not again.verdict.passed and again.is_finite else ()
        ):
            exact = again.expectation.exact[name]
            if (
                exact.any()
                and np.abs(x - first.results[name] - exact).max() < 0.1 * np.abs(exact).max()
            ):
                headline = f"{name} is added to that of the previous call"
                raise Violation(
                    "stale", headline, "a second call gives the sum", "results_accumulate"
                )
    return worst(verdicts)


def memory_layout(subject: Caller, case: Case) -> Verdict:
    rng, verdicts = np.random.default_rng(case.seed), []
    layouts = {name: str(rng.choice(LAYOUTS)) for name in case.arrays}
    if case.seed % 3 == 0:  # as when all come from one model
        layouts = dict.fromkeys(layouts, LAYOUTS[case.seed // 3 % (len(LAYOUTS) - 1)])
    for name, array in case.arrays.items():
        if layouts[name] == "broadcast":
            # The rows of a mask and of dy are not interchangeable where some are padded.
            is_free = name not in case.target.optional and (name != "dy" or not case.masks)
            if is_free and array.ndim > 1 and not case.target.has_keyless_rows(case):
                case = case.but(
                    **{name: np.ascontiguousarray(np.broadcast_to(array[:1], array.shape))}
                )
            else:
                layouts[name] = LAYOUTS[0]

    def problem(function: str, layouts: dict[str, str]) -> str:
        try:
            verdicts.append(subject.observe(case, function, layouts).verdict)
        except Violation as violation:
            return str(violation)
        return "" if verdicts[-1].passed else verdicts[-1].detail

    for function in _functions(subject):
        if detail := problem(function, layouts):
            if not subject.observe(case, function).verdict.passed:
                return NO_VERDICT  # it is wrong anyway
            alone = [name for name in layouts if problem(function, {name: layouts[name]})]
            views = ", ".join(f"{name} {layouts[name]}" for name in (alone or list(layouts))[:4])
            headline = "results are right for C-ordered arrays, and wrong for views"
            advice = 'If the backend needs C order, declare the limit "layout": "contiguous"'
            raise Violation(
                "layout", headline, f"with {views}: {detail}. {advice}", "strides_ignored"
            )
    return worst(verdicts)


def _strided(plan: Plan) -> list[Recipe]:
    return some(40).pick(plan) if plan.limits.allows("layout", "strided") else []


def _empty(plan: Plan) -> list[Recipe]:
    target = plan.limits.target
    names = [name for name, axis in target.sizes.items() if axis.least == 0 and axis.simplest]
    changes = [{name: 0} | ({"leading_axes": 1} if name == target.rows else {}) for name in names]
    few = some(4).pick(plan)[: 4 if plan.effort >= 1 else 2]
    return [recipe.but(**change) for change in changes for recipe in few]


def empty_inputs(subject: Caller, case: Case) -> Verdict:
    if math.prod(case.target.output_shape(case)):
        raise NotApplicable
    subject.forward(case)
    for name, gradient in subject.backward(case).items() if subject.has("backward") else ():
        if gradient.any():
            headline = "an empty input gives gradients that are not zero"
            raise Violation("convention", headline, f"{name} has {gradient.flat[0]}")
    return Verdict()


def subnormals(subject: Caller, case: Case) -> Verdict:
    if not subject.observe(case).verdict.passed:
        return NO_VERDICT
    name = case.target.small_operand
    smaller = {
        n: case.format.rounded(a * 2.0**-14) for n, a in case.arrays.items() if n.endswith(name)
    }
    verdict = subject.observe(case.but(**smaller)).verdict
    if verdict.habit or not verdict.passed:
        headline = "subnormal operands of products are flushed to zero"
        raise Violation(
            "convention", headline, verdict.detail, "subnormals_flushed" if verdict.passed else ""
        )
    return verdict


def common_properties(target: "Target") -> dict[str, Property]:
    def differentiable(recipe: Recipe) -> bool:
        """Extreme logits have gradients that are all rounding."""
        return recipe.family != "extreme_logits"

    rows: list[tuple[Any, ...]] = [
        (
            output,
            "the output agrees with the reference",
            Selection(lambda plan: plan.recipes),
            {"is_direct": True},
        ),
        (
            gradients,
            "every gradient agrees with the reference",
            Selection(lambda plan: list(filter(differentiable, plan.recipes)), differentiable),
            {"is_direct": True, "needs": "backward"},
        ),
        (shape_and_dtype, "the output has the right shape, and the case's dtype", some(48), {}),
        (
            inputs_unchanged,
            "no call changes the arrays that it is given",
            some(96),
            {"needs_memory": True},
        ),
        (
            batch_independent,
            "an element of the batch does not affect the others",
            some(16, _has_batch),
            {},
        ),
        (
            new_weights,
            "new weights take effect when nothing else changes",
            some(12, lambda r: r.family == "plain"),
            {},
        ),
        (repeated_call, "a second call gives the same results", some(8), {}),
        (
            memory_layout,
            "views give the same results as C-ordered arrays",
            Selection(_strided),
            {"needs_memory": True},
        ),
        (
            empty_inputs,
            "an empty input gives an empty output and zero gradients",
            Selection(_empty),
            {"level": "edge"},
        ),
        (
            subnormals,
            "products keep float16's subnormal operands",
            some(4, lambda r: r.dtype == "float16"),
            {"level": "edge"},
        ),
    ]
    lacking = {
        new_weights: not (target.params or target.has_params),
        subnormals: not target.small_operand,
    }
    return {
        test.__name__: Property(target, test.__name__, statement, test, selection, **traits)
        for test, statement, selection, traits in rows
        if not lacking.get(test)
    }
