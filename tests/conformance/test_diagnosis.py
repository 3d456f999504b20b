"""Findings name a known cause, locate an unknown one, and never guess."""

import numpy as np
import pytest

from refnn.conformance import CATALOGUE, check, replay
from refnn.conformance.deviations.tools import after, before, wrong_backward
from refnn.conformance.reference import Deviation, ReferenceBackend


def injected(*names):
    return ReferenceBackend([CATALOGUE[name] for name in names])


def unknown(edit, layer="encoder"):
    return ReferenceBackend([Deviation("unknown", "", edit, layer=layer)])


def finding_of(backend, only=("*.output", "*.gradients"), dtype="float32", effort=0.3):
    report = check(backend, dtype, only=only, effort=effort)
    assert not report.passed
    (finding,) = report.findings
    return finding


@pytest.mark.parametrize(
    "name",
    [
        *("eps_fixed_1e6", "one_pass_variance", "residual_after_norm", "no_max_subtraction"),
        *("mask_head_major", "padding_mask_inverted", "keys_past_64_dropped", "gradient_missing"),
        *("norm_variance_detached", "bias_on_pseudoscalars", "e3nn_normalization"),
        "bias_gradient_from_everywhere",  # a forward deviation has the same gradients
    ],
)
def test_a_known_deviation_is_named(name):
    layer = CATALOGUE[name].layer
    assert finding_of(injected(name), [f"{layer}.output", f"{layer}.gradients"]).diagnoses == [name]


def test_one_cause_is_one_finding_with_a_small_case_that_replays():
    report = check(injected("gelu_tanh"), effort=0.2)
    (finding,) = report.findings
    assert report.diagnoses == ["gelu_tanh"]
    assert finding.headline == "matches the reference with tanh-approximate GELU"
    assert len(finding.properties) > 2
    assert finding.example.case.x.size <= 8
    assert not replay(injected("gelu_tanh"), finding.example.source).passed
    assert replay(injected(), finding.example.source).passed


@pytest.mark.parametrize(
    "names",
    [
        ("eps_outside_root", "unbiased_variance"),
        ("gelu_tanh", "causal_lost_with_padding"),
        ("scale_omitted", "residual_gradient_dropped"),
    ],
)
def test_a_pair_is_named(names):
    assert set(finding_of(injected(*names), "encoder.[og]*").diagnoses) == set(names)


@pytest.mark.parametrize(
    "name",
    [
        "dropout_shared_across_heads",
        "dropout_shared_across_batch",
        "attention_dropout_in_inference",
    ],
)
def test_a_dropout_deviation_is_named(name):
    assert finding_of(injected(name), "encoder.dropout*", effort=0.5).diagnoses == [name]


def test_a_forward_fault_is_named_beside_a_backward_pass_that_ignores_it():
    backend = injected("gelu_sigmoid")
    backend.encoder_backward = injected().encoder_backward
    assert finding_of(backend, "encoder.[og]*").diagnoses == ["gelu_sigmoid"]


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda s: before(s, "scores", lambda q: 1.1 * q), "fault is in attention"),
        (lambda s: after(s, "activation", lambda h: 1.1 * h), "in the feed-forward block"),
        (lambda s: after(s, "norm2", lambda h: h + 0.01), "in a layer norm"),
        (
            lambda s: wrong_backward(s, "linear2", lambda dx, dw, db: (dx, 1.1 * dw, db)),
            "Only these are wrong: grads.linear2.weight.",
        ),
        (lambda s: after(s, "linear1", lambda h: h * (1 + 2**-13)), "within float16's rounding"),
    ],
)
def test_an_unknown_fault_is_located_and_not_named(edit, said):
    finding = finding_of(unknown(edit), "encoder.[og]*")
    assert finding.diagnoses == []
    assert said in " ".join(finding.notes)


def test_a_wrong_irrep_block_is_located():
    class Backend:
        def dense_forward(self, case):
            y = injected().dense_forward(case)
            y[..., 1:, 4:9, :] *= 2
            return y

    finding = finding_of(Backend(), effort=1)
    assert finding.diagnoses == []
    assert "Only these are wrong: 2-." in finding.notes


def test_a_known_deviation_on_one_path_only_is_described_and_not_named():
    def edit(setup):
        if setup.case.config.norm_first:
            CATALOGUE["scale_omitted"].edit(setup)

    finding = finding_of(unknown(edit), "encoder.[og]*", effort=1)
    notes = " ".join(finding.notes)
    assert finding.diagnoses == []
    assert "scores not scaled, but other cases do not" in notes
    assert "norm_first = True" in notes


def test_shrinking_finds_a_threshold():
    class Backend:
        def encoder_forward(self, case):
            return injected().encoder_forward(case) + np.float32(case.x.shape[1] > 44)

    finding = finding_of(Backend())
    assert finding.example.case.x.shape == (1, 45, 1)
    assert "length ≥ 45" in " ".join(finding.notes)


@pytest.mark.parametrize("name", ["gelu_tanh", "eps_fixed_1e6"])
def test_the_smallest_case_fails_clearly(name):
    example = finding_of(injected(name), "encoder.output").example
    assert example.ratios["y"].max() >= 10


def test_a_wrong_causal_mask_is_no_convention_for_queries_with_no_key():
    only = ["encoder.output", "encoder.keyless_queries"]
    assert finding_of(injected("causal_sees_next"), only, effort=1).level == "core"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_unknown_convention_for_queries_with_no_key_gets_no_name(dtype):
    class Backend:
        def encoder_forward(self, case):
            return injected().encoder_forward(case) + 9 * case.keyless()[..., None].astype(dtype)

    (finding,) = check(Backend(), dtype, only="encoder.keyless_queries").findings
    assert finding.diagnoses == []


def test_a_backend_that_breaks_down_is_not_called_unrepeatable():
    class Backend:
        calls = 0

        def dense_forward(self, case):
            self.calls += 1
            if self.calls > 12:
                raise MemoryError
            return injected().dense_forward(case) + np.float32(1)

    assert "broke down" in " ".join(finding_of(Backend(), "dense.output").notes)
