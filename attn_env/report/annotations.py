"""What the viewer shows of a model on each recording: scores, evidence, windows and slices."""

import math
from base64 import b64encode
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from ..data.input_profile import OK, STATUS_DESCRIPTIONS
from ..data.study import Study
from ..patterns.comparison import add_fit_columns
from ..patterns.matching import match_states
from ..patterns.signatures import Signatures
from ..patterns.windows import FIT_COLUMNS, RANDOM, suppress_overlaps
from .analysis import Analysis
from .figures.layout import assign_styles, get_arrays
from .run import are_probabilities, get_classes, prefer_probabilities

# The limit on each of a recording's windows, slices and words.
MAX_ANNOTATIONS = 3000
MAX_EVIDENCE_BINS = 1000
MAX_LEVEL = 2**16 - 1
STRONGEST_WINDOW_COUNT = 3
MAX_EXAMPLE_CANDIDATES = 50

Json = dict[str, Any]
# Each recording's windows or slices as [start, end, pattern indices, salience or state].
Intervals = dict[str, list[list[Any]]]
# A pattern's index in the viewer's list, by the names of its model and of itself.
PatternIndices = dict[tuple[str, str], int]


@dataclass
class Annotations:
    """One model's outputs. Each recording shows those of the first fit that scored it.

    :param model: the model's name
    :param tables: its ``predictions``, ``attributions`` and ``windows``; any may be empty
    :param windows: the selected attended windows
    :param slices: a mixture's slices
    :param patterns: each pattern's description, with its ``examples``, the most typical first
    """

    model: str
    tables: dict[str, pl.DataFrame]
    windows: Intervals = field(default_factory=dict)
    slices: Intervals = field(default_factory=dict)
    patterns: list[Json] = field(default_factory=list)

    table_names = ("predictions", "attributions", "windows")

    def __post_init__(self) -> None:
        self.tables["predictions"] = prefer_probabilities(self.tables["predictions"])

    @classmethod
    def from_analysis(cls, analysis: Analysis, study: Study) -> Self:
        """Return the outputs of the primary model, with the patterns of both models."""
        model = analysis.primary_model
        patterns = _list_patterns(analysis)
        indices = {(p["model"], p["name"]): index for index, p in enumerate(patterns)}
        windows = {}
        if signatures := analysis.signatures:
            windows = _collect_windows(signatures, model, indices)
        tables = {name: analysis.run.table(name, model) for name in cls.table_names}
        return cls(model, tables, windows, _collect_slices(analysis, study, indices), patterns)

    @cached_property
    def classes(self) -> list[str]:
        return get_classes(self.tables["predictions"])

    @cached_property
    def predictions(self) -> dict[str, Json]:
        """Each recording's first row of predictions."""
        rows = self.tables["predictions"].to_dicts()
        return {row["recording"]: row for row in reversed(rows)}

    def describe(self, recording_names: set[str]) -> Json:
        """Return the JSON that all recordings share; examples are among ``recording_names``."""
        styles = assign_styles(self.classes)
        patterns: list[Json] = []
        for pattern in map(dict, self.patterns):
            examples = (e for e in pattern.pop("examples") if e["recording"] in recording_names)
            patterns.append(pattern | {"example": next(examples, {})})
        return {
            "model": self.model,
            "classes": [{"name": name, "colour": style.colour} for name, style in styles.items()],
            "areProbabilities": are_probabilities(self.tables["predictions"]),
            "patterns": patterns,
        }

    def serialize(self, name: str, start: float) -> Json:
        """Return the JSON of the recording ``name``, whose first sample is at ``start`` seconds."""
        prediction = self.predictions.get(name, {})
        status = prediction.get("status", OK)  # Runs of attn-env 0.1.0 have no status.
        content = {
            "predicted": prediction.get("predicted"),
            "scores": [],
            "evidence": None,
            "windows": self.windows.get(name, [])[:MAX_ANNOTATIONS],
            "slices": self.slices.get(name, [])[:MAX_ANNOTATIONS],
            "strongest": [],
        }
        if status != OK:
            return content | {"unscoredReason": STATUS_DESCRIPTIONS.get(status, status)}
        if prediction:
            content["scores"] = [round(prediction[f"score.{c}"], 4) for c in self.classes]
        if (windows := self._rows["windows"].get((name,))) is not None:
            content["strongest"] = self._find_strongest(windows)
        if (attributions := self._rows["attributions"].get((name,))) is not None:
            content |= self._serialize_evidence(attributions, start, prediction["predicted"])
        return content

    @cached_property
    def _rows(self) -> dict[str, dict[tuple[Any, ...], pl.DataFrame]]:
        """The first fit's rows by table and recording."""
        return {
            name: select_first_fits(table).partition_by("recording", as_dict=True)
            if len(table := self.tables[name])
            else {}
            for name in ("attributions", "windows")
        }

    def _find_strongest(self, windows: pl.DataFrame) -> list[list[Any]]:
        """Return [start, end, contribution, class index], or [start, end, salience, None]."""
        column = "score"
        if "contribution" in windows and windows["contribution"].is_not_null().any():
            column = "contribution"
        starts, ends, strengths = get_arrays(windows, "start", "end", column)
        order = np.argsort(-np.abs(strengths), kind="stable")[: windows[column].count()]
        # Twice the width permits no overlap.
        width = 2 * (ends - starts).max()
        rows = order[suppress_overlaps(starts[order].tolist(), width, STRONGEST_WINDOW_COUNT)]
        return [
            [
                round(starts[row], 6),
                round(ends[row], 6),
                float(f"{strengths[row]:.3g}"),
                self.classes.index(windows["supports"][row]) if column == "contribution" else None,
            ]
            for row in rows.tolist()
        ]

    def _serialize_evidence(self, attributions: pl.DataFrame, start: float, predicted: str) -> Json:
        """Return each bin's best-supported class and its logits per second, above the mean class.

        Neighbouring bins are summed if there are more than ``MAX_EVIDENCE_BINS``. A bin is drawn
        with the largest ``width``, or until the next one starts.
        """
        order = np.argsort(attributions["start"].to_numpy(), kind="stable")
        spans = get_arrays(attributions, "start", "end").T[order] - start
        logits = get_arrays(attributions, *(f"logit.{name}" for name in self.classes)).T[order]
        logits = logits - logits.mean(axis=1, keepdims=True)
        is_localised = ~np.isnan(spans[:, 0])
        support = logits[:, self.classes.index(predicted)]
        totals = [round(float(support[mask].sum()), 4) for mask in (is_localised, ~is_localised)]
        spans, logits = spans[is_localised], logits[is_localised]
        if not logits.any():
            return {"logits": totals}
        offsets = np.arange(0, len(spans), math.ceil(len(spans) / MAX_EVIDENCE_BINS))
        seconds = np.add.reduceat(np.diff(spans), offsets)
        rates = np.add.reduceat(logits, offsets) / seconds
        step = rates.max() / MAX_LEVEL or 1.0
        evidence = {
            "starts": encode_array(spans[offsets, 0], "<f4"),
            "width": round(float(seconds.max()), 6),
            "levels": encode_array((rates.max(axis=1) / step).round(), "<u2"),
            "step": step,
            "classes": encode_array(rates.argmax(axis=1), "<u2"),
        }
        return {"logits": totals, "evidence": evidence}


