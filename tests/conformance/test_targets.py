"""The kernel targets, and targets that a user defines."""

from types import SimpleNamespace

import numpy as np
import pytest

from refnn.backends.numpy import Numpy
from refnn.conformance import (
    TARGETS,
    Number,
    Target,
    check,
    judge_results,
    read_case,
    replay,
    write_case,
    write_vectors,
)
from refnn.conformance.cases.formats import DTYPES
from refnn.conformance.cases.limits import Limits
from refnn.conformance.cases.plan import plan
from refnn.conformance.cases.recipe import parse_recipe
from refnn.conformance.targets import WIDEST
from refnn.conformance.targets.starters import attention as starter
from refnn.weights.files import read_tensors, write_tensors
from tests.kernel_ports import CORRECT

KERNELS = ["attention", "layer_norm", "linear", "softmax", "activation"]


@pytest.mark.parametrize(("name", "dtype"), list(zip(CORRECT, DTYPES * 9, strict=False)))
def test_a_correct_kernel_passes(name, dtype):
    report = check(CORRECT[name](), dtype, seed=5, effort=0.2)
    assert report.passed, str(report)


def test_attentions_plan_has_what_kernels_get_wrong():
    recipes = plan(Limits(TARGETS["attention"]), "float32", 0, 1.0).recipes
    for wanted in (
        lambda r: r["queries"] == 1 and r["keys"] > 256,
        lambda r: r["queries"] > 2 * r["keys"] and r["is_causal"],
        lambda r: 1 < r["groups"] != r["key_heads"] > 1,
        lambda r: r["value_dim"] != r["head_dim"],
        lambda r: r["keys"] > 4096,
    ):
        assert any(map(wanted, recipes))
    options = ("mask", "key_lengths", "is_causal", "align", "window", "softcap", "scale")
    assert len({tuple(r[name] for name in options) for r in recipes}) == 3 * 2**6


@pytest.mark.parametrize("name", KERNELS)
def test_vectors_are_written_read_and_judged(name, tmp_path):
    paths = write_vectors(
        tmp_path / "v", layer=name, effort=0.01, limits=WIDEST | {"batch": 2, "rows": 3}
    )
    for factor in (1, 1.01):
        for path in paths:
            expected = read_tensors(path)[0]["expected.y"]
            write_tensors(tmp_path / path.name, {"y": (factor * expected).astype(np.float32)}, {})
        assert judge_results(tmp_path / "v", tmp_path).passed == (factor == 1)
    assert replay("numpy", paths[0]).passed


def test_a_case_file_keeps_every_option_of_attention(tmp_path):
    axes = "dtype=bfloat16,queries=3,keys=5,mask=float,key_lengths=True,window=True,softcap=True"
    write_case(tmp_path / "case", case := parse_recipe(TARGETS["attention"], axes).build())
    again = read_case(tmp_path / "case")[0]
    assert again.config == case.config
    assert all(np.array_equal(a, again.arrays[name]) for name, a in case.arrays.items())


def test_a_kernel_that_lacks_options_gets_limits_that_it_passes_under():
    def forward(case):
        assert case.mask is None
        if case.q.shape[1] != case.k.shape[1]:
            raise NotImplementedError("grouped heads")
        return Numpy().attention_forward(case)

    backend = SimpleNamespace(attention_forward=forward)
    report = check(backend, effort=0.2, only="attention.output")
    assert [f.limits for f in report.findings if f.limits] == [{"mask": "none", "groups": 1}]
    assert "limits = {'attention': {" in str(report)


def test_a_kernel_that_ignores_options_gets_limits_too():
    report = check(
        SimpleNamespace(attention_forward=starter.attention_forward),
        effort=0.2,
        only="attention.output",
    )
    (limits,) = [finding.limits for finding in report.findings]
    assert limits == starter.limits


def test_strides_matter_in_one_property_which_a_limit_turns_off():
    backend = Numpy("strides_ignored")
    report = check(backend, effort=0.2, only="linear.*")
    assert [r.name for r in report.results if r.status == "failed"] == ["linear.memory_layout"]
    backend.limits = {"layout": "contiguous"}
    assert check(backend, effort=0.2, only="linear.*").passed


def test_a_declared_size_is_tried_or_said_not_to_be():
    def forward(case):
        return Numpy().softmax_forward(case) * np.float32(case.x.shape[-1] != 2048)

    assert not check(
        SimpleNamespace(softmax_forward=forward, limits={"features": [16, 2048]}), effort=0.1
    )
    report = check(
        SimpleNamespace(softmax_forward=forward, limits={"features": [16, 2**30]}), effort=0.1
    )
    assert report.notes == [f"Declared for softmax, but not tried: features {2**30}."]


def test_limits_that_allow_only_empty_inputs_are_no_pass():
    backend = SimpleNamespace(
        softmax_forward=Numpy().softmax_forward, limits={"rows": 0, "leading_axes": 1}
    )
    assert not check(backend, effort=0.1).passed


def test_a_missing_dropout_site_can_be_declared():
    backend = Numpy("no_dropout_after_activation")
    assert not check(backend, effort=0.1, only="encoder.dropout_after_activation")
    backend.limits = {
        "dropout_sites": ["attention_weights", "after_attention", "after_feed_forward"]
    }
    assert check(backend, effort=0.1, only="encoder.dropout_after_activation")


def rms_norm(x, weight, eps):
    return weight * x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)


@pytest.fixture
def own_target():
    axes = [Number("eps", (1e-6, 1e-2))]
    yield Target(
        "rms_norm", rms_norm, inputs={"x": "... features"}, params={"weight": "features"}, axes=axes
    )
    del TARGETS["rms_norm"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_users_function_is_a_full_target(own_target, dtype):
    def forward(case, eps=None):
        return case.format.rounded(rms_norm(case.x, case.params["weight"], eps or case.config.eps))

    def backward(case, dy):
        x, weight = case.x, case.params["weight"]
        scale = (np.mean(x * x, -1, keepdims=True) + case.config.eps) ** -0.5
        dx = scale * (dy * weight - x * scale**2 * np.mean(dy * weight * x, -1, keepdims=True))
        return dx, {"weight": (dy * x * scale).reshape(-1, x.shape[-1]).sum(0)}

    report = check(
        SimpleNamespace(rms_norm_forward=forward, rms_norm_backward=backward), dtype, effort=0.3
    )
    assert report.passed, str(report)
    report = check(
        SimpleNamespace(rms_norm_forward=lambda case: forward(case, 1e-6)), dtype, effort=0.3
    )
    assert report.findings[0].headline == "matches the reference with eps ignored, and 1e-06 used"


def test_a_users_target_that_loses_the_noise_is_refused():
    from scipy.ndimage import uniform_filter1d

    Target("blur", lambda x: uniform_filter1d(x, 3), inputs={"x": "... features"})
    try:
        with pytest.raises((TypeError, ValueError), match="uniform_filter1d"):
            check(SimpleNamespace(blur_forward=lambda case: case.x))
    finally:
        del TARGETS["blur"]


def test_exploring_finds_what_the_plan_misses_and_remembers_it(tmp_path, monkeypatch):
    def forward(case):
        return Numpy().linear_forward(case) + np.float32(150 <= case.x.shape[-1] < 200)

    monkeypatch.chdir(tmp_path)
    backend = SimpleNamespace(linear_forward=forward)
    assert check(backend, only="linear.output").passed
    for seconds in (120, 2):
        (finding,) = check(backend, only="linear.output", effort=0.1, explore=seconds).findings
        assert finding.example.case.x.shape == (150,)
    assert list((tmp_path / ".hypothesis/refnn").iterdir())
