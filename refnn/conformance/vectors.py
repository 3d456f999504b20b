"""Write golden vectors: cases with their expected results and tolerances, for any language."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from refnn.conformance.build import build
from refnn.conformance.case import Case
from refnn.conformance.case_file import VERSION, require_replaceable, spread_out, write_case
from refnn.conformance.formats import format_of
from refnn.conformance.intermediates import StepExpectation
from refnn.conformance.judge import Expectation, describe
from refnn.conformance.limits import Limits
from refnn.conformance.plan import plan
from refnn.conformance.runner import Progress, check_seed_and_effort
from refnn.core.arrays import Arrays
from refnn.core.files import FilePath, write_atomically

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
    if (folder / MANIFEST).exists():
        try:
            read_manifest(folder)
        except ValueError:
            raise FileExistsError(
                f"{folder / MANIFEST} is not refnn's; choose another folder"
            ) from None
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


def _expected(case: Case, steps: bool) -> Arrays:
    arrays = {}

    def add(label: str, expectation: Expectation, name: str, counted: Any = True) -> None:
        exact, tolerance = expectation.exact[name], expectation.bounds()[name].tolerance
        arrays[f"expected.{label}"] = exact
        arrays[f"tolerance.{label}"] = spread_out(tolerance, exact.shape, counted)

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
    manifest = read_json(path)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} is not a manifest that `refnn vectors` wrote")
    if manifest.get("version") != VERSION:
        raise ValueError(
            f"{path} has version {manifest.get('version')}; this refnn reads {VERSION}"
        )
    cases = manifest.get("cases")
    if not isinstance(cases, list) or not all(
        isinstance(n, str) and Path(n).name == n for n in cases
    ):
        raise ValueError(f"{path} has no valid cases; expected a list of file names")
    return manifest


def read_json(path: Path, most_bytes: int = 2**24) -> Any:
    if (size := path.stat().st_size) > most_bytes:
        raise ValueError(f"{path} has {size:,} bytes; expected at most {most_bytes:,}")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
