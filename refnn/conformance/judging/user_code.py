"""Keep the noise on a user's arrays, or refuse the function that loses it.

`np.asarray` and `np.zeros` give plain arrays, whatever goes into them, and NumPy has no hook for
that. So while a user's reference runs, those few functions are replaced. For every other caller the
replacements do just what the originals do.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import autograd.numpy as anp
import numpy as np

from refnn.conformance.judging.noise import ROUNDING, Constant, Noisy, NotModelled, noisy
from refnn.core.arrays import Array
from refnn.execution.tracing import is_traced

_CONVERTING = ("array", "asarray", "ascontiguousarray")
_BUFFERS = ("empty", "zeros", "ones", "full")
_TABLES = ("arange", "linspace")
_TRUSTED = ("numpy", "refnn")
_LOCK = threading.RLock()


def _package(frame: FrameType | None) -> str:
    return str(frame and frame.f_globals.get("__name__")).partition(".")[0]


def _holds_data(value: Any) -> bool:
    return type(value) is Noisy or (
        isinstance(value, list | tuple) and any(map(_holds_data, value))
    )


def _keeping_noise(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        caller = _package(sys._getframe(1))
        # SciPy fills its buffers in compiled code. Left plain, they give it away.
        if (
            ROUNDING.get(None) is None
            or caller in _TRUSTED
            or (caller == "scipy" and name in _BUFFERS)
        ):
            return original(*args, **kwargs)
        if name in _CONVERTING and args and is_traced(args[0]):
            return args[0]
        result, is_data = original(*args, **kwargs), name in _BUFFERS or _holds_data(args[:1])
        if type(result) is not np.ndarray:
            return result
        if result.dtype.kind == "f" and (name in _TABLES or is_data):
            exact = original(args[0]) if name in _CONVERTING else result  # not through float32
            return noisy(
                exact.astype(np.float64).reshape(result.shape), Noisy if is_data else Constant
            )
        return result.view(Constant) if name in _TABLES and result.dtype.kind == "i" else result

    return function


@contextlib.contextmanager
def numpy_keeping_noise() -> Iterator[None]:
    with _LOCK, contextlib.ExitStack() as stack:
        for module, names in (
            (np, _CONVERTING),
            (np, _BUFFERS + _TABLES),
            (anp, _BUFFERS + _TABLES),
        ):
            for name in names:
                stack.callback(setattr, module, name, original := getattr(module, name))
                setattr(module, name, _keeping_noise(name, original))
        yield


def require_noise_throughout(run: Callable[[], tuple[Any, list[float]]]) -> None:
    """Refuse a function in which a plain array depends on the input.

    `run` perturbs the input anew, and returns the result and a trace of the plain arrays that met
    it.
    """
    called: dict[str, None] = {}

    def note(frame: FrameType, event: str, argument: Any) -> None:
        home, caller = _package(frame), _package(frame.f_back)
        known = (*_TRUSTED, "autograd", *sys.stdlib_module_names)
        if (
            event == "c_call"
            and home not in known
            and argument.__name__ in (*_CONVERTING, "tolist")
        ):
            called[argument.__name__] = None
        elif event == "call" and home != caller and home not in known and caller not in known:
            called[f"{home}.{frame.f_code.co_name}"] = None

    (first, met), (second, met_again) = run(), run()
    if met == met_again and (isinstance(first, Noisy) or _same(first, second)):
        return
    before = sys.getprofile()
    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(before)
    suspects = ", ".join(list(called)[:4]) or "compiled code or a copy into a plain array"
    raise NotModelled(f"an operation that returns a plain array ({suspects})")


def _same(a: Array, b: Array) -> bool:
    return np.array_equal(a, b, equal_nan=True)
