"""Judge a folder of results that were computed elsewhere from golden vectors."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from refnn.conformance.calling.observation import Observation, Violation
from refnn.conformance.calling.results import observed
from refnn.conformance.calling.subject import Subject
from refnn.conformance.cases.case import Case, gradient_name
from refnn.conformance.cases.formats import checked_products
from refnn.conformance.cases.limits import Limits
from refnn.conformance.explaining.findings import findings
from refnn.conformance.explaining.screen import Candidate
from refnn.conformance.files.case_file import MOST_BYTES, read_case
from refnn.conformance.files.vectors import read_manifest
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.verdict import compare
from refnn.conformance.reporting.coverage import covered
from refnn.conformance.reporting.report import PropertyResult, Report
from refnn.conformance.runner import Progress
from refnn.conformance.targets import WIDEST, Target
from refnn.conformance.targets.shared.property import Property
from refnn.conformance.trial import WRONG_VALUES, Trial, run_trial
from refnn.core.arrays import Arrays
from refnn.core.names import below
from refnn.weights.files import FilePath, read_tensors

MOST_TRACED = 12  # failing cases whose intermediates are judged


def judge_results(
    vectors: FilePath,
    results: FilePath,
    progress: Progress | None = None,
    products: str | None = None,
) -> Report:
    """Judge each case in `vectors` by the file of the same name in `results`.

    A missing result fails. A target's gradients are not checked if none of its results has any.
    """
    vectors, results = Path(vectors), Path(results)
    manifest = read_manifest(vectors)
    if not results.is_dir():
        raise ValueError(f"{results} is not a folder; expected one that holds the result files")
    products = checked_products(products or manifest.get("products"))
    recipes = {
        str(vectors / name): (case := read_case(vectors / name)[0]).target.recipe_of(case)
        for name in manifest["cases"]
    }
    outcomes, found, coverage = [], [], {}
    for target in dict.fromkeys(recipe.target for recipe in recipes.values()):
        own = [path for path, recipe in recipes.items() if recipe.target is target]
        folder, trials = _Folder(results, target, own, products), []
        for prop in target.properties["output"], target.properties["gradients"]:
            ran = []
            for done, path in enumerate(
                own if prop.needs == "forward" or any(map(folder.has_gradients, own)) else (), 1
            ):
                ran.append(folder.trial(prop, path)[0].without_arrays())
                if progress:
                    progress(prop.name, done, len(own))
            outcomes.append(PropertyResult.of(prop, ran, "no result holds gradients"))
            trials += ran
        found += findings(trials, folder)
        coverage[target.name] = covered([recipes[path] for path in own])
    limits, notes = manifest.get("limits"), manifest.get("notes")
    return Report(
        str(results),
        str(manifest.get("dtype")),
        manifest.get("seed", 0),
        False,
        outcomes,
        found,
        limits if isinstance(limits, dict) else {},
        "",
        coverage,
        list(map(str, notes)) if isinstance(notes, list) else [],
    )


class _Folder:
    """Evidence from files: no case can be added or shrunk, but intermediates may be there."""

    def __init__(
        self, results: Path, target: Target, paths: list[str], products: str | None
    ) -> None:
        self.results, self.target, self.paths, self.products = results, target, paths, products

    def case(self, path: str) -> Case:
        return read_case(path)[0].but(products=self.products)

    def arrays(self, case_path: str) -> Arrays:
        path = self.results / Path(case_path).name
        if not path.exists():
            raise Violation("no result", "a result is missing", f"there is no {path}")
        try:
            return read_tensors(path, MOST_BYTES)[0]
        except (ValueError, OSError) as error:
            raise Violation("broken file", "a result file is broken", str(error)) from None

    def has_gradients(self, path: str) -> bool:
        try:
            return any(
                name in map(gradient_name, self.target.inputs) or name.startswith("grads.")
                for name in self.arrays(path)
            )
        except Violation:
            return False

    def trial(self, prop: Property, path: str) -> tuple[Trial, Case, list[Observation]]:
        case, functions = (
            self.case(path),
            {f"{self.target.name}_{prop.needs}": lambda *_: self.arrays(path)},
        )
        subject = Subject(SimpleNamespace(**functions), Limits(self.target, WIDEST), self.products)
        trial = run_trial(subject, prop, path, case)
        assert trial is not None
        return trial, case, subject.observations

    def observations(self, trial: Trial) -> Sequence[Observation]:
        return self.trial(trial.prop, str(trial.source))[2]

    def fresh(self, failed: Sequence[Trial], gradients: bool) -> Iterator[Observation]:
        for path in self.paths:
            try:
                yield observed(
                    self.arrays(path), self.case(path), "backward" if gradients else "forward"
                )
            except Violation:
                continue

    def smallest(self, failed: Sequence[Trial]) -> tuple[Trial, Case, list[str]]:
        same = [trial for trial in failed if trial.prop is failed[0].prop]
        trial = min(same, key=lambda trial: Path(str(trial.source)).stat().st_size)
        return *self.trial(trial.prop, str(trial.source))[:2], []

    def hints(
        self, failed: Sequence[Trial], failures: Sequence[Observation], is_named: bool
    ) -> list[str]:
        found: list[tuple[tuple[str, str] | None, str]] = []
        unknown: set[str] = set()
        wrong = [t for t in failed if t.prop.needs == "forward" and t.kind == WRONG_VALUES]
        for path in dict.fromkeys(str(trial.source) for trial in wrong):
            if len(found) < MOST_TRACED and (steps := below("steps.", self.arrays(path))):
                unknown |= steps.keys() - set(self.target.intermediates(case := self.case(path)))
                found.append((first_divergence(case, steps), Path(path).name))
        diverged = [(*divergence, name) for divergence, name in found if divergence]
        examples = {step: f"in {name}, {detail}" for step, detail, name in reversed(diverged)}
        notes = [
            f"The first step to diverge is {step} in {count} of {len(found)} cases looked at; "
            f"{examples[step]}."
            for step, count in Counter(step for step, _, _ in diverged).most_common()
        ]
        if found and not diverged:
            notes.append("No step that the results hold diverges.")
        if unknown:
            notes.append(
                f"Ignored, as the {self.target.name} has no such step: "
                f"{', '.join(sorted(unknown))}."
            )
        return notes + ([] if is_named else self.target.hints(None, failures))

    def explained(self, failed: Sequence[Trial]) -> list[Candidate]:
        return []

    def limits(self, failed: Sequence[Trial]) -> dict[str, Any]:
        return {}


def first_divergence(case: Case, given: Arrays) -> tuple[str, str] | None:
    """The first of the given intermediates that is wrong, and how."""
    steps = [step for step in case.target.intermediates(case) if step in given]
    expectation = Expectation(case, extras=steps)
    for step in steps:
        name, got = f"steps.{step}", given[step]
        if got.shape != (want := expectation.exact[name]).shape:
            return step, f"{name} has shape {got.shape}, expected {want.shape}"
        got = np.where(case.target.counted(case, step), got.astype(np.float64), 0)
        if not (verdict := compare({name: got}, {name: want}, expectation.bounds)).passed:
            return step, verdict.detail
    return None
