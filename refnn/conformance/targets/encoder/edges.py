"""Edge properties: where the specs are silent. A failure names the backend's convention."""

from typing import NoReturn

import numpy as np

from refnn.conformance.calling.observation import Caller, Violation
from refnn.conformance.cases.case import Case, additive
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.verdict import NO_VERDICT, Verdict, worst
from refnn.conformance.targets.encoder.target import TARGET, is_padded
from refnn.conformance.targets.shared.deviation import CATALOGUE
from refnn.conformance.targets.shared.property import holds, some
from refnn.core.arrays import Array


def _convention(verdict: Verdict, name: str = "", otherwise: str = "") -> NoReturn:
    raise Violation("convention", CATALOGUE[name].text if name else otherwise, verdict.detail, name)


def _is_right(subject: Caller, case: Case, gradients: bool = False) -> bool:
    """On a core case. A backend that is not has a core finding, which would repeat here."""
    return subject.observe(case, "backward" if gradients else "forward").verdict.passed


def _everywhere(case: Case) -> Array:
    return np.ones(case.x.shape[:2], bool)


def _may_lose_all_keys(recipe: Recipe) -> bool:
    explicit = recipe["mask"] not in ("none", "causal")
    return recipe["length"] > 1 and explicit != (recipe["padding"] != "none")


def _without_keys(case: Case) -> Case:
    """Block a query's row; or pad on the left under a causal mask; or pad a whole sequence."""
    name, mask = next(iter(case.masks.items()))
    blocked = np.zeros(mask.shape, bool)
    blocked[
        np.s_[..., 0, :] if name == "src_mask" else np.s_[0, : 1 if case.config.is_causal else None]
    ] = True
    if name != "src_mask" and case.config.is_causal:
        return case.but(**{name: blocked if mask.dtype == bool else additive(blocked, mask.dtype)})
    return case.but(
        **{name: mask | blocked if mask.dtype == bool else mask + additive(blocked, mask.dtype)}
    )


@holds(TARGET, "a query with no key attends to nothing", some(12, _may_lose_all_keys), level="edge")
def keyless_queries(subject: Caller, case: Case) -> Verdict:
    keyless = _without_keys(case)
    assert case.dy is not None
    keyless = keyless.but(dy=case.dy * ~TARGET.padded(keyless)[..., None])
    y = {"y": subject.forward(keyless)}
    # Padding can hide a wrong causal mask, which would then pass for a convention.
    controls = [case, *[case.but(src_key_padding_mask=None)] * case.config.is_causal]
    if not all(_is_right(subject, c) for c in controls if subject.limits.admits(c)):
        return NO_VERDICT
    # Padded positions count unless the backend has a convention of its own for them.
    unpadded = ~TARGET.padded(keyless)
    rows = unpadded | y["y"].any(-1) if unpadded.any() else _everywhere(case)
    if not (verdict := Expectation(keyless).judge(y, rows)).passed:
        if np.isnan(y["y"]).any():
            _convention(verdict, "keyless_query_nan")
        fitting = [
            name
            for name in ("keyless_query_uniform", "keyless_query_unmasked")
            if Expectation(keyless, False, [CATALOGUE[name]]).judge(y, rows).passed
        ]
        if len(fitting) > 1:  # nearly equal scores; another case will tell
            return NO_VERDICT
        unknown = "a query with no key gets an output of no known convention"
        _convention(verdict, fitting[0] if fitting else "", unknown)
    if subject.has("backward") and _is_right(subject, case, gradients=True):
        verdict = worst([verdict, Expectation(keyless, True).judge(subject.backward(keyless))])
        if not verdict.passed:
            _convention(verdict, otherwise="a query with no key spoils the gradients")
    return verdict


def _filled(case: Case, value: float) -> Case:
    mask = case.masks["src_key_padding_mask"]
    if mask.dtype != bool:  # a finite mask is only added, and a huge score outweighs it
        case = case.but(src_key_padding_mask=np.where(TARGET.padded(case), -np.inf, mask))
    signs = np.resize(np.array([1, -1], case.x.dtype), case.x.shape[-1])
    return case.but(
        x=np.where(TARGET.padded(case)[..., None], case.format.rounded(value) * signs, case.x)
    )


@holds(
    TARGET, "NaN or ∞ at padded positions affects nothing else", some(8, is_padded), level="edge"
)
def non_finite_padding(subject: Caller, case: Case) -> Verdict:
    if not _is_right(subject, case):
        return NO_VERDICT
    filled = _filled(case, (np.nan, np.inf)[case.seed % 2])
    if not (verdict := Expectation(case).judge({"y": subject.forward(filled)})).passed:
        _convention(verdict, "padding_leaks")
    if subject.has("backward") and _is_right(subject, case, gradients=True):
        verdict = worst([verdict, Expectation(case, True).judge(subject.backward(filled))])
        if not verdict.passed:
            _convention(verdict, otherwise="NaN or ∞ at padded positions reaches the gradients")
    return verdict


@holds(
    TARGET,
    "huge values at padded positions affect no other output",
    some(8, is_padded),
    level="edge",
)
def huge_padding(subject: Caller, case: Case) -> Verdict:
    if not _is_right(subject, case):
        return NO_VERDICT
    y = subject.forward(_filled(case, min(1e30, case.format.largest)))
    if not (verdict := Expectation(case).judge({"y": y})).passed:
        _convention(verdict, otherwise="huge values at padded positions reach other outputs")
    return verdict


@holds(TARGET, "a padded position gets its output like any query", some(8, is_padded), level="edge")
def padded_outputs(subject: Caller, case: Case) -> Verdict:
    y, expectation = subject.forward(case), Expectation(case)
    if not expectation.judge({"y": y}).passed:
        return NO_VERDICT
    if not (verdict := expectation.judge({"y": y}, TARGET.padded(case))).passed:
        if not y[TARGET.padded(case)].any():
            _convention(verdict, "padded_outputs_zeroed")
        _convention(verdict, otherwise="padded positions get another output than PyTorch's")
    return verdict


@holds(
    TARGET,
    "inputs whose squares overflow float16 are normalised",
    some(8, lambda r: r["d_model"] > 2, family="squares_overflow"),
    level="edge",
)
def large_activations(subject: Caller, case: Case) -> Verdict:
    # With bfloat16's range, the judge has a verdict where float16 arithmetic would overflow.
    wide = case.but(dtype="bfloat16") if case.dtype == "float16" else case
    y = subject.forward(case)
    verdict = Expectation(wide).judge({"y": y})
    if verdict.passed:
        return verdict
    out_proj = {name: p / 512 for name, p in case.params.items() if "out_proj" in name}
    smaller = case.but(x=case.x / 512, params=case.params | out_proj)
    if case.dtype != "float16" or not _is_right(subject, smaller):
        return NO_VERDICT
    _convention(verdict, "variance_overflow")
