"""Run a command in a child process, so that a backend that exits, crashes or hangs is a finding.

The child notes each call of the backend in a journal. If it ends or stalls within one, the parent
starts it again and tells it so. The child then reports that case, and avoids the function.
"""

import contextlib
import json
import mmap
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

VARIABLE, SIZE = "REFNN_JOURNAL", 2**14
TIMEOUT = 120.0  # seconds for one call, which may compile


class Breakdown(NamedTuple):
    function: str
    property: str
    source: str  # the case's recipe or file
    is_core: bool
    headline: str
    detail: str


class Journal:
    """The child's side. In a process with no supervisor, nobody reads it."""

    def __init__(self) -> None:
        self._page = mmap.mmap(-1, SIZE)
        self._calls, self.is_supervised = 0, False
        self.trial: tuple[str, Any, bool] = ("", "", True)
        self.breakdowns: list[Breakdown] = []
        self.given_up: set[str] = set()

    def attach(self) -> None:
        if folder := os.environ.pop(VARIABLE, None):
            with Path(folder, "page").open("r+b") as file:
                self._page, self.is_supervised = mmap.mmap(file.fileno(), SIZE), True
            self.breakdowns = [Breakdown(*b) for b in json.loads(Path(folder, "past").read_bytes())]
            self.given_up = {past.function for past in self.breakdowns if past.is_core}

    def note(self, **fields: Any) -> None:
        if self.is_supervised:
            line = json.dumps(fields, default=str).encode() + b"\n"
            self._page[: len(line)] = line

    @contextlib.contextmanager
    def calling(self, function: str) -> Iterator[None]:
        self._calls += 1
        self.note(call=self._calls, within=[function, *self.trial])
        try:
            yield
        finally:
            self.note(after=function)


JOURNAL = Journal()


def supervised(arguments: Sequence[str], timeout: float) -> int:
    """The exit status of `refnn ARGUMENTS`."""
    breakdowns: list[Breakdown] = []
    with tempfile.TemporaryDirectory(prefix="refnn-") as folder:
        while True:
            Path(folder, "past").write_text(json.dumps(breakdowns))
            Path(folder, "page").write_bytes(b"{}\n".ljust(SIZE))
            entry, status = _watched(arguments, folder, timeout)
            if "status" in entry:
                return entry["status"]
            if status is None:
                verb, how = (
                    "hangs",
                    f"no answer in {timeout:g} s; if it is just slow, raise --timeout",
                )
            else:
                verb, how = "ends the process", ending(status)
            if "within" not in entry or len(breakdowns) > 99:
                when = (
                    f"after a call of {entry['after']}"
                    if "after" in entry
                    else "while it loaded the backend"
                )
                raise ValueError(f"the check broke off {when}: {how}")
            function, name, source, is_core = entry["within"]
            breakdowns.append(Breakdown(function, name, source, is_core, f"{function} {verb}", how))


def ending(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    return f"signal {-status} ended it ({signal.strsignal(-status)})"


def _watched(
    arguments: Sequence[str], folder: str, timeout: float
) -> tuple[dict[str, Any], int | None]:
    """The journal's last entry, and the child's status, or None if it hung."""
    # -P: a user's numpy.py or types.py in this folder must not shadow the real one.
    command = [sys.executable, "-P", "-m", "refnn", *arguments]
    child = subprocess.Popen(command, env=os.environ | {VARIABLE: folder})
    line, ticks = b"", 0
    try:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(0.1)
            before, line = line, Path(folder, "page").read_bytes().partition(b"\n")[0]
            ticks = ticks + 1 if line == before else 0  # not the clock, which runs on after Ctrl-Z
            is_stalled = (b'"within"' in line and ticks / 10 > timeout) or (
                line.startswith(b'{"status"') and ticks > 50
            )
            if child.returncode is not None or is_stalled:
                return json.loads(line), child.returncode
    finally:
        child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(2)
        child.kill()
        child.wait()
