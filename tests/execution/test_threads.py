"""Threads change no result, and leave BLAS as they found it."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from refnn.execution import threads
from refnn.execution.threads import cores_for, map_blocks
from refnn.kernels import linear
from tests.layers.helpers import assert_same, encoder_case, silu


def blas_threads():
    return {library.num_threads for library in threads._blas().lib_controllers}


@pytest.fixture(autouse=True)
def two_threads():
    if not blas_threads():
        pytest.skip("this BLAS has no thread control, so refnn uses no threads")
    with threadpool_limits(2, "blas"):
        yield
        assert blas_threads() == {2}


@pytest.fixture
def callers(monkeypatch):
    """The threads that run a linear step."""
    seen, as_rows = set(), linear.as_rows

    def spy(x):
        seen.add(threading.current_thread())
        return as_rows(x)

    monkeypatch.setattr(linear, "as_rows", spy)
    return seen


@pytest.mark.parametrize("shape", [(260, 8, 64), (1, 900, 8)])
def test_results_do_not_depend_on_the_thread_count(shape):
    case = encoder_case(shape, "float", "bool").given(training=True, rng=0)
    results = []
    for count in 1, 2, 3:
        with threadpool_limits(count, "blas"):
            results.append({"y": case.output(), **case.gradients()})
            assert blas_threads() == {count}
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


def test_only_built_in_steps_run_on_other_threads(callers):
    case = encoder_case((130, 8, 64))
    case.options(activation=silu).results()
    case._replace(layer=case.layer.with_steps(case.layer.steps, local=True)).results()
    assert callers == {threading.current_thread()}
    case.results()
    assert len(callers) > 1


def test_blocks_come_in_order_with_one_blas_thread_and_the_callers_errstate():
    with cores_for(20), np.errstate(over="raise"):
        seen = list(map_blocks(lambda n: (n, blas_threads(), np.geterr()["over"]), range(20)))
    assert seen == [(n, {1}, "raise") for n in range(20)]


def test_an_exception_restores_blas_and_threads_still_work(callers):
    with pytest.raises(ZeroDivisionError), cores_for(8):
        list(map_blocks(lambda n: 1 / n, range(8)))
    assert blas_threads() == {2}
    encoder_case((130, 8, 64)).output()
    assert threading.current_thread() not in callers


def test_concurrent_callers():
    case = encoder_case((130, 8, 64)).given(training=True, rng=0)
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(lambda _: case.results(), range(6)):
            assert_same(results, case.results())


def test_each_worker_lowers_a_count_that_belongs_to_the_thread(monkeypatch):
    class PerThread(threading.local):
        """As MKL and OpenMP builds are."""

        num_threads = 2

        def set_num_threads(self, count):
            self.num_threads = count

    with monkeypatch.context() as patch:
        libraries = SimpleNamespace(lib_controllers=[PerThread()])
        patch.setattr(threads, "_blas", lambda: libraries)
        with cores_for(8):
            assert list(map_blocks(lambda _: blas_threads(), range(8))) == [{1}] * 8
        assert blas_threads() == {2}


@pytest.mark.skipif(os.name != "posix", reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_during_a_call_leaves_the_child_its_threads():
    entered, forked = threading.Event(), threading.Event()

    def call():
        with cores_for(8):
            entered.set()
            forked.wait()

    threading.Thread(target=call).start()
    entered.wait()
    if (child := os.fork()) == 0:
        try:
            before = blas_threads()
            with cores_for(8):
                workers = set(map_blocks(lambda _: threading.current_thread().name, range(8)))
            os._exit(not (before == blas_threads() == {2} and "MainThread" not in workers))
        finally:
            os._exit(2)
    forked.set()
    assert os.waitpid(child, 0)[1] == 0
    with cores_for(1):  # waits for the call to end
        pass
