"""Compute the reference's runs ahead, on the cores that a check leaves idle.

The backend stays in one process and gets the same calls. A run depends on its recipe alone, so the
report is the same whether a helper or the check itself makes it. Helpers work through each
property from its costly end, and the check takes what is ready and never waits.
"""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
from threadpoolctl import ThreadpoolController, threadpool_limits

from refnn.conformance.calling.subject import Subject
from refnn.conformance.cases.recipe import Recipe, parse_recipe
from refnn.conformance.judging.judge import Expectation
from refnn.conformance.judging.verdict import STAGES
from refnn.conformance.targets import TARGETS
from refnn.conformance.targets.shared.property import Property
from refnn.core.arrays import Arrays
from refnn.execution.threads import core_count

Ahead = Callable[[Property, int], list[Arrays]]  # the runs that are ready for a property's nth case
MOST_HELPERS = 3
OVERHEAD = 20_000  # of a case, in values
LEAST_WORK = 2**23  # in values; less is done before a helper has started
LARGEST = 2**25  # values in a case, which bounds a helper's memory and its files
_HELPER = """import sys
sys.path.insert(0, sys.argv[1])  # this copy of refnn, whichever is installed
from refnn.conformance.ahead import serve
serve(*sys.argv[2:])
"""


@contextlib.contextmanager
def computing_ahead(
    recipes: Mapping[Property, Sequence[Recipe]], subjects: Mapping[str, Subject]
) -> Iterator[Ahead]:
    # A user's reference exists in this process alone.
    props = [p for p, own in recipes.items() if own and p.is_direct and not p.target.is_users]
    work = sum(recipe.size + OVERHEAD for prop in props for recipe in recipes[prop])
    cores = core_count() if work > LEAST_WORK else 1
    if not (helpers := min(cores - 1, MOST_HELPERS)):
        yield lambda *_: []
        return
    jobs = [
        (p, n, prop.target.name, str(recipe), prop.needs, subjects[prop.target.name].products)
        for p, prop in enumerate(props)
        for n, recipe in reversed(list(enumerate(recipes[prop])))
        if recipe.size <= LARGEST
    ]
    with contextlib.ExitStack() as stack:
        # One thread for the reference, as a helper has. The backend keeps its own.
        blas = ThreadpoolController().select(user_api="blas")
        for subject in subjects.values():
            stack.callback(setattr, subject, "setting", subject.setting)
            subject.setting = functools.partial(blas.limit, limits=cores)
        stack.enter_context(blas.limit(limits=1))
        temporary = tempfile.TemporaryDirectory(prefix="refnn-", ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(temporary))
        (folder / "reached").write_bytes(bytes(24))
        # The check's property and case, and whether the backend returns extras such as lse.
        reached = np.memmap(folder / "reached", np.int64)
        for number in range(helpers):
            (own := folder / f"jobs-{number}").write_text(json.dumps(jobs[number::helpers]))
            arguments = Path(__file__).parents[2], own, str(os.getpid())
            helper = subprocess.Popen(
                [sys.executable, "-P", "-c", _HELPER, *arguments],
                stderr=subprocess.DEVNULL,
            )
            stack.callback(helper.wait)
            stack.callback(helper.kill)

        def ready(prop: Property, number: int) -> list[Arrays]:
            if prop not in props:
                return []
            has_extras = any(seen.extras for seen in subjects[prop.target.name].observations)
            reached[:] = props.index(prop), number, has_extras
            if not (path := folder / f"{props.index(prop)}-{number}").exists():
                return []
            stacks = sorted(safetensors.numpy.load_file(path).items())
            path.unlink()
            runs = range(len(stacks[0][1]))
            return [{key[3:]: stack[run, ...] for key, stack in stacks} for run in runs]

        yield ready


def serve(path: str, parent: str) -> None:
    """A helper's side."""
    folder, jobs = Path(path).parent, json.loads(Path(path).read_bytes())
    reached = np.memmap(folder / "reached", np.int64)
    threadpool_limits(1, "blas")

    def is_wanted() -> bool:
        return os.getppid() == int(parent) or os.name != "posix"

    for prop, number, target, text, function, products in jobs:
        if (prop, number) <= tuple(reached[:2]) or not is_wanted():
            continue
        recipe = parse_recipe(TARGETS[target], text)
        extras = recipe.target.extras if reached[2] and function == "forward" else ()
        case = recipe.build().but(products=products)
        of = Expectation(case, function == "backward", extras=extras)
        count = STAGES[recipe.size > OVERHEAD and not of.gradients]  # what most verdicts need
        runs = [of.exact, *(of.noisy(run, of.reference.arithmetic) for run in range(count))]
        stacks = {
            f"{n:03}{name}": np.stack([run[name] for run in runs])
            for n, name in enumerate(of.exact)
        }
        safetensors.numpy.save_file(stacks, part := folder / f"{prop}-{number}.part")
        part.replace(part.with_suffix(""))
    while os.name == "posix":  # the check ends its helpers, unless a backend has ended the check
        if not is_wanted():
            return shutil.rmtree(folder, ignore_errors=True)
        time.sleep(0.1)
