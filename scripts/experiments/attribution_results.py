"""Measure the default DTS-ERA's accuracy and explanations, for docs/reference/results.md.

Fitted models are cached, so an interrupted table continues where it stopped.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
import tyro
from sklearn.metrics import balanced_accuracy_score, ndcg_score

from agents import DTSERAClassifier
from attn_env import Recording, Study, load_study, make_folds, simulate_maze
from attn_env.benchmarking.results import compute_mean_interval, format_mean_interval
from attn_env.env.registration import TRIAL_SETTINGS
from attn_env.models.attention import AttentionFindings
from attn_env.models.hit_rate import compute_hit_rates
from attn_env.simulators.motifs import Motif, plant_motifs

from .markdown import print_table
from .tables import BRIEF_MOTIFS, EXAMPLES, get_data_path, load_uea

CACHE = Path("runs/attribution-results")
GESTURE_SETS = ("ERing", "Libras", "NATOPS", "Handwriting", "RacketSports")
MASKED_FRACTIONS = (0.02, 0.05, 0.1, 0.2)
CALIBRATION_BIN_COUNT = 10
RARE_FRACTION = 0.1
SCORE_COLUMNS = ["Accuracy", "Balanced", "Confidence", "Calibration error"]

type Rows = Iterator[Sequence[object]]


def fit_cached(name: str, study: Study, **settings: Any) -> DTSERAClassifier:
    """Return the model stored as ``name``, and fit it on ``study`` first if there is none."""
    directory = CACHE / name
    if not directory.exists():
        start = time.process_time()
        DTSERAClassifier(**settings).fit(study).save(directory)
        (directory / "cpu-seconds.txt").write_text(f"{time.process_time() - start:.0f}")
    return DTSERAClassifier.load(directory)


def split_study(study: Study, seed: int, fold_count: int = 5) -> tuple[Study, Study]:
    """Return the training and test recordings of the first fold of held-out participants."""
    fold = make_folds(study, seed=seed, folds=fold_count)[0]
    return study[fold.train], study[fold.test]


def summarize_scores(*results: AttentionFindings) -> list[str]:
    """Return the cells of ``SCORE_COLUMNS``, pooled over ``results``."""
    labels = np.concatenate([findings.study.labels for findings in results])
    predicted = np.concatenate([findings.predicted for findings in results])
    confidence = np.concatenate([findings.scores.max(axis=1) for findings in results])
    bins = np.minimum(confidence * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    error = np.abs(np.bincount(bins, confidence - (predicted == labels))).sum() / len(labels)
    accuracies = np.mean(predicted == labels), balanced_accuracy_score(labels, predicted)
    return [*(f"{100 * a:.1f}" for a in accuracies), f"{confidence.mean():.2f}", f"{error:.2f}"]


def iterate_true_class_evidence(
    findings: AttentionFindings,
) -> Iterator[tuple[Recording, np.ndarray, np.ndarray]]:
    """Yield each scored recording, its bins' start times and their attributions to its class."""
    table = findings.build_attributions_table().drop_nulls("start")
    by_name = table.partition_by("recording", as_dict=True)
    for recording in findings.study:
        if (rows := by_name.get((recording.name,))) is not None:
            yield recording, rows["start"].to_numpy(), rows[f"logit.{recording.label}"].to_numpy()


def compute_ndcg(findings: AttentionFindings) -> float:
    """Return the mean NDCG@n of the bins in known patterns, over the recordings that have any."""
    scores = []
    for recording, starts, evidence in iterate_true_class_evidence(findings):
        is_marked = np.zeros(len(starts), dtype=bool)
        for pattern in recording.patterns:
            is_marked |= (pattern.start <= starts) & (starts < pattern.end)
        if is_marked.any():
            scores.append(ndcg_score([is_marked], [evidence], k=int(is_marked.sum())))
    return float(np.mean(scores))


def mask_bins(recording: Recording, starts: np.ndarray, is_masked: np.ndarray) -> Recording:
    """Return ``recording`` with NaN in the samples of the bins in ``is_masked``."""
    streams = {}
    for modality, stream in recording.streams.items():
        bins = np.searchsorted(starts, stream.time + 1e-6).clip(1) - 1
        streams[modality] = replace(
            stream, values=np.where(is_masked[bins, None], np.nan, stream.values)
        )
    return replace(recording, streams=streams)


