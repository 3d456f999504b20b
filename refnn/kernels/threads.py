"""Run independent blocks on the cores that BLAS would otherwise use.

NumPy's elementwise operations use one core, and release the GIL. Giving each core whole blocks
puts all the work on all the cores. BLAS is held to one thread for the whole call, because its
idle threads spin on the cores that the blocks need.
"""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# BLAS's thread count belongs to the process, so only one caller at a time may lower it.
_LOWERING = threading.Lock()
_caller = threading.local()


def cores_for(blocks: int) -> AbstractContextManager[None]:
    """Within this, `map_blocks` uses as many threads as BLAS has, if `blocks` can fill them."""
    return _cores_for(blocks) if blocks > 1 else nullcontext()


def map_blocks(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Like `map`, in order, with few results held at a time."""
    workers = getattr(_caller, "workers", 1)
    if not 1 < workers <= len(items):
        yield from map(function, items)
        return
    pending: deque[Any] = deque()
    for item in items:
        pending.append(_pool(workers).submit(copy_context().run, function, item))  # np.errstate
        if len(pending) > 2 * workers:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


@contextmanager
def _cores_for(blocks: int) -> Iterator[None]:
    workers = min((library.num_threads for library in _blas().lib_controllers), default=1)
    if not 1 < workers <= blocks or not _LOWERING.acquire(blocking=False):
        yield
        return
    try:
        _caller.workers = workers
        with _blas().limit(limits=1):
            yield
    finally:
        _caller.workers = 1
        _LOWERING.release()


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@functools.cache
def _pool(workers: int) -> Any:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(workers, thread_name_prefix="refnn")


if os.name == "posix":  # a forked child has none of its parent's threads
    os.register_at_fork(after_in_child=_pool.cache_clear)
