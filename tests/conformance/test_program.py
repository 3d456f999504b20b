"""Outside programs: the JavaScript example, the protocol, and every way to break it."""

import contextlib
import json
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refnn.conformance import Program, check, replay
from refnn.conformance.calling.program import parse_greeting, parse_reply, split
from refnn.conformance.calling.subject import function_names
from tests.conformance.samples import DENSE, JSON_VALUES, LIMIT_KEYS

EXAMPLE = Path(__file__).parents[2] / "docs/examples/backend.js"
needs_node = pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")


def edited_example(folder, old, new):
    source = EXAMPLE.read_text("utf-8")
    assert old in source
    (path := folder / "mon portage é.js").write_text(source.replace(old, new), "utf-8")
    return Program(["node", path])


@pytest.fixture
def unruly(tmp_path, monkeypatch):
    """Makes the program's command, and asserts at the end that nothing of it is left."""
    (scratch := tmp_path / "temporary files é").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("TMPDIR", str(scratch))
    script, pids = Path(__file__).with_name("unruly_program.py"), tmp_path / "pids"
    yield lambda mode: [sys.executable, "-S", str(script), mode, str(pids)]
    assert not list(scratch.iterdir())
    wait_until(lambda: not any(map(is_running, pids.read_text().split())))


def is_running(pid):
    try:
        return Path("/proc", pid, "stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@needs_node
@pytest.mark.parametrize(("dtype", "only"), [("float32", None), ("float64", "*.output")])
def test_the_example_passes(dtype, only):
    with Program(["node", EXAMPLE]) as program:
        report = check(program, dtype, strict=True, effort=0.02, only=only)
    assert report.passed, report
    assert {"encoder.output", "dense.output"} <= {r.name for r in report.results if r.cases}


@needs_node
def test_a_fault_in_the_example_is_diagnosed_and_replays(tmp_path):
    with edited_example(tmp_path, "Math.sqrt(size)", "Math.sqrt(width)") as program:
        report = check(program, effort=0.05, only="encoder.output")
        (finding,) = report.findings
        assert report.diagnoses == ["scale_by_model_width"]
        assert finding.example.case.x.size <= 32
        assert replay(program, finding.example.source).verdict == "failed"
    assert shlex.split(shlex.split(report.replay_command(finding))[3]) == program.command


@needs_node
def test_crlf_line_ends_and_blank_lines_are_taken(tmp_path):
    with edited_example(tmp_path, 'console.log("ok")', r'console.log("\r\nok\r")') as program:
        assert replay(program, f"dense.output,{DENSE}").passed


@needs_node
def test_a_crash_past_a_size_is_shrunk_to_that_size(tmp_path):
    line = "const [parities, components] = arrays.x.shape.slice(-3);"
    with edited_example(tmp_path, line, line + "if (components > 4) process.exit(3);") as program:
        (finding,) = check(program, effort=0.05, only="dense.output").findings
    assert "status 3" in finding.example.detail
    assert finding.example.case.x.shape == (1, 9, 1)


@needs_node
def test_a_hang_in_one_function_leaves_the_others_checked(tmp_path):
    line = "const size = width / config.nhead;"
    program = edited_example(tmp_path, line, line + "for (;;);")
    with program:
        program.timeout = 2
        report = check(program, effort=0.02, only=["*.output", "encoder.permutation"])
    assert {result.name: result.status for result in report.results} == {
        "encoder.output": "failed",
        "encoder.permutation": "not checked",
        "dense.output": "passed",
    }


def test_gradients_and_bfloat16_cross_the_protocol(tmp_path):
    (script := tmp_path / "port.py").write_text("""
import sys
from refnn.backends.numpy import Numpy
from refnn.conformance import read_case
from refnn.weights.files import write_tensors

print('ready {"protocol": 1, "functions": ["dense_backward"]}', flush=True)
for line in sys.stdin:
    _, case_path, result_path = line[:-1].split("\\t")
    case = read_case(case_path)[0]
    dx, grads = Numpy().dense_backward(case, case.dy)
    arrays = {"dx": dx} | {f"grads.{name}": g for name, g in grads.items()}
    write_tensors(result_path, {n: a.astype("bfloat16") for n, a in arrays.items()}, {})
    print("ok", flush=True)
""")
    with Program([sys.executable, script]) as program:
        assert replay(program, f"dense.gradients,dtype=bfloat16,{DENSE}").passed


@pytest.mark.parametrize(
    ("mode", "headline", "detail"),
    [
        ("crash", "stops", "status 1, after: index 7 is out of range"),
        ("crash_with_child", "stops", "status 1"),
        ("signal", "stops", "signal 9"),
        ("hang_with_child", "hangs", "no answer in 1 s"),
        ("flood_stderr", "hangs", "no answer in 1 s"),
        ("flood", "breaks the protocol", "it printed 'xxx"),
        ("noise", "breaks the protocol", "it printed 'step 1'"),
        ("error", "reports an error", "no such kernel"),
        ("no_file", "result file is broken", "it wrote none"),
        ("garbage", "result file is broken", "not a safetensors file"),
        ("no_arrays", "has no array y", "it has no array"),
    ],
)
def test_misbehaviour_is_one_finding_within_a_time_limit(unruly, mode, headline, detail):
    start = time.monotonic()
    with Program(unruly(mode)) as program:
        program.timeout = 1  # after the start, which a busy machine can delay
        report = check(program, effort=0.02)
    (finding,) = report.findings
    assert report.verdict == "failed"
    assert headline in finding.headline
    assert detail in finding.example.detail
    assert time.monotonic() - start < 10


@pytest.mark.parametrize(("mode", "cause"), [("silent", "no answer"), ("banner", "'Welcome!'")])
def test_a_program_that_does_not_get_ready_is_refused(unruly, mode, cause):
    with (
        pytest.raises(ValueError, match=f"did not get ready.*{cause}"),
        Program(unruly(mode), 1 if mode == "silent" else 20),
    ):
        pass


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM], ids=lambda s: s.name)
def test_an_interrupted_run_leaves_nothing(unruly, tmp_path, ending):
    program = shlex.join(unruly("hang_with_child"))
    with subprocess.Popen(
        [sys.executable, "-m", "refnn", "replay", "--program", program, "dense.output"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a background job's is off
    ) as run:
        wait_until((tmp_path / "hanging").exists)
        run.send_signal(ending)
        assert run.communicate(timeout=20)[1] == b""
    assert run.returncode == 128 + ending


def test_a_program_outside_its_block_is_refused():
    with pytest.raises(ValueError, match="with Program"):
        check(Program("port"))


def test_the_protocols_lines():
    line = b'\xef\xbb\xbfready {"protocol": 1, "functions": [], "limits": {"nhead": 2}}\r\n'
    assert parse_greeting(line) == ([], {"nhead": 2}, None)
    assert parse_reply(b"ok\r\n") is None
    assert parse_reply(b"error\r\n") == ""
    with pytest.raises(ValueError, match='expected "protocol": 1'):
        parse_greeting(b'ready {"protocol": 2, "functions": []}')


@given(st.sampled_from([b"", b"ok", b"ok ", b"error ", b"ready ", b"ready {"]), st.binary())
def test_any_line_is_read_or_refused(start, rest):
    for parse in (parse_greeting, parse_reply):
        with contextlib.suppress(ValueError):
            parse(start + rest)


@given(
    st.just(1) | JSON_VALUES,
    st.lists(st.sampled_from(function_names())) | JSON_VALUES,
    st.dictionaries(st.sampled_from(LIMIT_KEYS), JSON_VALUES, max_size=2) | JSON_VALUES,
)
def test_any_greeting_is_read_or_refused(protocol, functions, limits):
    text = json.dumps({"protocol": protocol, "functions": functions, "limits": limits})
    with contextlib.suppress(ValueError):
        assert set(parse_greeting(b"ready " + text.encode())[0]) <= set(function_names())


def test_a_windows_path_keeps_its_backslashes():
    assert split(r'"C:\My Tools\node.exe" ports\a.js') == [r"C:\My Tools\node.exe", r"ports\a.js"]
    assert split(r"node my\ port.js", is_windows=False) == ["node", "my port.js"]


def test_a_full_disk_blames_no_program(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("refnn.conformance.calling.program.write_case", full)
    code = """print('ready {"protocol": 1, "functions": ["dense_forward"]}', flush=True); input()"""
    with Program([sys.executable, "-c", code]) as program, pytest.raises(OSError, match="No space"):
        check(program)
