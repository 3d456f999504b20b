"""Golden vectors are reproducible and self-contained, and results made from them are judged."""

import contextlib
import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from refnn.conformance import CATALOGUE, TARGETS, judge_results, read_case, write_vectors
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.files.vectors import read_limits
from refnn.conformance.judging.reference import Reference
from tests.conformance.samples import JSON_VALUES, LIMIT_KEYS, SMALL_LIMITS, limits_of

OPTIONS = {"effort": 0.01, "limits": SMALL_LIMITS}


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    write_vectors(folder := tmp_path_factory.mktemp("vectors") / "vecteurs d'été", **OPTIONS)
    return folder


def computed(path, deviation=None, steps=True, gradients=True):
    """What a float32 port would write."""
    case = read_case(path)[0]
    port = Reference(case, [CATALOGUE[deviation]] if deviation else [], dtype=np.float32)
    arrays = port.results(gradients=False)
    if gradients:
        arrays |= port.results(gradients=True)
    if steps and case.layer == "encoder":
        arrays |= port.results(extras=case.target.intermediates(case))
    return {name: np.ascontiguousarray(array) for name, array in arrays.items()}


def write_results(vectors, folder, *arguments, **options):
    for path in vectors.glob("*.safetensors"):
        save_file(computed(path, *arguments, **options), folder / path.name)
    return folder


def outside_tolerance(path, results):
    """The documented rule, with nothing but a safetensors reader."""
    stored = load_file(path)
    assert {f"expected.{name}" for name in results} == {n for n in stored if "expected." in n}
    wrong = set()
    for name, got in results.items():
        expected, tolerance = stored[f"expected.{name}"], stored[f"tolerance.{name}"]
        assert got.shape == expected.shape == tolerance.shape
        assert expected.dtype == tolerance.dtype == np.float64
        at = tolerance != np.inf
        if not (np.abs(got[at] - expected[at]) <= tolerance[at]).all():
            wrong.add(name)
    return wrong


def test_the_stored_tolerances_pass_a_right_port_and_fail_a_wrong_one(vectors):
    wrong = set()
    for path in vectors.glob("*.safetensors"):
        assert not outside_tolerance(path, computed(path)), path
        wrong |= outside_tolerance(path, computed(path, "scale_omitted"))
    assert {"y", "dx", "steps.scores"} <= wrong
    assert "steps.in_proj" not in wrong


def test_the_same_seed_gives_the_same_bytes(vectors, tmp_path):
    for path in write_vectors(tmp_path / "again", layer="dense", **OPTIONS):
        assert path.read_bytes() == (vectors / path.name).read_bytes()
    other = write_vectors(tmp_path / "other", seed=1, layer="dense", **OPTIONS)[0]
    first = vectors / "dense-float32-0-0000.safetensors"
    assert not np.array_equal(read_case(other)[0].x, read_case(first)[0].x)


def test_the_manifest_lists_the_cases_which_keep_to_the_limits(vectors):
    names = json.loads((vectors / "manifest.json").read_text())["cases"]
    assert sorted(names) == sorted(path.name for path in vectors.glob("*.safetensors"))
    for case in (read_case(vectors / name)[0] for name in names):
        assert limits_of(case.layer, SMALL_LIMITS).admits(case)


def test_right_results_pass_and_a_missing_or_broken_one_fails(vectors, tmp_path):
    report = judge_results(vectors, write_results(vectors, tmp_path))
    assert [result.status for result in report.results] == ["passed"] * 4
    (tmp_path / "dense-float32-0-0001.safetensors").unlink()
    (tmp_path / "encoder-float32-0-0002.safetensors").write_bytes(b"")
    report = judge_results(vectors, tmp_path)
    assert report.verdict == "failed"
    broken, missing = report.findings
    assert "0002.safetensors is empty" in broken.example.detail
    assert missing.headline == "a result is missing"


def test_no_results_are_no_pass(vectors, tmp_path):
    assert judge_results(vectors, tmp_path).verdict == "failed"


@pytest.mark.parametrize("steps", [False, True])
def test_a_fault_is_diagnosed_and_intermediates_name_its_step(vectors, tmp_path, steps):
    write_results(vectors, tmp_path, "scale_omitted", steps, gradients=False)
    report = judge_results(vectors, tmp_path)
    assert report.diagnoses == ["scale_omitted"]
    assert [r.status for r in report.results] == ["failed", "not checked", "passed", "not checked"]
    notes = [note[:35] for note in report.findings[0].notes if "diverge" in note]
    assert notes == ["The first step to diverge is scores"] * steps


def test_a_misnamed_step_is_pointed_out(vectors, tmp_path):
    for path in vectors.glob("*.safetensors"):
        y = computed(path, steps=False, gradients=False)["y"]
        save_file({"y": y + (path.name[0] == "e"), "steps.qkv": y}, tmp_path / path.name)
    assert "no such step: qkv." in " ".join(judge_results(vectors, tmp_path).findings[0].notes)


@pytest.mark.parametrize("name", ["manifest.json", "dense-float32-0-0000.safetensors"])
def test_an_unrelated_file_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(FileExistsError, match=name):
        write_vectors(tmp_path, layer="dense", **OPTIONS)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_a_folder_holds_one_set(tmp_path):
    for _ in range(2):
        write_vectors(tmp_path, layer="dense", **OPTIONS)
    with pytest.raises(FileExistsError, match="another set"):
        write_vectors(tmp_path, "float16", layer="dense", **OPTIONS)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [({"version": 2}, "version 2"), ({"cases": ["../a"]}, "file names"), ({"format": 1}, "not a")],
)
def test_a_foreign_manifest_is_refused(vectors, tmp_path, edit, cause):
    path = shutil.copy(vectors / "manifest.json", tmp_path / "manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(ValueError, match=f"manifest.json .*{cause}"):
        judge_results(tmp_path, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_limits_are_read_as_editors_save_them(tmp_path, encoding):
    (path := tmp_path / "limits.json").write_bytes('{\r\n"nhead": [2]\r\n}'.encode(encoding))
    assert read_limits(path) == {"nhead": [2]}


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(LIMIT_KEYS), JSON_VALUES, max_size=2) | JSON_VALUES)
def test_any_limits_are_usable_or_refused(declared):
    for target in TARGETS:
        limits = None
        with contextlib.suppress(ValueError):
            limits = limits_of(target, declared)
        if limits:
            again = limits_of(target, json.loads(json.dumps(limits.summary())))
            assert again.summary() == limits.summary()
            assert limits.fit(Recipe(limits.target, "float32")).target is limits.target


def test_two_runs_cannot_write_to_one_folder(tmp_path):
    def intruding(*_):
        with pytest.raises(FileExistsError, match="another run"):
            write_vectors(tmp_path, seed=1, layer="softmax", effort=0.01)

    assert write_vectors(tmp_path, layer="softmax", effort=0.01, progress=intruding)
