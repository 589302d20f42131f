"""The fold, stored state and held-out score of a training run.

The model is saved before it is scored, together with a state file from which ``--resume`` or
``attn-env report`` finishes an interrupted run.
"""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass
from json import JSONDecodeError
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import polars as pl
from pydantic import BaseModel
from sklearn.metrics import recall_score

from ..data.duplicates import count_leaked_duplicates, merge_duplicate_groups
from ..data.splits import Fold, select_fold
from ..data.study import Study
from ..errors import InputError
from ..models import Model, load_model
from ..models.findings import Findings, mask_unscored
from ..readers.folds import make_folds
from ..sources import Data, load_study
from ..stats.accuracy import Accuracy, compute_accuracy
from ..stats.metrics import build_accuracy_columns
from ..storage.bundle import GLIMPSE_AGENT_NAME, METADATA_FILE, wrap_load_errors
from ..storage.files import write_csv, write_table
from .checks import DataFinding, check_study
from .fitting import (
    COMPLETION_FRACTIONS,
    expand_to_units,
    find_pretraining_mask,
    score_model,
    validate_pretraining,
)
from .provenance import matches_checksum
from .run_directory import (
    MODEL_DIRECTORY,
    VERDICT_FILE,
    claim_run_directory,
    write_json,
    write_metrics,
)
from .schema import METRICS_FILE
from .verdict import (
    IDENTITY_MARGIN,
    UNTESTED,
    build_verdict_fields,
    describe_held_out_score,
    describe_unscored,
)

STATE_FILE, READER_CONFIG_FILE = "unfinished.json", "study.toml"


class TrainingState(BaseModel):
    """What is needed to score a saved model. ``STATE_FILE`` holds it until the run finishes.

    :param source: the ``--data`` argument, as an absolute path unless it is a registered name
    :param test_indices: the test recordings; all others were trained on
    :param metrics: the keys of ``metrics.json`` that are known before scoring
    """

    source: str
    test_indices: list[int]
    metrics: dict[str, Any]


