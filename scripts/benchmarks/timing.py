"""Measure and format the time and peak memory of workloads."""

import ctypes
import gc
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

Workload = Callable[[], object]
Table = Iterator[list[str]]
HEADER = ["Work", "Ours", "At best", "MB", "Peer", "Its", "MB", "Ratio"]
ROUNDS, ROUND_SECONDS = 7, 0.2


class Cost(NamedTuple):
    """The seconds per call in each round, and the increase in peak memory in bytes."""

    timings: list[float]
    memory: int | None

    @property
    def seconds(self) -> float:
        return median(self.timings)

    def format_cells(self, count: float | None) -> list[str]:
        """Return the median and best time, as rates if a call has ``count`` items, and the MB."""
        cells = [
            format_rate(count / s) if count else format_duration(s)
            for s in (self.seconds, min(self.timings))
        ]
        return [*cells, "" if self.memory is None else f"{self.memory / 1e6:,.0f}"]


def time_workloads(*factories: Callable[[], Workload], rounds: int = ROUNDS) -> list[Cost]:
    """Time the workloads that ``factories`` build, interleaved so that load changes affect all.

    Peak memory covers building a workload and one untimed call.
    """
    workloads, peaks = [], []
    for build in factories:
        before = _reset_peak_memory()
        workloads.append(build())
        workloads[-1]()
        peaks.append(before and _read_process_status("VmHWM") - before)
    timings = [[time_call(work) for work in workloads] for _ in range(rounds)]
    return [
        Cost(list(seconds), peak)
        for seconds, peak in zip(zip(*timings, strict=True), peaks, strict=True)
    ]


def time_once(work: Workload) -> Cost:
    """Return the cost of one call, for work that is too long to repeat."""
    before, start = _reset_peak_memory(), time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    return Cost([seconds], before and _read_process_status("VmHWM") - before)


def time_call(work: Workload, min_seconds: float = ROUND_SECONDS) -> float:
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < min_seconds:
        work()
        calls += 1
    return (time.perf_counter() - start) / calls


def format_row(
    work: str, ours: Cost, peer: str = "", peer_cost: Cost | None = None, count: float | None = None
) -> list[str]:
    """Return a row under ``HEADER``. A ratio of medians above 1 means that ours is faster."""
    if peer_cost is None:
        return [work, *ours.format_cells(count), peer, "", "", ""]
    return [
        work,
        *ours.format_cells(count),
        peer,
        *peer_cost.format_cells(count)[::2],
        format_ratio(peer_cost, ours),
    ]


def format_ratio(larger: Cost, smaller: Cost) -> str:
    return f"{float(f'{larger.seconds / smaller.seconds:.2g}'):g}x"


def format_rate(per_second: float) -> str:
    return f"{float(f'{per_second:.3g}'):,.0f}/s"


def format_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"


def _reset_peak_memory() -> int | None:
    """Release freed memory, reset the peak and return the resident bytes; None off Linux."""
    if sys.platform != "linux":
        return None
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _read_process_status("VmRSS")


def _read_process_status(name: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])
