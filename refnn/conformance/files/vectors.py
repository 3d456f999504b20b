"""Write golden vectors: cases with their expected results and tolerances, for any language."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refnn.conformance.cases.case import Case
from refnn.conformance.cases.formats import checked_products, format_of
from refnn.conformance.cases.limits import Limits, check_limits
from refnn.conformance.cases.plan import plan
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.files.case_file import VERSION, require_replaceable, write_case
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.verdict import counted_in
from refnn.conformance.reporting.coverage import untried
from refnn.conformance.runner import Progress, check_numbers
from refnn.conformance.targets import DEFAULT_VECTORS, TARGETS
from refnn.core.arrays import Arrays
from refnn.weights.files import FilePath, write_atomically

MANIFEST, FORMAT = "manifest.json", "refnn-vectors"
EFFORT = 0.3  # a stored tolerance takes every noisy run
CLAIM = ".writing"  # exists while a set is being written
LARGEST = 2**22  # `Recipe.size`, unless the limits allow nothing smaller
LARGEST_WITH_STEPS = 20_000  # `Recipe.size`; intermediates would be most of the set's bytes


def write_vectors(
    folder: FilePath,
    dtype: Any = "float32",
    seed: int = 0,
    *,
    effort: float = EFFORT,
    layer: str | Sequence[str] | None = None,
    limits: Mapping[str, Any] | None = None,
    products: str | None = None,
    progress: Progress | None = None,
) -> list[Path]:
    """Write a seeded set of case files and a manifest.

    `layer` names targets: by default, both layers.
    """
    folder, format, given = Path(folder), format_of(dtype), check_limits(limits, TARGETS)
    check_numbers(seed, effort)
    recipes: dict[Path, Recipe] = {}
    summary: dict[str, Any] = {}
    notes: list[str] = []
    for name in [layer] if isinstance(layer, str) else layer or DEFAULT_VECTORS:
        if name not in TARGETS:
            raise ValueError(f"layer is {name!r}; expected one of {', '.join(TARGETS)}")
        if not (inside := Limits(TARGETS[name], given)).allows("dtype", format.name):
            raise ValueError(f"dtype is {format.name}, which the limits exclude")
        planned = plan(
            inside,
            format.name,
            int(seed),
            effort,
            format.is_half or bool(checked_products(products)),
        ).recipes
        kept = [r for r in planned if r.size <= max(LARGEST, 2 * planned[0].size)]
        recipes |= {
            folder / f"{name}-{format.name}-{seed}-{n:04}.safetensors": r
            for n, r in enumerate(kept)
        }
        summary, notes = summary | inside.summary(), notes + untried(inside, kept)
    manifest = {"format": FORMAT, "version": VERSION, "dtype": format.name, "seed": int(seed)}
    manifest |= {
        "limits": summary,
        "products": products,
        "notes": notes,
        "cases": [path.name for path in recipes],
    }
    with _claimed(folder):
        for path in recipes:
            require_replaceable(path)
        _require_no_other_set(folder, {path.name for path in recipes})
        (folder / MANIFEST).unlink(missing_ok=True)  # a run that stops halfway leaves no set
        for done, (path, recipe) in enumerate(recipes.items(), 1):
            case = recipe.build().but(products=products)
            write_case(
                path,
                case,
                _expected(case, recipe.size <= LARGEST_WITH_STEPS),
                {"recipe": str(recipe)},
            )
            if progress:
                progress("writing vectors", done, len(recipes))
        write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1).encode())
    return list(recipes)


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; expected a folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / CLAIM).touch(exist_ok=False)
    except FileExistsError:
        raise FileExistsError(
            f"another run is writing vectors to {folder}; if none is, delete {folder / CLAIM}"
        ) from None
    try:
        yield
    finally:
        (folder / CLAIM).unlink()


def _require_no_other_set(folder: Path, names: set[str]) -> None:
    """A second set would leave the first one's files behind, with no manifest to list them."""
    if not (folder / MANIFEST).exists():
        return
    try:
        listed = read_manifest(folder)["cases"]
    except ValueError as error:
        raise FileExistsError(f"{error}; choose another folder") from None
    if not names.issuperset(listed):
        raise FileExistsError(f"{folder} holds another set of vectors; choose another folder")


def _expected(case: Case, with_steps: bool) -> Arrays:
    target, arrays = case.target, {}
    expectations = [Expectation(case, extras=target.extras), Expectation(case, gradients=True)]
    if with_steps and (steps := target.intermediates(case)):
        expectations.append(Expectation(case, extras=steps))
    for expectation in expectations:
        for name, exact in expectation.exact.items():
            tolerance, counted = (
                expectation.bounds()[name].tolerance,
                counted_in(exact.shape, expectation.rows),
            )
            if name.startswith("steps."):
                counted = target.counted(case, name.removeprefix("steps."))
            arrays[f"expected.{name}"] = exact
            arrays[f"tolerance.{name}"] = np.broadcast_to(
                np.where(np.isfinite(tolerance) & counted, tolerance, np.inf), exact.shape
            )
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
        check_limits(limits, TARGETS)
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
