"""The command line's arguments. It imports the kit only once they parse, so that help is quick."""

import argparse
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import refnn
from refnn.core.names import printable
from refnn.supervision import JOURNAL, TIMEOUT, supervised

_EXITS = "Exit status: 0 on a pass, 1 on a failed property, 2 when it could not check."
_ENDINGS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP")]


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parsed = _parsed(arguments)
    JOURNAL.attach()
    if JOURNAL.is_supervised:
        # What a backend prints, even from C, must not land in a report that is piped.
        sys.stdout = open(os.dup(1), "w", encoding=sys.stdout.encoding)  # noqa: SIM115
        os.dup2(2, 1)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # formulas, on a terminal that lacks their symbols
            stream.reconfigure(errors="backslashreplace")
    # So that outside programs and temporary files are cleaned up, as on Ctrl-C. `nohup` ignores
    # one.
    caught = [number for number in _ENDINGS if signal.getsignal(number) is not signal.SIG_IGN]
    before = {number: signal.signal(number, _interrupt) for number in caught}
    try:
        status = _status(parsed, arguments)
        JOURNAL.note(status=status)
        return status
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _status(parsed: argparse.Namespace, arguments: Sequence[str]) -> int:
    try:
        if getattr(parsed, "timeout", None) is not None and not parsed.timeout > 0:
            raise ValueError(f"timeout is {parsed.timeout}; expected a positive number of seconds")
        if getattr(parsed, "backend", None) not in (None, "numpy") and not JOURNAL.is_supervised:
            return supervised(arguments, parsed.timeout or TIMEOUT)
        from refnn import commands

        status = commands.COMMANDS[parsed.command](parsed)
        sys.stdout.flush()
        return status
    except (ValueError, OSError) as error:
        path = getattr(error, "filename", None)
        text = f"{path}: {error.args[-1]}" if path else str(error)
        print("refnn:", "\n".join(map(printable, text.split("\n"))), file=sys.stderr)
    except KeyboardInterrupt as interrupt:
        return 128 + next(iter(interrupt.args), signal.SIGINT)
    except Exception:  # status 1 would blame the backend
        traceback.print_exc()
        print("refnn: the check broke off, and says nothing about the backend", file=sys.stderr)
    return 2


def _interrupt(number: int, frame: Any) -> None:
    raise KeyboardInterrupt(number)


def _parsed(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="refnn",
        description="Check a kernel, a layer or a whole model against the reference.",
        epilog=_EXITS,
    )
    parser.add_argument("--version", action="version", version=f"refnn {refnn.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=help, description=help, epilog=_EXITS)
        added.set_defaults(command=name)
        return added

    new = command("new", "write a starter backend, which passes as it stands")
    new.add_argument("target", metavar="TARGET", help="such as attention; see `refnn list targets`")
    new.add_argument("file", nargs="?", metavar="FILE", help="default: my_TARGET.py")

    check = command("check", "hold a backend to every property, and diagnose its failures")
    _add_backend(check)
    _add_cases(check, effort=1.0)
    check.add_argument("--strict", action="store_true", help="let edge findings fail too")
    check.add_argument("--fail-fast", action="store_true", help="stop at the first failed property")
    check.add_argument(
        "--only", action="append", metavar="PROPERTY", help="a name, or a pattern such as 'dense.*'"
    )
    check.add_argument(
        "--expect-failure", action="append", metavar="PROPERTY", help="report it, but let it fail"
    )
    check.add_argument(
        "--explore", type=float, default=0, metavar="SECONDS", help="then let Hypothesis search"
    )
    _add_outputs(check)

    replay = command("replay", "run one case again")
    _add_backend(replay)
    replay.add_argument(
        "case", metavar="CASE", help="a case file, or a case as a finding prints it"
    )
    _add_outputs(replay)

    vectors = command("vectors", "write golden vectors: cases, expected results and tolerances")
    vectors.add_argument("folder", metavar="FOLDER", help="where to write; one set to a folder")
    _add_cases(vectors, effort=0.3)
    vectors.add_argument(
        "--target", "--layer", action="append", metavar="TARGET", help="default: encoder and dense"
    )
    _add_products(vectors)
    vectors.add_argument("--limits", metavar="FILE", help="a JSON file of what the port supports")

    judge = command("judge", "judge results that were computed elsewhere from golden vectors")
    judge.add_argument("vectors", metavar="VECTORS", help="the folder that `refnn vectors` wrote")
    judge.add_argument("results", metavar="RESULTS", help="a folder of files with the same names")
    _add_outputs(judge)

    locate = command(
        "locate", "find the first wrong output among those that a port of a model recorded"
    )
    locate.add_argument(
        "model", metavar="MODEL", help="a name or folder for refnn.pretrained, or file.py:module"
    )
    locate.add_argument(
        "dump",
        metavar="DUMP",
        help="safetensors: inputs.NAME, and each output under its part's name",
    )
    locate.add_argument("--dtype", help="what the port computed in; default: the narrowest in DUMP")
    _add_products(locate)
    locate.add_argument("--plot", metavar="PNG", help="draw each output's error over its tolerance")

    listing = command("list", "list the targets, built-in backends, properties or known deviations")
    listing.add_argument("what", choices=("targets", "backends", "properties", "deviations"))

    if arguments and arguments[0] in commands.choices:
        # Else an option between BACKEND and CASE would make argparse take the first for CASE.
        return commands.choices[arguments[0]].parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)


def _add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "backend",
        nargs="?",
        metavar="BACKEND",
        help="a built-in name (numpy, torch, e3x, ...), a .py file, or module:attribute",
    )
    parser.add_argument("--program", metavar="COMMAND", help="a program in any language instead")
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"for each call (default: {TIMEOUT:g}), or for a program's start and each answer (20)",
    )
    parser.add_argument("--device", help="for the torch backends, such as cuda")
    parser.add_argument(
        "--inject", action="append", metavar="NAME", help="run numpy with a known deviation"
    )


def _add_cases(parser: argparse.ArgumentParser, effort: float) -> None:
    parser.add_argument("--dtype", help="float64, float32 (the default), float16 or bfloat16")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    parser.add_argument(
        "--effort",
        type=float,
        default=effort,
        metavar="X",
        help=f"scales the number of cases (default: {effort:g})",
    )


def _add_products(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--products",
        metavar="FORMAT",
        help="tf32, bfloat16 or float16, if matrix products round their operands so",
    )


def _add_outputs(parser: argparse.ArgumentParser) -> None:
    _add_products(parser)
    parser.add_argument("--table", action="store_true", help="show a row for each property")
    parser.add_argument("--json", metavar="FILE", help="write the report; - for standard output")
    parser.add_argument("--save", metavar="FOLDER", help="write each finding's case as a case file")
    parser.add_argument(
        "--plot", metavar="PNG", help="draw a failing case's error over its tolerance"
    )
