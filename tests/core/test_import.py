"""`import refnn` loads only NumPy and autograd."""

import subprocess
import sys

SCRIPT = """
import sys, numpy, autograd
before = set(sys.modules)
import refnn
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""


def test_import_loads_no_other_package():
    loaded = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split()
    assert set(loaded) - {"numpy", "autograd"} == {"refnn"}
