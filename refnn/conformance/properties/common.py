"""Properties of both layers."""

import numpy as np

from refnn.conformance.case import Case
from refnn.conformance.judge import Expectation, Verdict, worst
from refnn.conformance.properties.base import Pool, Selection, holds, some
from refnn.conformance.recipe import Recipe
from refnn.conformance.subject import Subject, Violation, checked_result

BOTH = "encoder dense"


def _differentiable(pool: Pool) -> list[Recipe]:
    """Extreme logits have gradients that are all rounding."""
    return [recipe for recipe in pool.planned if recipe.family != "extreme_logits"]


@holds(BOTH, "the output agrees with the reference", Selection(lambda pool: pool.planned))
def output(subject: Subject, case: Case) -> Verdict:
    y = subject.forward(case)
    return Expectation(case).judge({"y": y})


@holds(
    BOTH, "every gradient agrees with the reference", Selection(_differentiable), needs="backward"
)
def gradients(subject: Subject, case: Case) -> Verdict:
    results = subject.backward(case)
    return Expectation(case, gradients=True).judge(results)


@holds(BOTH, "the output has the right shape, and the case's dtype", some(48))
def shape_and_dtype(subject: Subject, case: Case) -> Verdict:
    result, _ = subject.call("forward", case)
    values, format = checked_result(result, "y", case.output_shape), case.format
    dtype = np.asarray(result).dtype
    if dtype in (format.dtype, format.carrier):
        return Verdict()
    # A list has no dtype, and float16 often travels as float32: then the values must show it.
    carried = not hasattr(result, "dtype") or (format.is_half and dtype == np.float32)
    if not (carried and format.holds(values)):
        raise Violation("dtype", "y has the wrong dtype", f"it is {dtype}, expected {case.dtype}")
    return Verdict()


@holds(BOTH, "no call changes the arrays that it is given", some(128))
def inputs_unchanged(subject: Subject, case: Case) -> Verdict:
    before = case.arrays
    for function in ("forward", "backward", "train"):
        if subject.has(case.layer, function):
            after = subject.call(function, case)[1].arrays
            expected = [name for name in before if name != "dy" or function == "backward"]
            if changed := [n for n in expected if not np.array_equal(before[n], after.get(n, ()))]:
                headline = f"{case.layer}_{function} changes its inputs"
                raise Violation("mutation", headline, ", ".join(changed))
    return Verdict()


def _has_batch(recipe: Recipe) -> bool:
    if recipe.layer == "dense":
        return recipe["leading_axes"] > 0 and recipe["points"] > 1
    return recipe["batch"] > 1


@holds(BOTH, "an element of the batch does not affect the others", some(16, _has_batch))
def batch_independent(subject: Subject, case: Case) -> Verdict:
    rng = np.random.default_rng(case.seed)
    kept = np.arange(len(case.x)) == rng.integers(len(case.x))
    rows = np.broadcast_to(kept.reshape(-1, *[1] * (case.x.ndim - 2)), case.x.shape[:-1])
    others = case.format.rounded(1 + 2 * rng.standard_normal(case.x.shape))
    changed = case.but(x=np.where(rows[..., None], case.x, others))
    return Expectation(case).judge_pair(subject.forward(case), subject.forward(changed), rows)


@holds(BOTH, "new weights take effect when nothing else changes", some(12))
def new_weights(subject: Subject, case: Case) -> Verdict:
    rng = np.random.default_rng(case.seed)
    factors = {name: rng.choice([-1, 0.5, 2], p.shape) for name, p in case.params.items()}
    changed = case.but(
        params={n: case.format.rounded(p * factors[n]) for n, p in case.params.items()}
    )
    first, second = subject.forward(case), subject.forward(changed)
    old, new = Expectation(case), Expectation(changed)
    verdict = new.judge({"y": second})
    moved = not new.judge({"y": old.exact["y"]}).passed
    if moved and np.isfinite(first).all() and np.array_equal(first, second) and not verdict.passed:
        raise Violation("stale", "new weights do not take effect", "the output stays the same")
    return worst([verdict, old.judge({"y": first})])
