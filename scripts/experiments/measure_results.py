"""Measure the results of docs/guides/measures.md."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl
import tyro
from scipy.io import loadmat
from scipy.ndimage import gaussian_filter1d
from scipy.stats import norm
from sklearn.metrics import cohen_kappa_score

from attn_env import Recording, Stream, Study, load_study, study_from_frame
from attn_env.features.gaze import detect_gaze_events
from attn_env.measures import MeasureExtractor, compute_measures, compute_time_courses
from attn_env.measures.comparison import Cells, build_test_table
from attn_env.measures.time_courses import TimeGrid, build_time_courses, find_onsets
from attn_env.stats.paired import compute_paired_difference

from .markdown import print_table

Rows = Iterator[Sequence[object]]
LUND_SACCADE = 2


def get_data_directory(name: str) -> Path:
    """Return the directory of the public data set ``name``."""
    return Path(os.environ["ATTN_ENV_DATA"], name)


def simulate_reading(
    rng: np.random.Generator,
    rate: float,
    fixation_seconds: float = 0.25,
    amplitude: float = 60.0,
    noise: float = 1.0,
    seconds: float = 30.0,
) -> Stream:
    """Return gaze in pixels on lines of text. A seventh of the saccades are regressions."""
    times, points = [0.0], [(100.0, 0.0)]
    while times[-1] < seconds:
        x, y = points[-1]
        shift = amplitude * rng.uniform(0.7, 1.3) * (-1 if rng.random() < 1 / 7 else 1)
        target = (100.0, y - 30) if x + shift > 1000 else (x + shift, y)
        end = times[-1] + max(rng.gamma(9, fixation_seconds / 9), 0.08)
        times += [end, end + 0.025 + abs(target[0] - x) / 20_000]
        points += [(x, y), target]
    time = np.arange(0, seconds, 1 / rate)
    values = np.column_stack([np.interp(time, times, axis) for axis in np.transpose(points)])
    return Stream(time, values + rng.normal(0, noise, values.shape), ("x", "y"))


def simulate_null_study(seed: int) -> Study:
    """Return two recordings of 20 readers, who differ by age and in traits of their own."""
    rng = np.random.default_rng(seed)
    recordings = []
    for person in range(20):
        age = rng.normal(1.5 * (person % 2))
        fixation_seconds = 0.3 + 0.03 * age + rng.normal(0, 0.02)
        amplitude, noise, seconds = rng.lognormal(np.log([60, 1, 4]), [0.2, 0.4, 0.3])
        offset = rng.normal(age, 1)
        for index in range(2):
            gaze = simulate_reading(rng, 60, fixation_seconds, amplitude, noise, seconds)
            drift = gaussian_filter1d(rng.normal(0, 8, len(gaze.time)), 20)
            streams = {"gaze": gaze, "pupil": Stream(gaze.time, offset + drift[:, None], ("size",))}
            meta = {"age": str(age)}
            recordings.append(Recording(f"{person}/{index}", streams, str(person), None, meta))
    return Study(recordings)


def iter_null_rows(seeds: range) -> Rows:
    """Count the studies without an effect in which each family of tests has a finding."""
    counts: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(2, dtype=int))
    for seed in seeds:
        study = simulate_null_study(seed)
        extractor = MeasureExtractor(study)
        grid = TimeGrid(extractor, find_onsets(study))
        values, traces = extractor.compute_recordings(), grid.bin_channels()
        ranks = np.random.default_rng([seed, 1]).permutation(20).repeat(2)
        designs = {
            "equal classes": ranks % 2,
            "80:20 classes": ranks < 4,
            "three classes": ranks % 3,
            "paired": np.arange(40) % 2,
            "classes differ in age": np.arange(40) // 2 % 2,
            "the same, adjusted for age": np.arange(40) // 2 % 2,
        }
        for design, labels in designs.items():
            covariates = ["age"] if "adjusted" in design else []
            cells = Cells(study.relabel(labels), covariates, study.groups)
            tests = build_test_table(cells, extractor.measures, values)
            clusters = build_time_courses(cells, grid.bins, traces).clusters
            counts[design] += [(tests["q"] <= 0.05).any(), len(clusters) > 0]
    yield "Design", "Measures", "Time courses"
    yield from ((design, *row) for design, row in counts.items())


def load_lund(part: Literal["development", "test"]) -> list[tuple[np.ndarray, ...]]:
    """Return the times, positions and saccade labels of each coder's files, for half the people."""
    paths = sorted(get_data_directory("lund2013").glob("*/*.mat"))
    people = sorted({path.name[:4] for path in paths})[part == "test" :: 2]
    files: list[tuple[np.ndarray, ...]] = []
    for path in (path for path in paths if path.name[:4] in people):
        rows = loadmat(path, simplify_cells=True)["ETdata"]["pos"]
        step = np.median(np.diff(rows[:, 0])) / 1e6
        time = np.arange(len(rows)) * (step if 0.001 < step < 0.01 else 0.002)
        is_lost = (rows[:, 3:5] == 0).all(axis=1, keepdims=True)
        files.append((time, np.where(is_lost, np.nan, rows[:, 3:5]), rows[:, 5] == LUND_SACCADE))
    return files


