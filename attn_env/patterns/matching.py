"""Match a mixture's patterns and states between fits, which number them independently."""

from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl
from scipy.optimize import linear_sum_assignment
from sklearn.feature_extraction import DictVectorizer
from sklearn.preprocessing import normalize

from ..data.study import Study
from ..figures.components import SUMMARY_ADAPTER
from .comparison import PATTERN_SCHEMA, Comparison, add_fit_columns, build_recording_table
from .windows import FIT_COLUMNS

SLICES = "slices"
MIN_SIMILARITY = 0.8
# A mixture's pattern is named "<view> <number>".
VIEW = pl.col("pattern").str.replace(r" \d+$", "")
PATTERN_KEYS = (*FIT_COLUMNS, "pattern")


def match_patterns(patterns: pl.DataFrame, portraits: pl.DataFrame) -> pl.DataFrame:
    """Return the non-empty ``patterns``, each with its ``view`` and its ``match`` in the first fit.

    ``match`` is null for a pattern that is similar to none.

    :param patterns: one model's rows of ``patterns.csv``, with the ``FIT_COLUMNS``
    :param portraits: its rows of ``portraits.csv``, likewise
    """
    patterns = (
        patterns.join(
            portraits.select(*PATTERN_KEYS, "portrait"), PATTERN_KEYS, maintain_order="left"
        )
        .drop_nulls("portrait")
        .with_columns(view=VIEW)
    )
    first_fit = patterns.select(FIT_COLUMNS).row(0, named=True)
    tables: list[pl.DataFrame] = []
    for view in patterns.partition_by("view"):
        features = [SUMMARY_ADAPTER.validate_json(text).get_features() for text in view["portrait"]]
        tables += _match_to_first_fit(view, "pattern", features, first_fit)
    return pl.concat(tables)


def match_states(states: pl.DataFrame, matches: pl.DataFrame) -> pl.DataFrame:
    """Return each fit's ``state`` with its ``match`` in the first fit, by their pattern shares.

    :param states: one model's rows of ``states.csv``, with the ``FIT_COLUMNS``
    :param matches: the result of :func:`match_patterns`
    """
    first_fit = states.select(FIT_COLUMNS).row(0, named=True)
    states = (
        states.join(matches.select(*PATTERN_KEYS, "match"), PATTERN_KEYS, maintain_order="left")
        # An unmatched pattern gets a feature that no state of the first fit has.
        .with_columns(feature=pl.coalesce("match", pl.format("unmatched: {}", "pattern")))
        .group_by(*FIT_COLUMNS, "state", maintain_order=True)
        .agg("feature", "share")
    )
    features = [dict(zip(*row, strict=True)) for row in states.select("feature", "share").rows()]
    states = states.drop("feature", "share")
    return pl.concat(_match_to_first_fit(states, "state", features, first_fit))


def _match_to_first_fit(
    table: pl.DataFrame,
    name_column: str,
    features: list[dict[str, float]],
    first_fit: Mapping[str, object],
) -> Iterator[pl.DataFrame]:
    """Yield each fit's rows with ``match``, from a one-to-one assignment by cosine similarity."""
    vectors = normalize(DictVectorizer().fit_transform(features))
    table = table.with_row_index("row")
    reference = table.filter(**first_fit)
    if reference.is_empty():
        return
    names, reference_vectors = reference[name_column], vectors[reference["row"].to_list()].T
    for fit in table.partition_by(FIT_COLUMNS):
        if fit.equals(reference):
            yield fit.drop("row").with_columns(match=names)
            continue
        similarity = (vectors[fit["row"].to_list()] @ reference_vectors).toarray()
        matches = [None] * len(fit)
        for row, column in zip(*linear_sum_assignment(similarity, maximize=True), strict=True):
            if similarity[row, column] >= MIN_SIMILARITY:
                matches[row] = names[int(column)]
        yield fit.drop("row").with_columns(match=pl.Series(matches, dtype=names.dtype))


def compare_slices(study: Study, slices: pl.DataFrame, matches: pl.DataFrame) -> Comparison:
    """Return each held-out unit's shares of the first fit's patterns.

    Unselected patterns are included, because the first fit selected by the other folds' labels.

    :param study: the labelled recordings
    :param slices: one model's rows of ``slices.csv``
    :param matches: the result of :func:`match_patterns` for the same model
    """
    recordings = build_recording_table(study).drop("participant")
    slices = add_fit_columns(study, slices).join(recordings, "recording", maintain_order="left")
    fits = slices.select(FIT_COLUMNS).unique(maintain_order=True).with_row_index("fit")
    fit_indices = slices.join(fits, FIT_COLUMNS, maintain_order="left")["fit"].to_numpy()
    matches = matches.drop_nulls("match").join(fits, FIT_COLUMNS, how="left", maintain_order="left")
    rows, indicators = [], []
    for group in matches.partition_by("match"):
        first = group.row(0, named=True)
        # Pattern numbers start at 1, so 0 marks a fit without a match or a slice without the view.
        number_by_fit = np.zeros(len(fits))
        for fit, name in group.drop_nulls("fit").select("fit", "pattern").rows():
            number_by_fit[fit] = int(name.rpartition(" ")[2])
        expected = number_by_fit[fit_indices]
        observed = slices[first["view"]].cast(pl.Int64).fill_null(0).to_numpy()
        is_included = (observed > 0) & (expected > 0)
        indicators.append((is_included & (observed == expected), is_included))
        kind = SUMMARY_ADAPTER.validate_json(first["portrait"]).kind
        metadata = (first["match"], SLICES, first["view"], kind, first["description"])
        rows.append((*metadata, len(group), group["selected"].sum()))
    schema = PATTERN_SCHEMA | {"fits_finding": pl.Int64, "fits_selecting": pl.Int64}
    return Comparison.from_indicators(slices, indicators, pl.DataFrame(rows, schema, orient="row"))
