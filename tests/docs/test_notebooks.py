"""Every notebook runs in under a minute with no framework, and its solutions pass its checks."""

import re
import time
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

NOTEBOOKS = sorted((Path(__file__).parents[2] / "docs/notebooks").glob("*.ipynb"))
assert NOTEBOOKS
SOLUTION = re.compile(r"<summary>Solution</summary>\s*```python\n(.*?)```", re.DOTALL)
NO_FRAMEWORK = """
import sys
assert not {"torch", "jax", "e3x", "mlx", "huggingface_hub"} & sys.modules.keys()
"""
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@each_notebook
def test_it_runs_and_its_solutions_are_correct(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    cells, solved = [], []
    for cell in notebook.cells:
        if solution := SOLUTION.search(cell.source):
            # The cell above is a stub, two blank lines, and the check.
            check = cells[-1].source.rpartition("\n\n\n")[2]
            cell = nbformat.v4.new_code_cell(solution[1] + check)
            solved.append(cell)
        cells.append(cell)
    notebook.cells = [*cells, nbformat.v4.new_code_cell(NO_FRAMEWORK)]
    start = time.monotonic()
    nbclient.NotebookClient(notebook, timeout=60).execute(cwd=tmp_path)
    assert time.monotonic() - start < 60
    for cell in solved:
        assert "".join(output.text for output in cell.outputs) == "Correct.\n", cell.source


@each_notebook
def test_it_is_stored_executed_and_small(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    assert path.stat().st_size < 400_000
