"""Plans reach every family by design, and cases keep the contract and a backend's limits."""

import itertools
import re

import numpy as np
import pytest
from hypothesis import given, settings

from refnn.backends.numpy import Numpy
from refnn.conformance import TARGETS, check, dense_cases, encoder_cases
from refnn.conformance.cases.axes import EDGES
from refnn.conformance.cases.formats import DTYPES
from refnn.conformance.cases.recipe import parse_recipe
from refnn.conformance.targets import WIDEST
from refnn.conformance.targets.encoder.target import MASK_KINDS
from tests.conformance.samples import limits_of, planned

ENCODER = TARGETS["encoder"]
KERNEL = {
    "head_dim": 16,
    "length": range(8, 41, 8),
    "nhead": range(1, 4),
    "activation": "gelu",
    "src_mask": [None, "bool_2d"],
    "padding_layout": "right",
    "dtype": ["float16"],
}


def values(recipes, *axes):
    return {tuple(r[axis] for axis in axes) if len(axes) > 1 else r[axes[0]] for r in recipes}


@pytest.mark.parametrize("seed", range(3))
def test_a_default_plan_reaches_every_option_size_and_family(seed):
    recipes = planned("encoder", "float32", None, seed, 1.0)
    both = (False, True)
    options = itertools.product(MASK_KINDS, ("none", "bool"), both, both, ("relu", "gelu"))
    assert values(recipes, "mask", "padding", "norm_first", "bias", "activation") == set(options)
    assert values(recipes, "family") == set(ENCODER.families)
    for axis in ("length", "head_dim", "d_model", "dim_feedforward"):
        assert values(recipes, axis) >= {1, *EDGES} - {1 if axis == "d_model" else None}
    assert values(recipes, "nhead") >= set(range(1, 10))
    long = [recipe for recipe in recipes if recipe["length"] > 128]
    assert len(values(long, "mask", "padding")) == 12
    dense = planned("dense", "float32", None, seed, 1.0)
    assert values(dense, "max_degree", "parities", "use_bias") >= set(
        itertools.product(range(7), (1, 2), both)
    )
    assert values(dense, "in_features") >= set(EDGES)
    assert values(dense, "leading_axes") == {0, 1, 2, 3}


def test_the_specs_own_options_unless_a_backend_declares_more():
    for limits, more in (None, False), (WIDEST, True):
        recipes = planned("encoder", "float32", limits, 0, 1.0)
        assert ("gelu_tanh" in values(recipes, "activation")) == more
        assert ("float" in values(recipes, "padding")) == more
        assert (True in values(recipes, "norm_scale")) == more


def test_a_seed_fixes_the_plan_and_effort_scales_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = planned("encoder", "float32", None, 5, 1.0)
    assert first == planned("encoder", "float32", None, 5, 1.0)
    assert first != planned("encoder", "float32", None, 6, 1.0)
    assert len(planned("encoder", "float32", None, 5, 2.0)) > 1.9 * len(first)
    assert len(planned("encoder", "float32", None, 5, 0.25)) < 0.35 * len(first)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", DTYPES)
def test_drawn_cases_keep_the_contract(dtype):
    @settings(max_examples=40)
    @given(encoder_cases(dtype, WIDEST) | dense_cases(dtype))
    def contract(case):
        for array in case.arrays.values():
            assert array.dtype == bool or array.dtype == case.format.carrier
            assert array.dtype == bool or case.format.holds(array)
        assert np.isfinite(case.x).all()
        if case.layer == "encoder":
            assert not ENCODER.keyless(case).any()
            assert not case.dy[ENCODER.padded(case)].any()

    contract()


@settings(max_examples=40)
@given(encoder_cases("float16", KERNEL))
def test_drawn_cases_lie_inside_limits(case):
    axes = ENCODER.axes_of(case)
    assert (axes["head_dim"], axes["activation"], axes["length"] % 8) == (16, "gelu", 0)
    assert axes["src_mask"] in ("none", "bool_2d")
    assert axes.get("padding_layout", "right") == "right"


def test_a_narrow_kernel_gets_a_full_check_and_never_a_case_outside_its_limits():
    class Kernel:
        limits = KERNEL

        def encoder_forward(self, case):
            assert case.x.shape[-1] == 16 * case.config.nhead
            assert case.x.shape[1] in range(8, 41, 8)
            assert case.src_mask is None or (case.src_mask.ndim, case.src_mask.dtype) == (2, bool)
            assert (np.diff(ENCODER.padded(case).astype(int)) >= 0).all()
            return Numpy().encoder_forward(case)

    report = check(Kernel(), "float16", effort=0.3, strict=True)
    results = {result.name: result for result in report.results}
    assert report.passed, str(report)
    assert results["encoder.output"].cases > 100
    assert results["encoder.causality"].status == "passed"
    assert results["encoder.mask_2d_equals_3d"].status == "not checked"
    assert check(Kernel(), "float32").verdict == "not checked"


def test_declared_widths_are_split_into_heads_and_all_tried():
    limits = {"d_model": [48, 96], "head_dim": [12, 24]}
    recipes = planned("encoder", "float32", limits, 0, 1.0)
    assert values(recipes, "d_model") == {48, 96}
    assert values(recipes, "head_dim") == {12, 24}


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"head_size": 64}, "did you mean 'head_dim'"),
        ({"head_dim": []}, "is empty"),
        ({"head_dim": [0]}, "at least 1"),
        ({"activation": "swish"}, "one of 'relu'"),
        ({"length": {"max": "many"}}, "expected integers"),
        ({"d_model": 10, "head_dim": 4}, "no nhead and head_dim"),
        ({"is_causal": True, "src_mask": "bool_2d"}, 'needs "none"'),
        ([("head_dim", 4)], "expected a dict"),
    ],
)
def test_bad_limits_are_refused(limits, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        limits_of("encoder", limits)


def test_a_recipe_survives_its_text():
    for recipe in planned("encoder", "bfloat16", WIDEST, 0, 0.05):
        again = parse_recipe(ENCODER, str(recipe)).build()
        case = recipe.build()
        assert again.config == case.config
        assert all(np.array_equal(a, again.arrays[name]) for name, a in case.arrays.items())


def test_the_order_of_limits_changes_no_case():
    declared = {"length": [3, 5], "nhead": [2, 3], "dim_feedforward": [4, 6]}
    forwards, backwards = declared, dict(reversed(declared.items()))
    assert planned("encoder", limits=forwards) == planned("encoder", limits=backwards)
