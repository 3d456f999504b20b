"""Backends for measuring the conformance kit: correct ones, and ones with one fault each.

`CORRECT` and `FAULTY` map a name to a zero-argument factory of a backend. The backends share
no code with refnn. An instance holds the case in flight, so use each from one thread.
"""

import re

from . import (
    correct,
    faults_dropout,
    faults_forward,
    faults_gradient,
    faults_options,
    faults_size,
    faults_state,
)

__all__ = ["CORRECT", "FAULTY"]


def _backends(*modules):
    """The backend classes that the modules define, by their names in snake case."""
    return {
        re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): value
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, type)
        and value.__module__ == module.__name__
        and value is not faults_state.Caching
    }


CORRECT = _backends(correct)
FAULTY = _backends(
    faults_forward, faults_gradient, faults_size, faults_options, faults_dropout, faults_state
)
