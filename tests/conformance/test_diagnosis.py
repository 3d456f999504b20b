"""Findings name a known cause, locate an unknown one, and never guess."""

import autograd.numpy as np
import pytest

from refnn.backends.numpy import Numpy
from refnn.conformance import CATALOGUE, check, replay
from refnn.conformance.targets.shared.deviation import Deviation, after, before, wrong_backward


def injected(*deviations):
    backend = Numpy()
    backend.limits = {}
    backend.deviations = [CATALOGUE.get(d, d) for d in deviations]
    return backend


def unknown(edit):
    return injected(Deviation("unknown", "", edit))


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
    layer = "dense" if CATALOGUE[name].group == "dense" else "encoder"
    assert finding_of(injected(name), [f"{layer}.output", f"{layer}.gradients"]).diagnoses == [name]


def test_one_cause_is_one_finding_with_a_small_case_that_replays():
    report = check(injected("gelu_tanh"), effort=0.1, only="encoder.*")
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
    assert finding_of(injected(name), "encoder.dropout_[aob]*", effort=0.3).diagnoses == [name]


def test_a_forward_fault_is_named_beside_a_backward_pass_that_ignores_it():
    backend = injected("gelu_sigmoid")
    backend.encoder_backward = injected().encoder_backward
    assert finding_of(backend, "encoder.[og]*").diagnoses == ["gelu_sigmoid"]


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda s: before(s, "scores", lambda q: q + np.sin(q) / 9), "fault is in attention"),
        (lambda s: after(s, "activation", lambda h: h + h * h / 9), "in the feed-forward block"),
        (lambda s: after(s, "norm2", lambda h: h + h * h / 99), "in a layer norm"),
        (
            lambda s: wrong_backward(s, "linear2", lambda dx, dw, db: (dx, dw + dw * dw / 9, db)),
            "Only these are wrong: grads.linear2.weight.",
        ),
        (
            lambda s: after(s, "linear1", lambda h: h + np.sin(h) * 2**-13),
            "within float16's rounding",
        ),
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
            y[..., 1:, 4:9, :] **= 2
            return y

    finding = finding_of(Backend(), "dense.output", effort=1)
    assert finding.diagnoses == []
    assert "Only these are wrong: 2-." in finding.notes


def test_a_known_deviation_on_one_path_is_named_with_its_condition():
    def edit(setup):
        if setup.case.config.norm_first:
            CATALOGUE["scale_omitted"].apply(setup)

    finding = finding_of(unknown(edit), "encoder.output")
    assert finding.diagnoses == ["scale_omitted"]
    assert finding.headline.endswith("scores not scaled, where norm_first is True")


@pytest.mark.parametrize(
    ("target", "deviation", "said"),
    [
        ("attention", CATALOGUE["tiles_not_rescaled"].with_number(64), "tiles of 64"),
        (
            "attention",
            CATALOGUE["step_clamped"].at(("scores",)).with_number(7.5),
            "scores clamped to ±7.5",
        ),
        (
            "attention",
            CATALOGUE["past_index_read"].at(("v", "keys")).with_number(64),
            "v from keys 64 on",
        ),
        (
            "encoder",
            CATALOGUE["step_scaled"].at(("linear2",)).with_number(0.93),
            "linear2 multiplied by 0.93",
        ),
        ("encoder", CATALOGUE["unbiased_variance"].at(("norm2",)), "in norm2 only"),
        ("layer_norm", CATALOGUE["eps_fixed"].with_number(3e-4), "0.0003 used"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_familys_site_and_number_are_found(target, deviation, said):
    assert said in finding_of(injected(deviation), f"{target}.output").headline


def test_shrinking_finds_a_threshold():
    class Backend:
        def encoder_forward(self, case):
            return injected().encoder_forward(case) + np.float32(case.x.shape[1] > 44)

    finding = finding_of(Backend(), "encoder.output")
    assert finding.example.case.x.shape == (1, 45, 1)
    assert "these changes: length=44." in " ".join(finding.notes)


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
            return injected().encoder_forward(case) + 9 * case.target.keyless(case)[
                ..., None
            ].astype(dtype)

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

    assert "repeatable" not in finding_of(Backend(), "dense.output").headline
