"""Measure the kit, and print the tables of docs/judge.md.

OMP_NUM_THREADS=1 python -m tests.benchmarks.judge PART
"""

import argparse
import functools
import hashlib
import itertools
import time
from collections import Counter
from unittest import mock

import numpy as np

from refnn.backends.numpy import Numpy
from refnn.conformance import check
from refnn.conformance.build import build
from refnn.conformance.formats import DTYPES
from refnn.conformance.judge import Expectation
from refnn.conformance.limits import Limits
from refnn.conformance.loading import load_backend
from refnn.conformance.plan import plan
from refnn.conformance.properties import common
from refnn.conformance.subject import Subject, Violation
from tests.conformance.mutations import FAULTS, is_caught
from tests.ports import CORRECT, FAULTY

SPECS = Limits()
# The defaults of torch.testing.assert_close, as (rtol, atol).
ASSERT_CLOSE = {
    "float64": (1e-7, 1e-7),
    "float32": (1.3e-6, 1e-5),
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
}
RULES = ("refnn", "assert_close", "twice the error")
PLAIN = Subject(CORRECT["plain"]())


def results_of(subject, case, gradients):
    subject.observations = []
    return subject.backward(case) if gradients else {"y": subject.forward(case)}


def rejections(results, expectation, plain):
    """Whether each rule rejects. `plain` is a plain implementation's result in the same dtype."""
    case = expectation.case
    rows = ... if expectation.gradients else case.core_rows()
    rtol, atol = ASSERT_CLOSE[case.dtype]
    close = twice = True
    for name, exact in expectation.exact.items():
        got, want = results[name][rows], exact[rows]
        close &= np.allclose(got, case.format.rounded(want), rtol, atol)
        twice &= np.abs(got - want).max() <= 2 * np.abs(plain[name][rows] - want).max()
    return not expectation.judge(results).passed, not close, not twice


@np.errstate(all="ignore")
def false_alarms(dtypes, seeds):
    """Each case runs on PyTorch and two of the variants. JAX compiles for each shape, so Flax and
    e3x get the first seed's small shapes with each seed's values."""
    variants = [Subject(make()) for name, make in CORRECT.items() if name != "plain"]
    torch, *jitted = (Subject(load_backend(name)) for name in ("torch", "flax", "e3x"))
    print("| dtype | cases | results | " + " | ".join(RULES) + " | largest margin | coarse |")
    for dtype in dtypes:
        counts, rejected, largest = Counter(), np.zeros(3), 0.0
        for seed in seeds:
            for layer, compiled in zip(("encoder", "dense"), jitted, strict=True):
                runs = [
                    (recipe, [variants[(n + k) % len(variants)] for k in (0, 4)] + [torch])
                    for n, recipe in enumerate(plan(layer, dtype, SPECS, seed, 1.0))
                ]
                few = plan(layer, dtype, SPECS, seeds[0], 0.1)
                runs += [(recipe.but(seed=recipe.seed + seed), [compiled]) for recipe in few]
                for recipe, subjects in runs:
                    case = build(recipe)
                    counts["cases"] += 1
                    for gradients in (False, True)[: 1 + (recipe.family != "extreme_logits")]:
                        expectation = Expectation(case, gradients)
                        plain = results_of(PLAIN, case, gradients)
                        for subject in (s for s in subjects if s.has(layer, "forward")):
                            results = results_of(subject, case, gradients)
                            rejected += rejections(results, expectation, plain)
                            verdict = expectation.judge(results)
                            counts["results"] += 1
                            counts["coarse"] += verdict.quality != "conclusive"
                            largest = max(largest, verdict.margin)
                            if verdict.margin > 0.85:
                                name = type(subject.backend).__name__
                                print(f"  {verdict.margin:.2f} {name} {recipe}: {verdict.detail}")
        shares = [f"{n:.0f} ({n / counts['results']:.0%})" for n in rejected]
        coarse = f"{counts['coarse'] / counts['results']:.1%}"
        row = [dtype, counts["cases"], counts["results"], *shares, f"{largest:.2f}", coarse]
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


@functools.lru_cache(1)
def _remembering(dtype, seed):
    """Expectations by the content of their case. Every backend meets the same cases."""
    known = {}

    def expectation(case, gradients=False):
        content = hashlib.sha1(b"".join(a.tobytes() for a in case.arrays.values())).digest()
        key = content, repr(case), gradients
        if key not in known:
            known[key] = Expectation(case, gradients)
        return known[key]

    return expectation


