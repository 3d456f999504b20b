"""The command line: exit codes, output files, pasted commands and mistakes."""

import json
import shlex
import subprocess
import sys

import pytest

from refnn.cli import main
from refnn.conformance import CATALOGUE, PROPERTIES, TARGETS
from refnn.conformance.calling.loading import BUILT_IN

QUICK = "--effort 0.02 --only dense.output"
FAULTY = f"check numpy --inject bias_on_vectors {QUICK}"
LOUD_PORT = r"""
def dense_forward(case):
    print("[/bold] working", end="", flush=True)
    raise RuntimeError("[red]x[/bold] \x1b[2J :smile:")
"""


@pytest.fixture
def refnn(tmp_path, monkeypatch, capfd):
    """Runs a command in an empty folder. It returns the status, the output and the errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    return lambda command: (main(shlex.split(command)), *capfd.readouterr())


def test_a_pass_prints_plain_text_and_leaves_nothing(refnn, tmp_path):
    status, out, err = refnn(f"check numpy {QUICK} --save cases")
    assert (status, err) == (0, "")
    assert "PASSED" in out
    assert "\x1b" not in out
    assert " \n" not in out
    assert not list(tmp_path.iterdir())


def test_the_printed_command_and_the_saved_file_replay(refnn, tmp_path):
    status, out, _ = refnn(f"{FAULTY} --save 'cas ratés'")
    assert status == 1
    *_, detail, command = out.partition("\n\ndense: failed")[0].splitlines()
    (path,) = (tmp_path / "cas ratés").iterdir()
    saved = shlex.quote(str(path))
    for again in (
        command.removeprefix("  refnn "),
        f"replay numpy --inject bias_on_vectors {saved}",
    ):
        status, out, _ = refnn(again)
        assert status == 1
        assert detail in out
    assert refnn(f"replay numpy {saved}")[0] == 0


def test_json_is_alone_on_standard_output(refnn, tmp_path):
    (tmp_path / "port.py").write_text(LOUD_PORT)
    status, out, err = refnn(f"check port.py {QUICK} --json -")
    assert (status, json.loads(out)["verdict"]) == (1, "failed")
    assert "FAILED" in err


def test_a_backends_text_stays_text_on_a_terminal(refnn, tmp_path, monkeypatch):
    (tmp_path / "port.py").write_text(LOUD_PORT)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    out = refnn(f"check port.py {QUICK}")[1]
    assert "\x1b[1" in out
    assert r"[red]x[/bold] \x1b[2J :smile:" in out


def test_outputs_replace_their_own_files_alone(refnn, tmp_path):
    pytest.importorskip("matplotlib")
    for _ in range(2):
        assert refnn(f"{FAULTY} --json report.json --plot error.png")[0] == 1
    assert json.loads((tmp_path / "report.json").read_text())["diagnoses"] == ["bias_on_vectors"]
    assert (tmp_path / "error.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "mine.png").write_text("mine")
    for flag in ("--json", "--plot", "--save"):
        assert refnn(f"{FAULTY} {flag} mine.png")[:2] == (2, "")
    assert (tmp_path / "mine.png").read_text() == "mine"


def test_vectors_follow_their_limits_and_are_judged(refnn, tmp_path):
    (tmp_path / "limits.json").write_text('{"dtype": "float16", "features": 2, "in_features": 3}')
    assert refnn("vectors v --layer dense --effort 0.01 --limits limits.json")[0] == 0
    assert (tmp_path / "v/dense-float16-0-0000.safetensors").exists()
    status, out, _ = refnn("judge v .")
    assert status == 1
    assert "a result is missing" in out


def test_nothing_checked_is_status_2(refnn, tmp_path):
    (tmp_path / "port.py").write_text("def forward(case): ...")
    status, out, _ = refnn("check port.py")
    assert status == 2
    assert "NOT CHECKED" in out


@pytest.mark.parametrize(
    ("what", "names"),
    [
        ("targets", TARGETS),
        ("backends", BUILT_IN),
        ("properties", PROPERTIES),
        ("deviations", CATALOGUE),
    ],
)
def test_a_piped_list_has_a_line_for_each_name(refnn, what, names):
    assert [line.split("\t")[0] for line in refnn(f"list {what}")[1].splitlines()] == list(names)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("check", "BACKEND"),
        ("check numpy --program x", "either"),
        ("check nmpy", "Did you mean numpy"),
        ("check numpy --dtype half", "float16"),
        ("check numpy --seed -1", "seed"),
        ("check numpy --effort nan", "effort"),
        ("check numpy --only x", "no property"),
        ("check numpy --inject x", "no deviation"),
        ("check numpy --products int8", "products"),
        ("new atention", "expected one of"),
        ("locate absent absent", "absent"),
        ("check torch --inject gelu_tanh", "numpy alone"),
        ("check numpy --json absent/report.json", "does not exist"),
        ("check numpy --plot error.pdf", "--plot"),
        ("check --program ./absent", "did not get ready"),
        ("""check --program "node 'port" """, "cannot be split"),
        ("check --program x --timeout 0", "timeout"),
        ("replay numpy '\x1b[2J'", r"no file \x1b[2J"),
        ("replay numpy .", "a folder"),
        ("vectors v --limits absent.json", "absent.json: No such file"),
        ("vectors v --limits typo.json", "typo.json: limits has the key 'nheads'"),
        ("vectors typo.json --layer dense --effort 0.01", "is a file"),
        ("judge . .", "no manifest.json"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(refnn, tmp_path, command, cause):
    (tmp_path / "typo.json").write_text('{"nheads": 2}')
    status, out, err = refnn(command)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_help_loads_neither_the_kit_nor_a_framework():
    command = [sys.executable, "-X", "importtime", "-m", "refnn", "check", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "--program" in run.stdout
    assert "refnn.cli" in loaded
    assert not loaded & {"refnn.conformance", "torch", "jax", "matplotlib", "hypothesis"}


@pytest.mark.parametrize("target", TARGETS)
def test_a_starter_passes_as_it_stands_and_replaces_no_file(refnn, target):
    assert refnn(f"new {target}")[0] == 0
    status, out, _ = refnn(f"check my_{target}.py --effort 0.05 --dtype float16 --table")
    assert status == 0, out
    assert f"{target}.output" in out
    assert refnn(f"new {target}")[0] == 2
