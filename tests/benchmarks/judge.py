"""Measure the kit, and print the tables of docs/judge.md.

OMP_NUM_THREADS=1 python -m tests.benchmarks.judge false-alarms | catches | names | time
"""

import argparse
import functools
import hashlib
import time
from collections import Counter
from unittest import mock

import numpy as np

from refnn.backends.numpy import Numpy
from refnn.conformance import CATALOGUE, PROPERTIES, check
from refnn.conformance.build import build
from refnn.conformance.formats import DTYPES
from refnn.conformance.judge import Expectation
from refnn.conformance.limits import Limits
from refnn.conformance.loading import load_backend
from refnn.conformance.plan import plan
from refnn.conformance.properties import Pool, common
from refnn.conformance.reference import ReferenceBackend
from refnn.conformance.subject import Subject
from refnn.conformance.trial import run_trial
from tests.ports import CORRECT, FAULTY

SPECS = Limits()
CORE = [name for name, deviation in CATALOGUE.items() if deviation.shows_in != "edge"]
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
                few = plan(layer, dtype, compiled.limits, seeds[0], 0.1)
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
                                print(
                                    f"  {verdict.margin:.2f} {name} {layer} {recipe}: {verdict.detail}"
                                )
        shares = [f"{n:.0f} ({n / counts['results']:.0%})" for n in rejected]
        coarse = f"{counts['coarse'] / counts['results']:.1%}"
        row = [dtype, counts["cases"], counts["results"], *shares, f"{largest:.2f}", coarse]
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def _remembering():
    """Expectations by the content of their case. Every backend meets the same cases."""
    known = {}

    def expectation(case, gradients=False):
        content = hashlib.sha1(b"".join(a.tobytes() for a in case.arrays.values())).digest()
        key = content, repr(case), gradients
        if key not in known:
            known[key] = Expectation(case, gradients)
        return known[key]

    return expectation


def is_caught(backend, dtype, seed, likely):
    """Whether a default run fails. It has the same cases, but starts where the fault is likely."""
    subject = Subject(backend)
    core = [prop for prop in PROPERTIES.values() if prop.level == "core"]
    for prop in sorted(core, key=lambda prop: -sum(word in prop.name for word in likely)):
        recipes = prop.select(Pool(plan(prop.layer, dtype, SPECS, seed, 1.0), SPECS, 1.0))
        if any((trial := run_trial(subject, prop, recipe)) and trial.kind for recipe in recipes):
            return True
    return False


@np.errstate(all="ignore")
def one_input_catches(backend, layer, dtype, seed):
    """Which rules reject the backend on one unit-scale case, as a hand-written test has."""
    case = build(next(r for r in plan(layer, dtype, SPECS, seed, 1.0) if r.family == "plain"))
    found = np.zeros(3, bool)
    try:
        for gradients in (False, True):
            results = results_of(Subject(backend), case, gradients)
            plain = results_of(PLAIN, case, gradients)
            found |= rejections(results, Expectation(case, gradients), plain)
    except Exception:
        return np.ones(2, bool)
    return found[1:]


def catches(dtypes, seeds):
    faulty = {"catalogue": {}, "written blind": {}}
    for name in CORE:
        deviation = CATALOGUE[name]
        likely = (deviation.layer, deviation.layer, deviation.shows_in)
        faulty["catalogue"][name] = functools.partial(ReferenceBackend, [deviation]), likely
    for name, make in FAULTY.items():
        layer = "dense" if name.startswith("dense") else "encoder"
        word = {"gradient": "gradients", "state": "inputs"}.get(
            kind := make.__module__.rpartition("_")[2], kind
        )
        faulty["written blind"][name] = make, (layer, layer, word)
    print(
        "| dtype | faults | fewest caught | most | assert_close | twice the error | ever missed |"
    )
    for dtype in dtypes:
        counts = {group: [] for group in faulty}
        missed = {group: Counter() for group in faulty}
        single = {group: np.zeros(2) for group in faulty}
        for seed in seeds:
            with mock.patch.object(common, "Expectation", _remembering()):
                for group, backends in faulty.items():
                    escaped = [
                        name
                        for name, (make, likely) in backends.items()
                        if not is_caught(make(), dtype, seed, likely)
                    ]
                    counts[group].append(len(backends) - len(escaped))
                    missed[group].update(escaped)
                    for make, likely in backends.values():
                        single[group] += one_input_catches(make(), likely[0], dtype, seed)
        for group, backends in faulty.items():
            means = [f"{n / len(seeds):.0f}" for n in single[group]]
            row = [
                dtype,
                f"{len(backends)} {group}",
                min(counts[group]),
                max(counts[group]),
                *means,
            ]
            print("| " + " | ".join(map(str, [*row, dict(missed[group])])) + " |", flush=True)


def _diagnosed(backend, layer, dtype, seed, dropout):
    only = ["encoder.dropout*"] if dropout else [f"{layer}.output", f"{layer}.gradients"]
    return check(backend, dtype, seed, fail_fast=not dropout, only=only)


def names(dtypes, seeds, chosen=CORE):
    """Each deviation once a dtype, the seeds in turn, on the properties that diagnosis reads."""
    for d, dtype in enumerate(dtypes):
        counts = Counter()
        for n, name in enumerate(chosen):
            deviation, seed = CATALOGUE[name], seeds[(n + 3 * d) % len(seeds)]
            start = time.perf_counter()
            dropout = deviation.shows_in == "dropout"
            report = _diagnosed(
                ReferenceBackend([deviation]), deviation.layer, dtype, seed, dropout
            )
            outcome = (
                "right"
                if report.diagnoses == [name]
                else "wrong"
                if report.diagnoses
                else "unnamed"
            )
            counts["not caught" if report.passed else outcome] += 1
            if (seconds := time.perf_counter() - start) > 30 or outcome != "right":
                said = [[f.headline, *f.notes] for f in report.findings]
                print(f"  {dtype} seed {seed} {name} ({seconds:.0f} s): {said}", flush=True)
        print(dtype, dict(counts), flush=True)


def blind_names(dtypes, seeds, chosen=FAULTY):
    """What the kit says of each fault that was written blind, to be read beside its code."""
    for dtype in dtypes:
        for n, name in enumerate(chosen):
            layer = "dense" if name.startswith("dense") else "encoder"
            dropout = FAULTY[name].__module__.endswith("dropout")
            report = _diagnosed(FAULTY[name](), layer, dtype, seeds[n % len(seeds)], dropout)
            said = [[f.headline, *f.notes] for f in report.findings]
            print(f"{dtype} {name}: {report.diagnoses or said}", flush=True)


def run_time(dtypes, seeds):
    backends = {
        "numpy": Numpy(),
        "a port": CORRECT["plain"](),
        "numpy with gelu_tanh": Numpy("gelu_tanh"),
        "numpy with a pair": Numpy(["eps_outside_root", "unbiased_variance"]),
        "a port with an unknown fault": next(iter(FAULTY.values()))(),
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
