"""On the command line, a backend that exits, crashes or hangs is a finding with its case."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

PORT = """
import ctypes, os, time
from refnn.conformance.targets.starters import softmax
from refnn.conformance.targets.starters.linear import linear_forward

def softmax_forward(case):
    if {condition}:
        {action}
    return softmax.softmax_forward(case)
"""
COMMAND = [sys.executable, "-m", "refnn", "check", "port.py", "--effort", "0.05"]


def run(folder, condition, action, *flags):
    (folder / "port.py").write_text(PORT.format(condition=condition, action=action))
    done = subprocess.run(
        [*COMMAND, "--json", "-", *flags], cwd=folder, capture_output=True, text=True
    )
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize(
    ("action", "said"),
    [
        ("os._exit(0)", "status 0"),
        ("ctypes.string_at(0)", "signal 11"),
        ("ctypes.PyDLL(None).sleep(999)", "no answer in 2 s"),
    ],
)
def test_a_breakdown_is_a_finding_and_other_targets_are_still_checked(tmp_path, action, said):
    status, report = run(tmp_path, "case.x.shape[-1] > 4", action, "--timeout", "2")
    (finding,) = report["findings"]
    assert (status, finding["layer"]) == (1, "softmax")
    assert said in finding["detail"]
    assert {p["name"]: p["status"] for p in report["properties"]}["linear.output"] == "passed"
    again = [*COMMAND[:3], "replay", "port.py", finding["case"], "--timeout", "2"]
    assert subprocess.run(again, cwd=tmp_path, capture_output=True).returncode == 1


def test_a_crash_on_an_edge_case_costs_no_core_property(tmp_path):
    status, report = run(tmp_path, "not case.x.size", "os.abort()")
    assert (status, {finding["level"] for finding in report["findings"]}) == (0, {"edge"})
    assert "softmax_forward ends the process" in [f["headline"] for f in report["findings"]]


def test_what_c_prints_stays_out_of_the_report(tmp_path):
    assert run(tmp_path, "True", "os.write(1, b'noise')")[0] == 0


def test_a_crash_while_loading_is_status_2_and_leaves_no_stale_report(tmp_path):
    assert run(tmp_path, "False", "pass")[0] == 0
    subprocess.run([*COMMAND, "--json", "r.json"], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "port.py").write_text("import os; os._exit(0)")
    assert (
        subprocess.run([*COMMAND, "--json", "r.json"], cwd=tmp_path, capture_output=True).returncode
        == 2
    )
    assert not (tmp_path / "r.json").exists()


@pytest.mark.parametrize(
    ("prefix", "number", "status"), [([], signal.SIGTERM, 143), (["nohup"], signal.SIGHUP, 0)]
)
def test_signals_end_both_processes_unless_ignored(tmp_path, prefix, number, status):
    action = "open('pid', 'w').write(str(os.getpid())); time.sleep(2)"
    (tmp_path / "port.py").write_text(
        PORT.format(condition="not os.path.exists('pid')", action=action)
    )
    parent = subprocess.Popen([*prefix, *COMMAND], cwd=tmp_path, stdout=subprocess.DEVNULL)
    while parent.poll() is None and not (
        (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()
    ):
        time.sleep(0.05)
    parent.send_signal(number)
    assert parent.wait(60) == status
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
