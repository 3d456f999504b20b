"""What makes a verdict quick must not change it."""

import itertools
import subprocess
import sys
import tempfile
import time
import tracemalloc
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import threadpoolctl

import refnn
from refnn.backends.numpy import Numpy
from refnn.conformance import TARGETS, ahead, assert_gradients_match, assert_matches, check, runner
from refnn.conformance.calling.subject import subjects_of
from refnn.conformance.cases.formats import DTYPES, format_of
from refnn.conformance.cases.recipe import parse_recipe
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.targets import BUILT_IN_TARGETS


def plan_of(target, dtype="float32", seed=0, **attributes):
    backend = Numpy()
    vars(backend).update(attributes)
    return runner.plan_for(subjects_of(backend)[target], dtype, seed, 1)


@pytest.mark.parametrize(("dtype", "fault"), [("float64", ()), ("float16", "bias_omitted")])
def test_helpers_leave_the_report_as_it_is(monkeypatch, tmp_path, dtype, fault):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(ahead, "LEAST_WORK", 0)
    run_trial, helped = runner.run_trial, []

    def patient(subject, prop, recipe, ready):
        helped.append(bool(ready))
        deadline = time.monotonic() + 60
        while cores > 1 and len(helped) == 1 and not list(tmp_path.glob("*/?-[12]")):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return run_trial(subject, prop, recipe, ready=ready)

    monkeypatch.setattr(runner, "run_trial", patient)
    reports = {}
    for cores in (3, 1):
        monkeypatch.setattr(ahead, "core_count", lambda cores=cores: cores)
        only = ["linear.output", "linear.gradients"]
        reports[cores] = check(Numpy(fault), dtype, effort=0.1, only=only).to_json()
        assert any(helped) == (cores > 1)
        helped.clear()
    assert reports[3] == reports[1]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", BUILT_IN_TARGETS)
def test_a_helper_reads_each_recipe_as_it_was_planned(target):
    for recipe in plan_of(target).recipes:
        read = parse_recipe(TARGETS[target], str(recipe))
        assert recipe.axes.keys() <= read.axes.keys()
        assert read == recipe.but(**{name: recipe[name] for name in read.axes})


@pytest.mark.parametrize("target", ["encoder", "attention", "tensor"])
def test_a_compiling_backend_gets_few_shapes_with_every_pair_of_options(target):
    axes = TARGETS[target].axes
    choices = [name for name, axis in axes.items() if axis.kind == "choice"]
    whole, few = (plan_of(target, compiles=it).recipes for it in (False, True))

    def pairs(recipes):
        options = ([(name, recipe[name]) for name in choices] for recipe in recipes)
        return {pair for each in options for pair in itertools.combinations(each, 2)}

    assert len({tuple(recipe[name] for name in axes) for recipe in few}) < 80
    assert pairs(few) == pairs(whole)
    assert {recipe.family for recipe in few} >= {recipe.family for recipe in whole}
    for name in TARGETS[target].sizes:
        assert max(recipe[name] for recipe in few) == max(recipe[name] for recipe in whole)


@pytest.mark.parametrize("seed", range(3))
def test_a_compiling_backend_keeps_long_causal_cases_and_wide_ones(seed):
    recipes = plan_of("attention", seed=seed, compiles=True).recipes
    assert any(r["is_causal"] and min(r["queries"], r["keys"]) > 128 for r in recipes)
    whole, few = (plan_of("encoder", "float16", seed, compiles=it).recipes for it in (False, True))
    wide = [r for r in whole if (r["batch"], r["length"], r["d_model"]) == (4, 64, 48)]
    assert wide and all(recipe in few for recipe in wide)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("length", [1024, 2048, 4096])
def test_long_cases_still_have_several_sequences_and_heads_at_once(length, seed):
    for target, pairs in [
        ("attention", [("batch", "nhead"), ("key_heads", "groups")]),
        ("encoder", [("batch", "nhead")]),
    ]:
        recipes = plan_of(target, seed=seed, limits={"length": length}).recipes
        for a, b in pairs:
            assert any(1 < r[a] != r[b] > 1 and r.family in r.target.telling for r in recipes)


@pytest.mark.parametrize(("target", "length"), [("attention", 2048), ("encoder", 1024)])
def test_limits_that_force_long_cases_keep_every_option_and_stay_cheap(target, length):
    plan = plan_of(target, limits={"length": length})
    picked = [r for prop in TARGETS[target].properties.values() for r in prop.select(plan)]
    assert sum(recipe.size for recipe in picked) < 2**30
    assert {recipe.family for recipe in plan.recipes} == set(TARGETS[target].families)
    for name, axis in TARGETS[target].axes.items():
        if axis.kind == "choice":
            assert {recipe[name] for recipe in plan.recipes} == set(plan.limits.allowed[name])


def test_the_backend_keeps_its_threads_beside_helpers(monkeypatch):
    monkeypatch.setattr(ahead, "LEAST_WORK", 0)
    seen = set()

    def linear_forward(case):
        seen.add(ahead.core_count())
        return Numpy().linear_forward(case)

    with threadpoolctl.threadpool_limits(2, "blas"):
        before = ahead.core_count()
        assert check(SimpleNamespace(linear_forward=linear_forward), effort=0.05).passed
        assert seen == {before} == {ahead.core_count()}


def test_the_first_failure_is_told_before_the_rest_is_run():
    events = []
    check(
        Numpy("unbiased_variance"),
        effort=0.1,
        only="layer_norm.*",
        progress=lambda name, *_: events.append(name),
        on_failure=lambda line: events.append(line),
    )
    (line,) = [event for event in events if "fails" in event]
    assert line.startswith("layer_norm.output fails: y[")
    assert events.index(line) < events.index("layer_norm.gradients")


def test_a_plainly_wrong_output_needs_few_noisy_runs(monkeypatch):
    x = np.random.default_rng(0).standard_normal((1, 256, 256), np.float32)
    layer, noisy, runs = refnn.Linear(256).init(x, rng=0), Expectation.noisy, []
    monkeypatch.setattr(Expectation, "noisy", lambda *a: runs.append(a[1]) or noisy(*a))
    with pytest.raises(AssertionError, match="the output is wrong"):
        assert_matches(layer(x) + np.roll(x, 9) * np.float32(1e-5), layer, x)
    assert max(runs) < 3


def test_judging_gradients_holds_less_than_the_intermediates_of_the_batch():
    x = np.random.default_rng(0).standard_normal((32, 256, 32), np.float32)
    layer = refnn.TransformerEncoderLayer(4, 256, activation="gelu").init(x, rng=0)
    gradients = layer.backward(layer.forward(x)[1], x)
    tracemalloc.start()
    assert_gradients_match(*gradients, layer, x, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * 4 * 256 * 256 * 8 + 31 * 2**20  # the attention weights alone


@pytest.mark.parametrize("name", DTYPES)
def test_the_formats_have_their_true_constants(name):
    format = format_of(name)
    info = ml_dtypes.finfo(format.dtype)
    assert format.dtype.name == name
    assert (format.bits, format.largest, format.smallest) == (info.nmant + 1, info.max, info.tiny)


def test_a_check_in_float32_imports_nothing_that_it_does_not_need():
    code = (
        "import sys, refnn; refnn.conformance.check('numpy', effort=0.05, only='linear.*');"
        "assert not {'ml_dtypes', 'scipy', 'hypothesis'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
