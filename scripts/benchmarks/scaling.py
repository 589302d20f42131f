"""Time and peak memory on a small study, and at ten times its size, with time as a factor.

It has 60 recordings of 10 s in 2 classes, with 4 channels at 30 Hz. `evaluate` has one 50/50 split,
on which DTS-ERA makes 10 updates and SM²-MRS 10 sweeps.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from agents import DTSERAClassifier
from attn_env import Study, evaluate, study_from_arrays
from attn_env.evaluation.auditing import compute_ridge_p_value
from attn_env.evaluation.checks import check_study
from attn_env.evaluation.measuring import measure_subset
from attn_env.evaluation.outputs import Evaluation
from attn_env.report.analysis import Analysis
from attn_env.report.run import Run
from attn_env.report.writing import render_report
from mixture import SM2MRSClassifier

from .timing import Cost, Table, format_duration, format_ratio, time_once

BASELINE_SIZE = {"recordings": 60, "seconds": 10, "channels": 4, "classes": 2}
PERMUTATION_COUNT = 999


def simulate_random_walks(recordings: int, seconds: int, channels: int, classes: int) -> Study:
    """Return random walks that jump now and then, with a twentieth of the samples lost."""
    rng, rate = np.random.default_rng(0), 30
    values = rng.standard_t(2, (recordings, channels, seconds * rate)).cumsum(-1)
    np.copyto(values, np.nan, where=rng.random((recordings, 1, seconds * rate)) < 0.05)
    participants = np.arange(recordings)
    names = ["gaze.x", "gaze.y", *(f"sensor.c{index}" for index in range(channels - 2))]
    return study_from_arrays(values, participants % classes, participants, rate, names)


def iter_workloads(study: Study, directory: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yield the steps of an evaluation with one split. Each must run before the next."""
    yield "`check`", lambda: check_study(study)
    yield "Permutation test", lambda: compute_ridge_p_value(study, PERMUTATION_COUNT, seed=0)
    mixture = SM2MRSClassifier(restarts=1, sweeps=8, supervised_sweeps=2)
    models = {"dts-era": DTSERAClassifier(updates=10), "sm2-mrs": mixture}
    evaluations: list[Evaluation] = []

    def evaluate_models(*names: str) -> None:
        """Fit the last of ``names``, and reuse the stored jobs of the others."""
        location = {"resume" if evaluations else "out": directory}
        options = {"test_share": 0.5, "audit": False, "measures": False, "completion": False}
        evaluations.append(evaluate(study, {n: models[n] for n in names}, **location, **options))  # type: ignore[arg-type]

    yield "`evaluate` DTS-ERA", lambda: evaluate_models("dts-era")
    yield "`evaluate` SM²-MRS", lambda: evaluate_models("dts-era", "sm2-mrs")
    results, protocol = evaluations[-1].results[0], evaluations[-1].config.protocol
    yield "Measures and time courses", lambda: measure_subset(results, None, protocol)
    yield "Patterns", lambda: Analysis(Run(directory), study).table
    yield "Report, with patterns", lambda: render_report(Run(directory), study)


def measure_steps(size: dict[str, int]) -> dict[str, Cost]:
    with TemporaryDirectory() as directory:
        workloads = iter_workloads(simulate_random_walks(**size), Path(directory))
        return {name: time_once(work) for name, work in workloads}


def format_cost(cost: Cost, baseline: Cost | None = None) -> str:
    seconds = format_ratio(cost, baseline) if baseline else format_duration(cost.seconds)
    return seconds if cost.memory is None else f"{seconds}, {cost.memory / 1e6:,.0f} MB"


def build_table() -> Table:
    measure_steps(BASELINE_SIZE | {"recordings": 16})  # Loads the libraries and compiled code.
    baseline = measure_steps(BASELINE_SIZE)
    columns = [measure_steps(BASELINE_SIZE | {key: 10 * n}) for key, n in BASELINE_SIZE.items()]
    yield ["Work", "Baseline", *(f"{key.title()} x 10" for key in BASELINE_SIZE)]
    for work, cost in baseline.items():
        yield [work, format_cost(cost), *(format_cost(costs[work], cost) for costs in columns)]
