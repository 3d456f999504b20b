"""The judge passes correct backends, and nothing gets by it for being NaN or unjudged."""

import numpy as np
import pytest

from refnn.conformance import TARGETS
from refnn.conformance.calling.subject import subjects_of
from refnn.conformance.cases.formats import DTYPES, format_of
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.rounding import Arithmetic, Rounding
from refnn.conformance.judging.verdict import STAGES
from tests.conformance.samples import planned
from tests.ports import CORRECT

SIZES = {"batch": 2, "length": 5, "nhead": 2, "head_dim": 3, "dim_feedforward": 7}


def case_of(dtype="float32", family="plain", **axes):
    return Recipe(TARGETS["encoder"], dtype, family, 1, SIZES | axes).build()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layer", ["encoder", "dense"])
def test_no_correct_port_is_rejected(layer, dtype):
    subjects = {name: subjects_of(make())[layer] for name, make in CORRECT.items()}
    for recipe in (r for r in planned(layer, dtype, None, 101, 0.1) if r.size < 2**18):
        case = recipe.build()
        output, gradients = Expectation(case), Expectation(case, gradients=True)
        for name, subject in subjects.items():
            assert output.judge({"y": subject.forward(case)}).passed, (name, str(recipe))
            assert gradients.judge(subject.backward(case)).passed, (name, str(recipe))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_weights_from_a_rounded_log_sum_exp_pass_at_large_logits(dtype):
    subject = subjects_of(CORRECT["split_keys"]())["encoder"]
    axes = {"batch": 8, "length": 40, "nhead": 2, "norm_first": True}
    for seed in range(2, 60, 6):  # the sharpest of the family
        case = Recipe(TARGETS["encoder"], dtype, "sharp_logits", seed, axes).build()
        assert Expectation(case).judge({"y": subject.forward(case)}).passed, seed


@pytest.mark.parametrize(
    ("dtype", "error"),
    [("float64", 1e-13), ("float32", 3e-5), ("float16", 0.05), ("bfloat16", 0.4)],
)
def test_one_slightly_wrong_element_fails(dtype, error):
    expectation = Expectation(case_of(dtype))
    y = expectation.exact["y"].copy()
    assert expectation.judge({"y": y}).margin == 0
    y[1, 2, 3] += error
    verdict = expectation.judge({"y": y})
    assert not verdict.passed
    assert verdict.detail.startswith("y[1, 2, 3] is")
    assert (verdict.ratios["y"] > 1).sum() == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("family", ["plain", "offset", "extreme_logits"])
def test_a_non_finite_result_fails_however_coarse_the_case(family, bad):
    for gradients in (False, True):
        expectation = Expectation(case_of("bfloat16", family), gradients)
        for name in expectation.exact:
            results = {n: exact.copy() for n, exact in expectation.exact.items()}
            results[name].flat[0] = bad
            assert expectation.judge(results).margin == np.inf


def test_more_runs_never_narrow_a_tolerance():
    expectation = Expectation(case_of("float16", activation="gelu"), gradients=True)
    few, some, all_ = (expectation.bounds(runs) for runs in STAGES[1:])
    for name in expectation.exact:
        assert np.all(few[name].tolerance <= some[name].tolerance)
        assert np.all(some[name].tolerance <= all_[name].tolerance)


def test_tolerances_follow_the_conditioning():
    plain, offset = (Expectation(case_of(family=f)).bounds()["y"] for f in ("plain", "offset"))
    assert np.median(offset.tolerance) > 30 * np.median(plain.tolerance)


def test_float16_overflow_is_inconclusive_and_saturation_is_coarse():
    case = case_of("float16", "squares_overflow")
    assert Expectation(case).judge({"y": np.zeros(case.x.shape)}).quality == "inconclusive"
    case = case_of("bfloat16", "norms")  # the rows' spread is about one rounding step
    expectation = Expectation(case.but(x=case.format.rounded(case.x + 300)))
    assert expectation.judge(expectation.exact).quality == "coarse"


def test_padded_positions_count_only_when_asked():
    case = case_of(padding="bool")
    expectation = Expectation(case)
    y = {"y": np.where(case.target.padded(case)[..., None], np.nan, expectation.exact["y"])}
    assert expectation.judge(y).passed
    assert not expectation.judge(y, case.target.padded(case)).passed


@pytest.mark.parametrize("dtype", DTYPES)
def test_noise_has_the_formats_size_and_keeps_ties_zeros_and_infinities(dtype):
    rounding = Rounding(Arithmetic(format_of(dtype)), np.random.default_rng(0))
    x = np.random.default_rng(1).uniform(1, 100, 10_000)
    error = np.abs(rounding.rounded(x) / x - 1)
    assert rounding.grid.unit / 2 < error.max() < 1.5 * rounding.grid.unit
    special = rounding.rounded(np.array([0, -np.inf, 0.3, 0.3]))
    assert special[0] == 0
    assert special[1] == -np.inf
    assert special[2] == special[3]
