"""Dropout on the attention weights. With the identity for v, the output shows its mask."""

import math
from collections.abc import Iterator

import numpy as np

from refnn.conformance.calling.observation import Caller, NotApplicable, Violation
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.plan import Plan
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.verdict import NO_VERDICT, Verdict, worst
from refnn.conformance.targets.attention.target import TARGET
from refnn.conformance.targets.shared.deviation import CATALOGUE
from refnn.conformance.targets.shared.dropout import add_dropout_properties, keeping
from refnn.conformance.targets.shared.property import Selection, holds, some
from refnn.core.arrays import Array

FALSE_ALARM_RATE = 1e-11  # of one comparison
ENOUGH = 2**15  # draws, for statistics
add_dropout_properties(TARGET, lambda subject: ())


def _is_dropping(recipe: Recipe) -> bool:
    return 0.01 < recipe["dropout"] < 0.99


def _revealing(case: Case) -> Case:
    """No visible weight is tiny, and the output's features are the first keys' weights."""
    eye = np.broadcast_to(np.eye(*case.v.shape[2:], dtype=case.v.dtype), case.v.shape)
    q = case.q * (0.5 / case.config.scale / case.q.shape[3] ** 0.5)
    mask = (
        case.mask
        if case.mask is None or case.mask.dtype == bool
        else np.where(case.mask < -6e4, case.mask, case.mask / 4)
    )
    return case.but(q=case.format.rounded(q), v=eye.copy(), mask=mask)


def _mask_in(y: Array, keys: int) -> Array:
    """Keys past the output's width have no value, and count as kept."""
    keep = np.ones((*y.shape[:3], keys), bool)
    keep[..., : y.shape[3]] = y[..., :keys] != 0
    return keep


def _judged(subject: Caller, case: Case, function: str) -> Verdict:
    """The values, given the mask that the output shows."""
    case = _revealing(case)
    if TARGET.has_keyless_rows(case):
        raise NotApplicable
    seen = subject.observe(
        case,
        function,
        given=lambda y: [keeping(_mask_in(y, case.k.shape[2]) | TARGET.blocked(case))],
    )
    return seen.verdict


def _square(count: int) -> Selection:
    def pick(plan: Plan) -> list[Recipe]:
        found = some(count, _is_dropping, dropout=0.3).pick(plan)
        sized = [
            r.but(value_dim=max(r["keys"], r["queries"]), dropout=(0.3, 0.6, 0.1)[n % 3])
            for n, r in enumerate(found)
        ]
        fitted = [plan.limits.fit(r, keep=["value_dim"]) for r in sized if r["keys"] <= 200]
        fitted = [
            plan.limits.fit(r.but(keys=min(r["keys"], r["value_dim"])), keep=["keys"])
            for r in fitted
        ]
        return [recipe for recipe in fitted if _is_dropping(recipe)]

    return Selection(pick, _is_dropping)


@holds(TARGET, "each weight is dropped, or divided by 1 − p", _square(48), needs="train")
def dropout_values(subject: Caller, case: Case) -> Verdict:
    return _judged(subject, case, "train")


@holds(
    TARGET,
    "the gradients are those of the mask that the forward pass drew",
    _square(48),
    needs="train_backward",
)
def dropout_gradients(subject: Caller, case: Case) -> Verdict:
    if case.k.shape[2] > case.v.shape[3]:  # only part of the mask would show
        return _linear_in_v(subject, case)
    if (verdict := _judged(subject, case, "train_backward")).passed:
        return verdict
    if not subject.observe(case.but(dropout=0.0), "train_backward").verdict.passed:
        return verdict
    # With the identity for dy too, dv shows the backward pass's mask.
    shown = _revealing(case)
    heads, (queries, width), keys = (
        case.q.shape[1] // case.k.shape[1],
        case.dy.shape[2:],
        case.k.shape[2],
    )
    dy = (
        np.eye(queries, width, dtype=case.dy.dtype)
        * (np.arange(case.q.shape[1]) % heads == 0)[:, None, None]
    )
    seen = subject.observe(
        shown.but(dy=np.broadcast_to(dy, case.dy.shape).copy()), "train_backward"
    )
    forward, backward = (
        seen.output[:, ::heads, :width, :keys] != 0,
        seen.results["dv"][..., :queries].swapaxes(2, 3) != 0,
    )
    if (forward & ~backward).any() and (backward & ~forward).any():
        known = CATALOGUE["dropout_redrawn_in_backward"]
        raise Violation(
            "dropout",
            known.text,
            f"{(forward != backward).sum()} of {forward.size} entries differ",
            known.name,
        )
    return verdict


