"""What each command of the command line does."""

import contextlib
import dataclasses
import importlib.util
import json
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress as Bar
from rich.table import Table

from refnn import conformance
from refnn.conformance import picture, render
from refnn.conformance.limits import Limits
from refnn.conformance.loading import BUILT_IN, load_backend, names_of
from refnn.conformance.program import TIMEOUT, Program
from refnn.conformance.report import Report
from refnn.conformance.runner import Progress
from refnn.conformance.vectors import read_limits
from refnn.core.names import printable
from refnn.weights.files import write_atomically

_REPORT_START = b'{\n "format": "refnn-report"'


def check(arguments: Namespace) -> int:
    _check_outputs(arguments)
    with _backend(arguments) as (backend, names), _progress() as progress:
        report = conformance.check(
            backend,
            arguments.dtype or _default_dtype(getattr(backend, "limits", None)),
            arguments.seed,
            arguments.fail_fast,
            strict=arguments.strict,
            effort=arguments.effort,
            only=arguments.only,
            progress=progress,
        )
    return _finish(dataclasses.replace(report, **names), arguments)


def replay(arguments: Namespace) -> int:
    _check_outputs(arguments)
    with _backend(arguments) as (backend, names):
        report = conformance.replay(backend, arguments.case)
    return _finish(dataclasses.replace(report, **names), arguments)


def vectors(arguments: Namespace) -> int:
    limits = read_limits(Path(arguments.limits)) if arguments.limits else None
    with _progress() as progress:
        paths = conformance.write_vectors(
            arguments.folder,
            arguments.dtype or _default_dtype(limits),
            arguments.seed,
            effort=arguments.effort,
            layer=arguments.layer,
            limits=limits,
            progress=progress,
        )
    megabytes = sum(path.stat().st_size for path in paths) / 1e6
    print(printable(f"Wrote {len(paths)} cases, {megabytes:.1f} MB, to {arguments.folder}"))
    return 0


def judge(arguments: Namespace) -> int:
    _check_outputs(arguments)
    with _progress() as progress:
        report = conformance.judge_results(arguments.vectors, arguments.results, progress)
    return _finish(report, arguments)


def listing(arguments: Namespace) -> int:
    tables: dict[str, list[tuple[str, ...]]] = {
        "backends": [
            (name, f"extra: {e}" if e else "no extra") for name, (_, e) in BUILT_IN.items()
        ],
        "properties": [(p.name, p.level, p.statement) for p in conformance.PROPERTIES.values()],
        "deviations": [(d.name, d.group, d.text) for d in conformance.CATALOGUE.values()],
    }
    rows = tables[arguments.what]
    if not sys.stdout.isatty():
        print("\n".join(map("\t".join, rows)))
        return 0
    table = Table("", box=None, pad_edge=False, show_header=False)
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False).print(table)
    return 0


COMMANDS: dict[str, Callable[[Namespace], int]] = {
    "check": check,
    "replay": replay,
    "vectors": vectors,
    "judge": judge,
    "list": listing,
}


def _default_dtype(limits: Any) -> str:
    dtypes = Limits(limits).allowed["dtype"]
    return "float32" if "float32" in dtypes else dtypes[0]


@contextlib.contextmanager
def _backend(arguments: Namespace) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The backend, and the fields of a report that name it."""
    if (arguments.backend is None) == (arguments.program is None):
        raise ValueError("expected either a BACKEND, such as numpy or my_port.py, or --program")
    options = {name: value for name in ("device", "inject") if (value := getattr(arguments, name))}
    flags = [f"--inject={name}" for name in arguments.inject or ()]
    flags += [f"--device={arguments.device}"] * bool(arguments.device)
    flags += [f"--timeout={arguments.timeout}"] * (arguments.timeout is not None)
    if arguments.inject and arguments.backend != "numpy":
        raise ValueError("--inject works with the backend numpy alone")
    if arguments.device and arguments.program:
        raise ValueError("--device goes with a BACKEND; give a program its options in its command")
    if arguments.timeout is not None and not arguments.program:
        raise ValueError("--timeout goes with --program")
    # What a backend prints must not land in a report that is piped.
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:
        if arguments.program is None:
            backend, source = load_backend(arguments.backend, **options), arguments.backend
        else:
            timeout = TIMEOUT if arguments.timeout is None else arguments.timeout
            backend = source = stack.enter_context(Program(arguments.program, timeout))
        name, prefix = names_of(source)
        replay_prefix = " ".join([prefix, *map(shlex.quote, flags)])
        yield backend, {"backend": " ".join([name, *flags]), "replay_prefix": replay_prefix}


@contextlib.contextmanager
def _progress() -> Iterator[Progress]:
    with Bar(
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
        # Rich would read what a backend prints as markup, and could raise inside it.
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("planning", total=None)
        yield lambda text, done, total: bar.update(
            task, description=text, completed=done, total=total
        )


def _check_outputs(arguments: Namespace) -> None:
    """Before the run, so that a mistake here does not cost its result."""
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs Matplotlib; install it with: pip install matplotlib")
    if arguments.plot and not arguments.plot.lower().endswith(".png"):
        raise ValueError(f"--plot {arguments.plot}: expected a name that ends in .png")
    if arguments.save and Path(arguments.save).exists() and not Path(arguments.save).is_dir():
        raise ValueError(f"--save {arguments.save} is a file; expected a folder")
    png_mark = b"tEXtSoftware\0" + picture.SOFTWARE.encode()
    for flag, name, mark in (
        ("json", arguments.json, _REPORT_START),
        ("plot", arguments.plot, png_mark),
    ):
        if not name or (flag, name) == ("json", "-"):
            continue
        if not (path := Path(name)).resolve().parent.is_dir():
            raise ValueError(f"--{flag} {name}: the folder {path.parent} does not exist")
        if path.exists() and not (path.is_file() and _is_empty_or_marked(path, mark)):
            raise ValueError(
                f"--{flag} {name} exists, and refnn did not write it; choose another name"
            )


def _is_empty_or_marked(path: Path, mark: bytes) -> bool:
    with path.open("rb") as file:
        start = file.read(256)
    return not start or mark in start


def _finish(report: Report, arguments: Namespace) -> int:
    piped = arguments.json == "-"
    console = Console(stderr=piped)
    if console.is_terminal:
        render.show(report, console)
    else:
        print(report, file=console.file)
    if arguments.json:
        text = json.dumps({"format": "refnn-report", **report.to_json()}, indent=1)
        print(text) if piped else write_atomically(arguments.json, text.encode() + b"\n")
    written = []
    for number, finding in enumerate(report.findings if arguments.save else (), 1):
        example = finding.example
        Path(arguments.save).mkdir(parents=True, exist_ok=True)
        name = f"{example.property}-{report.dtype}-{example.case.seed}-{number}.safetensors"
        written.append(Path(arguments.save, name))
        conformance.write_case(written[-1], example.case, notes={"property": example.property})
    drawable = sorted((f for f in report.findings if f.example.ratios), key=lambda f: f.level)
    if arguments.plot and drawable:
        write_atomically(arguments.plot, picture.error_png(drawable[0]))
        written.append(arguments.plot)
    elif arguments.plot:
        print("No picture: no finding has wrong values.", file=console.file)
    for path in written:
        print(printable(f"Wrote {path}"), file=console.file)
    return {"passed": 0, "failed": 1}.get(report.verdict, 2)
