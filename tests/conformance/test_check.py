"""`check`: verdicts, and backends that break the contract."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from refnn.backends.numpy import Numpy
from refnn.conformance import PROPERTIES, check
from refnn.conformance.cases.formats import DTYPES
from tests.ports import CORRECT

RIGHT = Numpy()


def quick(only="dense.*", dtype="float32", **functions):
    return check(SimpleNamespace(**functions), dtype, effort=0.1, only=only)


def statuses(report):
    return {result.name: result.status for result in report.results}


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_reference_passes_every_property_strictly(dtype):
    report = check("numpy", dtype, seed=3, strict=True, effort=0.15)
    expected = dict.fromkeys(PROPERTIES, "passed")
    expected |= {n: "not checked" for n in PROPERTIES if "subnormals" in n and dtype != "float16"}
    assert statuses(report) == expected, str(report)
    assert (report.passed, report.diagnoses, report.findings) == (True, [], [])
    assert 0 < report.margin < 1


@pytest.mark.parametrize(("name", "dtype"), list(zip(CORRECT, DTYPES * 9, strict=False)))
def test_a_correct_port_passes(name, dtype):
    report = check(CORRECT[name](), dtype, seed=4, effort=0.05)
    assert report.passed, str(report)


def test_the_same_seed_gives_the_same_report():
    first, second, other = (
        check("numpy", seed=s, effort=0.05, only=["*.output", "attention.*"]).to_json()
        for s in (1, 1, 2)
    )
    assert json.dumps(first, allow_nan=False) == json.dumps(second)
    assert first["properties"] != other["properties"]


def test_what_a_backend_lacks_is_not_checked_and_nothing_is_no_pass():
    report = quick(only=None, dense_forward=RIGHT.dense_forward)
    assert report.passed
    assert statuses(report)["dense.gradients"] == "not checked"
    nothing = check(SimpleNamespace(forward=print))
    assert (nothing.passed, bool(nothing), nothing.verdict) == (False, False, "not checked")


def test_a_property_with_no_conclusive_case_is_no_pass():
    limits = {"d_model": 1, "layer_norm_eps": 0.0}  # every norm divides 0 by 0
    report = quick("encoder.output", limits=limits, encoder_forward=RIGHT.encoder_forward)
    assert (report.passed, report.verdict) == (False, "inconclusive")


def raising(case):
    raise RuntimeError("no such kernel")


def overwriting(case):
    y = RIGHT.dense_forward(case)
    case.x[...] = 0
    return y


@pytest.mark.parametrize(
    ("forward", "said"),
    [
        (raising, "raises RuntimeError"),
        (lambda case: exit(3), "raises SystemExit"),
        (lambda case: None, "y is None"),
        (lambda case: RIGHT.dense_forward(case)[None], "wrong shape"),
        (lambda case: RIGHT.dense_forward(case) * np.nan, "is nan"),
        (lambda case: RIGHT.dense_forward(case).astype(np.float64), "wrong dtype"),
        (overwriting, "changes its arguments"),
    ],
)
def test_misbehaviour_is_one_finding_and_the_run_goes_on(forward, said):
    report = quick(dense_forward=forward, dense_backward=RIGHT.dense_backward)
    (finding,) = report.findings
    assert not report.passed
    assert said in f"{finding.headline} {finding.example.detail}"
    assert statuses(report)["dense.gradients"] == "passed"


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda dx, grads: dx, "expected (dx, grads)"),
        (lambda dx, grads: (None, grads), "no dx"),
        (lambda dx, grads: (dx, {}), "no grads.0+.kernel"),
        (lambda dx, grads: (dx, {n: g[None] for n, g in grads.items()}), "expected ("),
    ],
)
def test_a_missing_or_misshapen_gradient_is_a_finding(edit, said):
    report = quick(dense_backward=lambda case, dy: edit(*RIGHT.dense_backward(case, dy)))
    (finding,) = report.findings
    assert said in finding.example.detail


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_result_may_be_a_list_or_a_reused_buffer(dtype):
    buffers = {}

    def reusing(case):
        y = RIGHT.dense_forward(case)
        buffers.setdefault(y.shape, y)[...] = y
        return buffers[y.shape]

    assert quick(dtype=dtype, dense_forward=lambda case: RIGHT.dense_forward(case).tolist()).passed
    assert quick(dtype=dtype, dense_forward=reusing).passed


def test_stale_weights_are_one_finding():
    cache = {}

    def caching(case):
        key = tuple((name, p.shape) for name, p in case.params.items())
        return RIGHT.dense_forward(case.but(params=cache.setdefault(key, case.params)))

    (finding,) = quick(dense_forward=caching).findings
    assert finding.headline == "new weights do not take effect"


def test_fail_fast_stops_after_the_first_failed_property():
    backend = SimpleNamespace(dense_forward=raising)
    report = check(backend, fail_fast=True, effort=0.1)
    assert [s for s in statuses(report).values() if s != "not checked"] == ["failed"]


@pytest.mark.parametrize(
    "arguments",
    [{"dtype": "int8"}, {"seed": -1}, {"seed": 0.5}, {"effort": 0}, {"effort": np.nan}],
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} is .*; expected"):
        check("numpy", **arguments)


def test_what_is_asked_for_and_cannot_run_is_no_pass_and_a_near_miss_is_pointed_out():
    report = quick(
        ["dense.output", "dense.gradients"],
        dense_forward=RIGHT.dense_forward,
        dense_backwards=print,
    )
    assert report.verdict == "not checked"
    assert report.notes == ["The backend has dense_backwards: did you mean dense_backward?"]


def test_an_expected_failure_is_reported_and_decides_nothing():
    options = {"only": "linear.*", "effort": 0.1}
    report = check(Numpy("strides_ignored"), expected_failures=["linear.memory_layout"], **options)
    assert report.passed
    assert "Expected, linear: results are right for C-ordered" in str(report)
    assert (
        "remove its" in check(RIGHT, expected_failures=["linear.memory_layout"], **options).notes[0]
    )
    assert not check(Numpy("bias_omitted"), expected_failures="linear.output", **options).passed
