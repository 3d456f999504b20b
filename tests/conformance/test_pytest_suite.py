"""`suite` as a user runs it: in a pytest of its own, alone and spread over workers."""

import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from refnn.conformance import Program, suite

USERS_FILE = """
from refnn.backends.numpy import Numpy
from refnn.conformance import suite
from refnn.conformance.targets.starters import softmax

only = ["dense.rotation", "dense.no_mixing", "encoder.padded_outputs"]
backend = Numpy(["bias_on_vectors", "padded_outputs_zeroed"])
backend.limits = {"dtype": "float32"}
known = {"dense.rotation": "the bias leaks", "*.no_mixing-float32": "fixed long ago"}

test_plain = suite(backend, ["float32", "float16"], effort=0.02, only=only)
test_known = suite(backend, effort=0.02, only=only, expected_failures=known, strict=True)
test_some = suite(softmax, effort=0.02, only="softmax.[og]*")
test_empty = suite(object(), only="dense.output")
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_outcomes(tmp_path, workers):
    if workers:
        pytest.importorskip("xdist")
    (tmp_path / "test_port.py").write_text(USERS_FILE)
    command = [sys.executable, "-m", "pytest", "--junitxml=out.xml", *["-n2"] * bool(workers)]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    outcomes = {
        test.get("name"): next((child.get("type", child.tag) for child in test), "passed")
        for test in ElementTree.parse(tmp_path / "out.xml").iter("testcase")
    }
    assert outcomes == {
        "test_plain[dense.rotation-float32]": "failure",
        "test_plain[dense.no_mixing-float32]": "passed",
        "test_plain[encoder.padded_outputs-float32]": "pytest.xfail",
        "test_plain[dense.rotation-float16]": "failure",  # asked for by name
        "test_plain[dense.no_mixing-float16]": "failure",
        "test_plain[encoder.padded_outputs-float16]": "failure",
        "test_some[softmax.output-float32]": "passed",
        "test_some[softmax.gradients-float32]": "pytest.skip",
        "test_known[dense.rotation-float32]": "pytest.xfail",
        "test_known[dense.no_mixing-float32]": "passed",
        "test_known[encoder.padded_outputs-float32]": "failure",
        "test_empty[dense.output-float32]": "failure",
    }
    assert "[bias_on_vectors]" in run.stdout
    assert "StaleExpectedFailure: dense.no_mixing-float32 passes" in run.stdout


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
def test_a_program_is_started_for_each_test():
    program = Program(["node", Path(__file__).parents[2] / "docs/examples/backend.js"])
    test = suite(program, effort=0.02)
    for name in ("dense.output-float32", "dense.rotation-float32"):
        test(name)
        assert not program.is_open


@pytest.mark.parametrize(
    ("known", "cause"), [({"dense.outptu": "typo"}, "matches no"), ({"dense.*": ""}, "a reason")]
)
def test_an_expected_failure_needs_a_match_and_a_reason(known, cause):
    with pytest.raises(ValueError, match=cause):
        suite("numpy", expected_failures=known)
