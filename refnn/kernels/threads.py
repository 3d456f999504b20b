"""Run independent blocks on the threads that BLAS would otherwise use.

NumPy's elementwise operations use one core, and release the GIL. Giving each core whole blocks,
with BLAS held to one thread meanwhile, puts all the work on all the cores.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# BLAS's thread count belongs to the process, so only one caller at a time may lower it.
_BLAS_IS_LOWERED = threading.Lock()


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Like `map`, in order, with few results held at a time."""
    workers = min((library.num_threads for library in _blas().lib_controllers), default=1)
    if not 1 < workers <= len(items) or not _BLAS_IS_LOWERED.acquire(blocking=False):
        yield from map(function, items)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    try:
        with _blas().limit(limits=1), ThreadPoolExecutor(workers) as pool:
            pending: deque[Future[Result]] = deque()
            for item in items:
                pending.append(pool.submit(copy_context().run, function, item))  # np.errstate
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
    finally:
        _BLAS_IS_LOWERED.release()
