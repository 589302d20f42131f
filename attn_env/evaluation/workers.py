"""Execution of jobs in this process, in local worker processes, or on a Dask cluster."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import closing, contextmanager
from functools import cache, partial
from itertools import islice
from typing import TYPE_CHECKING

import psutil
from joblib import Parallel, cpu_count, delayed, parallel_config

from ..errors import InputError
from ..progress import track_progress
from .jobs import JobResult, JobStore, Runnable, run_job

if TYPE_CHECKING:
    from distributed import Client

CONNECT_TIMEOUT_SECONDS = 10
PARENT_POLL_SECONDS = 0.5
IDLE_WORKER_SECONDS = 5
# One for each of the default folds.
MAX_DEFAULT_PROCESSES = 5
# A worker's peak memory over that of this process, which holds the same libraries and data.
WORKER_MEMORY_FACTOR = 3
WORKER_DIED = "Its process died, possibly for lack of memory."

# Yields results in completion order, and raises BrokenExecutor if a job kills its process.
Executor = Callable[[Sequence[Runnable]], Iterator[JobResult]]


@contextmanager
def open_executor(process_count: int | None, scheduler: str | None) -> Iterator[Executor]:
    """Yield an executor of local processes, or that of a Dask ``scheduler``.

    :param process_count: -1 for one per core; None for :func:`choose_process_count`
    """
    if scheduler is None:
        if process_count is not None and process_count < 1 and process_count != -1:
            raise InputError(
                f"--jobs must be 1 or more, or -1 for every core, not {process_count}."
            )
        # Chosen once, when the data is loaded: a job that killed a worker must not be retried here.
        get_count = cache(lambda: process_count or choose_process_count())
        yield lambda jobs: _execute_locally(get_count(), jobs)
        return
    if process_count not in (None, 1):
        raise InputError("Give either --jobs or --scheduler.")
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError('--scheduler needs Dask: pip install "dask[distributed]".') from error
    try:
        client = Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {scheduler}: {error}") from error
    with client:
        yield partial(_execute_on_cluster, client)


def choose_process_count() -> int:
    """Return one process per core, as far as the free memory and the limit allow."""
    worker_bytes = WORKER_MEMORY_FACTOR * psutil.Process().memory_info().rss
    memory_limit = psutil.virtual_memory().available // worker_bytes
    return max(1, min(cpu_count(), memory_limit, MAX_DEFAULT_PROCESSES))


def run_and_store(
    jobs: Sequence[Runnable], execute: Executor, store: JobStore, description: str, verbose: bool
) -> dict[str, str]:
    """Store each job as it finishes, and return the error of each failed one by key.

    :param description: the label of the progress bar, which is shown if ``verbose``
    """
    distinct_jobs, errors = list({job.key: job for job in jobs}.values()), {}
    with (
        track_progress(description, verbose and bool(jobs)) as report_progress,
        closing(run_jobs(distinct_jobs, execute)) as results,
    ):
        for finished_count, result in enumerate(results, 1):
            if result.metadata:
                store.add(result)
            else:
                store.remove(result.key)  # An outdated result must not replace the failed one.
                errors[result.key] = result.error
            report_progress(finished_count / len(distinct_jobs))
    return errors


def run_jobs(jobs: Sequence[Runnable], execute: Executor) -> Generator[JobResult]:
    """Yield the result of every job as it finishes, even if another job kills its process."""
    pending = {job.key: job for job in jobs}
    if not pending:
        return
    try:
        for result in execute(jobs):
            del pending[result.key]
            yield result
    except BrokenExecutor:
        if len(jobs) == 1:
            yield JobResult(jobs[0].key, error=WORKER_DIED)
            return
        # A broken pool does not identify the job that broke it, so bisect the remaining jobs.
        remaining = list(pending.values())
        yield from run_jobs(remaining[: len(remaining) // 2], execute)
        yield from run_jobs(remaining[len(remaining) // 2 :], execute)


def _execute_locally(process_count: int, jobs: Sequence[Runnable]) -> Iterator[JobResult]:
    with parallel_config(
        "loky",
        n_jobs=process_count,
        idle_worker_timeout=IDLE_WORKER_SECONDS,
        inner_max_num_threads=1,
        initializer=_start_parent_watchdog,
        initargs=(os.getpid(),),
    ):
        # Memory-mapped arrays would be read-only in a worker, unlike in a single process.
        parallel = Parallel(return_as="generator_unordered", batch_size=1, max_nbytes=None)
    results = parallel(delayed(run_job)(job) for job in jobs)
    try:
        for result in results:  # noqa: UP028 (`yield from` would close it before the block below)
            yield result
    finally:
        with warnings.catch_warnings(action="ignore"):  # joblib warns of cancelled tasks.
            results.close()


def _start_parent_watchdog(parent_pid: int) -> None:
    """Make this worker exit when its parent dies; loky would keep it for minutes."""

    def wait_and_exit() -> None:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_POLL_SECONDS)
        os._exit(1)

    if os.name == "posix":  # On Windows, getppid does not change when the parent dies.
        threading.Thread(target=wait_and_exit, daemon=True).start()


def _execute_on_cluster(client: Client, jobs: Sequence[Runnable]) -> Iterator[JobResult]:
    from distributed import KilledWorker, as_completed

    try:
        client.wait_for_workers(1, timeout=CONNECT_TIMEOUT_SECONDS)
    except TimeoutError as error:
        raise InputError("The Dask scheduler has no worker.") from error
    # Each task carries a copy of the study, so only two per thread are submitted at a time.
    submissions = (client.submit(partial(run_job, job), pure=False) for job in jobs)
    max_pending = 2 * max(1, sum(client.nthreads().values()))
    futures = as_completed(list(islice(submissions, max_pending)), loop=client.loop)
    try:
        for future in futures:
            futures.update(list(islice(submissions, 1)))
            yield future.result()
    except KilledWorker as error:
        raise BrokenExecutor(error) from error
    finally:
        client.cancel(list(futures.futures))
