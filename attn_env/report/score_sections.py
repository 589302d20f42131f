"""The section on the models' held-out scores, overall and by class, covariate and subset."""

from collections import defaultdict
from collections.abc import Iterator

import polars as pl

from ..data.input_profile import OK, STATUS_DESCRIPTIONS
from ..data.study import Study, normalize_meta_key
from ..evaluation.protocol import WHOLE_STUDY
from ..evaluation.verdict import (
    format_percentage,
)
from ..formatting import format_count
from ..stats.metrics import build_accuracy_columns
from .context import ReportContext
from .figures import (
    completion_figure,
    learning_figure,
    plot_intervals,
    plot_roc_and_calibration,
    scores_figure,
)
from .figures.heatmaps import MIN_SHARED_UNITS
from .figures.scores import MAX_CURVES, MAX_MODELS
from .page import Block, CaptionedFigure, Table, Text
from .pattern_text import (
    Row,
    format_p_cell,
    format_share,
)
from .run import Run, get_classes

MAX_DRAWN_ROWS = 48


def build_models_section(context: ReportContext) -> Iterator[Block]:
    """Yield the models' scores, comparisons, completion curves and learning curves."""
    run = context.run
    yield from _describe_scores(run)
    yield from _describe_unscored(run)
    yield from _describe_classes(run)
    yield from _describe_subgroups(context)
    yield from _describe_subsets(run)
    if run.record.hit_rate:
        from ..models.hit_rate import HitRates  # It imports torch.

        yield Text(f"Hit rate: {HitRates(**run.record.hit_rate)}.")
    if len(comparisons := run.table("comparisons")):
        yield _tabulate_comparisons(comparisons)
    for name, title in (("confusion", "Confusion matrices"), ("folds", "Each fit")):
        if len(table := context.redact_table(run.table(name))):
            yield Table(name, title, table, is_collapsed=True)
    if len(completion := run.table("completion")):
        yield Text("How much of a recording is needed", "heading")
        caption = "The same models on the beginning of each held-out recording."
        yield CaptionedFigure("completion", completion_figure(completion), caption)
        yield Table("completion", "Accuracy against completion", completion, is_collapsed=True)
    if len(learning := context.redact_table(run.table("learning"))):
        yield Text("Learning curves", "heading")
        caption = (
            "A line for each fit. Curves not named held-out are on training data, and are no "
            "evidence of generalisation."
        )
        if learning.n_unique(["model", "curve"]) > MAX_CURVES:
            caption += f" The first {MAX_CURVES} curves."
        yield CaptionedFigure("learning", learning_figure(learning), caption)


def _describe_scores(run: Run) -> Iterator[Block]:
    if accuracy := run.results.accuracy:
        keys = {"model": run.record.models[0], "level": "recording"}
        scores = pl.DataFrame([keys | build_accuracy_columns(accuracy)])
    else:
        scores = run.table("scores")
    if scores.is_empty():
        return
    caption = (
        "Balanced accuracy is the mean over classes of the share classified correctly, on "
        "held-out recordings. A bar is its 95% interval."
    )
    if len(run.record.models) > MAX_MODELS:
        caption += f" The first {MAX_MODELS} models."
    yield CaptionedFigure("scores", scores_figure(scores), caption)
    rows = [_format_scores(row) for row in scores.iter_rows(named=True)]
    yield Table("scores", "Scores, with 95% intervals", scores, rows)


def _format_scores(row: Row) -> dict[str, str]:
    return {
        "model": row["model"],
        "per": row["level"],
        "balanced accuracy, %": _format_estimate(row, "balanced_accuracy"),
        "chance": format_share(row["chance"]),
        "accuracy, %": _format_estimate(row, "accuracy"),
        "AUC, %": _format_estimate(row, "auc"),
    }


def _describe_classes(run: Run) -> Iterator[Block]:
    """Yield the sensitivity and specificity, and the ROC and calibration curves."""
    if run.table("scores").is_empty():
        return
    yield Text("Sensitivity, specificity and calibration", "heading")
    predictions, calibration = run.table("predictions"), run.table("calibration")
    classes = get_classes(predictions)
    subject = f"for class {classes[0]}" if len(classes) == 2 else "of each class against the rest"
    caption = (
        f"Per recording. Left: the ROC curve {subject}, averaged over the fits, without "
        "recordings that could not be scored. Right: for models that give probabilities, the "
        "accuracy at each level of confidence, with its 95% interval; the diagonal is perfect."
    )
    if len(calibration):
        calibration = calibration.filter(level="recording")
    yield CaptionedFigure("roc", plot_roc_and_calibration(predictions, calibration), caption)
    if len(scores := run.table("subgroup_scores")):
        scores = scores.filter(covariate=WHOLE_STUDY)
        if len(classes) == 2:  # The other class's row has the same values, exchanged.
            scores = scores.filter(label=classes[0])
        rows = [_format_sensitivity(row) for row in scores.iter_rows(named=True)]
        title = "Sensitivity and specificity, with 95% intervals"
        yield Table("sensitivity", title, scores, rows, is_collapsed=len(classes) > 2)


