"""Every known deviation, and every port with a fault, fails a default run."""

import functools

import numpy as np
import pytest

from refnn.backends.numpy import Numpy
from refnn.conformance import CATALOGUE, check
from refnn.conformance.judging.judge import Expectation
from tests.conformance.mutations import FAULTS, Fault, is_caught
from tests.conformance.samples import planned
from tests.ports.correct import Plain

# These two are right in float32.
ONLY_IN = {"float32_table": "float64", "narrow_weight_gradient": "bfloat16"}
CASES = [
    pytest.param(group, name, ONLY_IN.get(name, dtype), id=f"{name}-{group}-{dtype}")
    for group, faults in FAULTS.items()
    for dtype in (("float32", "bfloat16") if group == "layers" else ("float32",))
    for name in faults
    # Within the rounding of a correct 1 + erf in bfloat16.
    if dtype == "float32" or name not in ("tanh_gelu", "gelu_grad_from_tanh")
]


@pytest.mark.parametrize(("group", "name", "dtype"), CASES)
def test_a_fault_is_caught(group, name, dtype):
    assert is_caught(FAULTS[group][name], dtype, seed=0)


@pytest.mark.parametrize("name", [n for n, d in CATALOGUE.items() if d.group == "dense"])
def test_a_deviation_agrees_with_itself_in_float32(name):
    """Or diagnosis would refute the right name. Dense has the long sums that show it."""
    deviations = [CATALOGUE[name]]
    for case in (recipe.build() for recipe in planned("dense", seed=1, effort=0.3)):
        results = Numpy(name).results(case, gradients=True)
        assert Expectation(case, True, deviations).judge(results).passed


class SlidingWindow(Plain):
    def causal_mask(self, length):
        return super().causal_mask(length) | np.tri(length, k=-256, dtype=bool)


class DropoutRepeatsEachTile(Plain):
    def keep(self, site, shape):
        keep = super().keep(site, shape)
        return keep[..., np.arange(shape[-1]) % 32] if site == "weights" else keep


@pytest.mark.parametrize(
    ("make", "shows_in"), [(SlidingWindow, "output"), (DropoutRepeatsEachTile, "weights")]
)
def test_a_fault_of_long_sequences_is_caught(make, shows_in):
    assert is_caught(Fault(make, ("encoder",), shows_in), "float32", seed=0)


def test_the_search_for_a_failure_can_come_up_empty():
    fault = FAULTS["catalogue"]["gelu_tanh"]._replace(make=Numpy)
    assert not is_caught(fault, "float32", seed=0, effort=0.05)


@pytest.mark.parametrize("name", [n for n, d in CATALOGUE.items() if d.shows_in == "edge"])
def test_an_edge_convention_is_named_and_fails_only_under_strict(name):
    only = ["encoder.output", "encoder.keyless*", "*_padding", "*padded*", "*large*"]
    only = ["linear.output", "linear.subnormals"] if name == "subnormals_flushed" else only
    run = functools.partial(check, Numpy(name), "float16", only=only)
    lenient, strict = run(effort=0.1), run(effort=0.1, strict=True)
    assert (lenient.passed, lenient.diagnoses) == (True, [])
    assert name in [found for finding in lenient.findings for found in finding.diagnoses]
    assert not strict.passed
    assert name in strict.diagnoses
