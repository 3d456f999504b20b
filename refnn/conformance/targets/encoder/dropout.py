"""Properties of the encoder's dropout."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refnn.conformance.calling.observation import Caller, NotApplicable, Violation
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.plan import Plan
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.judging.reference import Reference
from refnn.conformance.judging.rounding import Arithmetic, Rounding
from refnn.conformance.judging.verdict import NO_VERDICT, Verdict
from refnn.conformance.targets.encoder.distribution import judge_distribution, samples
from refnn.conformance.targets.encoder.target import DROPOUT_SITES, TARGET
from refnn.conformance.targets.shared.deviation import CATALOGUE, Deviation, given
from refnn.conformance.targets.shared.dropout import SKIP, add_dropout_properties, blaming_dropout
from refnn.conformance.targets.shared.property import Selection, holds, some
from refnn.core.arrays import Array, Arrays

PLACES = {
    "attention_weights": "on the attention weights",
    "after_attention": "after attention",
    "after_activation": "after the activation",
    "after_feed_forward": "after the feed-forward block",
    "both_blocks": "in both blocks at once",
}
_SIZES = {"batch": 128, "length": 4, "nhead": 2, "head_dim": 2, "dim_feedforward": 4}
_VARIANTS: list[dict[str, Any]] = [
    {"dropout": 0.3, "norm_first": True},
    {"dropout": 0.6, "norm_first": True, "activation": "gelu", "mask": "causal"},
    {"dropout": 0.4, "padding": "bool", "head_dim": 4, "dim_feedforward": 8},
    {"dropout": 0.7, "norm_first": True, "bias": False, "mask": "float_2d", "length": 3},
]
_LARGE: dict[str, dict[str, Any]] = {
    "after_attention": {"batch": 4, "length": 160},
    "attention_weights": {"batch": 16, "length": 136, "nhead": 1},
    "after_activation": {"nhead": 1, "head_dim": 72, "dim_feedforward": 72},
}


def _absent(subject: Caller) -> list[Deviation]:
    """The sites that the backend has declared that it lacks."""
    steps = {
        step: SKIP
        for site, step in DROPOUT_SITES.items()
        if not subject.limits.allows("dropout_sites", site)
    }
    return [given(lambda setup: setup.steps.update(steps))] if steps else []


def _is_dropping(recipe: Recipe) -> bool:
    return 0.01 < recipe["dropout"] < 1


def _distribution(subject: Caller, case: Case) -> Verdict:
    got = samples(lambda: subject.forward(case, "train"), case)
    return blaming_dropout(
        subject, case, judge_distribution(got, case, _absent(subject)), "dropout is wrong"
    )


def _at(place: str) -> Selection:
    def pick(plan: Plan) -> list[Recipe]:
        variants = _VARIANTS + ([_VARIANTS[0] | _LARGE[place]] if place in _LARGE else [])
        first = plan.recipes[0]
        recipes = [
            plan.limits.fit(
                Recipe(
                    TARGET, first.dtype, place, first.seed + n, _SIZES | variants[n % len(variants)]
                )
            )
            for n in range(math.ceil(len(variants) * plan.effort))
        ]
        # Limits on the length may make 128 sequences far more tokens than a sample needs.
        few = (
            plan.limits.fit(r.but(batch=min(r["batch"], max(4096 // max(r["length"], 1), 2))))
            for r in recipes
        )
        return list(filter(_is_dropping, few))

    return Selection(pick, _is_dropping)


def _explained(subject: Caller, plan: Plan, failed: Sequence[Any]) -> list[Deviation]:
    """The deviations of dropout under which fresh samples have the right distribution."""
    functions = sorted({trial.prop.needs for trial in failed} & {"forward", "train"})
    recipes = [
        r
        for r in itertools.chain(*itertools.zip_longest(*(_at(p).pick(plan) for p in PLACES)))
        if r
    ]
    # A mask that the batch shares leaves few independent samples, unless the batch is small.
    small = [plan.limits.fit(r.but(batch=min(r["batch"], 4))) for r in recipes]
    for tried in (recipes, small):
        known: list[Any] = [None, *(d for d in CATALOGUE.values() if d.shows_in == "dropout")]
        for recipe, function in itertools.product(tried, functions):
            case = recipe.but(seed=recipe.seed + 10**6).build()
            try:
                got = samples(lambda: subject.forward(case, function), case)  # noqa: B023
            except (Violation, NotApplicable):
                return []
            known = [
                d
                for d in known
                if judge_distribution(
                    got, case, [*_absent(subject), *filter(None, [d])], function == "train"
                ).passed
            ]
            if not known:
                break
        if known:
            return [] if None in known else known
    return []


add_dropout_properties(TARGET, _absent, explain=_explained)
for _place, _words in PLACES.items():
    _statement = f"dropout {_words} has the right distribution"
    holds(TARGET, _statement, _at(_place), f"dropout_{_place}", needs="train", explain=_explained)(
        _distribution
    )


def _homogeneous(case: Case) -> Case:
    """One block is off, and the other's output is linear in its input for any dropout mask."""
    attends = case.seed % 2 == 0 or case.config.activation != "relu"
    off = "linear2" if attends else "self_attn"
    params = {n: p * (not (n.startswith(off) or "bias" in n)) for n, p in case.params.items()}
    params["self_attn.in_proj_weight"][: 2 * case.x.shape[2]] = 0
    return case.but(params=params, x=case.x * 4)


