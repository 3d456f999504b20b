"""Find the backend that a name, a file or `module:attribute` stands for."""

import difflib
import importlib
import importlib.util
import inspect
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from refnn.conformance.program import Program

# Each name's adapter, and the extra that installs its framework.
BUILT_IN = {
    "numpy": ("refnn.backends.numpy:Numpy", ""),
    "torch": ("refnn.backends.torch:Torch", "torch"),
    "torch-fastpath": ("refnn.backends.torch:TorchFastPath", "torch"),
    "e3x": ("refnn.backends.e3x:E3x", "e3x"),
    "flax": ("refnn.backends.flax:Flax", "flax"),
    "onnxruntime": ("refnn.backends.onnxruntime:OnnxRuntime", "onnxruntime"),
    "e3nn": ("refnn.backends.e3nn:E3nn", "e3nn"),
    "mlx": ("refnn.backends.mlx:Mlx", "mlx"),
}


def load_backend(source: Any, **options: Any) -> Any:
    """Load a built-in name, "file.py", "file.py:attribute", "module" or "module:attribute".

    A class is called with `options`. Any other object is a backend as it is.
    """
    backend = _found(os.fspath(source)) if isinstance(source, str | os.PathLike) else source
    if not inspect.isclass(backend):
        if options:
            raise ValueError(f"the backend {source} takes no {', '.join(options)}")
        return backend
    try:
        return backend(**options)
    except Exception as error:
        raise ValueError(f"the backend {source} could not be made: {_described(error)}") from error


def names_of(source: Any) -> tuple[str, str]:
    """What to call a backend, and the start of the command that replays a case on it."""
    if inspect.ismodule(source) and (file := getattr(source, "__file__", None)):
        source = source.__name__ if source.__package__ else file
    if isinstance(source, str | os.PathLike):
        return os.fspath(source), shlex.join(["refnn", "replay", os.fspath(source)])
    if isinstance(source, Program):
        command = shlex.join(source.command)
        return command, shlex.join(["refnn", "replay", "--program", command])
    return getattr(source, "__name__", type(source).__name__), "refnn replay BACKEND"


def _found(name: str) -> Any:
    target, extra = BUILT_IN.get(name, (name, ""))
    place, _, attribute = target.rpartition(":")
    if (
        not place
        or not all(part.isidentifier() for part in attribute.split("."))
        or target.endswith(".py")
    ):
        place, attribute = target, ""
    is_file = place.endswith(".py") or os.sep in place
    if is_file and not Path(place).is_file():
        raise ValueError(f"the backend file {place} does not exist")
    try:
        found = _from_file(Path(place)) if is_file else _from_module(place, name in BUILT_IN)
    except ModuleNotFoundError as error:
        if extra:
            raise ValueError(
                f"the backend {name} needs {error.name}, which is not installed; in refnn's "
                f'folder, run: pip install ".[{extra}]"'
            ) from None
        if not is_file and f"{place}.".startswith(f"{error.name}."):
            close = difflib.get_close_matches(name, BUILT_IN, 1)
            raise ValueError(
                f"there is no backend {name!r}; expected one of {', '.join(BUILT_IN)}, a .py "
                "file or module:attribute" + (f". Did you mean {close[0]}?" if close else "")
            ) from None
        raise ValueError(
            f"the backend {place} could not be imported: {_described(error)}"
        ) from error
    except (Exception, SystemExit) as error:
        raise ValueError(
            f"the backend {place} could not be imported: {_described(error)}"
        ) from error
    for part in filter(None, attribute.split(".")):
        if not hasattr(found, part):
            raise ValueError(f"the backend {place} has no attribute {attribute!r}")
        found = getattr(found, part)
    return found


def _from_module(name: str, built_in: bool) -> Any:
    if not built_in:
        _search_too(Path.cwd())  # as `python -m` does, which a console script does not
    return importlib.import_module(name)


def _from_file(path: Path) -> Any:
    _search_too(path.resolve().parent)  # so that it can import its neighbours
    name = f"refnn_backend_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ValueError("it is not a .py file; to run a program, use --program")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search_too(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
