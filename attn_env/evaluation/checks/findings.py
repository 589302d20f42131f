"""The findings of ``attn-env check``, which training, evaluation and the report also show."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...data.duplicates import find_duplicate_sets, merge_duplicate_groups
from ...data.lengths import Lengths, compute_sampling_steps
from ...data.quality import (
    QualityMeasures,
    compute_code_fractions,
    compute_retained_variance,
    find_missing_codes,
    find_slow_clocks,
    measure_quality,
)
from ...data.signal_quality import ARTIFACT_KINDS, SignalQuality, can_be_at_rest
from ...data.study import Study
from ...data.wrappers import MIN_SAMPLES_PER_BIN
from ...errors import InputError
from ...formatting import format_count, format_names, format_p_value
from .confounds import find_label_determining_keys, run_confound_test

MAX_LISTED_NAMES = 3
MAX_LISTED_CHANNELS = 6
MIN_RETAINED_VARIANCE = 0.5
# The fraction of a recording's rows from which its artefacts are a finding.
MIN_ARTIFACT_FRACTION = 0.2
MIN_RESTING_ARTIFACT_FRACTION = 0.95
MIN_ARTIFACT_ROWS = 20


@dataclass(frozen=True)
class DataFinding:
    """A property of a study that could mislead a model or the reader of its score.

    :param kind: ``confound``, ``label-by-meta``, ``mixed-labels``, ``duplicates``,
        ``missing-code``, ``signal-quality``, ``binning``, ``slow-clock``, ``disjoint-clocks``,
        ``empty-recordings``, ``empty-modality`` or ``no-groups``
    :param message: the text for the user
    :param summary: the same text without the names of recordings or participants
    :param is_shortcut: whether it could explain a held-out score by itself
    :param is_blocking: whether training is refused until the user confirms it
    """

    kind: str
    message: str
    summary: str
    is_shortcut: bool = False
    is_blocking: bool = False


def check_study(study: Study, lengths: Lengths | None = None) -> list[DataFinding]:
    """Return every finding for ``study``, shortcuts first, in about linear time.

    :param study: with or without labels
    :param lengths: the bins whose effect is checked; by default those derived from ``study``
    """
    return StudyInspector(study, lengths).collect_findings()


def validate_findings(findings: Iterable[DataFinding], confirm_time_unit: bool = False) -> None:
    """Raise for a blocking finding.

    :param findings: the result of :func:`check_study`
    :param confirm_time_unit: whether the user has confirmed that the timestamps are in seconds
    """
    for finding in findings:
        if finding.is_blocking and not confirm_time_unit:
            raise InputError(
                f"{finding.message} If they really are seconds, pass --confirm-time-unit "
                "(confirm_time_unit=True in Python)."
            )


def format_number(value: float) -> str:
    """Format ``value`` with three significant digits, or as an integer from 100."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


