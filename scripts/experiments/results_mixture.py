"""Measure the tables of docs/reference/mixture-results.md."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
import tyro
from sklearn.base import clone
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from attn_env import Study, load_study, make_folds, simulate_narration
from attn_env.data.splits import Fold
from attn_env.models import Model
from attn_env.simulators.motifs import plant_motifs
from mixture import SM2MRSClassifier
from mixture.baselines.neural import FMR, LLSL, MVAE, AutoFuse
from mixture.baselines.topics import HMTM, MedLDA, MultimodalLDA, SupervisedLDA
from mixture.recovery import recovery

from .markdown import print_table

FULL_MODEL = {"SM²-MRS": SM2MRSClassifier()}
STRUCTURE_ABLATIONS = {
    "single level": SM2MRSClassifier(prior="none"),
    "Markov": SM2MRSClassifier(prior="markov"),
    "no supervised sweeps": SM2MRSClassifier(supervised_sweeps=0),
}
CLASSIFIER_ABLATIONS = {
    "multinomial regression": SM2MRSClassifier(classifier="logistic"),
    "no sparsity": SM2MRSClassifier(classifier="dense"),
    "plain L1": SM2MRSClassifier(classifier="l1"),
}
MULTIMODAL_BASELINES = {
    "`multimodal-lda`": MultimodalLDA(),
    "`llsl`": LLSL(),
    "`autofuse`": AutoFuse(),
    "`mvae`": MVAE(),
    "`fmr`": FMR(),
}
NARRATION_BASELINES = {
    "`slda`, speech": SupervisedLDA(),
    "`hmtm`, speech": HMTM(),
    "`medlda`, speech": MedLDA(),
    "`medlda`, gaze": MedLDA(modalities=("gaze",)),
}
MAZE_BASELINES = {f"`medlda`, {name}": MedLDA(modalities=(name,)) for name in ("touch", "gaze")}
SARCASM = Path(__file__).parents[2] / "examples" / "sarcasm.toml"
UEA_NAMES = ("RacketSports", "Handwriting")
Measures = dict[str, float]
Rows = Iterator[tuple[str, list[Measures]]]


class Split(NamedTuple):
    """The data of one run; ``truth`` is the narration simulator's."""

    train: Study
    test: Study
    new_participants: bool = True
    truth: pl.DataFrame | None = None

    @classmethod
    def from_fold(cls, study: Study, fold: Fold, truth: pl.DataFrame | None = None) -> Split:
        return cls(study[fold.train], study[fold.test], not fold.find_shared_groups(study), truth)


def measure_model(template: Model, split: Split) -> Measures:
    """Fit and test as ``attn-env evaluate`` does."""
    model = clone(template).set_params(new_participants=split.new_participants).fit(split.train)
    findings, labels = model.explain(split.test, strict=False), split.test.labels
    measures = {
        "Balanced": 100 * balanced_accuracy_score(labels, findings.predicted),
        "Accuracy": 100 * accuracy_score(labels, findings.predicted),
    }
    if isinstance(model, SM2MRSClassifier):
        measures["Confidence"] = 100 * findings.probabilities.max(axis=1).mean()
        measures["Selected"] = int(model.fitted_.scorer.selected.sum())
        if split.truth is not None:
            measures |= recovery(model, split.test, split.truth)
    return measures


def measure_models(models: Mapping[str, Model], splits: Sequence[Split]) -> Rows:
    for name, model in models.items():
        yield name, [measure_model(model, split) for split in splits]


def measure_narration(seeds: Sequence[int], hard: bool) -> Rows:
    splits = []
    for seed in seeds:
        study, truth = simulate_narration(seed=seed, hard=hard)
        splits.append(Split.from_fold(study, make_folds(study, seed=seed)[0], truth))
    yield from measure_models(FULL_MODEL | STRUCTURE_ABLATIONS, splits)
    if not hard:
        yield from measure_models(CLASSIFIER_ABLATIONS, splits)
        yield from measure_models({**NARRATION_BASELINES, **MULTIMODAL_BASELINES}, splits)
        study = simulate_narration(effect_size=0, seed=seeds[0]).study
        split = Split.from_fold(study, make_folds(study)[0])
        yield from measure_models({"SM²-MRS, effect size 0": SM2MRSClassifier()}, [split])


def measure_maze(fold_count: int) -> Rows:
    maze = load_study("maze")
    folds = make_folds(maze, "authors")[:fold_count]
    splits = [Split.from_fold(maze, fold) for fold in folds]
    yield from measure_models(FULL_MODEL | STRUCTURE_ABLATIONS | CLASSIFIER_ABLATIONS, splits)
    yield from measure_models({**MAZE_BASELINES, **MULTIMODAL_BASELINES}, splits)
    permuted = [
        Split.from_fold(plant_motifs(maze, {"first": None, "second": None}, seed=seed), fold)
        for seed, fold in enumerate(folds)
    ]
    yield from measure_models({"SM²-MRS, permuted labels": SM2MRSClassifier()}, permuted)
    held_out = [Split.from_fold(maze, fold) for fold in make_folds(maze)]
    yield from measure_models({"SM²-MRS, held-out children": SM2MRSClassifier()}, held_out)


def measure_studies(fold_count: int) -> Rows:
    directory = Path(os.environ["ATTN_ENV_DATA"], "uea")
    for name in UEA_NAMES:
        train, test = (load_study(directory / f"{name}_{part}.ts") for part in ("TRAIN", "TEST"))
        yield from measure_models({name: SM2MRSClassifier()}, [Split(train, test)])
    for name, data in {"`maze-sim`": "maze-sim", "Sarcasm": str(SARCASM)}.items():
        study = load_study(data)
        splits = [Split.from_fold(study, fold) for fold in make_folds(study)[:fold_count]]
        yield from measure_models({name: SM2MRSClassifier()}, splits)


def format_cell(column: str, runs: Sequence[Measures]) -> str:
    """Return the mean of ``column`` over ``runs``, and its range if they differ."""
    if column not in runs[0]:
        return ""
    digits = {"Balanced": 1, "Accuracy": 1, "Confidence": 1, "Selected": 0}.get(column, 2)
    values = [run[column] for run in runs]
    mean, low, high = (f"{reduce(values):.{digits}f}" for reduce in (np.mean, np.min, np.max))
    return mean if low == high else f"{mean} ({low} to {high})"


def format_rows(rows: Rows) -> Iterator[list[str]]:
    columns: list[str] = []
    for name, runs in rows:
        if not columns:
            columns = list(runs[0])
            yield ["", *columns]
        yield [name, *(format_cell(column, runs) for column in columns)]


def main(
    table: Literal["studies", "narration", "hard-narration", "maze"],
    /,
    seeds: tuple[int, ...] = (0, 1, 2),
    folds: int = 5,
) -> None:
    """Print a table in Markdown. A cell is the mean over runs, and their range.

    :param table: the table to measure
    :param seeds: the seeds of the narration simulator
    :param folds: the number of folds to run, from the first, in the other tables
    """
    tables = {
        "studies": measure_studies(folds),
        "narration": measure_narration(seeds, hard=False),
        "hard-narration": measure_narration(seeds, hard=True),
        "maze": measure_maze(folds),
    }
    print_table(format_rows(tables[table]))


if __name__ == "__main__":
    tyro.cli(main)