def _identities(case: Case, y: Array, grads: Arrays) -> Array:
    """Sums that are zero by Euler's theorem, if the gradients are those of the y that was drawn."""
    weights = [
        n
        for n in case.params
        if n.endswith(("proj_weight", "proj.weight", "linear1.weight", "linear2.weight"))
    ]
    scalings = np.array([(grads[f"grads.{n}"] * case.params[n]).sum() for n in weights])
    is_on = np.array([case.params[n].any() for n in weights]) & (
        case.params["linear2.weight"].any() == np.array(["linear" in n for n in weights])
    )
    if case.config.norm_first:  # y − x is proportional to each weight of the block
        return (scalings - (case.dy * (y - case.x)).sum())[is_on]
    # The next norm undoes any scale of the block's input.
    if case.params["linear2.weight"].any():
        return np.array(
            [
                (grads["grads.norm1.weight"] * case.params["norm1.weight"]).sum()
                if "norm1.weight" in case.params
                else 0.0
            ]
        )
    return (grads["dx"] * case.x).sum((1, 2))


@holds(
    TARGET,
    "the gradients are those of the mask that the forward pass drew",
    some(32, lambda r: _is_dropping(r) and r["d_model"] > 3, dropout=0.4, layer_norm_eps=1e-6),
    needs="train_backward",
)
def dropout_gradients(subject: Caller, case: Case) -> Verdict:
    case = _homogeneous(case)
    seen, reference = (
        subject.observe(case, "train_backward"),
        Reference(case, _absent(subject), training=True),
    )
    rng, arithmetic, rows = (
        np.random.default_rng(case.seed),
        Arithmetic(case.format, case.products),
        TARGET.core_rows(case)[..., None],
    )

    def noisy(seed: int) -> float:
        y = reference.results(False, seed, Rounding(arithmetic, rng))["y"]
        return float(
            np.abs(
                _identities(case, y, reference.results(True, seed, Rounding(arithmetic, rng)))
            ).max(initial=0)
        )

    gap, allowed = (
        np.abs(_identities(case, np.where(rows, seen.output, 0), seen.results)).max(initial=0),
        0.0,
    )
    for seed in range(24):
        if not np.isfinite(allowed := max(8 * noisy(seed), allowed)):
            return NO_VERDICT
        if gap <= allowed / 2:
            break
    margin = 0.0 if gap == 0 else gap / allowed if np.isfinite(gap) and allowed else np.inf
    verdict = Verdict(
        margin,
        detail=f"a sum that is zero for any mask is {gap:.3g}, expected at most {allowed:.2g}",
    )
    return blaming_dropout(
        subject, case, verdict, "the gradients are not those of the forward pass's dropout"
    )