def _linear_in_v(subject: Caller, case: Case) -> Verdict:
    """⟨dv, v⟩ = ⟨dy, y⟩ for every feature, whatever the mask."""
    if TARGET.has_keyless_rows(case):
        raise NotApplicable
    seen = subject.observe(case, "train_backward")
    gap = (seen.results["dv"] * case.v).sum((1, 2)) - (case.dy * seen.output).sum((1, 2))
    slack = Expectation(case, training=True).bounds()["y"].tolerance
    allowed = 4 * np.sqrt(((slack * case.dy) ** 2).sum((1, 2)))
    if not (margin := float((np.abs(gap) / allowed).max())) <= 1:
        raise Violation(
            "dropout",
            "the gradient of v is not that of the forward pass's dropout",
            f"⟨dv, v⟩ − ⟨dy, y⟩ is {margin:.3g} times what rounding allows",
        )
    return Verdict(margin)


def _large(plan: Plan) -> list[Recipe]:
    shapes = [(2, 2, 2, 72, 72), (2, 1, 1, 264, 136), (9, 9, 1, 8, 8)]
    names = ("batch", "key_heads", "groups", "queries", "keys")
    recipes = [
        Recipe(
            TARGET,
            plan.recipes[0].dtype,
            "plain",
            plan.recipes[0].seed + n,
            dict(zip(names, shape, strict=True)),
        )
        for n, shape in enumerate(shapes)
    ]
    recipes = [
        r.but(head_dim=4, value_dim=r["keys"], dropout=rate)
        for r, rate in zip(recipes, (0.3, 0.6, 0.1), strict=True)
    ]
    return list(
        filter(_is_dropping, (plan.limits.fit(recipe, keep=["value_dim"]) for recipe in recipes))
    )


def _pairs(keep: Array) -> Iterator[tuple[str, str, Array, Array]]:
    """Disjoint pairs of draws that a fault might make equal: in words, its name, and both sides."""
    names = (
        "dropout_seed_constant",
        "dropout_shared_across_batch",
        "dropout_shared_across_heads",
        "",
        "",
    )
    for axis, (noun, name) in enumerate(
        zip(("calls", "sequences", "heads", "queries", "keys"), names, strict=True)
    ):
        for apart in (1, 2, 4, 8, 16, 32, 64, 128)[: 8 if axis else 1]:
            first = np.array(
                [n for n in range(keep.shape[axis] - apart) if n // apart % 2 == 0], int
            )
            if len(first):
                yield (
                    f"{noun} {apart} apart",
                    name if apart == 1 else "",
                    keep.take(first, axis),
                    keep.take(first + apart, axis),
                )
    rows, columns = np.triu_indices(min(keep.shape[3:]), 1)
    yield (
        "query i with key j, and query j with key i",
        "",
        keep[..., rows, columns],
        keep[..., columns, rows],
    )


@holds(
    TARGET,
    "weights are dropped at the right rate, each on its own",
    Selection(_large, _is_dropping),
    needs="train",
)
def dropout_mask(subject: Caller, case: Case) -> Verdict:
    case, rate = _revealing(case), case.config.dropout
    width = min(case.k.shape[2], case.v.shape[3])
    seen = ~TARGET.blocked(case)[..., :width]
    calls = min(max(-(-2 * ENOUGH // max(seen.sum(), 1)), 2), 256)
    outputs = np.array([subject.forward(case, "train")[..., :width] for _ in range(calls)])
    if (
        not np.isfinite(outputs[:, seen]).all()
        or not subject.observe(case.but(dropout=0.0), "train").verdict.passed
    ):
        return NO_VERDICT
    keep = np.where(seen, outputs != 0, np.nan)

    def tested(draws: Array, expected: float, headline: str, name: str) -> Verdict:
        draws = draws[~np.isnan(draws)]
        bound = (
            math.sqrt(math.log(2 / FALSE_ALARM_RATE) / (2 * max(draws.size, 1))) + 1 / 256
        )  # Hoeffding's; rates may be bytes
        share = float(draws.mean()) if draws.size else expected
        if abs(share - expected) > bound:
            is_known = name != "dropout_rate_is_keep" or abs(share - rate) < bound
            name = (
                "no_dropout_on_weights"
                if name == "dropout_rate_is_keep" and share == 1
                else name
                if is_known
                else ""
            )
            detail = (
                f"{headline} with probability {share:.3f}, expected {expected:.3f} ± {bound:.3f}"
            )
            raise Violation(
                "dropout",
                CATALOGUE[name].text if name else f"dropout is wrong: {detail}",
                detail,
                name,
            )
        return Verdict(abs(share - expected) / bound)

    # Sharing comes first, as it leaves few independent draws for the rate.
    kept = float(np.nanmean(keep))
    verdicts = [
        tested(1 - np.abs(a - b), kept**2 + (1 - kept) ** 2, f"the masks of {words} agree", name)
        for words, name, a, b in _pairs(keep)
    ]
    return worst([*verdicts, tested(keep, 1 - rate, "a weight is kept", "dropout_rate_is_keep")])