def _format_sensitivity(row: Row) -> dict[str, str]:
    is_subgroup = row["covariate"] != WHOLE_STUDY
    return {
        "model": row["model"],
        "per": row["level"],
        "subgroup": f"{row['covariate']}: {row['value']}" if is_subgroup else "",
        "class": row["label"],
        "correct": f"{row['correct']:,}/{row['count']:,}",
        "sensitivity, %": _format_estimate(row, "sensitivity"),
        "specificity, %": _format_estimate(row, "specificity"),
    }


def _describe_subgroups(context: ReportContext) -> Iterator[Block]:
    """Yield the sensitivity for each class within each value of a covariate."""
    if (scores := context.run.table("subgroup_scores")).is_empty():
        return
    scores = scores.filter(pl.col("covariate") != WHOLE_STUDY)
    if context.share:
        scores = _remove_small_subgroups(scores, context.analysis.study)
    if scores.is_empty():
        return
    yield Text("Scores by covariate", "heading")
    # The last level is the held-out unit, if each has one label.
    model, level = scores["model"][0], scores["level"][-1]
    drawn = scores.filter(model=model, level=level)
    name = pl.format("{}: {}", "covariate", "value")
    caption = (
        f"{model}, per {level}: the share of each class that is classified correctly in each "
        "subgroup, with its 95% interval. With two classes, these are the sensitivity and the "
        "specificity. Differences between subgroups are not tested."
    )
    if len(drawn) > MAX_DRAWN_ROWS:
        caption += f" The first {MAX_DRAWN_ROWS} intervals."
    counts = pl.format("{}/{}", "correct", "count")
    drawn = drawn.head(MAX_DRAWN_ROWS).with_columns(row=name, series="label", note=counts)
    figure = plot_intervals(drawn, "sensitivity", "classified correctly")
    yield CaptionedFigure("subgroups", figure, caption)
    rows = [_format_sensitivity(row) for row in scores.iter_rows(named=True)]
    yield Table("subgroups", "Every model's scores by covariate", scores, rows, is_collapsed=True)


def _remove_small_subgroups(scores: pl.DataFrame, study: Study | None) -> pl.DataFrame:
    """Remove a covariate's values that so few participants have that they may identify one."""
    if study is None:
        return scores.clear()
    participants = defaultdict(set)
    for recording in study:
        for item in recording.meta.items():
            participants[item].add(recording.participant or recording.name)
    rare = {item for item, names in participants.items() if len(names) < MIN_SHARED_UNITS}
    items = scores.select("covariate", "value").rows()
    is_kept = [(normalize_meta_key(name), value) not in rare for name, value in items]
    return scores.filter(pl.Series(is_kept, dtype=pl.Boolean))


def _describe_subsets(run: Run) -> Iterator[Block]:
    """Yield the scores of all subsets, whichever the page is about."""
    scores = run.read_all_subsets("scores")
    if len(run.record.subsets) < 2 or scores.is_empty():
        return
    yield Text(f"Scores by {run.record.protocol.subset_by}", "heading")
    drawn = scores.filter(level="recording").with_columns(row="subset", series="model")
    caption = (
        "Per recording, with 95% intervals. Each subset has its own fits, trained within it. "
        "attn-env report RUN --subset NAME shows a subset's findings."
    )
    if len(drawn) > MAX_DRAWN_ROWS:
        caption += f" The first {MAX_DRAWN_ROWS} intervals."
    figure = plot_intervals(drawn.head(MAX_DRAWN_ROWS), "balanced_accuracy", "balanced accuracy")
    yield CaptionedFigure("subset-scores", figure, caption)
    rows = [{"subset": row["subset"], **_format_scores(row)} for row in scores.to_dicts()]
    yield Table("subset-scores", "Every subset's scores", scores, rows, is_collapsed=True)


def _describe_unscored(run: Run) -> Iterator[Block]:
    """Yield the counts of held-out recordings whose status is not ``ok``."""
    predictions = run.table("predictions")
    if "status" not in predictions:  # Runs of attn-env 0.1.0 have no status.
        return
    unscored = predictions.filter(pl.col("status") != OK)
    if unscored.is_empty():
        return
    total = format_count(predictions["recording"].n_unique(), "held-out recording")
    yield Text(
        f"{unscored['recording'].n_unique():,} of {total} could not be scored. Every score "
        "counts them as the most frequent training class.",
        "warning",
    )
    counts = (
        unscored.group_by("model", pl.col("label").alias("class"), "status")
        .agg(recordings=pl.col("recording").n_unique())
        .with_columns(reason=pl.col("status").replace(STATUS_DESCRIPTIONS))
        .sort("model", "class", "status")
    )
    yield Table("unscored", "Recordings that could not be scored", counts)


def _tabulate_comparisons(comparisons: pl.DataFrame) -> Table:
    rows = [
        {
            "model": row["model"],
            "minus": row["other"],
            "per": row["level"],
            "difference, percentage points": _format_estimate(row, "difference", "+"),
            "p, adjusted for all pairs": format_p_cell(row["p_holm"]),
        }
        for row in comparisons.iter_rows(named=True)
    ]
    return Table("comparisons", "Pairwise comparisons", comparisons, rows, is_collapsed=True)


def _format_estimate(row: Row, name: str, sign: str = "") -> str:
    """Format the columns ``name``, ``name_low`` and ``name_high`` of ``row``, times 100."""
    if row.get(name) is None:
        return ""
    return format_percentage(row[name], row.get(f"{name}_low"), row.get(f"{name}_high"), sign)
