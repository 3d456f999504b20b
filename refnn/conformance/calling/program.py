"""A backend in any language: one long-running command that speaks a line protocol.

docs/case-files.md specifies the protocol.
"""

import contextlib
import functools
import json
import math
import os
import queue
import re
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, Self

from refnn.conformance.calling.observation import NotApplicable, Violation
from refnn.conformance.calling.results import did_you_mean
from refnn.conformance.calling.subject import RAISED, OwnFailure, function_names
from refnn.conformance.cases.case import Case
from refnn.conformance.cases.formats import checked_products
from refnn.conformance.cases.limits import check_limits
from refnn.conformance.files.case_file import MOST_BYTES, write_case
from refnn.conformance.targets import TARGETS
from refnn.core.arrays import Array
from refnn.supervision import ending
from refnn.weights.files import read_tensors

PROTOCOL = 1
TIMEOUT = 20.0
LONGEST_LINE = 2**16
VALUES_PER_TIMEOUT = 2**21  # a larger case gets more time


def parse_greeting(line: bytes) -> tuple[list[str], dict[str, Any], str | None]:
    """The functions, limits and products that a program's first line declares."""
    word, rest = _words(line)
    if word != "ready":
        raise ValueError(f"its first line is {_shown(line)}; expected ready and a JSON object")
    try:
        greeting = json.loads(rest)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"what follows ready is not JSON: {error}") from None
    if not isinstance(greeting, dict) or greeting.get("protocol") != PROTOCOL:
        raise ValueError(f'its first line is {_shown(line)}; expected "protocol": {PROTOCOL} in it')
    if unknown := greeting.keys() - {"protocol", "functions", "limits", "products"}:
        raise ValueError(
            f"its first line has {sorted(unknown)}; expected protocol, functions, limits, products"
        )
    functions, known = greeting.get("functions"), function_names()
    if not isinstance(functions, list):
        raise ValueError(
            f"its functions are {functions!r}; expected a list of names such as {known[0]}"
        )
    if odd := [name for name in functions if name not in known]:
        hint = did_you_mean(known, odd) or f"expected names such as {known[0]}"
        raise ValueError(f"its functions are {functions!r}; {hint}")
    check_limits(greeting.get("limits"), TARGETS)
    return functions, greeting.get("limits") or {}, checked_products(greeting.get("products"))


def split(command: str, is_windows: bool = os.name == "nt") -> list[str]:
    """As a shell would, but on Windows a backslash is part of a path."""
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.commenters = True, ""
    words.escape = "" if is_windows or re.search(r"\b[A-Za-z]:\\|\.\\\w", command) else words.escape
    return list(words)


def parse_reply(line: bytes) -> str | None:
    """None for "ok", or the text after "error"."""
    word, rest = _words(line)
    if word == "error":
        return rest[:500]
    if word != "ok" or rest:
        raise ValueError(f"it printed {_shown(line)}; expected ok or error. Log to standard error")
    return None


def _words(line: bytes) -> tuple[str, str]:
    word, rest, *_ = *line.decode("utf-8-sig", "replace").strip().split(maxsplit=1), "", ""
    return word, rest


def _shown(line: bytes) -> str:
    return repr(line.decode(errors="replace").strip()[:120])


class _Process:
    """A child in a process group of its own, whose output threads drain, so that waits can end."""

    def __init__(self, command: Sequence[str]) -> None:
        pipe = subprocess.PIPE
        self.child = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
        assert self.child.stdin is not None
        if os.name == "posix":  # a program that never reads must not block us
            os.set_blocking(self.child.stdin.fileno(), False)
        self.lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.errors: deque[bytes] = deque(maxlen=12)
        self.threads = [
            threading.Thread(target=self._read_lines, args=[self.child.stdout], daemon=True),
            threading.Thread(target=self._read_errors, args=[self.child.stderr], daemon=True),
            threading.Thread(target=self._await_exit, daemon=True),
        ]
        for thread in self.threads:
            thread.start()

    def _await_exit(self) -> None:
        self.child.wait()
        self._kill()  # its children would hold the pipes open, and a crash would pass for a hang

    def _kill(self) -> None:
        if os.name == "posix":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.child.pid, signal.SIGKILL)
        self.child.kill()

    def _read_lines(self, stream: IO[bytes]) -> None:
        with stream:
            while (line := stream.readline(LONGEST_LINE)) and self.lines.qsize() < 100:
                if line.strip():
                    self.lines.put(line)
        self.lines.put(b"")

    def _read_errors(self, stream: IO[bytes]) -> None:
        with stream:
            self.errors.extend(iter(lambda: stream.readline(300), b""))

    def exchange(self, request: bytes, timeout: float) -> bytes:
        assert self.child.stdin is not None
        with contextlib.suppress(OSError):  # a program that has died shows as the end of its output
            self.child.stdin.write(request)
            self.child.stdin.flush()
        try:
            line = self.lines.get(timeout=timeout)
        except queue.Empty:
            advice = "is its output flushed? If it is just slow, raise --timeout"
            raise Violation(
                "hang", "the program hangs", f"no answer in {timeout:g} s; {advice}"
            ) from None
        if not line:
            self.stop(patience=1)
            how = ending(self.child.returncode)
            said = " ".join(b"".join(self.errors).decode(errors="replace").split())[-800:]
            raise Violation("crash", "the program stops", how + f", after: {said}" * bool(said))
        return line

    def stop(self, patience: float = 0) -> None:
        assert self.child.stdin is not None
        try:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                self.child.stdin.close()
                self.child.wait(patience)
        finally:
            self._kill()
            self.child.wait()
        for thread in self.threads:
            thread.join(0.5)