def encode_array(values: np.ndarray, dtype: str) -> str:
    """Return the base64 of ``values`` as ``dtype``."""
    return b64encode(values.astype(dtype).tobytes()).decode()


def collect_intervals(table: pl.DataFrame, value_column: str) -> Intervals:
    """Return the rows of ``table`` by recording; it may have a list column ``patterns``."""
    intervals = defaultdict(list)
    for row in table.sort("start", maintain_order=True).iter_rows(named=True):
        value = row[value_column]
        intervals[row["recording"]].append(
            [
                round(row["start"], 6),
                round(row["end"], 6),
                row.get("patterns", []),
                None if value is None else round(value, 3),
            ]
        )
    return intervals


def select_first_fits(table: pl.DataFrame) -> pl.DataFrame:
    """Keep each recording's rows of the first fit that held it out."""
    keys = [key for key in FIT_COLUMNS if key in table]
    return table.filter(True, *(pl.col(key) == pl.first(key).over("recording") for key in keys))


def _list_patterns(analysis: Analysis) -> list[Json]:
    """Return both models' patterns, in the order of the table of tests."""
    if analysis.table.is_empty():
        return []
    table = analysis.table.filter(pl.col("among") != RANDOM)
    columns = ("model", "description", "favours")
    patterns = table.select(*columns, name="pattern", isMissing=pl.col("kind") == "missing")
    examples = _list_examples(
        analysis.signatures, table.filter(model=analysis.attention_model or "")
    )
    return [p | {"examples": examples.get(p["name"], [])} for p in patterns.to_dicts()]


