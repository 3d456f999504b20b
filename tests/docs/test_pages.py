"""Every Python block of the manual runs, every link leads somewhere, and its tables are current."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import refnn
from refnn.conformance import PROPERTIES
from refnn.layers.attention import Attention

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FRAMEWORKS = {"torch", "jax", "flax", "e3x", "e3nn", "mlx", "onnx", "onnxruntime", "transformers"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_its_python_runs(page, tmp_path):
    blocks = code_of(page)
    for block in blocks:  # a block that starts with a file's name is that file
        if name := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / name[1]).write_text(block, "utf-8")
    code = "\n".join(blocks)
    for framework in FRAMEWORKS & set(re.findall(r"(?:import|from|backends\.)\s*(\w+)", code)):
        pytest.importorskip(framework)
    (tmp_path / "page.py").write_text(code, "utf-8")
    run = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for test in tmp_path.glob("test_*.py"):
        command = [sys.executable, "-m", "pytest", test.name]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout


def test_the_examples_pass_mypy(tmp_path):
    pytest.importorskip("mypy")
    for page in filter(code_of, PAGES):
        (tmp_path / f"{page.stem.replace('-', '_')}.py").write_text(
            "\n".join(code_of(page)), "utf-8"
        )
    config = tmp_path / "mypy.ini"
    skipped = ",".join(f"{name}.*" for name in FRAMEWORKS)
    config.write_text(
        f"[mypy]\nignore_missing_imports = True\nfollow_imports = silent\nmypy_path = {ROOT}\n"
        f"[mypy-{skipped}]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    command = [sys.executable, "-m", "mypy", "--config-file", config, "."]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


@each_page
def test_its_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`|\$.*?\$", "", page.read_text("utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_table_of_properties_is_whole():
    text = (ROOT / "docs/properties.md").read_text("utf-8")
    for prop in PROPERTIES.values():
        assert f"`{prop.name.partition('.')[2]}`" in text
        assert prop.statement in text


@pytest.mark.parametrize("module", ["", "irreps", "initializers", "conformance"])
def test_the_api_reference_is_whole(module):
    text = (ROOT / "docs/api.md").read_text("utf-8")
    names = (getattr(refnn, module) if module else refnn).__all__
    assert [name for name in names if not re.search(rf"`(refnn\.)?{name}\b", text)] == []


def test_every_step_has_its_signature():
    text = (ROOT / "docs/steps.md").read_text("utf-8")
    layers = refnn.TransformerEncoderLayer(1), refnn.IrrepDense(1), refnn.IrrepTensor()
    layers += (refnn.Linear(1), refnn.LayerNorm(), refnn.Dropout(), Attention(softcap=1.0))
    assert [name for layer in layers for name in layer.steps if f"`{name}`" not in text] == []