@dataclass
class TrainingRun:
    """A fitted model with the data on which it is to be scored.

    :param data_findings: those of ``check_study`` on the whole ``study``
    """

    directory: Path
    model: Model
    study: Study
    data_findings: list[DataFinding]
    state: TrainingState

    @classmethod
    def load(cls, directory: Path, data: Data | None = None) -> Self:
        """Load an unfinished run whose model is saved.

        :param data: the run's data, if it is no longer where the run read it
        """
        if not (path := directory / STATE_FILE).is_file():
            raise InputError(
                f"{directory} cannot be finished, as it has no {STATE_FILE}. attn-env predict can "
                "use its model."
            )
        with wrap_load_errors(path):
            state = TrainingState.model_validate(json.loads(path.read_bytes()))
            hold_out_by, checksum = state.metrics["hold_out_by"], state.metrics["checksum"]
        study = load_study(state.source if data is None else data)
        if hold_out_by:
            study = study.held_out_by(hold_out_by)
        if not matches_checksum(checksum, study):
            raise InputError(f"The data is not what {directory} was made from.")
        return cls(directory, load_model(directory), study, check_study(study), state)

    def save_model(self, reader_config: str | None) -> None:
        """Save the learning curves, which a loaded model lacks, the state, and then the model.

        :param reader_config: the ``study.toml`` with which ``predict`` reads new files, if any
        """
        if reader_config is not None:
            (self.directory / READER_CONFIG_FILE).write_text(reader_config, "utf-8")
        curves, curves_path = self.model.get_learning_curves(), self.directory / "learning.csv"
        curves_path.unlink(missing_ok=True)
        self.state.metrics["table_rows"] = {}
        if len(curves):
            write_csv(curves, curves_path)
            self.state.metrics["table_rows"]["learning"] = len(curves)
        write_json(self.state.model_dump(), self.directory / STATE_FILE)
        self.model.save(self.directory / MODEL_DIRECTORY)

    def finish(self) -> str:
        """Score the model, write the tables, figures and metrics, and return the text to print."""
        test = np.array(self.state.test_indices, dtype=int)
        fold = Fold(
            self.state.metrics["fold"], np.setdiff1d(np.arange(len(self.study)), test), test
        )
        result = self._score_test_side(fold) if len(test) else self._describe_training_side()
        findings, metrics = result.findings, result.metrics
        caption = "\n".join([*findings.list_caveats(), result.caption])

        # Staging lets a second attempt replace the files of an interrupted one.
        with TemporaryDirectory(prefix=".partial-", dir=self.directory) as staging:
            for name, table in result.tables.items():
                write_table(table, Path(staging), name)
            findings.save_pictures(Path(staging), caption)
            findings.save_model_figures(Path(staging), caption)
            for path in Path(staging).iterdir():
                path.replace(self.directory / path.name)

        # A model holds no names, so it gets the shareable verdict.
        model_verdict = {"verdict": metrics["shareable_verdict"] or metrics["verdict"]}
        write_json(model_verdict, self.directory / MODEL_DIRECTORY / VERDICT_FILE)
        row_counts = {name: len(table) for name, table in result.tables.items()}
        metrics = self.state.metrics | metrics
        metrics["findings"] = [asdict(finding) for finding in self.data_findings]
        metrics["caveats"] = findings.list_caveats()
        metrics["table_rows"] = metrics["table_rows"] | row_counts
        write_metrics(self.directory, metrics)
        (self.directory / STATE_FILE).unlink()
        return "\n".join([caption, *result.details])

    def _describe_training_side(self) -> _Result:
        findings = score_model(self.model, self.study).complete
        verdict = build_verdict_fields([UNTESTED], self.data_findings)
        heading = f"Training recordings{' (simulated)' if self.study.simulated else ''}. "
        caption, details = self._split_verdict(heading, [UNTESTED], verdict["verdict"])
        return _Result(findings, findings.build_model_tables(), verdict, caption, details)

    def _score_test_side(self, fold: Fold) -> _Result:
        study, test = self.study, self.study[fold.test]
        findings, partial = score_model(self.model, test, COMPLETION_FRACTIONS)
        units = merge_duplicate_groups(study)[fold.test] if study.has_groups else None
        accuracies = {
            fraction: compute_accuracy(test.labels, scored.predicted, units, study.hold_out_by)
            for fraction, scored in (partial | {1.0: findings}).items()
        }
        accuracy = accuracies[1.0]
        completion = [{"share": f, **build_accuracy_columns(a)} for f, a in accuracies.items()]
        tables = {
            "predictions": mask_unscored(findings.build_predictions()),
            **findings.build_tables(),
            "completion": pl.DataFrame(completion),
        }

        shared_count = len(fold.find_shared_participants(study))
        unscored = dict(sorted(Counter(findings.status[~findings.is_scored].tolist()).items()))
        claim = self._describe_claim(accuracy, fold, shared_count)
        paragraphs = [claim, describe_unscored({self.state.metrics["model"]: unscored})]
        verdict = build_verdict_fields(paragraphs, self.data_findings)
        note = " (simulated)" if study.simulated else ""
        if shared_count:
            note += " (participants on both sides)"
        heading = f"Held-out balanced accuracy{note}: {accuracy}.\n"
        caption, details = self._split_verdict(heading, paragraphs, verdict["verdict"])
        details += _describe_sensitivity(test.labels, findings.predicted)

        metrics = asdict(accuracy) | verdict
        metrics |= {"scores": findings.score_kind, "shared_participants": shared_count}
        metrics["unscored"] = unscored
        for name, check in findings.compute_checks().items():
            metrics[name] = asdict(check) if check else None
            if check:
                details.append(f"{name.replace('_', ' ').capitalize()}{note}: {check}")
        return _Result(findings, tables, metrics, caption, details)

    def _describe_claim(self, accuracy: Accuracy, fold: Fold, shared_count: int) -> str:
        is_recognisable = shared_count and _predicts_class_from_identity(self.study, fold)
        return describe_held_out_score(
            accuracy,
            len(fold.find_shared_groups(self.study)),
            count_leaked_duplicates(self.study, [fold]),
            shared_count if is_recognisable else 0,
            self.data_findings,
        )

    def _split_verdict(
        self, heading: str, paragraphs: list[str], verdict: str
    ) -> tuple[str, list[str]]:
        """Return a figure caption that ends with the shortcuts, and the remaining findings."""
        lines = verdict.splitlines()
        end = sum(map(bool, paragraphs)) + sum(f.is_shortcut for f in self.data_findings)
        return heading + "\n".join(lines[:end]), lines[end:]


