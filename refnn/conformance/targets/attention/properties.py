"""Properties of attention. Most hold the backend against itself on two related cases."""

import numpy as np

from refnn.conformance.calling.observation import Caller, NotApplicable, Violation
from refnn.conformance.cases.case import Case, additive
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.verdict import NO_VERDICT, Verdict, worst
from refnn.conformance.targets.attention.target import TARGET
from refnn.conformance.targets.shared.deviation import CATALOGUE
from refnn.conformance.targets.shared.property import holds, some
from refnn.core.arrays import Array


def _same_output(subject: Caller, case: Case, twin: Case, rows: Array | None = None) -> Verdict:
    second = subject.forward(twin)  # first, as the limits may exclude it
    return Expectation(case).judge_pair(subject.forward(case), second, rows)


def _is_positional(recipe: Recipe) -> bool:
    return recipe["is_causal"] or recipe["window"] or recipe["key_lengths"]


def _with_keys(case: Case, order: Array) -> Case:
    mask = case.mask if case.mask is None or case.mask.shape[3] == 1 else case.mask[..., order]
    return case.but(k=case.k[:, :, order], v=case.v[:, :, order], mask=mask)


def _filled(case: Case, keys: Array, values: Array | float) -> Case:
    """`keys` is (batch, key)."""
    where = keys[:, None, :, None]
    return case.but(
        **{n: np.where(where, case.format.rounded(values), case.inputs[n]) for n in "kv"}
    )


@holds(TARGET, "the order of the keys does not matter", some(16, lambda r: not _is_positional(r)))
def permutation(subject: Caller, case: Case) -> Verdict:
    order = np.random.default_rng(case.seed).permutation(case.k.shape[2])
    return _same_output(subject, case, _with_keys(case, order))


def _most_hidden(case: Case) -> tuple[Array, Array]:
    """Of each sequence, the key that most queries do not see; and those queries."""
    blocked = TARGET.blocked(case)
    key = blocked.sum((1, 2)).argmax(-1)
    return np.arange(blocked.shape[3]) == key[:, None], blocked[np.arange(len(key)), :, :, key]


@holds(
    TARGET,
    "a blocked key has no effect",
    some(24, lambda r: _is_positional(r) or r["mask"] != "none"),
)
def blocked_key(subject: Caller, case: Case) -> Verdict:
    keys, rows = _most_hidden(case)
    return _same_output(subject, case, _filled(case, keys, 7.0), rows)


@holds(
    TARGET,
    "is_causal, window and key_lengths equal their mask",
    some(24, lambda r: _is_positional(r) and r["mask"] == "none"),
)
def options_equal_mask(subject: Caller, case: Case) -> Verdict:
    mask = np.ascontiguousarray(TARGET.blocked(case))
    if not subject.limits.allows("mask_axes", "BHTS"):
        raise NotApplicable
    mask = mask if subject.limits.allows("mask", "bool") else additive(mask, case.q.dtype)
    return _same_output(
        subject, case, case.but(mask=mask, is_causal=False, window=None, key_lengths=None)
    )


@holds(TARGET, "key_lengths equals leaving the keys out", some(16, lambda r: r["key_lengths"]))
def lengths_equal_truncation(subject: Caller, case: Case) -> Verdict:
    short = _with_keys(case, np.arange(case.key_lengths[0])).but(key_lengths=None)
    first = np.arange(len(case.q))[:, None, None] == 0
    return _same_output(subject, case, short, first & np.ones(case.q.shape[:3], bool))


@holds(TARGET, "grouped heads equal repeated keys and values", some(16, lambda r: r["groups"] > 1))
def groups_equal_repetition(subject: Caller, case: Case) -> Verdict:
    groups = case.q.shape[1] // case.k.shape[1]
    return _same_output(
        subject, case, case.but(k=case.k.repeat(groups, 1), v=case.v.repeat(groups, 1))
    )


@holds(TARGET, "the weights add up to 1", some(12))
def constant_values(subject: Caller, case: Case) -> Verdict:
    return subject.observe(case.but(v=np.ones_like(case.v))).verdict


def _unless_wrong_anyway(
    subject: Caller, case: Case, spoiled: Case, rows: Array | None, violation: Violation
) -> Verdict:
    """Hold the results on `spoiled` to those of `case`."""
    verdicts = []
    with_gradients = rows is None and subject.has("backward") and not TARGET.has_keyless_rows(case)
    for function in ("forward", "backward")[: 1 + with_gradients]:
        clean = subject.observe(case, function)
        if not clean.verdict.passed:
            return NO_VERDICT
        counted = None if rows is None else rows & TARGET.core_rows(case)
        verdicts.append(
            clean.expectation.judge(subject.observe(spoiled, function).results, counted)
        )
        if not verdicts[-1].passed:
            raise Violation(
                violation.kind, violation.headline, verdicts[-1].detail, violation.deviation
            )
    return worst(verdicts)


@holds(
    TARGET,
    "keys and values past key_lengths may hold anything",
    some(24, lambda r: r["key_lengths"] and r["keys"] > 1),
)
def junk_past_lengths(subject: Caller, case: Case) -> Verdict:
    past = np.arange(case.k.shape[2]) >= case.key_lengths[:, None]
    junk = (np.nan, np.inf, np.nan, -case.format.largest)[case.seed % 4]
    known = CATALOGUE["junk_past_length_leaks"]
    return _unless_wrong_anyway(
        subject,
        case,
        _filled(case, past, junk),
        None,
        Violation("junk", known.text, "", known.name),
    )


@holds(
    TARGET,
    "NaN or ∞ behind a mask affects no other query",
    some(8, lambda r: r["mask"] == "bool"),
    level="edge",
)
def junk_behind_mask(subject: Caller, case: Case) -> Verdict:
    keys, rows = _most_hidden(case)
    headline = "a blocked key is hidden by a zero weight alone, so that NaN or ∞ there spreads"
    spoiled = _filled(case, keys, (np.nan, np.inf)[case.seed % 2])
    return _unless_wrong_anyway(
        subject, case, spoiled, rows, Violation("convention", headline, "", "padding_leaks")
    )


@holds(
    TARGET,
    "a query with no key gives zeros",
    some(12, lambda r: r["mask"] != "none" or r["key_lengths"]),
    level="edge",
)
def keyless_queries(subject: Caller, case: Case) -> Verdict:
    if case.mask is not None:
        first = np.zeros(case.mask.shape, bool)
        first[0, 0, 0] = True
        keyless = case.but(
            mask=case.mask | first
            if case.mask.dtype == bool
            else np.where(first, -np.inf, case.mask).astype(case.mask.dtype)
        )
    else:
        keyless = case.but(key_lengths=case.key_lengths * (np.arange(len(case.q)) > 0))
    if not subject.observe(case).verdict.passed:
        return NO_VERDICT
    y = subject.forward(keyless)[~TARGET.core_rows(keyless)]
    if case.mask is not None and ((case.mask > -np.inf) & (case.mask < -6e4)).any():
        return NO_VERDICT  # a row of the lowest number is finite, and has weights
    if y.any():
        name = "keyless_query_nan" if np.isnan(y).any() else ""
        headline = CATALOGUE[name].text if name else "a query with no key does not give zeros"
        raise Violation("convention", headline, f"it gives {y[y != 0][0]:.3g}", name)
    return Verdict()
