"""Data augmentation for training tiles."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ..data.grouping import compute_group_means
from ..data.tiles import Tiles, TileSampler

DEFAULT_MAX_NOISE_STD = 0.8
LOG_SPEED_STD = 0.15
LOG_SPEED_DRIFT_STD = 0.1
DRIFT_KNOT_COUNT = 4
SHIFT_STD = 0.04  # As a fraction of the tile's length.
LOG_GAIN_STD = 0.2
MIXING_STD = 0.25


class Augmenter:
    """Adds noise to the change columns, and resamples each participant's offset.

    An offset is the difference between a participant's mean levels and those of their class.
    Resampling it hides the participant's identity and preserves differences between the classes.

    :param sampler: the source of the tiles
    :param is_change: mask of the change columns, (columns,)
    :param participants: each recording's participant, or None to keep the offsets
    :param max_noise_std: upper limit of the noise's standard deviation, which is drawn per tile
    """

    def __init__(
        self,
        sampler: TileSampler,
        is_change: np.ndarray,
        participants: np.ndarray | None,
        max_noise_std: float = DEFAULT_MAX_NOISE_STD,
    ) -> None:
        self._binned = binned = sampler.binned
        self._is_change = is_change
        self._max_noise_std = max_noise_std
        self._offsets = np.zeros((binned.recording_count, len(is_change)))
        self._covariance_factor = np.zeros((1, len(is_change)))
        if participants is not None:
            recording_index = np.repeat(binned.segments.recording, binned.segments.length)
            means = compute_group_means(binned.values[:-1], recording_index, binned.recording_count)
            residuals = means - compute_group_means(means, sampler.targets)[sampler.targets]
            participant_index = np.unique(participants, return_inverse=True)[1]
            offsets = np.nan_to_num(compute_group_means(residuals, participant_index)) * ~is_change
            self._offsets = offsets[participant_index]
            self._covariance_factor = np.linalg.qr(offsets / np.sqrt(len(offsets))).R

    def __call__(self, tiles: Tiles, rng: np.random.Generator) -> np.ndarray:
        """Return the augmented values of ``tiles``, (tiles, bins, columns)."""
        values = self._binned.gather_values(tiles)
        factor = self._covariance_factor
        new_offsets = rng.standard_normal((len(tiles), len(factor))) @ factor
        values += (new_offsets - self._offsets[tiles.recording]).astype(np.float32)[:, None]
        if self._max_noise_std:
            noise_std = self._max_noise_std * rng.random((len(tiles), 1, 1), np.float32)
            shape = (*values.shape[:2], self._is_change.sum())
            values[..., self._is_change] += noise_std * rng.standard_normal(shape, np.float32)
        return values


def warp_time(values: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Resample ``values`` (tiles, bins, columns) at a slowly varying speed, by nearest bin."""
    randn = partial(torch.randn, generator=generator)
    tile_count, bin_count, _ = values.shape
    knots = randn(tile_count, 1, DRIFT_KNOT_COUNT)
    drift = interpolate(knots, bin_count, mode="linear", align_corners=True)[:, 0]
    speed = (LOG_SPEED_STD * randn(tile_count, 1) + LOG_SPEED_DRIFT_STD * drift).exp()
    positions = speed.cumsum(1) - speed[:, :1] + SHIFT_STD * bin_count * randn(tile_count, 1)
    bin_indices = positions.round().long().clamp(0, bin_count - 1)
    rows = bin_count * torch.arange(tile_count)[:, None] + bin_indices
    return values.flatten(0, 1).index_select(0, rows.flatten()).view_as(values)


def mix_channels(
    values: Tensor, columns: Sequence[slice], generator: torch.Generator | None = None
) -> Tensor:
    """Multiply each modality's levels and changes by one random matrix near the identity.

    :param values: (tiles, bins, columns); NaN is preserved
    :param columns: each modality's slice of the columns
    :param generator: the source of the matrices; None for torch's global generator
    """
    randn = partial(torch.randn, generator=generator)
    tile_count, bin_count, _ = values.shape
    mixed = []
    for modality_columns in columns:
        modality = values[..., modality_columns]
        channel_count = modality.shape[-1] // 2
        gain = (LOG_GAIN_STD * randn(tile_count, 1, 1)).exp()
        mixing = randn(tile_count, channel_count, channel_count)
        matrix = torch.eye(channel_count) * gain + MIXING_STD / channel_count**0.5 * mixing
        rows = modality.reshape(tile_count, 2 * bin_count, channel_count)
        mixed.append(torch.bmm(rows, matrix).view_as(modality))
    return torch.cat(mixed, dim=-1)
