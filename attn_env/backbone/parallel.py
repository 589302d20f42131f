"""Run independent torch computations on spare cores.

Each operation keeps its own thread count, so results do not depend on the number of cores. Unlike
OpenMP's threads, these never wait for each other, so a busy core slows only its own task.
"""

from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from typing import Self

import torch

# Python's global interpreter lock limits the gain from further threads.
MAX_WORKER_COUNT = 4


class Task[Result]:
    """A call that a thread of ``executor`` runs, unless the submitting thread starts it first."""

    def __init__(self, call: Callable[[], Result], executor: ThreadPoolExecutor | None) -> None:
        self._call = call
        self._future: Future[Result] = executor.submit(call) if executor else Future()

    def run_if_pending(self) -> None:
        """Run the call in this thread, unless it has already started."""
        if self._future.cancel():
            self._future = Future()
            self._future.set_result(self._call())

    def is_done(self) -> bool:
        """Return whether the call has returned or raised."""
        return self._future.done()

    def get_result(self) -> Result:
        """Return the call's result or raise its exception, waiting if it is running."""
        self.run_if_pending()
        return self._future.result()


class TaskPool:
    """A context in which tasks run in background threads, and in the calling one when it waits.

    Torch's thread count on entry is the number of cores to use. So ``OMP_NUM_THREADS``,
    ``threadpoolctl`` and joblib's workers all limit it. On exit, unfinished tasks are cancelled.

    :param thread_count: torch's threads per operation inside the context
    :param device: on a GPU, the tasks run one after another in the calling thread
    :param is_parallel: False has the same effect, for tasks that are too short to gain
    """

    def __init__(self, thread_count: int, device: torch.device, is_parallel: bool = True) -> None:
        self._thread_count, self._core_count = thread_count, torch.get_num_threads()
        worker_count = min(self._core_count // thread_count, MAX_WORKER_COUNT)
        self._executor = None
        if is_parallel and worker_count > 1 and device.type == "cpu":
            self._executor = ThreadPoolExecutor(
                worker_count - 1, initializer=torch.set_num_threads, initargs=(thread_count,)
            )
        self._tasks: list[Task] = []
        self._is_closed = False

    def __enter__(self) -> Self:
        torch.set_num_threads(self._thread_count)
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_closed = True
        try:
            if self._executor:
                self._executor.shutdown(cancel_futures=True)
        finally:
            torch.set_num_threads(self._core_count)

    def submit[Result](self, function: Callable[..., Result], *arguments: object) -> Task[Result]:
        """Schedule ``function(*arguments)``, which must set its own gradient mode."""
        self._tasks.append(task := Task(partial(function, *arguments), self._executor))
        return task

    def complete_tasks(self, on_progress: Callable[[float], object] = lambda _: None) -> None:
        """Run or wait for every submitted task, calling ``on_progress`` with the fraction done."""
        tasks, self._tasks = self._tasks, []
        for step in (Task.run_if_pending, Task.get_result):
            for task in tasks:
                step(task)
                on_progress(sum(map(Task.is_done, tasks)) / len(tasks))

    def raise_if_closed(self) -> None:
        """Raise ``CancelledError`` once the context is exiting. Long tasks call this regularly."""
        if self._is_closed:
            raise CancelledError
