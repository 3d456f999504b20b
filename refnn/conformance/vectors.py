"""Write golden vectors: cases with their expected results and tolerances, for any language."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from refnn.conformance.build import build
from refnn.conformance.case import Case
from refnn.conformance.case_file import VERSION, require_replaceable, write_case
from refnn.conformance.formats import format_of
from refnn.conformance.intermediates import StepExpectation
from refnn.conformance.judge import Expectation, describe
from refnn.conformance.limits import Limits
from refnn.conformance.plan import plan
from refnn.conformance.runner import Progress, check_seed_and_effort
from refnn.core.arrays import Arrays
from refnn.weights.files import FilePath, write_atomically

MANIFEST, FORMAT = "manifest.json", "refnn-vectors"
EFFORT = 0.3  # a stored tolerance takes every noisy run
LARGEST_WITH_STEPS = 20_000  # `Recipe.size`; intermediates would be most of the set's bytes


def write_vectors(
    folder: FilePath,
    dtype: Any = "float32",
    seed: int = 0,
    *,
    effort: float = EFFORT,
    layer: str | None = None,
    limits: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> list[Path]:
    """Write a seeded set of case files for `layer`, or for both layers, and a manifest of them."""
    folder, dtype, inside = Path(folder), format_of(dtype).name, Limits(limits)
    check_seed_and_effort(seed, effort)
    if layer not in (None, "encoder", "dense"):
        raise ValueError(f"layer is {layer!r}; expected 'encoder', 'dense' or None for both")
    if not inside.allows("dtype", dtype):
        raise ValueError(f"dtype is {dtype}, which the limits exclude")
    recipes = {
        folder / f"{name}-{dtype}-{seed}-{number:04}.safetensors": recipe
        for name in ([layer] if layer else ["encoder", "dense"])
        for number, recipe in enumerate(plan(name, dtype, inside, int(seed), effort))
    }
    for path in recipes:
        require_replaceable(path)
    _require_no_other_set(folder, {path.name for path in recipes})
    folder.mkdir(parents=True, exist_ok=True)
    for done, (path, recipe) in enumerate(recipes.items(), 1):
        case = build(recipe)
        steps = case.layer == "encoder" and recipe.size <= LARGEST_WITH_STEPS
        write_case(path, case, _expected(case, steps), {"recipe": str(recipe)})
        if progress:
            progress("writing vectors", done, len(recipes))
    manifest = {"format": FORMAT, "version": VERSION, "dtype": dtype, "seed": int(seed)}
    manifest |= {"limits": inside.summary(), "cases": [path.name for path in recipes]}
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1).encode())
    return list(recipes)


def _require_no_other_set(folder: Path, names: set[str]) -> None:
    """A second set would leave the first one's files behind, with no manifest to list them."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; expected a folder")
    if not (folder / MANIFEST).exists():
        return
    try:
        listed = read_manifest(folder)["cases"]
    except ValueError as error:
        raise FileExistsError(f"{error}; choose another folder") from None
    if not names.issuperset(listed):
        raise FileExistsError(f"{folder} holds another set of vectors; choose another folder")


def _expected(case: Case, steps: bool) -> Arrays:
    arrays = {}

    def add(label: str, expectation: Expectation, name: str, counted: Any = True) -> None:
        exact, tolerance = expectation.exact[name], expectation.bounds()[name].tolerance
        arrays[f"expected.{label}"] = exact
        tolerance = np.where(np.isfinite(tolerance) & counted, tolerance, np.inf)
        arrays[f"tolerance.{label}"] = np.broadcast_to(tolerance, exact.shape)

    add("y", Expectation(case), "y", case.core_rows()[..., None])
    gradients = Expectation(case, gradients=True)
    for name in gradients.exact:
        add(describe(name), gradients, name)
    if steps:
        intermediates = StepExpectation(case)
        for name in intermediates.exact:
            add(f"steps.{name}", intermediates, name, intermediates.counted(name))
    return arrays


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise ValueError(
            f"{folder} has no {MANIFEST}; expected a folder that `refnn vectors` wrote"
        )
    manifest = _read_json(path)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} is not a manifest that `refnn vectors` wrote")
    if manifest.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {manifest.get('version')}; this refnn reads {VERSION}"
        )
    cases = manifest.get("cases")
    if not isinstance(cases, list) or not all(
        isinstance(n, str) and Path(n).name == n for n in cases
    ):
        raise ValueError(f"{path} has no valid cases; expected a list of file names")
    return manifest


def read_limits(path: Path) -> Any:
    limits = _read_json(path)
    try:
        Limits(limits)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return limits


def _read_json(path: Path, most_bytes: int = 2**24) -> Any:
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise ValueError(f"{path} is too large; expected at most {most_bytes:,} bytes")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
