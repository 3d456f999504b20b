"""Faulty backends, and a quick way to learn whether a run would fail one."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from refnn.backends.numpy import Numpy
from refnn.conformance import CATALOGUE, TARGETS
from refnn.conformance.calling.subject import subjects_of
from refnn.conformance.judging.verdict import hasty
from refnn.conformance.runner import plan_for, reason_to_skip
from refnn.conformance.trial import run_trial
from tests import kernel_ports, ports, tensor_ports, unseen_ports


class Fault(NamedTuple):
    make: Callable
    targets: tuple[str, ...]
    shows_in: str = ""  # a word in the names of the properties to try first


def _known(name, known):
    """The cheapest targets that may show it."""
    if known.group in TARGETS.keys() - {"attention"}:
        targets = (known.group, "attention", "encoder")
    else:
        targets = (
            ("layer_norm", "attention", "encoder")
            if known.group == "any"
            else ("attention", "encoder")
        )
    return Fault(
        functools.partial(Numpy, name), tuple(dict.fromkeys(targets)), known.shows_in.split()[0]
    )


def _port(name, make):
    kind = make.__module__.rpartition("_")[2]
    target = getattr(make, "target", "dense" if name.startswith("dense") else "encoder")
    return Fault(make, (target,), {"state": "inputs", "backward": "gradient"}.get(kind, kind))


FAULTS = {
    "catalogue": {
        name: _known(name, known)
        for name, known in CATALOGUE.items()
        # The last needs a target of a user's.
        if known.shows_in not in ("edge", "modifier") and name != "number_ignored"
    },
    **{
        group: {name: _port(name, make) for name, make in package.FAULTY.items()}
        for group, package in (
            ("layers", ports),
            ("kernels", kernel_ports),
            ("mixed", unseen_ports),
            ("tensor", tensor_ports),
        )
    },
}


def is_caught(fault, dtype, seed, effort=1.0):
    """The cases of a run, starting where the fault is likely, up to the first failure."""
    subjects = subjects_of(fault.make())
    for subject in map(subjects.get, fault.targets):
        plan = plan_for(subject, dtype, seed, effort)
        core = [
            p
            for p in subject.target.properties.values()
            if p.level == "core" and not reason_to_skip(subject, p, dtype)
        ]
        for prop in sorted(core, key=lambda prop: fault.shows_in not in prop.name):
            for recipe in prop.select(plan):
                with hasty():
                    trial = run_trial(subject, prop, recipe)
                if trial and trial.kind and run_trial(subject, prop, recipe).kind:
                    return True
    return False
