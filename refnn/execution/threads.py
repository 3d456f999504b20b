"""Run independent blocks on the cores that BLAS would otherwise use.

NumPy's elementwise operations use one core, and release the GIL. Giving each core whole blocks
puts all the work on all the cores. BLAS is held to one thread for the whole call, because its
idle threads spin on the cores that the blocks need.

BLAS's thread count may belong to the process, and it changes the last bits of a sum. So a call that
lowers it runs alone, while any number of other calls run together.
"""

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import copy_context
from typing import Any, TypeVar

from refnn.kernels.steps import Step

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Gate:
    """As a context manager, it admits a call that leaves BLAS as it is."""

    def __init__(self) -> None:
        self.door = threading.Lock()  # held throughout by a call that runs alone
        self.inside: list[None] = []
        self.someone_left = threading.Event()
        self.lowered: dict[Any, int] = {}  # each library's own thread count

    def __enter__(self) -> None:
        with self.door:
            self.inside.append(None)

    def __exit__(self, *_: object) -> None:
        self.inside.pop()
        if self.door.locked():
            self.someone_left.set()

    @contextlib.contextmanager
    def for_blocks(self, count: int) -> Iterator[None]:
        with self.door:
            counts = {library: library.num_threads for library in _blas().lib_controllers}
            if 1 < (workers := min(counts.values(), default=1)) <= count:
                while self.inside:
                    self.someone_left.wait()
                    self.someone_left.clear()
                try:
                    _caller.workers, self.lowered = workers, counts
                    _lower_blas()
                    yield
                finally:
                    _caller.workers = 1
                    self.restore_blas()
                return
        with self:
            yield

    def restore_blas(self) -> None:
        for library, count in self.lowered.items():
            library.set_num_threads(count)
        self.lowered = {}


def _lower_blas() -> None:
    for library in _blas().lib_controllers:
        if library.num_threads != 1:
            library.set_num_threads(1)


_gate, _caller = _Gate(), threading.local()


def core_count() -> int:
    """As many as BLAS may use, which is what a user limits."""
    return min((library.num_threads for library in _blas().lib_controllers), default=1)


def cores_for(blocks: int) -> AbstractContextManager[None]:
    """Within this, `map_blocks` uses as many threads as BLAS has, if `blocks` can fill them.

    It is not re-entrant, so no code of a user's may run within it.
    """
    return _gate.for_blocks(blocks) if blocks > 1 else _gate


@functools.lru_cache(maxsize=64)
def gated(step: Step) -> Step:
    """A built-in step for a chain that also runs a user's code."""

    def within(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with _gate:
                return function(*arguments)

        return call

    return Step(*map(within, step))


def map_blocks(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Like `map`, in order, with few results held at a time."""
    workers = getattr(_caller, "workers", 1)
    if not 1 < workers <= len(items):
        yield from map(function, items)
        return

    def task(item: Item) -> Result:
        _lower_blas()  # with MKL or OpenMP, each thread has a count of its own
        return function(item)

    pending: deque[Any] = deque()
    try:
        for n, item in enumerate(items):
            try:
                pending.append(_pool(workers).submit(copy_context().run, task, item))
            except RuntimeError:  # Python starts no work on a pool once the main thread has ended
                yield from (future.result() for future in pending)
                yield from map(function, items[n:])
                return
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:  # none may start once BLAS has its threads again
            future.cancel() or future.exception()


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@functools.cache
def _pool(workers: int) -> Any:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(workers, thread_name_prefix="refnn")


def _after_fork() -> None:
    """A forked child has none of its parent's threads, and so none of their calls."""
    global _gate
    _gate.restore_blas()
    _gate = _Gate()
    _pool.cache_clear()


if os.name == "posix":
    os.register_at_fork(after_in_child=_after_fork)