def compute_lund_kappa(part: Literal["development", "test"]) -> float:
    """Return Cohen's kappa between the detected and the coded saccade samples."""
    files = load_lund(part)
    detected = [detect_gaze_events(t, xy).find_saccade_samples(t) for t, xy, _ in files]
    return cohen_kappa_score(np.concatenate(detected), np.concatenate([f[2] for f in files]))


def iter_lund_rows() -> Rows:
    """Compare the detector, and the noise-adaptive one of pymovements, with the coders."""
    from pymovements.events import microsaccades
    from pymovements.transforms.numpy import pos2vel

    yield "Participants", "attn-env", "pymovements"
    for part in ("development", "test"):
        files, detected = load_lund(part), []
        for time, positions, _ in files:
            velocities = pos2vel(positions, 1 / time[1], method="smooth")
            events = microsaccades(velocities, np.rint(1000 * time).astype(int)).frame
            spans = events.select("onset", "offset").to_numpy()
            milliseconds = np.rint(1000 * time)[:, None]
            detected.append(((spans[:, 0] <= milliseconds) & (milliseconds <= spans[:, 1])).any(1))
        kappa = cohen_kappa_score(np.concatenate(detected), np.concatenate([f[2] for f in files]))
        yield part, f"{compute_lund_kappa(part):.2f}", f"{kappa:.2f}"


def iter_rate_rows() -> Rows:
    """Measure simulated reading with fixations of 250 ms at several sampling rates."""
    names = ["gaze.fixation_duration", "gaze.saccade_amplitude", "gaze.regression_fraction"]
    yield "Hz", *names
    for rate in (1000, 250, 60, 30, 10):
        gaze = simulate_reading(np.random.default_rng(0), rate, seconds=300)
        row = compute_measures(Study([Recording("r", {"gaze": gaze})])).select(names).row(0)
        yield rate, *(f"{value:.3g}" for value in row)


def load_cochlear() -> Study:
    """Return the proportions of looks to four pictures, with one recording per listener."""
    rows = pl.read_csv(get_data_directory("cochlear") / "ci.csv.gz")
    looks = rows.with_columns(channel="looks." + pl.col("LookType").str.to_lowercase())
    name = pl.col("Subject").cast(pl.String)
    return study_from_frame(
        looks.pivot("channel", values="Fixations", index=["Subject", "protocol", "Time"]).select(
            pl.selectors.starts_with("looks."),
            recording=name,
            participant=name,
            label="protocol",
            time=pl.col("Time") / 1000,
        )
    )


