"""Real kernels pass, and the Triton example's fault is named."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from refnn.conformance import check

# The framework, the dtypes and an effort: JAX compiles for each shape.
KERNELS = {
    "torch-math": ("torch", ("float64", "bfloat16"), 0.1),
    "torch-flash": ("torch", ("float32", "float16"), 0.1),
    "torch-flex": ("torch", ("float32",), 0.05),
    "torch-kernels": ("torch", ("float32", "bfloat16"), 0.3),
    "jax": ("flax", ("float32",), 0.02),
    "onnxruntime-kernels": ("onnxruntime", ("float32",), 0.2),
}


@pytest.mark.parametrize(("name", "dtype"), [(n, d) for n, row in KERNELS.items() for d in row[1]])
def test_a_real_kernel_passes(name, dtype):
    pytest.importorskip(KERNELS[name][0])
    report = check(name, dtype, effort=KERNELS[name][2])
    assert report.passed, str(report)


def test_an_adapter_pins_the_global_switches_and_restores_them():
    torch = pytest.importorskip("torch")
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        assert not check("torch-fastpath", effort=0.05, only="encoder.keyless_queries", strict=True)
        assert not torch.backends.mha.get_fastpath_enabled()
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


@pytest.mark.parametrize(
    ("fault", "said"), [("0", "PASSED"), ("1", "tiles of 32 that rescales only its denominator")]
)
def test_the_triton_example_under_the_interpreter(fault, said):
    pytest.importorskip("triton")
    code = (
        "import sys, refnn.conformance as kit; from refnn.conformance.calling.loading import "
        "load_backend\n"
        "backend = load_backend(sys.argv[1])\n"
        "backend.limits |= {'batch': 1, 'key_heads': [1, 2], 'queries': range(1, 41), "
        "'keys': range(1, 101)}\n"
        "print(*str(kit.check(backend, effort=0.1, only='attention.output')).split())"
    )
    example = Path(__file__).parents[2] / "docs/examples/triton_attention.py"
    environment = os.environ | {"TRITON_INTERPRET": "1", "FAULT": fault}
    assert said in subprocess.check_output(
        [sys.executable, "-c", code, example], env=environment, text=True
    )