def build_webtraffic_rows() -> Rows:
    train, test = (
        load_study(get_data_path("webtraffic", f"{part}.parquet")).held_out_by("recording")
        for part in ("train", "test")
    )
    findings = fit_cached("webtraffic", train).explain(test, strict=False)
    yield [*SCORE_COLUMNS, "NDCG@n"]
    yield [*summarize_scores(findings), f"{compute_ndcg(findings):.3f}"]


def build_gesture_rows() -> Rows:
    yield ["Test set", *SCORE_COLUMNS]
    for name in GESTURE_SETS:
        model = fit_cached(name, load_uea(name, "TRAIN"))
        yield [name, *summarize_scores(model.explain(load_uea(name, "TEST"), strict=False))]


def build_held_out_rows(name: str, data: str | Path) -> Rows:
    """Yield the scores of a two-class study, pooled over folds of held-out children."""
    study = load_study(data)
    results = [
        fit_cached(f"{name}-{fold.name}", study[fold.train]).explain(study[fold.test], strict=False)
        for fold in make_folds(study)
    ]
    predictions = pl.concat([findings.build_predictions() for findings in results])
    first, second = results[0].classes
    children = predictions.group_by("participant").agg(
        is_correct=(pl.col(f"score.{first}").mean() > pl.col(f"score.{second}").mean())
        == (pl.col("label").first() == first)
    )
    yield [*SCORE_COLUMNS, "Accuracy per child"]
    yield [*summarize_scores(*results), f"{100 * np.mean(children['is_correct'].to_numpy()):.1f}"]


def describe_explanations(name: str, findings: AttentionFindings) -> list[str]:
    """Return a row of scores, hit rates, sufficiency and NDCG@n."""
    checks = findings.compute_checks()
    hit_rate, sufficiency = checks["hit_rate"], checks["sufficiency"]
    accuracies = sufficiency.agent, sufficiency.random, sufficiency.most_salient
    cells = [name, *summarize_scores(findings)[1:], *(f"{100 * a:.1f}" for a in accuracies)]
    return [*cells, f"{hit_rate.agent:.2f}", f"{compute_ndcg(findings):.2f}"] if hit_rate else cells


def build_explanation_header() -> list[str]:
    windows = ["Agent's windows", "Random", "Most salient"]
    return ["Study", *SCORE_COLUMNS[1:], *windows, "Hit rate", "NDCG@n"]


def build_motif_rows() -> Rows:
    yield build_explanation_header()
    maze = load_study("maze")
    for seed in range(3):
        for name, motif in BRIEF_MOTIFS.items():
            study = plant_motifs(maze, {"with": motif, "without": None}, seed=seed)
            train, test = split_study(study, seed, fold_count=2)
            findings = fit_cached(f"{name}-{seed}", train, seed=seed).explain(test, strict=False)
            yield describe_explanations(f"{name}, seed {seed}", findings)


def build_simulator_rows() -> Rows:
    yield build_explanation_header()
    for name, study in ("maze-sim", load_study("maze-sim")), ("null", simulate_maze(effect_size=0)):
        train, test = split_study(study, 0)
        yield describe_explanations(name, fit_cached(name, train).explain(test))


def build_masking_rows() -> Rows:
    """Yield the true class's mean log odds after masking a fraction of each recording's bins.

    The control shifts the top-attributed mask circularly, so its gaps have the same lengths.
    """
    train, test = split_study(load_study("maze-sim"), 0)
    model, rng = fit_cached("maze-sim", train), np.random.default_rng(0)
    evidence = list(iterate_true_class_evidence(model.explain(test)))

    def compute_log_odds(recordings: Sequence[Recording]) -> str:
        findings = model.explain(recordings, strict=False)
        log_odds = np.diff(np.log(findings.scores), axis=1)[:, 0]
        signs = np.where(findings.study.labels == findings.classes[1], 1, -1)
        return f"{np.mean(signs * log_odds):.2f}"

    yield ["Masked", "Top-attributed", "Random"]
    yield ["0%", *[compute_log_odds(test)] * 2]
    for fraction in MASKED_FRACTIONS:
        top, shifted = [], []
        for recording, starts, values in evidence:
            is_top = values > np.quantile(values, 1 - fraction)
            top.append(mask_bins(recording, starts, is_top))
            shifted.append(mask_bins(recording, starts, np.roll(is_top, rng.integers(len(starts)))))
        yield [f"{fraction:.0%}", compute_log_odds(top), compute_log_odds(shifted)]