@dataclass
class _Result:
    """The outputs of scoring: ``caption`` goes on the figures, and ``details`` are only printed."""

    findings: Findings
    tables: dict[str, pl.DataFrame]
    metrics: dict[str, Any]
    caption: str
    details: list[str]


def finish_training_run(directory: str | Path, data: Data | None = None) -> None:
    """Score the model of a training run that was interrupted after saving it; else do nothing.

    :param directory: the run
    :param data: the run's data, if it is no longer where the run read it
    """
    directory = Path(directory)
    with suppress(
        OSError, JSONDecodeError, UnicodeError, LookupError, TypeError
    ):  # Loading reports these.
        metadata = json.loads((directory / MODEL_DIRECTORY / METADATA_FILE).read_bytes())
        if metadata["name"] == GLIMPSE_AGENT_NAME:
            raise InputError(
                f"{directory} is a run on a glimpse env, which has no report. Its results are in "
                "scores.csv and learning.png; attn-env benchmark compares agents over seeds."
            )
    if (directory / MODEL_DIRECTORY).is_dir() and not (directory / METRICS_FILE).exists():
        with claim_run_directory(directory, "training", resume=True):
            TrainingRun.load(directory, data).finish()


def select_training_fold(model: Model, study: Study, split: str, name: str | None) -> Fold:
    """Return the fold ``name`` of ``split``, by default the first; never test pretraining data.

    With a pretrained backbone, the default fold tests on the participants that it has not seen.
    """
    fold = select_fold(make_folds(study, split, model.get_params()["seed"]), name)
    is_pretraining = find_pretraining_mask([model], study)
    if not is_pretraining.any():
        return fold
    if split == "participants" and name is None:
        is_seen = expand_to_units(is_pretraining, merge_duplicate_groups(study))
        if not is_seen.all():
            fold = Fold("unseen by the backbone", np.flatnonzero(is_seen), np.flatnonzero(~is_seen))
    validate_pretraining(study, fold, is_pretraining)
    return fold


def _describe_sensitivity(labels: np.ndarray, predicted: np.ndarray) -> list[str]:
    """Return a line with the sensitivity and specificity if there are two classes, else none."""
    classes = np.unique(labels)
    if len(classes) != 2:
        return []
    sensitivity, specificity = (recall_score(labels == c, predicted == c) for c in classes)
    return [
        f"For class {classes[0]}: sensitivity {sensitivity:.1%}, specificity {specificity:.1%}."
    ]


def _predicts_class_from_identity(study: Study, fold: Fold) -> bool:
    """Return whether each participant's most typical training class beats chance on the test."""
    classes, targets = np.unique(study.labels, return_inverse=True)
    participants = np.unique([str(r.participant) for r in study], return_inverse=True)[1]
    counts = np.zeros((participants.max() + 1, len(classes)))
    np.add.at(counts, (participants[fold.train], targets[fold.train]), 1)
    predicted = (counts / counts.sum(axis=0)).argmax(axis=1)[participants]
    accuracy = compute_accuracy(targets[fold.test], predicted[fold.test], None)
    return accuracy.balanced_accuracy > accuracy.chance + IDENTITY_MARGIN
