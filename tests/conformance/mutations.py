"""Faulty backends, and a quick way to learn whether a run would fail one."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from refnn.conformance import CATALOGUE, PROPERTIES
from refnn.conformance.limits import Limits
from refnn.conformance.plan import plan
from refnn.conformance.properties import Pool
from refnn.conformance.reference import ReferenceBackend
from refnn.conformance.subject import Subject
from refnn.conformance.trial import run_trial
from tests.ports import FAULTY


class Fault(NamedTuple):
    make: Callable
    layer: str
    shows_in: str  # a word in the names of the properties to try first


def _port(name, make):
    kind = make.__module__.rpartition("_")[2]
    layer = "dense" if name.startswith("dense") else "encoder"
    return Fault(make, layer, {"state": "inputs"}.get(kind, kind))


FAULTS = {
    "catalogue": {
        name: Fault(functools.partial(ReferenceBackend, [known]), known.layer, known.shows_in)
        for name, known in CATALOGUE.items()
        if known.shows_in != "edge"
    },
    "written blind": {name: _port(name, make) for name, make in FAULTY.items()},
}


def is_caught(fault, dtype, seed, effort=1.0):
    """The cases of a run, starting where the fault is likely, up to the first failure."""
    subject = Subject(fault.make())
    pool = Pool(plan(fault.layer, dtype, Limits(), seed, effort), Limits(), effort)
    core = [p for p in PROPERTIES.values() if p.level == "core" and p.layer == fault.layer]
    return any(
        (trial := run_trial(subject, prop, recipe)) and trial.kind
        for prop in sorted(core, key=lambda prop: fault.shows_in not in prop.name)
        for recipe in prop.select(pool)
    )