@np.errstate(all="ignore")
def one_input_catches(fault, dtype, seed):
    """Which rules reject the backend on one unit-scale case, as a hand-written test has."""
    backend = fault.make()
    case = build(next(r for r in plan(fault.layer, dtype, SPECS, seed, 1.0) if r.family == "plain"))
    found = np.zeros(3, bool)
    try:
        for gradients in (False, True):
            results = results_of(Subject(backend), case, gradients)
            plain = results_of(PLAIN, case, gradients)
            found |= rejections(results, Expectation(case, gradients), plain)
    except Violation:
        return np.ones(2)
    return found[1:].astype(float)


def catches(dtypes, seeds):
    print("| dtype | faults | fewest caught | most | assert_close | twice the error | missed |")
    for dtype in dtypes:
        escaped = {group: [] for group in FAULTS}
        single = {group: np.zeros(2) for group in FAULTS}
        for seed, (group, faults) in itertools.product(seeds, FAULTS.items()):
            with mock.patch.object(common, "Expectation", _remembering(dtype, seed)):
                escaped[group].append(
                    [n for n, f in faults.items() if not is_caught(f, dtype, seed)]
                )
            single[group] += sum(one_input_catches(f, dtype, seed) for f in faults.values())
        for group, faults in FAULTS.items():
            caught = [len(faults) - len(names) for names in escaped[group]]
            means = [f"{n / len(seeds):.0f}" for n in single[group]]
            missed = dict(Counter(itertools.chain(*escaped[group])))
            row = [dtype, f"{len(faults)} {group}", min(caught), max(caught), *means, missed]
            print("| " + " | ".join(map(str, row)) + " |", flush=True)


def _diagnosed(fault, dtype, seed):
    """A default run of the properties that diagnosis reads."""
    dropout = fault.shows_in == "dropout"
    only = (
        ["encoder.dropout*"] if dropout else [f"{fault.layer}.output", f"{fault.layer}.gradients"]
    )
    report = check(fault.make(), dtype, seed, fail_fast=not dropout, only=only)
    return report, [[finding.headline, *finding.notes] for finding in report.findings]


def names(dtypes, seeds):
    """Each deviation once a dtype, with the seeds in turn."""
    for dtype in dtypes:
        counts = Counter()
        for n, (name, fault) in enumerate(FAULTS["catalogue"].items(), 3 * DTYPES.index(dtype)):
            report, said = _diagnosed(fault, dtype, seed := seeds[n % len(seeds)])
            named = "right" if report.diagnoses == [name] else "wrong"
            outcome = "not caught" if report.passed else named if report.diagnoses else "unnamed"
            counts[outcome] += 1
            if outcome != "right":
                print(f"  {dtype} seed {seed} {name}: {outcome} {said}", flush=True)
        print(dtype, dict(counts), flush=True)


def blind_names(dtypes, seeds):
    """What the kit says of each fault that was written blind, to be read beside its code."""
    for dtype in dtypes:
        for n, (name, fault) in enumerate(FAULTS["written blind"].items()):
            report, said = _diagnosed(fault, dtype, seeds[n % len(seeds)])
            print(f"{dtype} {name}: {report.diagnoses or said}", flush=True)


def run_time(dtypes, seeds):
    backends = {
        "numpy": Numpy(),
        "a port": CORRECT["plain"](),
        "numpy with gelu_tanh": Numpy("gelu_tanh"),
        "numpy with a pair": Numpy(["eps_outside_root", "unbiased_variance"]),
        "a port with an unknown fault": FAULTY["accumulator_not_rescaled"](),
    }
    for dtype in dtypes:
        for name, backend in backends.items():
            start = time.perf_counter()
            report = check(backend, dtype, seeds[0])
            seconds = time.perf_counter() - start
            print(f"| {name} | {dtype} | {report.verdict} {report.diagnoses} | {seconds:.0f} s |")


def main():
    parts = {
        "false-alarms": (false_alarms, 15),
        "catches": (catches, 10),
        "names": (names, 10),
        "blind-names": (blind_names, 10),
        "time": (run_time, 1),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--seeds", type=int, help="how many")
    arguments = parser.parse_args()
    part, seeds = parts[arguments.part]
    part(arguments.dtypes, range(arguments.seeds or seeds))


if __name__ == "__main__":
    main()
