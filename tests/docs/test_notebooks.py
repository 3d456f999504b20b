"""Every notebook runs with no framework, and its solutions pass its checks."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

DOCS = Path(__file__).parents[2] / "docs"
NOTEBOOKS = sorted(DOCS.glob("notebooks/*.ipynb"))
assert NOTEBOOKS
NO_FRAMEWORK = """
import sys
assert not {"torch", "jax", "e3x", "mlx", "huggingface_hub"} & sys.modules.keys()
"""
# For each notebook, a student's slip in its last exercise, and what refnn then says.
SLIPS = {
    "1": (" + x / 2 * (1 - t * t) * du", "", "[gate_treated_as_constant]"),
    "2": ("mixed * shrink", "mixed", "[only_denominator_rescaled]"),
    "3": (").sum(2)", ").mean(2)", "[group_gradient_averaged]"),
    "4": ("dy[..., 0, 0, :]", "dy", "[bias_gradient_from_everywhere]"),
    "5": ("-dy[:, None]", "dy[:, None]", "multiplied by -1, and that in dq alone"),
    "6": ("np.tri(length, dtype=bool)", "np.tri(length, dtype=bool).T", "[causal_reversed]"),
    "7": ("p1 ^ p2", "p1 | p2", "[odd_times_odd_is_odd]"),
    "8": ("= 2 * (cosine", "= (cosine", "multiplied by 0.5"),
}
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def is_exercise(cell):
    return "exercise" in cell.metadata.get("tags", ())


def solved(path, exercises):
    """Each exercise, with the solution in place of its stub."""
    text = (DOCS / "solutions" / f"{path.stem}.py").read_text("utf-8")
    solutions = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
    for cell, solution in zip(exercises, solutions, strict=True):
        stub = re.search(rf"def {solution.name}\(.*\):\n    return None", cell.source)[0]
        yield cell.source.replace(stub, ast.get_source_segment(text, solution))


def printed(cell):
    return "".join(output.text for output in cell.outputs)


@each_notebook
def test_it_runs_and_its_exercises_tell_right_from_wrong(path, tmp_path):
    notebook, new_cell = nbformat.read(path, as_version=4), nbformat.v4.new_code_cell
    stubs = list(filter(is_exercise, notebook.cells))
    answers = list(map(new_cell, solved(path, stubs)))
    right, wrong, diagnosis = SLIPS[path.stem[0]]
    slip = new_cell(answers[-1].source.replace(right, wrong))
    notebook.cells += [*answers, slip, new_cell(NO_FRAMEWORK)]
    nbclient.NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)
    assert set(map(printed, stubs)) == {"Not attempted yet.\n"}
    assert set(map(printed, answers)) == {"Correct.\n"}
    assert diagnosis in " ".join(printed(slip).split())


@each_notebook
def test_it_is_stored_executed_and_small(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    assert path.stat().st_size < 400_000


def test_the_character_model_learns_its_sums():
    run = subprocess.check_output([sys.executable, DOCS / "examples/characters.py"], text=True)
    right, count = map(int, re.search(r"(\d+) of (\d+) sampled sums are right", run).groups())
    assert right >= 0.8 * count > 20
