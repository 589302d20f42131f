"""The pool of threads for independent torch computations."""

import threading
from concurrent.futures import CancelledError

import pytest
import torch
from threadpoolctl import threadpool_limits

from attn_env.backbone.parallel import TaskPool
from attn_env.backbone.runtime import use_threads

CPU = torch.device("cpu")


def test_caller_and_background_thread_run_tasks_concurrently():
    barrier = threading.Barrier(2, timeout=60)

    def wait_for_other_task():
        barrier.wait()
        return torch.get_num_threads()

    with use_threads(2), TaskPool(1, CPU) as pool:
        tasks = [pool.submit(wait_for_other_task) for _ in range(2)]
        pool.complete_tasks()
    assert [task.get_result() for task in tasks] == [1, 1]


def test_thread_limit_of_an_evaluation_job_starts_no_thread():
    before = threading.active_count()
    with use_threads(2), threadpool_limits(1), TaskPool(1, CPU) as pool:
        assert pool.submit(threading.active_count).get_result() <= before


def test_error_in_the_caller_stops_a_running_task():
    started = threading.Event()

    def run_until_closed(pool):
        started.set()
        while True:
            pool.raise_if_closed()

    with use_threads(2), pytest.raises(KeyboardInterrupt), TaskPool(1, CPU) as pool:  # noqa: PT012
        task = pool.submit(run_until_closed, pool)
        started.wait(60)
        raise KeyboardInterrupt
    with pytest.raises(CancelledError):
        task.get_result()


def test_error_in_a_task_reaches_the_caller():
    with use_threads(2), TaskPool(1, CPU) as pool:
        pool.submit(divmod, 1, 0)
        with pytest.raises(ZeroDivisionError):
            pool.complete_tasks()
