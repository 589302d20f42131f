"""The result of an attention model: its attributions, its windows and a figure of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure

from ..data.study import Recording
from ..data.tiles import BinnedStudy
from ..env.inference import Attention
from ..figures import save_figure, use_style
from ..figures.traces import PATTERN_COLOUR, WINDOW_COLOUR, draw_traces
from .findings import Findings
from .hit_rate import compute_hit_rates
from .sufficiency import compute_sufficiency

MAX_TILES_SHOWN = 7
MAX_GLIMPSES_SHOWN = 2


@dataclass(frozen=True)
class Attributions:
    """The additive terms of each recording's class logits.

    :param binned: the recordings' bins
    :param per_bin: each bin's terms, shape (bins, classes); None if nothing is localised
    :param remainder: the intercept and the terms without a time, shape (recordings, classes)
    """

    binned: BinnedStudy
    per_bin: np.ndarray | None
    remainder: np.ndarray

    def build_table(self, names: Sequence[str], classes: np.ndarray) -> pl.DataFrame:
        """Return the rows of ``attributions.parquet``; each is centred over ``classes``.

        :param names: every recording's name; one without values has no rows
        """
        recordings = np.flatnonzero(self.binned.bin_counts)
        starts, logits = np.full(len(recordings), np.nan), self.remainder[recordings]
        if self.per_bin is not None:
            recordings = np.concatenate([recordings, self._get_recording_indices()])
            starts = np.concatenate([starts, self.binned.time])
            logits = np.concatenate([logits, self.per_bin])
        logits = logits - logits.mean(axis=1, keepdims=True)
        ends = starts + self.binned.lengths.bin_seconds
        columns = {
            "recording": pl.Series(names, dtype=pl.String).gather(recordings),
            "start": pl.Series(starts.round(9), nan_to_null=True),
            "end": pl.Series(ends.round(9), nan_to_null=True),
            **{f"logit.{name}": column for name, column in zip(classes, logits.T, strict=True)},
        }
        return pl.DataFrame(columns)[np.argsort(recordings, kind="stable")]

    def sum_windows(self, attention: Attention) -> np.ndarray:
        """Return the sums in each attended window, centred over classes: (windows, classes)."""
        tiles, starts = attention.tiles, attention.starts
        sums = np.zeros((*starts.shape, len(attention.classes)))
        if self.per_bin is not None:
            first_rows, lengths = tiles.first[:, None, None], tiles.length[:, None, None]
            for offset in range(self.binned.lengths.window):
                is_inside = starts + offset < lengths
                sums[is_inside] += self.per_bin[(first_rows + starts + offset)[is_inside]]
        return (sums - sums.mean(axis=-1, keepdims=True)).reshape(-1, sums.shape[-1])

    def _get_recording_indices(self) -> np.ndarray:
        return np.repeat(np.arange(self.binned.recording_count), self.binned.bin_counts)


class Explanation(Protocol):
    """The evidence behind a study's scores. A model may compute each part when it is first read."""

    @property
    def attention(self) -> Attention:
        """The agent's pass over the study."""

    @property
    def attributions(self) -> Attributions:
        """The terms whose sums are the logits of the scores."""

    def classify_bins(self, is_visible: np.ndarray) -> np.ndarray:
        """Return scores, (recordings, classes), from the bins in the mask ``is_visible`` alone."""


