"""Measure the kit, and print the figures of docs/evidence.md.

OMP_NUM_THREADS=1 python -m tests.benchmarks.judge PART
"""

import argparse
import itertools
from collections import Counter

from refnn.conformance import TARGETS, check
from refnn.conformance.calling.loading import load_backend
from refnn.conformance.calling.subject import subjects_of
from refnn.conformance.cases.formats import DTYPES
from refnn.conformance.runner import plan_for, reason_to_skip
from refnn.conformance.trial import run_trial
from tests import kernel_ports, ports, tensor_ports
from tests.conformance.mutations import FAULTS, is_caught
from tests.ports.hardware import HARDWARE


def false_alarms(arguments):
    """The correct backends take turns at the cases of default plans, with outputs and gradients."""
    makers = ports.CORRECT | kernel_ports.CORRECT | tensor_ports.CORRECT | HARDWARE
    backends = {name: make() for name, make in makers.items()}
    backends |= {
        name: load_backend(name) for name in ("torch", "torch-math", "torch-flash", "torch-kernels")
    }
    print("| dtype | cases | rejected | largest margin | coarse or inconclusive |")
    for dtype in arguments.dtypes:
        counts, largest = Counter(), 0.0
        for seed, target in itertools.product(arguments.seeds, map(TARGETS.get, arguments.targets)):
            props = [target.properties[name] for name in ("output", "gradients")]
            subjects = {
                name: subjects_of(backend).get(target.name) for name, backend in backends.items()
            }
            subjects = {
                name: s for name, s in subjects.items() if not reason_to_skip(s, props[0], dtype)
            }
            for turn, (name, subject) in enumerate(subjects.items()):
                for recipe in plan_for(subject, dtype, seed, 1.0).recipes[turn :: len(subjects)]:
                    trials = [
                        t for p in props if p.fits(recipe) and (t := run_trial(subject, p, recipe))
                    ]
                    counts["cases"] += bool(trials)
                    counts["rejected"] += any(trial.kind for trial in trials)
                    counts["coarse"] += any(
                        trial.verdict.quality != "conclusive" for trial in trials
                    )
                    for trial in trials:
                        largest = max(largest, trial.verdict.margin)
                        if trial.kind:
                            print(
                                f"  {name} {trial.prop.name},{recipe}: {trial.verdict.detail}",
                                flush=True,
                            )
        row = [
            dtype,
            counts["cases"],
            counts["rejected"],
            f"{largest:.2f}",
            f"{counts['coarse'] / counts['cases']:.1%}",
        ]
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def catches(arguments):
    for dtype, seed, (group, faults) in itertools.product(
        arguments.dtypes, arguments.seeds, FAULTS.items()
    ):
        missed = [name for name, fault in faults.items() if not is_caught(fault, dtype, seed)]
        print(
            f"{dtype}, seed {seed}, {group}: {len(faults) - len(missed)} of {len(faults)}; "
            f"missed {missed}"
        )


def names(arguments):
    """What a default run says of each faulty port, to be read beside its docstring."""
    for dtype, group in itertools.product(arguments.dtypes, ("kernels", "mixed", "tensor")):
        for name, fault in FAULTS[group].items():
            found = check(fault.make(), dtype, arguments.seeds[0]).findings
            print(f"{dtype} {name}: {fault.make.__doc__}")
            print(
                *(f"  {f.headline} {f.diagnoses}" for f in found if f.level == "core"),
                sep="\n",
                flush=True,
            )


def main():
    parts = {"false-alarms": false_alarms, "catches": catches, "names": names}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument(
        "--seeds", type=lambda count: range(int(count)), default=range(1), help="how many"
    )
    arguments = parser.parse_args()
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
