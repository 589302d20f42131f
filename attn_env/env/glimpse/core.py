"""The glimpse envs' dynamics, for a batch of episodes that end independently."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from gymnasium.error import ResetNeeded

from ...errors import InputError
from ...formatting import suggest_name
from ..batch import (
    BatchInfo,
    StepResult,
    validate_discrete_actions,
    validate_render_mode,
    validate_reset_options,
)
from . import kernels
from .actions import ANSWER_COLUMN, ActionCodec, Actions
from .data import ANY_MODALITY, GlimpseData
from .kernels import FIRST_ROW, GLIMPSE_COUNT, IS_DONE, LENGTH, OFFSET, RECORDING
from .observations import GlimpseLayout
from .rules import Rules

STATE_KEYS = ("slots", "totals", "glimpses", "observations")


class Selection(NamedTuple):
    """An episode that reset options selected: a recording's index, and its first bin to use."""

    recording: int
    offset: int


class GlimpseCore:
    """Samples recordings, reads glimpses and computes rewards; it implements ``Core``.

    :param data: the recordings of one split
    :param rules: what a glimpse reads, costs and shows
    :param actions: the kind of action space: "multi-discrete", "box" or "discrete"
    :param render_mode: "rgb_array" or None
    """

    # The keys of `info` that `AttentionCurves` logs as reward terms.
    reward_names = ("correctness", "cost")

    def __init__(
        self,
        data: GlimpseData,
        rules: Rules,
        actions: str = "multi-discrete",
        render_mode: str | None = None,
    ) -> None:
        modality_count = len(data.channels)
        if len(rules.modality_costs) != modality_count:
            raise InputError(
                f"The rules have {len(rules.modality_costs)} modality_costs, and the data has "
                f"{modality_count} modalities."
            )
        self.data, self.rules = data, rules
        self.render_mode = validate_render_mode(render_mode)
        modality_choices = modality_count if rules.choose_modality else 1
        self.codec = ActionCodec(
            actions, rules.positions, len(rules.widths), modality_choices, len(data.classes)
        )
        self.layout = GlimpseLayout(
            history=rules.max_glimpses if rules.accumulate else 1,
            width=max(rules.widths),
            channel_count=data.values.shape[1],
            modality_count=modality_count,
            position_count=rules.positions,
            coverage_rows=modality_choices,
            preview_rows=modality_count if rules.preview else 0,
        )
        self.observation_space, self.action_space = self.layout.build_space(), self.codec.space
        self._previews = self._compute_previews(data.first, data.length)
        self._location_counts = np.count_nonzero(data.locations[..., 1], axis=1)
        self._has_pattern = self._location_counts > 0
        self._kernel_data = (
            data.values,
            data.mask,
            data.modality_bounds,
            data.targets,
            np.ascontiguousarray(data.locations),
            np.array(rules.widths),
            rules.cost * np.array(rules.modality_costs),
        )
        self._kernel_rules = (
            (self.layout.history, self.layout.width),
            rules.positions,
            rules.min_glimpses,
            rules.choose_modality,
            rules.causal,
            rules.hit_reward,
        )
        self._allocate_state(0)

    @property
    def done(self) -> np.ndarray:
        """Whether each slot's episode has ended, (slots,)."""
        return self._slots[:, IS_DONE] > 0

    @property
    def recordings(self) -> np.ndarray:
        """The index in ``data`` of each slot's recording, (slots,)."""
        return self._slots[:, RECORDING].copy()

    @property
    def glimpse_counts(self) -> np.ndarray:
        """The number of glimpses that each slot has taken, (slots,)."""
        return self._slots[:, GLIMPSE_COUNT].copy()

    @property
    def observations(self) -> np.ndarray:
        """A copy of the current observations, (slots, observation size)."""
        return self._observations.copy()

    @property
    def has_oracle(self) -> bool:
        """Whether the data has the known locations that :meth:`get_oracle_actions` needs."""
        lacks_modality = (self.data.locations[..., 2] == ANY_MODALITY).any()
        return bool(self._has_pattern.any() and not (self.rules.choose_modality and lacks_modality))

    def parse_reset_options(self, options: Mapping[str, Any] | None) -> Selection | None:
        """Validate one slot's ``options``: ``recording`` (name or index), ``start`` (seconds)."""
        options, data = validate_reset_options(options, ("recording", "start")), self.data
        recording, start = options.get("recording"), options.get("start")
        if recording is None:
            if start is not None:
                raise InputError("The reset option 'start' needs the option 'recording'.")
            return None
        if isinstance(recording, str):
            if recording not in self._name_indices:
                suggestion = suggest_name(recording, self._name_indices)
                raise InputError(f"This env's split has no recording {recording!r}; {suggestion}")
            recording = self._name_indices[recording]
        elif not (isinstance(recording, Integral) and 0 <= int(recording) < len(data)):
            raise InputError(
                f"The reset option 'recording' must be a name or an index from 0 to "
                f"{len(data) - 1}, not {recording!r}."
            )
        if start is None:
            return Selection(int(recording), 0)
        time = data.time[data.first[recording] :][: data.length[recording]]
        if not (isinstance(start, Real) and float(start) <= time[-1] + data.bin_seconds / 2):
            raise InputError(
                f"The reset option 'start' must be at most {time[-1]:g} seconds in recording "
                f"{data.names[recording]!r}, not {start!r}."
            )
        offset = np.searchsorted(time[:-1], float(start) - data.bin_seconds / 2)
        return Selection(int(recording), int(offset))

    def reset(
        self,
        generators: Sequence[np.random.Generator],
        selections: Sequence[Selection | None] = (),
        slots: np.ndarray | None = None,
    ) -> tuple[np.ndarray, BatchInfo]:
        """Sample a class and then a recording with each generator. See ``Core.reset``."""
        if slots is None:
            slots = self._allocate_state(len(generators))
        elif not len(self._slots):
            raise ResetNeeded("Reset every slot first.")
        recordings = self._cumulative.searchsorted([rng.random() for rng in generators], "right")
        for index, selection in enumerate(selections):
            if selection is not None:
                recordings[index] = selection.recording
        observations = self._start_episodes(slots, recordings)
        for index, selection in enumerate(selections):
            if selection is not None and selection.offset:
                observations[index] = self._crop_episode(slots[index], selection.offset)
        simulated = np.full(len(slots), self.data.simulated)
        return observations, {"recording": self.data.names[recordings], "simulated": simulated}

    def start(self, recordings: np.ndarray) -> np.ndarray:
        """Start one slot for each of the indices ``recordings``, and return the observations."""
        recordings = np.arange(len(self.data))[recordings]
        return self._start_episodes(self._allocate_state(len(recordings)), recordings)

    def step(self, actions: np.ndarray) -> StepResult:
        """Apply one action of ``action_space`` per slot. Slots that have ended ignore theirs."""
        return self._advance(self.codec.decode_stacked(actions))

    def apply(self, actions: Actions) -> StepResult:
        """Step with decoded ``actions``. An answer that is no class index is wrong."""
        stacked = actions.stack()
        if len(stacked) == 1:
            stacked = stacked.repeat(len(self._slots), axis=0)
        counts = self.codec.choice_counts
        validate_discrete_actions(stacked[:, :ANSWER_COLUMN], counts[:ANSWER_COLUMN])
        return self._advance(stacked)

    def get_oracle_actions(self) -> Actions:
        """Return the actions that centre the widest glimpse on the next known location, or stop.

        The answers are 0, for the caller to replace.
        """
        if not self.has_oracle:
            raise InputError("This data has no known locations, so it has no oracle.")
        slots, width = self._slots, self.layout.width
        recordings, counts = slots[:, RECORDING], slots[:, GLIMPSE_COUNT]
        span_indices = np.minimum(counts, self._location_counts[recordings] - 1)
        first, last, modality = self.data.locations[recordings, span_indices].T
        starts = (first + last - width) / 2 - slots[:, OFFSET]
        fractions = (starts / np.maximum(slots[:, LENGTH] - width, 1)).clip(0, 1)
        return Actions(
            position=np.rint(fractions * (self.rules.positions - 1)).astype(np.int64),
            width=np.full(len(slots), self.rules.widths.index(width)),
            modality=modality if self.rules.choose_modality else np.zeros_like(counts),
            stop=(counts >= self._oracle_glimpse_counts[recordings]).astype(np.int64),
            answer=np.zeros_like(counts),
        )

    def compute_full_cost(self) -> np.ndarray:
        """Return the cost of reading each recording of ``data`` whole, (recordings,)."""
        return self.rules.cost * sum(self.rules.modality_costs) * self.data.length

    def get_state(self) -> dict[str, np.ndarray]:
        """Return a copy of the episodes' state. It holds neither recordings nor generators."""
        return {key: array.copy() for key, array in zip(STATE_KEYS, self._state, strict=True)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Restore a result of :meth:`get_state` of a core with the same data and rules."""
        arrays = tuple(np.array(state[key], order="C") for key in STATE_KEYS)
        slots, data = arrays[0], self.data
        # The kernels do not check bounds.
        is_valid = all(
            (array.shape, array.dtype) == ((len(slots), *expected.shape[1:]), expected.dtype)
            for array, expected in zip(arrays, self._state, strict=True)
        )
        if not (is_valid and kernels.is_consistent(slots, data.first, data.length)):
            raise InputError("The state belongs to an env with other data or other arguments.")
        self._assign_state(arrays)

    def render(self, slot: int) -> np.ndarray | None:
        """Return the episode in ``slot`` as an RGB image, or None without a ``render_mode``."""
        if self.render_mode is None:
            return None
        from ..rendering import Span, render_episode  # Imports matplotlib.

        data, (index, offset, count) = (
            self.data,
            self._slots[slot, [RECORDING, OFFSET, GLIMPSE_COUNT]],
        )
        time = data.time[data.first[index] :][: data.length[index]]
        names = [f" {name}" if self.rules.choose_modality else "" for name in data.channels]
        spans = [
            Span(time[start], time[end - 1] + data.bin_seconds, step, names[modality])
            for step, (start, end, modality, _) in enumerate(self._glimpses[slot, :count], 1)
        ]
        limits = time[offset], time[-1] + data.bin_seconds
        recording = data.get_recording(index)
        return render_episode(recording, data.simulated, limits, spans, self.rules.max_glimpses)

    @cached_property
    def _name_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.data.names)}

    @cached_property
    def _cumulative(self) -> np.ndarray:
        """The cumulative probabilities of the recordings, without the last; classes are equal."""
        _, classes, sizes = np.unique(self.data.targets, return_inverse=True, return_counts=True)
        return np.cumsum(1 / sizes[classes])[:-1] / len(sizes)

    @cached_property
    def _oracle_glimpse_counts(self) -> np.ndarray:
        count = self.data.count_oracle_glimpses
        return self._location_counts if count is None else count(self.data, self.rules)

    def _allocate_state(self, slot_count: int) -> np.ndarray:
        """Replace the state by that of ``slot_count`` slots, and return their indices."""
        self._assign_state(
            (
                np.zeros((slot_count, kernels.SLOT_COLUMN_COUNT), np.int64),
                np.zeros((slot_count, 2)),  # The total cost, and the fraction read.
                # Each glimpse's range of bins, and its range of modalities.
                np.zeros((slot_count, self.rules.max_glimpses, 4), np.int64),
                np.zeros((slot_count, *self.observation_space.shape), np.float32),
            )
        )
        return np.arange(slot_count)

    def _assign_state(self, state: tuple[np.ndarray, ...]) -> None:
        self._state = state
        self._slots, self._totals, self._glimpses, self._observations = state

    def _start_episodes(self, slots: np.ndarray, recordings: np.ndarray) -> np.ndarray:
        data = self.data
        return kernels.start_episodes(
            slots, recordings, self._state, data.first, data.length, self._previews
        )

    def _crop_episode(self, slot: int, offset: int) -> np.ndarray:
        """Remove ``offset`` bins from the start of the episode; return the new observation."""
        self._slots[slot, [OFFSET, FIRST_ROW, LENGTH]] += offset, offset, -offset
        (preview,) = self._compute_previews(*self._slots[slot, [FIRST_ROW, LENGTH], None])
        self._observations[slot, self.layout.budget_index + 1 :] = preview
        return self._observations[slot]

    def _compute_previews(self, first: np.ndarray, length: np.ndarray) -> np.ndarray:
        if not self.rules.preview:
            return np.zeros((len(first), 0), np.float32)
        data, sizes = self.data, (self.rules.positions, self.layout.width)
        bounds = data.modality_bounds
        energy = kernels.compute_motion_energy(
            data.values, data.mask, bounds, first, length, *sizes
        )
        energy -= energy.mean(axis=2, keepdims=True)
        energy /= energy.std(axis=2, keepdims=True) + 1e-9
        return energy.reshape(len(first), -1).astype(np.float32)

    def _advance(self, actions: np.ndarray) -> StepResult:
        slots = self._slots
        if 0 not in slots[:, IS_DONE].tolist():
            raise ResetNeeded("No episode is running; call reset.")
        if len(actions) != len(slots):
            raise InputError(f"Expected {len(slots)} actions, one per slot; got {len(actions)}.")
        rewards, terminated, correctness, costs, hits, starts = kernels.apply_actions(
            actions, self._state, self._kernel_data, self._kernel_rules
        )
        recordings = slots[:, RECORDING]
        info = {
            "correctness": correctness,
            "cost": costs,
            "hit": hits,
            "has_pattern": self._has_pattern[recordings],
            "window_start": starts,
        }
        final_info = {}
        if np.count_nonzero(terminated):
            final_info = {
                "label": np.where(terminated, self.data.targets[recordings], -1),
                "answer": actions[:, ANSWER_COLUMN],
                "is_success": correctness > 0,
                "total_cost": self._totals[:, 0].copy(),
                "fraction_read": self._totals[:, 1].copy(),
                "glimpse_count": self.glimpse_counts,
                "recording": self.data.names[recordings],
                "participant": self.data.participants[recordings],
            }
        return StepResult(self._observations.copy(), rewards, terminated, info, final_info)
