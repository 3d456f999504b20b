"""A case replays from its text or its file, under the property that it failed."""

import pytest

from refnn.backends.numpy import Numpy
from refnn.conformance import check, replay, write_case
from tests.conformance.samples import ENCODER, dense_case, encoder_case


@pytest.mark.parametrize(
    ("deviation", "name"),
    [
        ("causal_sees_next", "encoder.causality"),
        ("kernel_gradient_averaged", "dense.gradients"),
        ("keyless_query_nan", "encoder.keyless_queries"),
        ("no_dropout_after_activation", "encoder.dropout_after_activation"),
        ("bias_on_vectors", "dense.rotation"),
    ],
)
def test_a_finding_replays_from_its_text_and_its_file(tmp_path, deviation, name):
    example = check(Numpy(deviation), effort=0.02, only=name).findings[0].example
    write_case(tmp_path / "case", example.case, notes={"property": name})
    for source in (example.source, tmp_path / "case"):
        (finding,) = replay(Numpy(deviation), source).findings
        assert finding.properties == [name]
        assert "dropout" in name or finding.example.detail == example.detail  # fresh samples
        assert replay("numpy", source).verdict != "failed"


@pytest.mark.parametrize(("changes", "count"), [({}, 2), ({"dy": None}, 1)])
def test_a_file_with_no_property_has_its_results_judged(tmp_path, changes, count):
    write_case(tmp_path / "case", dense_case().but(**changes))
    report = replay("numpy", tmp_path / "case")
    assert report.passed
    assert [result.name for result in report.results] == ["dense.output", "dense.gradients"][:count]


def test_a_case_outside_the_limits_is_no_pass():
    backend = Numpy()
    backend.limits = {"nhead": 4}
    assert replay(backend, f"encoder.output,{ENCODER}").verdict == "not checked"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("nowhere.safetensors", "there is no file"),
        ("encoder.output,heads=2", "heads=2"),
        ("encoder.output,length=-1", "length=-1"),
        ("encoder.output,length=1000000", "the limit is"),
        ("encoder.causality", "lacks the sizes"),
    ],
)
def test_a_bad_case_is_refused(source, cause):
    with pytest.raises(ValueError, match=cause):
        replay("numpy", source)


@pytest.mark.parametrize(("name", "cause"), [("other", "unknown"), ("dense.output", "lacks")])
def test_a_file_with_an_unfit_property_is_refused(tmp_path, name, cause):
    write_case(tmp_path / "case", encoder_case(), notes={"property": name})
    with pytest.raises(ValueError, match=cause):
        replay("numpy", tmp_path / "case")
