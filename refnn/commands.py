"""What each command of the command line does."""

import contextlib
import dataclasses
import importlib.resources
import importlib.util
import inspect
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

import refnn
from refnn import conformance
from refnn.conformance.calling.loading import BUILT_IN, load_backend, names_of
from refnn.conformance.calling.program import TIMEOUT, Program
from refnn.conformance.calling.subject import subjects_of
from refnn.conformance.cases.formats import DTYPES
from refnn.conformance.cases.limits import Limits
from refnn.conformance.files.vectors import read_limits, read_manifest
from refnn.conformance.reporting import picture, render
from refnn.conformance.reporting.report import Report
from refnn.conformance.runner import Progress
from refnn.conformance.targets import BUILT_IN_TARGETS, TARGETS, starters
from refnn.core.names import below, printable
from refnn.weights.files import read_tensors, write_atomically

_REPORT_START = b'{\n "format": "refnn-report"'


def new(arguments: Namespace) -> int:
    if arguments.target not in BUILT_IN_TARGETS:
        raise ValueError(
            f"TARGET is {arguments.target!r}; expected one of {', '.join(BUILT_IN_TARGETS)}"
        )
    if not (name := arguments.file or f"my_{arguments.target}.py").endswith(".py"):
        raise ValueError(f"FILE is {name}; expected a name that ends in .py")
    with open(name, "xb") as file:
        file.write((importlib.resources.files(starters) / f"{arguments.target}.py").read_bytes())
    print(printable(f"Wrote {name}. Check it with: refnn check {shlex.quote(name)}"))
    return 0


def check(arguments: Namespace) -> int:
    _check_outputs(arguments)
    with _backend(arguments) as (backend, names), _progress() as (progress, announce):
        report = conformance.check(
            backend,
            arguments.dtype or _default_dtype([s.limits for s in subjects_of(backend).values()]),
            arguments.seed,
            arguments.fail_fast,
            strict=arguments.strict,
            effort=arguments.effort,
            only=arguments.only,
            products=arguments.products,
            expected_failures=arguments.expect_failure,
            explore=arguments.explore,
            progress=progress,
            on_failure=announce,
        )
    return _finish(dataclasses.replace(report, **names), arguments)


def replay(arguments: Namespace) -> int:
    _check_outputs(arguments)
    with _backend(arguments) as (backend, names):
        report = conformance.replay(backend, arguments.case, arguments.products)
    return _finish(dataclasses.replace(report, **names), arguments)


def vectors(arguments: Namespace) -> int:
    limits = read_limits(Path(arguments.limits)) if arguments.limits else None
    with _progress() as (progress, _):
        paths = conformance.write_vectors(
            arguments.folder,
            arguments.dtype
            or _default_dtype(
                [
                    Limits(TARGETS[name], limits)
                    for name in arguments.target or TARGETS
                    if name in TARGETS
                ]
            ),
            arguments.seed,
            effort=arguments.effort,
            layer=arguments.target,
            products=arguments.products,
            limits=limits,
            progress=progress,
        )
    megabytes = sum(path.stat().st_size for path in paths) / 1e6
    print(printable(f"Wrote {len(paths)} cases, {megabytes:.1f} MB, to {arguments.folder}"))
    for note in read_manifest(Path(arguments.folder))["notes"]:
        print(note)
    return 0


def judge(arguments: Namespace) -> int:
    _check_outputs(arguments)
    with _progress() as (progress, _):
        report = conformance.judge_results(
            arguments.vectors, arguments.results, progress, arguments.products
        )
    return _finish(report, arguments)


