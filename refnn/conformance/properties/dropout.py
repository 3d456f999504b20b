"""Properties of the encoder's dropout."""

import math
from typing import Any

from refnn.conformance.case import Case
from refnn.conformance.distribution import judge_distribution, samples
from refnn.conformance.judge import Expectation, Verdict
from refnn.conformance.properties.base import PROPERTIES, Pool, Property, Selection, holds, some
from refnn.conformance.recipe import Recipe
from refnn.conformance.subject import Subject, Violation

SITES = {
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


def _blaming_dropout(subject: Subject, case: Case, verdict: Verdict, headline: str) -> Verdict:
    """A failure is dropout's only if the backend is right on the case without it."""
    if verdict.passed:
        return verdict
    plain = case.but(dropout=0.0)
    if subject.limits.admits(plain):
        y = subject.forward(plain, "forward" if subject.has("encoder", "forward") else "train")
        if not (control := Expectation(plain).judge({"y": y})).passed:
            return control
    raise Violation("dropout", headline, verdict.detail)


@holds("encoder", "dropout is off in inference", some(24, lambda r: r["dropout"], dropout=0.3))
def dropout_off(subject: Subject, case: Case) -> Verdict:
    verdict = Expectation(case).judge({"y": subject.forward(case)})
    return _blaming_dropout(subject, case, verdict, "dropout changes the output in inference")


@holds(
    "encoder",
    "training with dropout 0 equals inference",
    some(48, lambda r: not r["dropout"]),
    needs="train",
)
def dropout_zero(subject: Subject, case: Case) -> Verdict:
    y = subject.forward(case, "train")
    return Expectation(case).judge({"y": y})


@holds(
    "encoder",
    "dropout 1 drops both blocks, and is finite",
    some(8, lambda r: r["dropout"] == 1, dropout=1.0),
    needs="train",
)
def dropout_one(subject: Subject, case: Case) -> Verdict:
    verdict = Expectation(case, training=True).judge({"y": subject.forward(case, "train")})
    return _blaming_dropout(subject, case, verdict, "dropout is wrong")


def _distribution(subject: Subject, case: Case) -> Verdict:
    got = samples(lambda: subject.forward(case, "train"), case)
    return _blaming_dropout(subject, case, judge_distribution(got, case), "dropout is wrong")


def _at(site: str) -> Selection:
    def select(pool: Pool) -> list[Recipe]:
        variants = _VARIANTS + ([_VARIANTS[0] | _LARGE[site]] if site in _LARGE else [])
        first = pool.planned[0]
        recipes = [
            Recipe(
                "encoder", first.dtype, site, first.seed + n, _SIZES | variants[n % len(variants)]
            )
            for n in range(math.ceil(len(variants) * pool.effort))
        ]
        return [recipe for recipe in map(pool.limits.fit, recipes) if 0 < recipe["dropout"] < 1]

    return Selection(select, lambda recipe: 0 < recipe["dropout"] < 1)


for _site, _place in SITES.items():
    _name, _statement = f"encoder.dropout_{_site}", f"dropout {_place} has the right distribution"
    PROPERTIES[_name] = Property(_name, _statement, _distribution, _at(_site), needs="train")