def describe_recalls(weight: float, runs: Sequence[dict[str, float]]) -> list[object]:
    """Return a row of each kind's mean recall over ``runs``, with its 95% interval."""
    recalls = ([run[kind] for run in runs] for kind in sorted(runs[0]))
    return [
        f"{weight:g}",
        *(format_mean_interval(*compute_mean_interval(values)) for values in recalls),
    ]


def measure_recalls(model: DTSERAClassifier, test: Study) -> dict[str, float]:
    """Return the fraction of each kind of pattern in ``test`` that ``model`` attends to."""
    hit_rates = compute_hit_rates(model.compute_attention(test))
    return hit_rates.found if hit_rates else {}


def build_rare_rows(bonus_weights: Sequence[float]) -> Rows:
    """Repeat the fits of ``train-agent --env RareAttn-v0`` for each lambda and five seeds."""
    yield ["lambda", "Common found", "Rare found"]
    study = load_study("rare-sim")
    for weight in bonus_weights:
        runs = []
        for seed in range(5):
            train, test = split_study(study, seed)
            settings = TRIAL_SETTINGS | {"bonus_weight": weight, "seed": seed}
            runs.append(
                measure_recalls(fit_cached(f"rare-{weight}-{seed}", train, **settings), test)
            )
        yield describe_recalls(weight, runs)


def build_rare_motif_rows(bonus_weights: Sequence[float]) -> Rows:
    """Plant a loop of the gaze in one class, or in a tenth of its recordings a swell of the touch.

    The policies of one seed share a frozen backbone.
    """
    yield ["lambda", "Loop (common) found", "Swell (rare) found"]
    maze = load_study("maze")
    runs: dict[float, list[dict[str, float]]] = {weight: [] for weight in bonus_weights}
    for seed in range(5):
        common, rare = (
            plant_motifs(maze, {"with": motif, "without": None}, seed=seed)
            for motif in (Motif("loop", "gaze"), BRIEF_MOTIFS["swell"])
        )
        is_rare = np.random.default_rng(seed).random(len(maze)) < RARE_FRACTION
        study = Study((rare if is_rare[i] else common)[i] for i in range(len(maze)))
        train, test = split_study(study, seed, fold_count=2)
        settings = {"seed": seed, "overview": 0}
        frozen = fit_cached(f"maze-rare-{seed}", train, looks="most-salient", **settings).backbone_
        for weight in bonus_weights:
            name = f"maze-rare-{weight}-{seed}"
            model = fit_cached(name, train, backbone=frozen, bonus_weight=weight, **settings)
            runs[weight].append(measure_recalls(model, test))
    yield from (describe_recalls(weight, runs[weight]) for weight in bonus_weights)


def main(
    table: Literal[
        "webtraffic",
        "gestures",
        "cilia",
        "maze",
        "motifs",
        "simulator",
        "masking",
        "rare",
        "rare-motifs",
    ],
    /,
    bonus_weights: tuple[float, ...] = (0.0, 0.5),
) -> None:
    """Print a table in Markdown. BONUS_WEIGHTS are the lambdas of the two rare tables."""
    tables = {
        "webtraffic": build_webtraffic_rows(),
        "gestures": build_gesture_rows(),
        "cilia": build_held_out_rows("cilia", EXAMPLES / "cilia.toml"),
        "maze": build_held_out_rows("maze", "maze"),
        "motifs": build_motif_rows(),
        "simulator": build_simulator_rows(),
        "masking": build_masking_rows(),
        "rare": build_rare_rows(bonus_weights),
        "rare-motifs": build_rare_motif_rows(bonus_weights),
    }
    print_table(tables[table])


if __name__ == "__main__":
    tyro.cli(main)