def _list_examples(signatures: Signatures | None, table: pl.DataFrame) -> dict[str, list[Json]]:
    """Return the middle of each pattern's typical windows, among those that the viewer shows."""
    if signatures is None:
        return {}
    middle = ((pl.col("start") + pl.col("end")) / 2).round(6)
    moments = signatures.windows.select("recording", time=middle)
    visible_rows = select_first_fits(signatures.windows.with_row_index("row"))["row"].to_numpy()
    examples = {}
    for name, label in table.select("pattern", "favours").rows():
        rows = signatures.find_typical_rows(name, label, MAX_EXAMPLE_CANDIDATES)
        examples[name] = moments[rows[np.isin(rows, visible_rows)]].to_dicts()
    return examples


def _collect_windows(signatures: Signatures, model: str, indices: PatternIndices) -> Intervals:
    patterns_by_row: list[list[int]] = [[] for _ in range(len(signatures.windows))]
    for name, (clustering, code) in signatures.patterns.items():
        for row in np.flatnonzero((clustering.codes == code) & signatures.is_attended).tolist():
            patterns_by_row[row].append(indices[model, name])
    patterns = pl.Series("patterns", patterns_by_row, pl.List(pl.Int64))
    attended = signatures.windows.with_columns(patterns).filter(signatures.is_attended)
    return collect_intervals(select_first_fits(attended), "score")


def _collect_slices(analysis: Analysis, study: Study, indices: PatternIndices) -> Intervals:
    """Return the slices, with the states and patterns of the first fit, which the figures show.

    A state of another fit is None, and a pattern is omitted, if it matches none of the first fit's.
    """
    model, matches = analysis.mixture_model, analysis.pattern_matches
    if model is None or matches is None:
        return {}
    states = match_states(add_fit_columns(study, analysis.get_rows("states", model)), matches)
    matched = matches.drop_nulls("match").select(*FIT_COLUMNS, "pattern", "match")
    pattern_indices = {row[:-1]: indices[model, row[-1]] for row in matched.rows()}
    views = matches["view"].unique(maintain_order=True).to_list()

    slices = select_first_fits(add_fit_columns(study, analysis.get_rows("slices", model)))
    patterns = []
    for row in slices.iter_rows(named=True):
        fit = tuple(row[column] for column in FIT_COLUMNS)
        keys = [(*fit, f"{view} {row[view]}") for view in views]
        patterns.append([pattern_indices[key] for key in keys if key in pattern_indices])
    slices = slices.with_columns(pl.Series("patterns", patterns, pl.List(pl.Int64)))
    slices = slices.join(states, [*FIT_COLUMNS, "state"], "left", maintain_order="left")
    return collect_intervals(slices, "match")