def plant_shift(maze: Study, shift: float, seed: int) -> Study:
    """Assign the children to two random classes, and shift one's gaze right from 8 to 11 s."""
    children = np.random.default_rng(seed).permutation(np.unique(maze.groups))
    recordings = []
    for recording in maze:
        is_shifted, gaze = recording.participant in children[::2], recording.streams["gaze"]
        is_planted = np.outer(
            (gaze.time >= 8) & (gaze.time < 11), ["x" in c for c in gaze.channels]
        )
        shifted = replace(gaze, values=gaze.values + shift * is_shifted * is_planted)
        streams = {**recording.streams, "gaze": shifted}
        recordings.append(replace(recording, streams=streams, label=int(is_shifted)))
    return Study(recordings)


def iter_planted_rows(seeds: range) -> Rows:
    """Count the random assignments in which a shift is found, and anything else is."""
    yield (
        "Shift, screen widths",
        "Cluster in 8 to 11 s",
        "In a position channel",
        "Cluster beyond 7 to 12 s",
    )
    maze = load_study("maze")
    for shift in (0.0, 0.1, 0.2, 0.3):
        counts = np.zeros(3, dtype=int)
        for seed in seeds:
            clusters = compute_time_courses(plant_shift(maze, shift, seed)).clusters
            inside = clusters.filter(pl.col("start") < 11, pl.col("end") > 8)["measure"]
            counts[0] += len(inside) > 0
            counts[1] += inside.str.ends_with("_x").any()
            counts[2] += ((clusters["start"] < 7) | (clusters["end"] > 12)).any()
        yield shift, *counts


def simulate_paired_coverage(
    people: int, fold_count: int, effects: Sequence[float], seeds: range
) -> tuple[float, float]:
    """Return the coverage and mean half-width of the paired interval of two linear classifiers.

    Each reads ten features of its own, with six recordings per person. The true difference is
    that of the fitted classifiers' exact accuracies.

    :param effects: for each classifier, the distance of a class mean from the boundary
    """
    groups = np.arange(people).repeat(6)
    labels, folds = 2 * (groups % 2) - 1, groups // 2 % fold_count
    outcomes = []
    for seed in seeds:
        rng, gains, expected = np.random.default_rng(seed), np.zeros(len(groups)), 0.0
        for sign, effect in zip((1, -1), effects, strict=True):
            features = rng.normal(0, 0.8, (people, 10))[groups] + rng.normal(
                0, 0.6, (6 * people, 10)
            )
            features[:, 0] += effect * labels
            for is_test in folds == np.arange(fold_count)[:, None]:
                weights = labels[~is_test] @ features[~is_test]
                gains[is_test] += sign * (np.sign(features[is_test] @ weights) == labels[is_test])
                margin = effect * weights[0] / np.linalg.norm(weights)
                expected += sign * is_test.mean() * norm.cdf(margin)
        _, low, high, _ = compute_paired_difference(gains, labels, groups, len(groups), True)
        assert low is not None
        assert high is not None
        outcomes.append((low <= expected <= high, (high - low) / 2))
    coverage, half_width = np.mean(outcomes, axis=0)
    return coverage, half_width


def iter_paired_rows() -> Rows:
    """Simulate the paired interval between models, with 500 studies in each cell."""
    effects = {"no signal": (0.0, 0.0), "equal signal": (0.5, 0.5), "unequal signal": (1.5, 0.7)}
    yield "People", "Folds", *effects
    for people, fold_count in product((20, 100), (2, 5)):
        cells = [
            simulate_paired_coverage(people, fold_count, e, range(1000, 1500))
            for e in effects.values()
        ]
        yield people, fold_count, *(f"{c:.0%}, ±{100 * width:.0f}" for c, width in cells)


def main(
    table: Literal["lund", "rates", "cochlear", "planted", "null", "paired"], /, seeds: int = 100
) -> None:
    """Print one table. The public data is read from $ATTN_ENV_DATA."""
    if table == "cochlear":
        print(compute_time_courses(load_cochlear()).clusters)
        return
    generators = {
        "lund": iter_lund_rows(),
        "rates": iter_rate_rows(),
        "planted": iter_planted_rows(range(seeds)),
        "null": iter_null_rows(range(seeds)),
        "paired": iter_paired_rows(),
    }
    print_table(generators[table])


if __name__ == "__main__":
    tyro.cli(main)
