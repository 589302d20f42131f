"""``attn-env predict``."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from ..errors import InputError, prefix_errors

if TYPE_CHECKING:
    from ..models import Model
    from ..models.findings import Findings

MAX_PRINTED_ROWS = 10


@dataclass
class Predict:
    """Classify recordings with a saved model, and report the evidence for each score."""

    model: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """The directory of a training run, or of a saved model."""
    data: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="DATA")]
    """Anything that --data takes in training, or new files to read with the run's study.toml.
    It needs no labels or participants."""
    out: Path | None = None
    """The directory to create; by default a new one under runs/."""

    def run(self) -> None:
        from ..evaluation.provenance import compute_checksum
        from ..evaluation.run_directory import claim_run_directory, write_metrics, write_tables
        from ..evaluation.summary import describe_study
        from ..models import load_model
        from ..report.writing import report_new_run
        from ..sources import load_study, load_with_config

        model = load_model(self.model)
        if config_path := self._find_reader_config():
            print(f"Reading {self.data} with {config_path}")
            study = load_with_config(config_path, self.data)
        else:
            study = load_study(self.data, labelled=False)
        model_caveats = self._list_model_caveats(model)
        with claim_run_directory(self.out, "predict") as directory:
            with prefix_errors(self.data):
                findings = model.explain(study, strict=False)
            write_tables(directory, findings)
            if config_path:  # With it, attn-env report can read the data again.
                shutil.copyfile(config_path, directory / config_path.name)
            caveats = model_caveats + findings.list_caveats()
            title = "Simulated recordings. " if study.simulated else ""
            findings.save_pictures(directory, title + "\n".join(caveats))
            seen_count = len(model.seen(study))
            metrics = {
                "data": self.data,
                "checksum": compute_checksum(study),
                "model": model.to_bundle().name,
                "simulated": study.simulated,
                "trained_on_simulated": model.trained_on_.simulated,
                "scores": findings.score_kind,
                "recordings": len(study),
                "recordings_scored": int(findings.is_scored.sum()),
                "recordings_seen_in_training": seen_count,
                "caveats": caveats,
                "shareable_caveats": model_caveats,
            }
            write_metrics(directory, metrics)
            page = report_new_run(directory, study)

        print(f"Data: {self.data}, {describe_study(study)}")
        if study.left_out_summary:
            print(f"  {study.left_out_summary}")
        _print_predictions(findings)
        if not findings.is_scored.any():
            raise InputError(f"{self.data}: " + " ".join(findings.describe_unscored()))
        print(*findings.describe_unscored(), *caveats, sep="\n")
        if seen_count:
            print(
                f"The model was trained on {seen_count} of these recordings; they do not test it."
            )
        print(f"Saved in {directory}; see {page.name}")

    def _list_model_caveats(self, model: Model) -> list[str]:
        from ..evaluation.run_directory import read_model_verdict

        caveats = []
        if model.trained_on_.simulated:
            caveats.append("The model was trained on simulated data.")
        if verdict := read_model_verdict(self.model):
            return caveats + f"The model's held-out test: {verdict}".splitlines()
        return [*caveats, "The model was saved without a held-out test; its accuracy is unknown."]

    def _find_reader_config(self) -> Path | None:
        """Return the training run's ``study.toml``, if ``data`` cannot be read without it."""
        from ..evaluation.run_directory import locate_model
        from ..evaluation.training import READER_CONFIG_FILE
        from ..sources import needs_config

        _, run_directory = locate_model(self.model)
        path = run_directory / READER_CONFIG_FILE if run_directory else None
        return path if path and path.is_file() and needs_config(self.data, path) else None


def _print_predictions(findings: Findings) -> None:
    prefix = "margin " if findings.score_kind == "margins" else ""
    for index, name in enumerate(findings.study.names[:MAX_PRINTED_ROWS]):
        if findings.is_scored[index]:
            score = findings.scores[index].max()
            print(f"  {name}: {findings.predicted[index]} ({prefix}{score:.2f})")
        else:
            print(f"  {name}: not scored ({findings.status[index]})")
    if len(findings.study) > MAX_PRINTED_ROWS:
        print(f"  and {len(findings.study) - MAX_PRINTED_ROWS} more")
