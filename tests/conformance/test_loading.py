"""Backends load from names, files and modules, and mistakes say what to change."""

import sys

import pytest

from refnn.conformance.calling.loading import BUILT_IN, load_backend

PORT = """
from __future__ import annotations
import dataclasses

@dataclasses.dataclass
class Port:
    device: str = "cpu"
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path


def test_a_file_loads_afresh_and_leaves_nothing(folder):
    path = folder / "mon port: é.py"
    for value in (1, 2):
        path.write_text(f"value = {value}")
        assert load_backend(path.name).value == value
    assert list(folder.iterdir()) == [path]


def test_a_file_imports_its_neighbours(folder):
    (folder / "src").mkdir()
    (folder / "src/neighbour_of_port.py").write_text("value = 3")
    (folder / "src/port.py").write_text("from neighbour_of_port import value")
    assert load_backend(folder / "src/port.py").value == 3


@pytest.mark.parametrize("source", ["port_of_mine.py:Port", "port_of_mine:Port"])
def test_a_class_is_made_with_the_options(folder, source):
    (folder / "port_of_mine.py").write_text(PORT)
    assert load_backend(source, device="cuda").device == "cuda"


def test_a_file_does_not_shadow_a_built_in_name(folder):
    (folder / "numpy").touch()
    assert type(load_backend("numpy")).__name__ == "Numpy"


@pytest.mark.parametrize(
    ("source", "text", "cause"),
    [
        ("tourch", None, "Did you mean torch"),
        ("", None, "there is no backend ''"),
        ("node port.js", None, "there is no backend"),
        ("port.py", None, "port.py does not exist"),
        ("port.js", "", "use --program"),
        ("port.py:Other", "", "no attribute 'Other'"),
        ("port.py", "def f(:", "SyntaxError.*line 1"),
        ("port.py", "import sys; sys.exit(3)", "SystemExit"),
        ("port.py", "import absent_library", "absent_library"),
        ("port.py:A", "class A:\n def __init__(self, n): ...", "could not be made"),
    ],
)
def test_a_mistake_is_named(folder, source, text, cause):
    if text is not None:
        (folder / source.partition(":")[0]).write_text(text)
    with pytest.raises(ValueError, match=cause):
        load_backend(source)


def test_an_option_that_a_backend_lacks_is_refused():
    with pytest.raises(ValueError, match="numpy takes no device"):
        load_backend("numpy", device="cuda")


def test_a_missing_framework_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, BUILT_IN["torch"][0].partition(":")[0], raising=False)
    with pytest.raises(ValueError, match=r'needs torch.*pip install ".\[torch\]"'):
        load_backend("torch")