class Program:
    """A command as a backend, within a `with` block. No shell runs it.

    `timeout` is how many seconds it has to start, and to answer each request. A function
    whose breakdowns and restarts have taken half that long in all is not called again.
    """

    shares_memory = False

    def __init__(self, command: str | Sequence[str], timeout: float = TIMEOUT) -> None:
        try:
            self.command = split(command) if isinstance(command, str) else [*map(str, command)]
        except ValueError as error:
            raise ValueError(f"the command {command!r} cannot be split: {error}") from None
        if not self.command:
            raise ValueError("the program's command is empty; expected one such as 'node port.js'")
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout is {timeout}; expected a positive number of seconds")
        self.timeout = min(timeout, threading.TIMEOUT_MAX)
        self._process: _Process | None = None
        self._seconds_lost: dict[str, float] = defaultdict(float)
        self._last_broken = ""
        self.is_open = False

    def __enter__(self) -> Self:
        self._seconds_lost.clear()
        try:
            functions, self.limits, self.products = self._start()
        except (OSError, ValueError, Violation) as error:
            raise ValueError(f"{shlex.join(self.command)} did not get ready: {error}") from None
        for name in functions:
            setattr(self, name, functools.partial(self._call, name))
        self.is_open = True
        return self

    def __exit__(self, *_: object) -> None:
        self.is_open = False
        self._stop(patience=1)

    @property
    def given_up(self) -> bool:
        """Whether some function is no longer called."""
        return any(map(self._has_given_up_on, self._seconds_lost))

    def _has_given_up_on(self, function: str) -> bool:
        return self._seconds_lost[function] > self.timeout / 2

    def _start(self) -> tuple[list[str], dict[str, Any], str | None]:
        self._process = _Process(self.command)
        try:
            return parse_greeting(self._process.exchange(b"", self.timeout))
        except BaseException:
            self._stop()
            raise

    def _stop(self, patience: float = 0) -> None:
        process, self._process = self._process, None
        if process:
            process.stop(patience)

    def _call(self, function: str, case: Case, dy: Array | None = None) -> Any:
        if self._has_given_up_on(function):
            raise NotApplicable
        try:
            return self._answer(function, case.but(dy=dy))
        except OSError as error:
            raise OwnFailure(f"could not hand the program its case: {error}") from error

    def _answer(self, function: str, case: Case) -> Any:
        timeout = min(
            self.timeout * max(case.target.recipe_of(case).size / VALUES_PER_TIMEOUT, 1),
            threading.TIMEOUT_MAX,
        )
        with tempfile.TemporaryDirectory(prefix="refnn-") as folder:
            paths = Path(folder, "case.safetensors"), Path(folder, "result.safetensors")
            write_case(paths[0], case)
            # A restart is charged to the function that made it necessary.
            start, culprit = time.monotonic(), "" if self._process else self._last_broken
            try:
                error = self._ask(os.fsencode(f"{function}\t{paths[0]}\t{paths[1]}\n"), timeout)
                arrays = self._read(paths[1]) if error is None else {}
            except BaseException:  # on Ctrl-C too, so that it cannot write while its folder goes
                culprit = self._last_broken = function
                self._stop()
                raise
            finally:
                if culprit:
                    self._seconds_lost[culprit] += time.monotonic() - start
        if error is not None:
            raise Violation(RAISED, f"{function} reports an error on a valid case", error)
        return arrays

    def _ask(self, request: bytes, timeout: float) -> str | None:
        try:
            if self._process is None:
                self._start()
            assert self._process is not None
            return parse_reply(self._process.exchange(request, timeout))
        except (ValueError, OSError) as error:
            raise Violation("noise", "the program breaks the protocol", str(error)) from None

    @staticmethod
    def _read(path: Path) -> Any:
        try:
            return read_tensors(path, MOST_BYTES)[0]
        except (ValueError, OSError) as error:
            detail = str(error).replace(str(path), "it") if path.exists() else "it wrote none"
            raise Violation("broken file", "the program's result file is broken", detail) from None
