"""The fitted preprocessing of a mixture model, which turns a study into slices and views."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from itertools import compress
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat
from scipy import sparse

from attn_env.data.lengths import (
    TOKEN_SUFFIX,
    Lengths,
    compute_default_slice_seconds,
    compute_sampling_steps,
)
from attn_env.data.study import Study
from attn_env.data.training_summary import TrainingSummary
from attn_env.data.wrappers import (
    OFFSET_SUFFIX,
    ClipOutliers,
    EyeOffsets,
    Heatmaps,
    Pipeline,
    RelativeTo,
    SelectChannels,
    Spectra,
    Summaries,
    TimeSlices,
    build_word_index,
    encode_words,
    find_segment_starts,
    normalize_word,
)
from attn_env.data.wrappers.base import stack_values
from attn_env.data.wrappers.heatmaps import MAP_SUFFIX
from attn_env.data.wrappers.positions import find_heatmap_pairs
from attn_env.data.wrappers.slices import SLICES_STREAM, VALUES_SUFFIX, get_slice_indices
from attn_env.data.wrappers.spectra import SPECTRUM_SUFFIX
from attn_env.errors import InputError
from attn_env.formatting import format_names

from .emissions import Emission, Values, get_family
from .movement import MOVEMENT_SUFFIXES, MovementPath, fit_paths
from .settings import MixtureSettings
from .slices import Chains, Slices

MAX_VOCABULARY_SIZE = 20_000
DEFAULT_FAMILIES = {
    MAP_SUFFIX: "fixed-gaussian",
    VALUES_SUFFIX: "diagonal-gaussian",
    TOKEN_SUFFIX: "categorical",
} | dict.fromkeys(MOVEMENT_SUFFIXES, "spherical-gaussian")
# A path's views share their velocities. At full weight, one atypical slice would switch the state.
MOVEMENT_WEIGHT = 1 / len(MOVEMENT_SUFFIXES)
# The pipeline steps that precede the movement views: channel selection and clipping.
CLEANING_STEP_COUNT = 2
# Each numeric view's column names, and its values of shape (slices, columns).
Tables = dict[str, tuple[list[str], np.ndarray]]


def get_view_kind(view: str) -> str:
    """Return the suffix of ``view``: a key of ``DEFAULT_FAMILIES``."""
    return view[view.rindex(".") :]


def get_view_modality(view: str) -> str:
    """Return ``view`` without its suffix."""
    return view[: view.rindex(".")]


def get_view_option[Option](
    view: str, options: Mapping[str, Option] | None, default: Option
) -> Option:
    """Return the entry of ``options`` for ``view``, else for its modality, else ``default``."""
    options = options or {}
    return options.get(view, options.get(get_view_modality(view), default))


def get_view_family(view: str, settings: MixtureSettings) -> type[Emission]:
    """Return the emission family that ``settings`` select for ``view``."""
    kind = get_view_kind(view)
    options = settings.emissions or {}
    if kind in MOVEMENT_SUFFIXES:  # A modality's family describes its values, not its movement.
        options = {name: family for name, family in options.items() if name == view}
    family = get_family(get_view_option(view, options, DEFAULT_FAMILIES[kind]))
    models_words = not family.reads
    if models_words != (kind == TOKEN_SUFFIX):
        raise InputError(f"The emission family {family.name!r} cannot describe {view}.")
    return family


class Compression(BaseModel, frozen=True, extra="forbid"):
    """The transform asinh((x - origin) / scale) of each column, which shortens its tails.

    :param origins: the minimum of a skewed column such as a count, or else the median
    :param scales: the distance from the origin at which the transform becomes logarithmic
    """

    origins: list[float]
    scales: list[float]

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        """Fit on the training ``values``, shape (slices, columns)."""
        origins, scales = [], []
        for column in values.T:
            observed = column[~np.isnan(column)] if not np.isnan(column).all() else np.zeros(1)
            low, median, mean = observed.min(), np.median(observed), observed.mean()
            deviation = np.abs(observed - median).mean()
            is_skewed = median - low < 2 * deviation and mean - median > 0.2 * deviation
            scale = 2 * deviation or 1.0
            if is_skewed:
                # The lower quartile resolves low values, such as the nights of actigraphy.
                excess = observed[observed - low > 1e-6 * (mean - low)] - low
                scale = min((mean - low) / 4, np.quantile(excess, 0.25))
            origins.append(low if is_skewed else median)
            scales.append(scale)
        return cls(origins=origins, scales=scales)

    def compress(self, values: np.ndarray) -> np.ndarray:
        """Transform ``values`` of shape (..., columns)."""
        return np.arcsinh((values - self.origins) / self.scales)

    def expand(self, values: np.ndarray) -> np.ndarray:
        """Invert ``compress``."""
        return np.sinh(values) * self.scales + self.origins


class MixtureSpec(TrainingSummary, frozen=True):
    """The part of a fitted model that ``model.json`` stores under ``mixture``.

    A *view* is one kind of observation in each slice, with a separate set of patterns.

    :param settings: the parameters of the estimator
    :param slice_seconds: the length of a time slice
    :param pipeline: the fitted preprocessing steps
    :param views: each view's column names: principal components, channel statistics or words
    :param paths: the sources of the movement views, by the views' names without the suffix
    :param compressions: the transform of each view that has one
    :param units: each numeric view's unit of each column for which it is known
    :param view_weights: the weight in the ELBO of each view for which it is not 1
    """

    settings: MixtureSettings
    slice_seconds: float
    pipeline: Pipeline
    views: dict[str, list[str]]
    paths: dict[str, MovementPath] = Field(default_factory=dict)
    compressions: dict[str, Compression] = Field(default_factory=dict)
    units: dict[str, dict[str, str]] = Field(default_factory=dict)
    view_weights: dict[str, PositiveFloat] = Field(default_factory=dict)

    @classmethod
    def fit_transform(cls, study: Study, settings: MixtureSettings) -> tuple[Self, Slices]:
        """Fit the preprocessing to the training ``study``, and return it with the slices."""
        summary = cls.compute_fields(study)
        seconds, pipeline, sliced = _fit_pipeline(study, settings)
        cleaned, paths = _clean_study(study, pipeline), {}
        if settings.movement:
            paths = fit_paths(cleaned, seconds, _find_discrete_modalities(cleaned, settings))
        tables = _build_tables(cleaned, sliced, paths, seconds)
        views = {m + TOKEN_SUFFIX: _build_vocabulary(sliced, m) for m in sliced.token_modalities}
        compressions = {}
        for view, (columns, values) in tables.items():
            # A constant column only favours the largest pattern.
            low, high = np.fmin.reduce(values), np.fmax.reduce(values)
            is_kept = high - low > 1e-12 * np.abs(high)
            if not is_kept.any() and get_view_kind(view) in MOVEMENT_SUFFIXES:
                continue
            is_kept[0] |= not is_kept.any()
            views[view] = list(compress(columns, is_kept))
            is_gaussian = get_view_family(view, settings).name in DEFAULT_FAMILIES.values()
            if is_gaussian and get_view_kind(view) != MAP_SUFFIX:
                compressions[view] = Compression.fit(values[:, is_kept])
        views = dict(sorted(views.items()))
        requested = {*(settings.emissions or ()), *(settings.view_patterns or ())}
        if unknown := requested - {*views, *map(get_view_modality, views)}:
            raise InputError(
                f"There is no view {format_names(unknown)}, only {format_names(views, 20)}."
            )
        spec = cls(
            settings=settings,
            slice_seconds=seconds,
            pipeline=pipeline,
            views=views,
            paths=paths,
            compressions=compressions,
            units=_find_units(cleaned, paths),
            view_weights={
                view: MOVEMENT_WEIGHT for view in views if get_view_kind(view) in MOVEMENT_SUFFIXES
            },
            **summary,
        )
        return spec, spec._build_slices(sliced, tables)

    def transform(self, study: Study) -> Slices:
        """Return the slices of ``study``."""
        cleaned = _clean_study(study, self.pipeline)
        sliced = Pipeline(steps=self.pipeline.steps[CLEANING_STEP_COUNT:]).transform(cleaned)
        tables = _build_tables(cleaned, sliced, self.paths, self.slice_seconds)
        return self._build_slices(sliced, tables)

    @property
    def heatmaps(self) -> Heatmaps:
        """The pipeline step that encodes positions."""
        return next(step for step in self.pipeline.steps if isinstance(step, Heatmaps))

    def get_origin(self, view: str) -> str:
        """Return what the positions of a heatmap ``view`` are relative to, or an empty string."""
        if view.endswith(OFFSET_SUFFIX + MAP_SUFFIX):
            return "the other eye"
        if get_view_kind(view) == MAP_SUFFIX:
            for step in self.pipeline.steps:
                if isinstance(step, RelativeTo) and get_view_modality(view) in step.lines:
                    return step.origin
        return ""

    def get_context_seconds(self, view: str) -> float:
        """Return how far beyond a slice the values of ``view`` read the recording."""
        if get_view_kind(view) in MOVEMENT_SUFFIXES:
            return 1.5 * self.paths[get_view_modality(view)].scales[-1]
        return self.slice_seconds / 2

    def _build_slices(self, sliced: Study, tables: Tables) -> Slices:
        grids = [recording.streams[SLICES_STREAM].time for recording in sliced]
        counts, starts = np.array([len(grid) for grid in grids]), np.concatenate(grids)
        is_segment_start = find_segment_starts(starts, self.slice_seconds)
        is_segment_start[(np.cumsum(counts) - counts)[counts > 0]] = True
        segment_lengths = np.diff(np.flatnonzero(is_segment_start), append=len(starts))
        values = {}
        for view, columns in self.views.items():
            if get_view_kind(view) == TOKEN_SUFFIX:
                values[view] = _count_words(sliced, get_view_modality(view), columns, counts)
            else:
                names, table = tables[view]
                values[view] = table[:, [names.index(column) for column in columns]]
                if view in self.compressions:
                    values[view] = self.compressions[view].compress(values[view])
        return Slices(values, counts, starts, Chains.from_segments(segment_lengths))


def _fit_pipeline(study: Study, settings: MixtureSettings) -> tuple[float, Pipeline, Study]:
    """Return the slice length, the fitted preprocessing steps and their output for ``study``."""
    selection = SelectChannels.fit(study, settings.modalities)
    selected = selection.transform(study)
    seconds = settings.slice_seconds or compute_default_slice_seconds(selected)
    statistics = {
        modality: get_view_family(modality + VALUES_SUFFIX, settings).reads
        for modality in selection.channels
    }
    discrete = _find_discrete_modalities(selected, settings)
    summarized = {
        modality: channels if modality in discrete else _remove_heatmap_channels(channels)
        for modality, channels in selection.channels.items()
    }
    spectra = Spectra(bands={})
    if compute_sampling_steps(selected):
        spectra = Spectra.fit(selected, Lengths.from_study(selected), skip=discrete)
    for modality, bands in spectra.bands.items():
        statistics[modality + SPECTRUM_SUFFIX] = ("mean",)
        summarized[modality + SPECTRUM_SUFFIX] = bands.format_channel_names(
            selection.channels[modality]
        )

    fitters: list[Any] = [lambda _: selection, ClipOutliers.fit, lambda _: spectra]
    if settings.eye_offsets:
        fitters.append(EyeOffsets.fit)
    if settings.relative_to != "none":
        origin = None if settings.relative_to == "auto" else settings.relative_to
        fitters.append(partial(RelativeTo.fit, origin=origin))
    fitters += [
        partial(TimeSlices.fit, seconds=seconds),
        partial(Heatmaps.fit, centred=settings.centre_maps, skip=discrete),
        partial(Summaries.fit, seconds=seconds, channels=summarized, statistics=statistics),
    ]
    return seconds, *Pipeline.fit_transform(study, fitters)


def _remove_heatmap_channels(channels: tuple[str, ...]) -> list[str]:
    paired = {index for pair in find_heatmap_pairs(channels) for index in pair}
    return [name for index, name in enumerate(channels) if index not in paired]


def _find_discrete_modalities(study: Study, settings: MixtureSettings) -> list[str]:
    """Return those with a family for counts or events; they get no map, spectrum or movement."""
    families = {m: get_view_family(m + VALUES_SUFFIX, settings) for m in study.channels}
    return [modality for modality, family in families.items() if "mean" not in family.reads]


def _clean_study(study: Study, pipeline: Pipeline) -> Study:
    return Pipeline(steps=pipeline.steps[:CLEANING_STEP_COUNT]).transform(study)


def _build_tables(
    cleaned: Study, sliced: Study, paths: Mapping[str, MovementPath], slice_seconds: float
) -> Tables:
    """Collect the numeric views of ``sliced``, and compute the movement views of ``cleaned``."""
    tables = {
        view: (list(channels), stack_values(sliced, view))
        for view, channels in sliced.channels.items()
        if view.endswith((MAP_SUFFIX, VALUES_SUFFIX))
    }
    grids = [recording.streams[SLICES_STREAM].time for recording in sliced]
    for name, path in paths.items():
        batches = list(path.compute_views(cleaned, grids, slice_seconds))
        for index, columns in enumerate(path.describe_columns()):
            values = np.vstack([np.empty((0, len(columns))), *(batch[index] for batch in batches)])
            tables[name + MOVEMENT_SUFFIXES[index]] = (list(columns), values)
    return tables


def _find_units(study: Study, paths: Mapping[str, MovementPath]) -> dict[str, dict[str, str]]:
    units = {
        name + suffix: columns
        for name, path in paths.items()
        for suffix, columns in zip(MOVEMENT_SUFFIXES, path.describe_columns(), strict=True)
    }
    for modality in study.channels:
        channel_units = study.get_units(modality)
        units[modality + MAP_SUFFIX] = dict(channel_units)
        units[modality + VALUES_SUFFIX] = {
            f"{channel} {statistic}": f"{unit}/s" if statistic == "speed" else unit
            for channel, unit in channel_units.items()
            for statistic in Emission.reads
        }
    return units


def _build_vocabulary(sliced: Study, modality: str) -> list[str]:
    """Return the most frequent words that at least two groups use.

    A word of a single group cannot generalize to another, and may be a personal name.
    """
    word_sets = [set(map(normalize_word, recording.tokens[modality].words)) for recording in sliced]
    recording_counts = Counter(word for words in word_sets for word in words)
    word_group_pairs = {
        (word, group)
        for group, words in zip(sliced.groups.tolist(), word_sets, strict=True)
        for word in words
    }
    group_counts = Counter(word for word, _ in word_group_pairs)
    shared = [word for word, count in group_counts.items() if count > 1]
    shared.sort(key=lambda word: (-recording_counts[word], word))
    return shared[:MAX_VOCABULARY_SIZE] or [""]


def _count_words(
    sliced: Study, modality: str, vocabulary: list[str], slice_counts: np.ndarray
) -> Values:
    """Return sparse word counts, shape (slices, words). Unknown words are treated as missing."""
    offsets = np.cumsum(slice_counts) - slice_counts
    rows = np.concatenate(
        [
            offset + get_slice_indices(recording, recording.tokens[modality].time)
            for recording, offset in zip(sliced, offsets, strict=True)
        ]
    )
    words = np.concatenate([recording.tokens[modality].words for recording in sliced])
    columns = encode_words(words, build_word_index(vocabulary))
    is_known = columns >= 0
    shape = (slice_counts.sum(), len(vocabulary))
    return sparse.csr_array((np.ones(is_known.sum()), (rows[is_known], columns[is_known])), shape)