@dataclass(frozen=True)
class AttentionFindings(Findings):
    """Class probabilities, with their ``explanation``."""

    explanation: Explanation

    score_kind = "probabilities"

    @property
    def attention(self) -> Attention:
        """The agent's pass over the study."""
        return self.explanation.attention

    def build_windows_table(self) -> pl.DataFrame:
        """Return the rows of ``windows.csv``: each attended window with its signed evidence."""
        sums = self.explanation.attributions.sum_windows(self.attention)
        predicted = self.scores.argmax(axis=1)[self.attention.tiles.recording]
        predicted = predicted.repeat(math.prod(self.attention.starts.shape[1:]))
        has_evidence = pl.when(pl.Series(sums.any(axis=1)))
        supported = pl.Series(self.classes.astype(str)).gather(sums.argmax(axis=1))
        return self.attention.build_windows_table().with_columns(
            contribution=has_evidence.then(pl.Series(sums[np.arange(len(sums)), predicted])),
            supports=has_evidence.then(supported),
        )

    def build_attributions_table(self) -> pl.DataFrame:
        """Return the rows of ``attributions.parquet``."""
        return self.explanation.attributions.build_table(self.study.names, self.classes)

    def build_tables(self) -> dict[str, pl.DataFrame]:
        return {
            "windows": self.build_windows_table(),
            "embedding": self.build_embedding_table(self.attention.compute_recording_embeddings()),
            "attributions": self.build_attributions_table(),
        }

    def compute_checks(self) -> dict[str, Any]:
        return {
            "hit_rate": compute_hit_rates(self.attention),
            "sufficiency": compute_sufficiency(self.attention, self.explanation.classify_bins),
        }

    def save_pictures(self, directory: Path, verdict: str) -> None:
        if self.select_examples():
            save_figure(plot_attention(self, verdict), directory / "attention.png")


@use_style()
def plot_attention(findings: AttentionFindings, verdict: str = "") -> Figure:
    """Plot the start of each class's first recording with each tile's attended windows.

    Only the first glimpse is shown, unless there are at most ``MAX_GLIMPSES_SHOWN``.
    """
    attention, examples = findings.attention, findings.select_examples()
    lengths = attention.binned.lengths
    shows_all_glimpses = attention.starts.shape[1] <= MAX_GLIMPSES_SHOWN
    windows = attention.build_windows_table().filter((pl.col("step") == 1) | shows_all_glimpses)
    windows = windows.unique(["recording", "start"]).sort("score")
    colour_map = ScalarMappable(
        Normalize(0, max(windows["score"].quantile(0.95, "linear") or 0, 1e-6)),
        LinearSegmentedColormap.from_list("salience", ["#FFF8E8", WINDOW_COLOUR]),
    )
    figure = Figure(figsize=(12, 1 + 3 * len(examples)), layout="constrained")
    panels = figure.subplots(len(examples), squeeze=False)[:, 0]
    for axes, index in zip(panels, examples, strict=True):
        recording = findings.study[index]
        starts, ends = attention.binned.get_tile_times(
            attention.tiles[attention.tiles.recording == index]
        )
        end = ends[starts < starts[0] + MAX_TILES_SHOWN * lengths.tile * lengths.bin_seconds][-1]
        draw_traces(axes, recording, starts[0], end)
        visible_windows = windows.filter(
            pl.col("recording") == recording.name, pl.col("start") < end
        )
        _draw_windows(axes, recording, visible_windows, colour_map)
        axes.set_title(findings.format_heading(index), loc="left")
    title = "This model attends to no windows"
    if len(windows):
        figure.colorbar(colour_map, ax=panels, aspect=40, pad=0.01, label="salience of the window")
        scope = "each tile" if shows_all_glimpses else "each tile's first glimpse"
        title = f"Attended windows of {scope} (shaded)"
    figure.suptitle(f"{title}\n{verdict}", wrap=True, fontsize=9.5)
    return figure


def _draw_windows(
    axes: Axes, recording: Recording, windows: pl.DataFrame, colour_map: ScalarMappable
) -> None:
    for start, end, salience in windows.select("start", "end", "score").iter_rows():
        axes.axvspan(start, end, color=colour_map.to_rgba(salience), linewidth=0, zorder=0)
    if recording.patterns:
        starts, ends, _ = zip(*recording.patterns, strict=True)
        style = {"color": PATTERN_COLOUR, "linewidth": 5, "label": "known pattern"}
        axes.hlines(np.full(len(starts), 0.7), starts, ends, **style)  # type: ignore[arg-type]
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), frameon=False)
