"""Properties of the encoder layer. Each holds the backend against itself on two related cases."""

import numpy as np

from refnn.conformance.calling.observation import Caller
from refnn.conformance.cases.case import Case, additive, causal_mask
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.verdict import Verdict
from refnn.conformance.targets.encoder.target import TARGET, is_padded
from refnn.conformance.targets.shared.property import holds, some
from refnn.core.arrays import Array


def same_output(subject: Caller, case: Case, twin: Case, rows: Array | None = None) -> Verdict:
    second = subject.forward(twin)  # first, as the limits may exclude it
    return Expectation(case).judge_pair(subject.forward(case), second, rows)


def _with_other_tokens(case: Case, where: Array) -> Case:
    others = case.format.rounded(1 + 4 * np.random.default_rng(case.seed).normal(size=case.x.shape))
    return case.but(x=np.where(where[..., None], others, case.x))


def _tokens(case: Case, order: Array) -> Case:
    """The case with only these tokens, in this order."""
    masks = {
        name: mask[..., order, :][..., order] if name == "src_mask" else mask[:, order]
        for name, mask in case.masks.items()
    }
    return case.but(x=case.x[:, order], dy=None, **masks)


def _causal(recipe: Recipe) -> bool:
    return recipe["mask"] == "causal" and recipe["length"] > 1


@holds(
    TARGET,
    "permuting the tokens permutes the output",
    some(24, lambda r: r["mask"] != "causal" and r["length"] > 1),
)
def permutation(subject: Caller, case: Case) -> Verdict:
    order = np.random.default_rng(case.seed).permutation(case.x.shape[1])
    second = subject.forward(_tokens(case, order))[:, np.argsort(order)]
    return Expectation(case).judge_pair(subject.forward(case), second)


@holds(TARGET, "a blocked key has no effect", some(24, lambda r: is_padded(r) or "2d" in r["mask"]))
def blocked_key(subject: Caller, case: Case) -> Verdict:
    length = case.x.shape[1]
    unseen = TARGET.blocked(case).all(1) & ~np.eye(length, dtype=bool)  # (batch, query, key)
    key = unseen.sum(1).argmax(-1)  # of each sequence, the one that most queries cannot see
    changed = _with_other_tokens(case, np.arange(length) == key[:, None])
    return same_output(subject, case, changed, unseen[np.arange(len(key)), :, key])


@holds(TARGET, "with is_causal, later tokens have no effect", some(16, _causal))
def causality(subject: Caller, case: Case) -> Verdict:
    batch, length, _ = case.x.shape
    later = np.arange(length) >= np.random.default_rng(case.seed).integers(1, length, (batch, 1))
    return same_output(subject, case, _with_other_tokens(case, later), ~later)


@holds(TARGET, "is_causal equals its mask", some(12, _causal))
def causal_equals_mask(subject: Caller, case: Case) -> Verdict:
    mask = causal_mask(case.x.shape[1])
    if not subject.limits.allows("src_mask", "bool_2d"):
        mask = additive(mask, case.x.dtype)
    return same_output(subject, case, case.but(is_causal=False, src_mask=mask))


@holds(TARGET, "a boolean mask equals its additive form", some(12, lambda r: "bool" in r["mask"]))
def boolean_equals_additive(subject: Caller, case: Case) -> Verdict:
    assert case.src_mask is not None
    return same_output(subject, case, case.but(src_mask=additive(case.src_mask, case.x.dtype)))


@holds(TARGET, "a 2-D mask equals its 3-D form", some(12, lambda r: "2d" in r["mask"]))
def mask_2d_equals_3d(subject: Caller, case: Case) -> Verdict:
    assert case.src_mask is not None
    repeated = TARGET.per_head(case, case.src_mask).reshape(-1, *case.src_mask.shape)
    return same_output(subject, case, case.but(src_mask=repeated))


@holds(TARGET, "padding equals leaving the tokens out", some(16, is_padded))
def padding_equals_truncation(subject: Caller, case: Case) -> Verdict:
    assert case.src_key_padding_mask is not None
    # Every sequence becomes the first, so that the batch keeps its size.
    first = np.zeros(len(case.x), int)
    case = case.but(x=case.x[first], src_key_padding_mask=case.src_key_padding_mask[first])
    if case.src_mask is not None and case.src_mask.ndim == 3:
        case = case.but(
            src_mask=TARGET.per_head(case, case.src_mask)[first].reshape(case.src_mask.shape)
        )
    kept = np.flatnonzero(~TARGET.padded(case)[0])
    short = _tokens(case, kept)
    if short.masks["src_key_padding_mask"].dtype == bool and subject.limits.allows(
        "padding", "none"
    ):
        short = short.but(src_key_padding_mask=None)
    truncated = np.zeros(case.x.shape)
    truncated[:, kept] = subject.forward(short)
    return Expectation(case).judge_pair(truncated, subject.forward(case))


@holds(TARGET, "padding may sit anywhere", some(12, lambda r: is_padded(r) and r["mask"] == "none"))
def padding_anywhere(subject: Caller, case: Case) -> Verdict:
    padded = TARGET.padded(case)
    moved = np.random.default_rng(case.seed).permuted(padded, axis=1)
    if np.array_equal(moved, padded):
        moved = np.roll(padded, 1, 1)
    # The real tokens keep their order, and so do the padded ones.
    source = np.argsort(padded, 1, stable=True)
    target = np.argsort(moved, 1, stable=True)
    order = np.take_along_axis(source, np.argsort(target, 1), 1)
    each = np.arange(len(order))[:, None]
    twin = case.but(
        x=case.x[each, order], src_key_padding_mask=case.masks["src_key_padding_mask"][each, order]
    )
    second = subject.forward(twin)[each, np.argsort(order, 1)]
    return Expectation(case).judge_pair(subject.forward(case), second)


@holds(
    TARGET,
    "two masks equal the one 3-D mask that combines them",
    some(16, lambda r: r["padding"] == "bool" and r["mask"] != "none"),
)
def masks_combine(subject: Caller, case: Case) -> Verdict:
    combined = TARGET.blocked(case)
    if case.src_mask is not None and case.src_mask.dtype != bool:
        combined = np.where(combined, -np.inf, TARGET.per_head(case, case.src_mask))
    single = combined.reshape(-1, *combined.shape[2:])
    twin = case.but(src_mask=single, src_key_padding_mask=None, is_causal=False)
    return same_output(subject, case, twin)
