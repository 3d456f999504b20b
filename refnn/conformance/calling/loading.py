"""Find the backend that a name, a file or `module:attribute` stands for."""

import difflib
import importlib
import inspect
import os
import shlex
import sys
import types
from pathlib import Path
from typing import Any

from refnn.conformance.calling.program import Program

# Each name's adapter, and the extra that installs its framework.
BUILT_IN = {
    "numpy": ("refnn.backends.numpy:Numpy", ""),
    "torch": ("refnn.backends.torch:Torch", "torch"),
    "torch-fastpath": ("refnn.backends.torch:TorchFastPath", "torch"),
    "torch-math": ("refnn.backends.torch_kernels:Math", "torch"),
    "torch-flash": ("refnn.backends.torch_kernels:Flash", "torch"),
    "torch-efficient": ("refnn.backends.torch_kernels:Efficient", "torch"),
    "torch-cudnn": ("refnn.backends.torch_kernels:Cudnn", "torch"),
    "torch-flex": ("refnn.backends.torch_kernels:Flex", "torch"),
    "torch-kernels": ("refnn.backends.torch_kernels:Kernels", "torch"),
    "jax": ("refnn.backends.jax:Jax", "flax"),
    "onnxruntime-kernels": ("refnn.backends.onnxruntime_kernels:Kernels", "onnxruntime"),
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
    if isinstance(backend, Program) and not backend.is_open:
        raise ValueError("a Program runs within its block; write: with Program(...) as backend:")
    if options and not (inspect.isclass(backend) and _takes(backend, options)):
        raise ValueError(f"the backend {source} takes no {', '.join(options)}")
    try:
        return backend(**options) if inspect.isclass(backend) else backend
    except Exception as error:
        raise ValueError(f"the backend {source} could not be made: {_described(error)}") from error


def _takes(cls: type, options: dict[str, Any]) -> bool:
    try:
        return bool(inspect.signature(cls).bind_partial(**options))
    except TypeError:
        return False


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
    # A path may have colons of its own.
    if not (place and _is_dotted(attribute)) or target.endswith(".py"):
        place, attribute = target, ""
    is_file = place.endswith(".py") or os.sep in place or Path(place).is_file()
    if name in BUILT_IN or not is_file:
        found = _from_module(place, name, extra)
    else:
        found = _from_file(Path(place))
    for part in filter(None, attribute.split(".")):
        if not hasattr(found, part):
            raise ValueError(f"the backend {place} has no attribute {attribute!r}")
        found = getattr(found, part)
    return found


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def _from_module(module: str, name: str, extra: str) -> Any:
    if name not in BUILT_IN:
        _search_too(Path.cwd())  # as `python -m` does, which a console script does not
    try:
        if _is_dotted(module):
            return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and extra:
            raise ValueError(
                f"the backend {name} needs {missing}, which is not installed; in refnn's "
                f'folder, run: pip install ".[{extra}]"'
            ) from None
        if not (missing and f"{module}.".startswith(f"{missing}.")):
            raise _not_imported(module, error) from error
    close = difflib.get_close_matches(name, BUILT_IN, 1)
    raise ValueError(
        f"there is no backend {name!r}; expected one of {', '.join(BUILT_IN)}, a .py file or "
        "module:attribute" + (f". Did you mean {close[0]}?" if close else "")
    )


def _from_file(path: Path) -> Any:
    if not path.exists():
        raise ValueError(f"the backend file {path} does not exist")
    if path.suffix != ".py" or not path.is_file():
        raise ValueError(f"the backend {path} is not a .py file; to run a program, use --program")
    _search_too(path.resolve().parent)  # so that it can import its neighbours
    module = types.ModuleType(f"refnn_backend_{path.stem}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module
    try:
        # An import would leave a __pycache__, which hides an edit made within the same second.
        exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise _not_imported(path, error) from error
    return module


def _not_imported(place: object, error: BaseException) -> ValueError:
    return ValueError(f"the backend {place} could not be imported: {_described(error)}")


def _search_too(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
