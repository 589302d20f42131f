"""The glimpse envs' actions, and their encodings in three kinds of space."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Space
from numpy.typing import ArrayLike

from ...errors import InputError
from ...formatting import format_names
from ..batch import dequantize_actions, quantize_actions, validate_discrete_actions

ACTION_KINDS = ("multi-discrete", "box", "discrete")
STOP_COLUMN, ANSWER_COLUMN = 3, 4
NO_ANSWER = -1


class Actions(NamedTuple):
    """One decoded action per slot. Each field is an index array (slots,), or a scalar for all."""

    position: np.ndarray
    width: np.ndarray
    modality: np.ndarray
    stop: np.ndarray
    answer: np.ndarray

    def stack(self) -> np.ndarray:
        """Return the fields as the columns of an int64 array, (slots, 5)."""
        return np.column_stack(np.broadcast_arrays(*self)).astype(np.int64, casting="same_kind")


@dataclass(frozen=True)
class ActionCodec:
    """Converts between :class:`Actions` and a space, which omits components with one choice.

    :param kind: "multi-discrete", "box" or "discrete"
    :param position_count: the number of positions
    :param width_count: the number of widths to choose from
    :param modality_count: the number of modalities to choose from; 1 if a glimpse reads all
    :param class_count: the number of classes; 0 omits the answer, for a wrapper that supplies it
    """

    kind: str
    position_count: int
    width_count: int
    modality_count: int
    class_count: int

    def __post_init__(self) -> None:
        if self.kind not in ACTION_KINDS:
            raise InputError(
                f"actions must be one of {format_names(ACTION_KINDS)}, not {self.kind!r}."
            )

    @cached_property
    def choice_counts(self) -> np.ndarray:
        """The number of choices of each field of :class:`Actions`."""
        read_counts = (self.position_count, self.width_count, self.modality_count)
        return np.array([*read_counts, 2, max(self.class_count, 1)])

    @cached_property
    def space(self) -> Space:
        """The space of one slot's encoded action."""
        if self.kind == "multi-discrete":
            return MultiDiscrete(self._column_counts)
        if self.kind == "box":
            return Box(-1.0, 1.0, (len(self._columns) + self.class_count,), np.float32)
        return Discrete(self._read_count + int(self.choice_counts[ANSWER_COLUMN]))

    def decode(self, encoded: ArrayLike) -> Actions:
        """Validate and decode one action of ``space`` per slot."""
        return Actions(*self.decode_stacked(encoded).T)

    def decode_stacked(self, encoded: ArrayLike) -> np.ndarray:
        """Return the result of :meth:`decode` as one array, (slots, 5)."""
        encoded = np.asarray(encoded)
        if not encoded.ndim or encoded.shape[1:] != self.space.shape:
            raise InputError(
                f"Expected one action of shape {self.space.shape} per slot, not an array of shape "
                f"{encoded.shape}."
            )
        actions = np.zeros((len(encoded), len(Actions._fields)), np.int64)
        if self.kind == "multi-discrete":
            actions[:, self._columns] = validate_discrete_actions(encoded, self._column_counts)
        elif self.kind == "box":
            if math.isnan(encoded.max()):
                raise InputError("An action is NaN.")
            choices, scores = encoded[:, : len(self._columns)], encoded[:, len(self._columns) :]
            actions[:, self._columns] = quantize_actions(choices, self._column_counts)
            actions[:, STOP_COLUMN] = choices[:, -1] > 0  # An untrained mean of 0 continues.
            if self.class_count:
                actions[:, ANSWER_COLUMN] = scores.argmax(axis=1)
        else:
            action_count = self._read_count + self.choice_counts[ANSWER_COLUMN]
            indices = validate_discrete_actions(encoded, action_count).astype(np.int64)
            actions[:, STOP_COLUMN] = stop = indices >= self._read_count
            reads = np.unravel_index(np.where(stop, 0, indices), self.choice_counts[:STOP_COLUMN])
            actions.T[:STOP_COLUMN] = reads
            actions[:, ANSWER_COLUMN] = np.where(stop, indices - self._read_count, NO_ANSWER)
        return actions

    def encode(self, actions: Actions) -> np.ndarray:
        """Return one action of ``space`` per slot; the inverse of :meth:`decode`."""
        stacked = actions.stack()
        answers = stacked[:, ANSWER_COLUMN] if self.class_count else np.zeros(len(stacked), int)
        if self.kind == "multi-discrete":
            return stacked[:, self._columns]
        if self.kind == "box":
            scores = np.where(answers[:, None] == np.arange(self.class_count), 1, -1)
            choices = dequantize_actions(stacked[:, self._columns], self._column_counts)
            return np.hstack([choices, scores], dtype=np.float32)
        read_counts = tuple(self.choice_counts[:STOP_COLUMN])
        reads = np.ravel_multi_index(tuple(stacked.T[:STOP_COLUMN]), read_counts)
        return np.where(stacked[:, STOP_COLUMN], self._read_count + answers, reads)

    @cached_property
    def _columns(self) -> np.ndarray:
        """The fields that have one component each. A Box has a score per class instead."""
        return np.flatnonzero(self.choice_counts[: ANSWER_COLUMN + (self.kind != "box")] > 1)

    @cached_property
    def _column_counts(self) -> np.ndarray:
        return self.choice_counts[self._columns]

    @property
    def _read_count(self) -> int:
        return self.position_count * self.width_count * self.modality_count
