"""Judge a folder of results that were computed elsewhere from golden vectors."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from refnn.conformance.case import Case
from refnn.conformance.case_file import MOST_BYTES, read_case, result_of
from refnn.conformance.diagnosis import Candidate
from refnn.conformance.findings import findings
from refnn.conformance.intermediates import StepExpectation
from refnn.conformance.limits import WIDEST
from refnn.conformance.properties import PROPERTIES, Property
from refnn.conformance.report import PropertyResult, Report
from refnn.conformance.runner import Progress
from refnn.conformance.subject import Observation, Subject, Violation
from refnn.conformance.trial import WRONG_VALUES, Trial, run_trial, without_arrays
from refnn.conformance.vectors import read_manifest
from refnn.core.arrays import Arrays
from refnn.core.names import below
from refnn.weights.files import FilePath, read_tensors

MOST_TRACED = 12  # failing cases whose intermediates are judged


def judge_results(vectors: FilePath, results: FilePath, progress: Progress | None = None) -> Report:
    """Judge each case in `vectors` by the file of the same name in `results`.

    A missing result fails. A layer's gradients are not checked if none of its results has any.
    """
    vectors, results = Path(vectors), Path(results)
    manifest = read_manifest(vectors)
    if not results.is_dir():
        raise ValueError(f"{results} is not a folder; expected one that holds the result files")
    paths = [str(vectors / name) for name in manifest["cases"]]
    folder = _Folder(results, {path: read_case(path)[0].layer for path in paths})
    outcomes, trials = [], []
    for layer in dict.fromkeys(folder.layers.values()):
        own = [path for path in paths if folder.layers[path] == layer]
        for prop in PROPERTIES[f"{layer}.output"], PROPERTIES[f"{layer}.gradients"]:
            ran = []
            if prop.needs == "forward" or any(map(folder.has_gradients, own)):
                for done, path in enumerate(own, 1):
                    ran.append(without_arrays(folder.trial(prop, path)[0]))
                    if progress:
                        progress(prop.name, done, len(own))
            outcomes.append(PropertyResult.of(prop, ran, "no result holds gradients"))
            trials += ran
    limits = manifest.get("limits")
    return Report(
        str(results),
        str(manifest.get("dtype")),
        manifest.get("seed", 0),
        False,
        outcomes,
        findings(trials, folder),
        limits if isinstance(limits, dict) else {},
    )


class _Folder:
    """Evidence from files: no case can be added or shrunk, but intermediates may be there."""

    def __init__(self, results: Path, layers: dict[str, str]) -> None:
        self.results, self.layers = results, layers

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
            return any(name == "dx" or name.startswith("grads.") for name in self.arrays(path))
        except Violation:
            return False

    def trial(self, prop: Property, path: str) -> tuple[Trial, Case, list[Observation]]:
        def answer(case: Case, *dy: Any) -> Any:
            return result_of(self.arrays(path), case, gradients=bool(dy))

        case = read_case(path)[0]
        subject = Subject(SimpleNamespace(limits=WIDEST, **{f"{prop.layer}_{prop.needs}": answer}))
        trial = run_trial(subject, prop, path, case)
        assert trial is not None
        return trial, case, subject.observations

    def observations(self, trial: Trial) -> Sequence[Observation]:
        return self.trial(trial.prop, str(trial.source))[2]

    def fresh(self, failed: Sequence[Trial], gradients: bool) -> Iterator[Observation]:
        for path, layer in self.layers.items():
            if layer == failed[0].prop.layer:
                case = read_case(path)[0]
                try:
                    yield Observation.of(
                        case, result_of(self.arrays(path), case, gradients), gradients
                    )
                except Violation:
                    continue

    def smallest(self, failed: Sequence[Trial]) -> tuple[Trial, Case]:
        same = [trial for trial in failed if trial.prop is failed[0].prop]
        trial = min(same, key=lambda trial: Path(str(trial.source)).stat().st_size)
        return self.trial(trial.prop, str(trial.source))[:2]

    def conditions(self, failed: Sequence[Trial], diagnosed: bool) -> list[str]:
        found: list[tuple[tuple[str, str] | None, str]] = []
        unknown: set[str] = set()
        wrong = [t for t in failed if t.prop.name == "encoder.output" and t.kind == WRONG_VALUES]
        for path in dict.fromkeys(str(trial.source) for trial in wrong):
            if len(found) < MOST_TRACED and (steps := below("steps.", self.arrays(path))):
                expectation = StepExpectation(read_case(path)[0])
                unknown |= steps.keys() - expectation.exact.keys()
                found.append((expectation.first_divergence(steps), Path(path).name))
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
            notes.append(f"Ignored, as the encoder has no such step: {', '.join(sorted(unknown))}.")
        return notes

    def step(self, failed: Sequence[Trial], failures: Sequence[Observation]) -> list[str]:
        return []

    def dropout_matches(self, failed: Sequence[Trial]) -> list[Candidate]:
        return []
