"""An import loads little, and changes no global state."""

import subprocess
import sys

import pytest

PACKAGES = """
import sys, numpy, autograd
before = set(sys.modules)
import refnn
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
STATE = """
import gc, os, pickle, random, signal, sys, threading, tracemalloc, warnings
import autograd, numpy as np

def state():
    return (
        list(warnings.filters), np.geterr(), np.get_printoptions(), random.getstate(),
        pickle.dumps(np.random.get_state()), dict(os.environ), list(sys.path), list(gc.callbacks),
        sys.getrecursionlimit(), threading.active_count(), signal.getsignal(signal.SIGINT),
        sys.excepthook, dict(vars(autograd.tracer.trace_stack)), os.listdir(),
    )

before = state()
tracemalloc.start()
import {module}
held, peak = tracemalloc.get_traced_memory()
assert state() == before
assert peak - held < 2**23  # freeing a large array would retune the allocator
"""


def test_import_loads_no_other_package():
    loaded = subprocess.check_output([sys.executable, "-c", PACKAGES], text=True).split()
    assert set(loaded) - {"numpy", "autograd"} == {"refnn"}


@pytest.mark.parametrize("module", ["refnn", "refnn.conformance"])
def test_import_changes_no_global_state(module, tmp_path):
    subprocess.run([sys.executable, "-c", STATE.format(module=module)], check=True, cwd=tmp_path)
