"""The import direction of docs/architecture.md."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "refnn"
BASE = {"kernels", "execution", "irreps", "core"}
MAY_IMPORT = {
    **dict.fromkeys(("irreps", "core", "supervision"), frozenset()),
    "kernels": {"irreps"},
    "execution": {"kernels"},
    "layers": BASE,
    **dict.fromkeys(("training", "plot"), BASE | {"layers"}),
    "weights": BASE | {"layers", "training"},
    "conformance": BASE | {"layers", "weights", "supervision"},
    "backends": BASE | {"layers", "weights", "conformance"},
}
FRAMEWORKS = {"torch", "jax", "flax", "e3x", "e3nn", "mlx", "onnx", "onnxruntime"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_every_part_has_a_rule():
    parts = {
        path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")
    }
    assert parts - MAY_IMPORT.keys() == {"__init__", "__main__", "cli", "commands"}


@pytest.mark.parametrize("part", sorted(MAY_IMPORT))
def test_a_part_imports_only_what_lies_below_it(part):
    paths = [*PACKAGE.glob(f"{part}/**/*.py"), *PACKAGE.glob(f"{part}.py")]
    assert paths
    for path in (path for path in paths if "starters" not in path.parts):  # a user's files
        for first, *rest in imports(path):
            assert first not in FRAMEWORKS or part == "backends", path
            if first == "refnn" and rest[:2] != ["execution", "tracing"]:
                assert rest[:1] and rest[0] in {part, *MAY_IMPORT[part]}, (path, rest)
