"""Each adapter runs its real framework, and the faults that the manual lists are found."""

import importlib

import pytest

from refnn.cli import main
from refnn.conformance import check
from refnn.conformance.calling.loading import BUILT_IN, load_backend
from tests.backends.test_kernels import KERNELS

# The framework, a second dtype, and an effort: JAX compiles for each shape.
ADAPTERS = {
    "torch": ("torch", "bfloat16", 0.2),
    "e3x": ("e3x", "float64", 0.1),
    "flax": ("flax", "float16", 0.02),
    "onnxruntime": ("onnxruntime", "float16", 0.2),
    "e3nn": ("e3nn", "float64", 0.2),
    "mlx": ("mlx.core", "bfloat16", 0.2),
}


def test_no_adapter_is_left_out():
    on_gpu = "torch-efficient", "torch-cudnn"
    assert ADAPTERS.keys() == BUILT_IN.keys() - {"numpy", "torch-fastpath", *on_gpu, *KERNELS}


@pytest.mark.parametrize("second", [False, True], ids=["float32", "another dtype"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_passes(name, second):
    framework, dtype, effort = ADAPTERS[name]
    pytest.importorskip(framework)
    only = ["*.[og]*", "*.shape_and_dtype"] if second else None  # output, gradients
    report = check(name, dtype if second else "float32", effort=effort, only=only)
    assert report.passed, str(report)


@pytest.mark.parametrize("name", ["torch"])
def test_the_default_command_passes(name):
    pytest.importorskip(name)
    assert main(["check", name]) == 0


def test_the_fast_path_fails_on_a_small_float_mask():
    pytest.importorskip("torch")
    report = check("torch-fastpath", effort=0.3)
    (finding,) = [finding for finding in report.findings if finding.level == "core"]
    assert report.diagnoses == ["float_mask_cast_to_bool"]
    assert finding.example.case.src_mask.dtype.kind == "f"
    assert finding.example.case.x.size <= 16
    assert "nan" not in finding.example.detail


@pytest.mark.parametrize(
    ("variant", "diagnoses"),
    [("BooleanMasks", []), ("TanhGelu", ["always_gelu"]), ("CausalFlagAlone", ["causal_ignored"])],
)
def test_the_fast_path_has_more_faults(variant, diagnoses):
    pytest.importorskip("torch")
    backend = getattr(importlib.import_module("tests.backends.variants"), variant)
    report = check(backend, effort=0.3, only="encoder.output")
    assert (report.passed, report.diagnoses) == (not diagnoses, diagnoses)


def test_an_old_opset_gives_nan_for_a_query_with_no_key():
    pytest.importorskip("onnxruntime")
    backend = load_backend("onnxruntime", opset=18)
    report = check(backend, strict=True, effort=0.2, only="encoder.keyless_queries")
    assert report.diagnoses == ["keyless_query_nan"]


def test_an_unusable_device_is_no_finding(capfd):
    pytest.importorskip("torch")
    assert main(["check", "torch", "--device", "abacus"]) == 2
    assert "abacus" in capfd.readouterr().err