def locate(arguments: Namespace) -> int:
    _check_outputs(arguments)
    arrays = read_tensors(arguments.dump)[0]
    model = (
        load_backend(arguments.model)
        if ".py:" in arguments.model
        else refnn.pretrained(arguments.model)
    )
    if not isinstance(model, refnn.Module):
        raise ValueError(f"{arguments.model} is a {type(model).__name__}; expected a refnn module")
    inputs, outputs = (
        below("inputs.", arrays),
        {n: x for n, x in arrays.items() if not n.startswith("inputs.")},
    )
    if "attention_mask" in inputs:  # as tokenizers give it
        inputs["src_key_padding_mask"] = inputs.pop("attention_mask") == 0
    first = next(iter(inspect.signature(model.__call__).parameters))
    if first not in inputs:
        raise ValueError(
            f"{arguments.dump} has no array inputs.{first}, which is the model's input"
        )
    try:
        location = conformance.locate(
            outputs,
            model,
            inputs.pop(first),
            dtype=arguments.dtype,
            products=arguments.products,
            **inputs,
        )
    except TypeError as error:
        raise ValueError(f"the inputs in {arguments.dump} do not fit the model: {error}") from None
    print(location)
    if arguments.plot:
        write_atomically(arguments.plot, picture.as_png(picture.location_figure(location)))
        print(printable(f"Wrote {arguments.plot}"))
    return 0 if location.passed else 1 if location.first else 2


def listing(arguments: Namespace) -> int:
    tables: dict[str, list[tuple[str, ...]]] = {
        "targets": [
            (name, ", ".join(t.inputs), "limits: " + ", ".join(t.limit_keys))
            for name, t in TARGETS.items()
        ],
        "backends": [
            (name, f"extra: {e}" if e else "no extra") for name, (_, e) in BUILT_IN.items()
        ],
        "properties": [(p.name, p.level, p.statement) for p in conformance.PROPERTIES.values()],
        "deviations": [(d.name, d.group, str(d)) for d in conformance.CATALOGUE.values()],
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
    "new": new,
    "check": check,
    "locate": locate,
    "replay": replay,
    "vectors": vectors,
    "judge": judge,
    "list": listing,
}


def _default_dtype(limits: list[Limits]) -> str:
    allowed = (
        dtype
        for dtype in ("float32", *DTYPES)
        if any(each.allows("dtype", dtype) for each in limits)
    )
    return next(allowed, "float32")


@contextlib.contextmanager
def _backend(arguments: Namespace) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The backend, and the fields of a report that name it."""
    if (arguments.backend is None) == (arguments.program is None):
        raise ValueError("expected either a BACKEND, such as numpy or my_port.py, or --program")
    options = {name: value for name in ("device", "inject") if (value := getattr(arguments, name))}
    flags = [f"--inject={name}" for name in arguments.inject or ()]
    flags += [
        f"--{name}={value}"
        for name in ("device", "timeout", "products")
        if (value := getattr(arguments, name))
    ]
    if arguments.inject and arguments.backend != "numpy":
        raise ValueError("--inject works with the backend numpy alone")
    if arguments.device and arguments.program:
        raise ValueError("--device goes with a BACKEND; give a program its options in its command")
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
def _progress() -> Iterator[tuple[Progress, Callable[[str], None]]]:
    """A bar on a terminal, and a way to print a line above it."""
    with Bar(
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
        # Rich would read what a backend prints as markup, and could raise inside it.
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("planning", total=None)

        def advance(text: str, done: int, total: int) -> None:
            bar.update(task, description=text, completed=done, total=total)

        yield advance, lambda line: bar.console.out(printable(line[:300]), highlight=False)


def _check_outputs(arguments: Namespace) -> None:
    """Before the run, so that a mistake does not cost its result, nor an old result pass for it."""
    arguments.json, arguments.save = (getattr(arguments, name, None) for name in ("json", "save"))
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
        if path.exists():
            path.write_bytes(b"") if path.is_symlink() else path.unlink()


def _is_empty_or_marked(path: Path, mark: bytes) -> bool:
    with path.open("rb") as file:
        start = file.read(256)
    return not start or mark in start


def _finish(report: Report, arguments: Namespace) -> int:
    piped = arguments.json == "-"
    console = Console(stderr=piped)
    if console.is_terminal:
        render.show(report, console, arguments.table)
    else:
        print(render.as_text(report, arguments.table), file=console.file)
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
        write_atomically(arguments.plot, picture.as_png(picture.error_figure(drawable[0])))
        written.append(arguments.plot)
    elif arguments.plot:
        print("No picture: no finding has wrong values.", file=console.file)
    for path in written:
        print(printable(f"Wrote {path}"), file=console.file)
    return {"passed": 0, "failed": 1}.get(report.verdict, 2)