class StudyInspector:
    """Measures a study once, and derives the findings from those measures.

    :param study: with or without labels
    :param lengths: by default those derived from ``study``; they stay None if no recording has
        values at two times
    :param list_all: whether messages list every name instead of the first few
    """

    def __init__(self, study: Study, lengths: Lengths | None, list_all: bool = False) -> None:
        if lengths is None and compute_sampling_steps(study):
            lengths = Lengths.from_study(study)
        self.study = study
        self.lengths = lengths
        self.list_all = list_all
        self.channels = study.channels
        for modality in self.channels:
            study.get_units(modality)  # Raises if a channel has two units.
        self.measures: list[QualityMeasures] = [
            measure_quality(recording, self.channels) for recording in study
        ]
        self.missing_codes = find_missing_codes(study)
        self.signal_quality = SignalQuality.fit(study)
        fractions = [self.signal_quality.compute_fractions(recording) for recording in study]
        # By modality, the fraction of rows with each artefact, shape (recordings, kinds).
        self.artifact_fractions = {
            modality: np.array([by_modality[modality] for by_modality in fractions])
            for modality in self.signal_quality.profiles
        }
        self.duplicate_sets = find_duplicate_sets(study)

    @cached_property
    def rates(self) -> dict[str, list[float]]:
        """The sampling rate of each modality in each recording that has one."""
        rates = defaultdict(list)
        for measures in self.measures:
            for modality, rate in measures.rates.items():
                rates[modality].append(rate)
        return rates

    @cached_property
    def retained_variance(self) -> dict[str, float]:
        """The fraction of each channel's variance that binning retains."""
        return compute_retained_variance(self.study, self.lengths) if self.lengths else {}

    def format_names(self, names: Sequence[str]) -> str:
        """Quote all ``names`` if ``list_all`` is set, or else the first few."""
        return format_names(names, len(names) if self.list_all else MAX_LISTED_NAMES)

    def select_names(self, mask: Iterable[bool]) -> list[str]:
        """Return the names of the recordings for which ``mask`` is true."""
        return [name for name, keep in zip(self.study.names, mask, strict=True) if keep]

    def collect_findings(self) -> list[DataFinding]:
        """Return every finding, shortcuts first."""
        findings = [
            *self._check_confounds(),
            *self._check_meta(),
            *self._check_mixed_labels(),
            *self._check_duplicates(),
            *self._check_missing_codes(),
            *self._check_signal_quality(),
            *self._check_clocks(),
            *self._check_empty_recordings(),
            *self._check_groups(),
        ]
        # Bins too many for the agent are its error to raise; other models do not use them.
        with suppress(InputError):
            findings += self._check_binning()
        return findings

    def _build_named_finding(
        self, kind: str, before: str, names: Sequence[str], unit: str, after: str
    ) -> DataFinding:
        """Build a finding whose message has the count and the list of ``names`` in the middle."""
        count = format_count(len(names), unit)
        message = f"{before}{count} ({self.format_names(names)}){after}"
        return DataFinding(kind, message, f"{before}{count}{after}")

    def _collect_confound_measures(self) -> dict[str, list[float]]:
        """Return each candidate confound's value for each recording, by its description."""
        candidates = {
            "Length": [measures.duration for measures in self.measures],
            "The number of rows per second": [
                max(measures.rates.values(), default=np.nan) for measures in self.measures
            ],
            "The fraction of time without rows": [
                measures.skipped_fraction for measures in self.measures
            ],
        }
        for modality in self.channels:
            candidates[f"The fraction of missing values in {modality}"] = [
                measures.missing_fractions[modality] for measures in self.measures
            ]
        for recording in self.study:
            for modality, fraction in compute_code_fractions(recording, self.missing_codes).items():
                name = f"The fraction of the suspected missing-value code in {modality}"
                candidates.setdefault(name, []).append(fraction)
        for modality, fractions in self.artifact_fractions.items():
            if not can_be_at_rest(modality) and (fractions > 0).any():
                name = f"The fraction of saturated, flat or frozen samples in {modality}"
                candidates[name] = fractions.sum(axis=1).tolist()
        return candidates

    def _check_confounds(self) -> Iterator[DataFinding]:
        is_labelled = np.array([recording.label is not None for recording in self.study])
        if not is_labelled.any():
            return
        study = self.study[is_labelled]
        unit = study.hold_out_by if study.has_groups else "recording"
        labels, groups = study.labels, study.held_out_by(unit).groups
        if self.duplicate_sets:
            groups = merge_duplicate_groups(study, groups)
        candidates = self._collect_confound_measures()
        for name, values in candidates.items():
            result = run_confound_test(np.array(values, dtype=float)[is_labelled], labels, groups)
            if not (result and result.is_significant(len(candidates))):
                continue
            message = (
                f"{name} alone predicts the label: {result.accuracy:.0%} balanced accuracy on "
                f"held-out {unit}s, where chance is {result.chance:.0%} "
                f"({format_p_value(result.p)}). A model may score by this measure alone."
            )
            if "rows" in name:
                message += (
                    " If each row is an event, such as a fixation, it may be the behaviour itself;"
                    " if each is a sample, it reflects the equipment."
                )
            yield DataFinding("confound", message, message, is_shortcut=True)

    def _check_meta(self) -> Iterator[DataFinding]:
        for key in find_label_determining_keys(self.study):
            message = (
                f"Each {key} has one label, and is on both sides of a test, so a model may score "
                f'by recognising it. Set hold_out_by = "{key}" to test on new ones.'
            )
            yield DataFinding("label-by-meta", message, message, is_shortcut=True)

    def _check_mixed_labels(self) -> Iterator[DataFinding]:
        labels = defaultdict(set)
        for recording in self.study:
            if recording.participant is not None and recording.label is not None:
                labels[recording.participant].add(recording.label)
        mixed = [participant for participant in labels if len(labels[participant]) > 1]
        # If most participants have several labels, the design is within-subject.
        if 0 < len(mixed) < len(labels) / 2:
            verb = "has" if len(mixed) == 1 else "have"
            after = (
                f" {verb} recordings of several classes, unlike the rest. Is a label wrong, or do "
                "two people share a name?"
            )
            yield self._build_named_finding("mixed-labels", "", mixed, "participant", after)

    def _check_duplicates(self) -> Iterator[DataFinding]:
        duplicate_sets = self.duplicate_sets
        if not duplicate_sets:
            return
        summary = (
            "Duplicate recordings, with values that are equal up to rounding: "
            f"{format_count(len(duplicate_sets), 'set')}. Random splits keep each set on one side; "
            "with a split file or separate test data, a copy can be scored from memory."
        )
        names = self.study.names
        listed_sets = duplicate_sets if self.list_all else duplicate_sets[:MAX_LISTED_NAMES]
        lines = [self.format_names([names[i] for i in indices]) for indices in listed_sets]
        yield DataFinding("duplicates", "\n      ".join([summary, *lines]), summary)

    def _check_missing_codes(self) -> Iterator[DataFinding]:
        if not self.missing_codes:
            return
        descriptions = [
            f"{code.value:g} in {format_number(100 * code.fraction)}% of "
            f"{code.modality}.{code.channel}"
            for code in self.missing_codes
        ]
        message = (
            f"Suspected missing-value code: {self._join_channels(descriptions)}. If it marks a "
            "lost sample, list it as missing in a study.toml."
        )
        yield DataFinding("missing-code", message, message)

    def _check_signal_quality(self) -> Iterator[DataFinding]:
        for modality, fractions in self.artifact_fractions.items():
            limit = (
                MIN_RESTING_ARTIFACT_FRACTION if can_be_at_rest(modality) else MIN_ARTIFACT_FRACTION
            )
            totals = fractions.sum(axis=1)
            row_counts = [
                len(r.streams[modality].time) if modality in r.streams else 0 for r in self.study
            ]
            is_affected = (totals >= limit) & (totals * row_counts >= MIN_ARTIFACT_ROWS)
            if not is_affected.any():
                continue
            indices = np.flatnonzero(is_affected)
            indices = indices[np.argsort(-totals[indices], kind="stable")]
            worst = fractions[indices[0]]
            before = f"At least {limit:.0%} of {modality} is saturated, flat or frozen in "
            after = (
                f"; the worst is {worst.max():.0%} {ARTIFACT_KINDS[worst.argmax()]}. Such samples "
                "do not count as missing, and the models read them. See them with check --traces."
            )
            names = self.study[indices].names
            yield self._build_named_finding("signal-quality", before, names, "recording", after)

    def _join_channels(self, descriptions: list[str]) -> str:
        if self.list_all or len(descriptions) <= MAX_LISTED_CHANNELS:
            return ", ".join(descriptions)
        listed = ", ".join(descriptions[:MAX_LISTED_CHANNELS])
        return f"{listed} and {len(descriptions) - MAX_LISTED_CHANNELS:,} more"

    def _check_binning(self) -> Iterator[DataFinding]:
        descriptions = [
            f"{channel} ({1 - fraction:.0%})"
            for channel, fraction in self.retained_variance.items()
            if fraction < MIN_RETAINED_VARIANCE
        ]
        if descriptions and self.lengths:
            step = 1 / max(np.median(rates) for rates in self.rates.values())
            message = (
                f"Bins of {self.lengths.bin_seconds:g} s discard most of the variance of "
                f"{self._join_channels(descriptions)}. With at least {MIN_SAMPLES_PER_BIN} samples "
                "per bin, the models get band powers instead. If the waveform matters, train the "
                f"agent with a smaller --bin-seconds, down to {step:.3g}."
            )
            yield DataFinding("binning", message, message)

    def _check_clocks(self) -> Iterator[DataFinding]:
        for clock in find_slow_clocks(self.study):
            step = format_number(clock.step)
            if clock.is_milliseconds:
                message = (
                    f"The times of {clock.modality} are almost certainly in milliseconds: read as "
                    f"seconds, its rows are {step} s apart ({format_number(1 / clock.step)} Hz) "
                    f"and a recording lasts {format_number(clock.duration / 3600)} hours. Set "
                    'time_unit = "ms" in a study.toml, or divide the times by 1,000.'
                )
            else:
                message = (
                    f"Rows are {step} s apart. Without a time column each row counts as a second. "
                    "If there is one with plain numbers, are they milliseconds? A study.toml sets "
                    "time_unit or rate."
                )
            yield DataFinding("slow-clock", message, message, is_blocking=clock.is_milliseconds)
        if names := self.select_names(measures.has_disjoint_clocks for measures in self.measures):
            before = "Some modalities do not overlap in time in "
            after = ". If their clocks differ in unit or zero, set time_unit, from_zero or offset."
            yield self._build_named_finding("disjoint-clocks", before, names, "recording", after)

    def _check_empty_recordings(self) -> Iterator[DataFinding]:
        is_empty = np.array([recording.is_empty for recording in self.study], dtype=bool)
        if names := self.select_names(is_empty):
            before, after = "There is no value at all in ", ": kept, and scored without evidence."
            yield self._build_named_finding("empty-recordings", before, names, "recording", after)
        for modality in self.channels:
            fractions = np.array([m.missing_fractions[modality] for m in self.measures])
            if names := self.select_names((fractions == 1) & ~is_empty):
                before = f"There is no value of {modality} in "
                yield self._build_named_finding("empty-modality", before, names, "recording", ".")

    def _check_groups(self) -> Iterator[DataFinding]:
        if all(recording.group is None for recording in self.study):
            message = (
                f"No {self.study.hold_out_by} is named, so a score gets no interval or verdict. "
                "Name them or, if no two recordings share a person, set "
                'hold_out_by = "recording" (or train with --hold-out-by recording).'
            )
            yield DataFinding("no-groups", message, message)
