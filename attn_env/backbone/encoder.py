"""Per-modality encoders, which compute features for every bin of a tile."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from ..registry import Registry

DILATIONS = (1, 2, 4)


class Encoder(Protocol):
    """A torch module, constructed as ``Encoder(channels, width)`` for each modality."""

    def forward(self, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return context features and local features, each of shape (tiles, bins, width).

        The state reads both. Salience is computed from the local features only.

        :param values: levels followed by changes, (tiles, bins, 2 * channels); NaN is missing
        :param mask: 1 where any modality has a value, (tiles, bins)
        """


class ModalityEncoder(nn.Module):
    """An LSTM on levels and changes, in parallel with three convolutions on changes only.

    Levels contain calibration offsets, which identify the participant. Without them, the
    convolutions can only learn shapes that recur across participants.

    :param channels: number of channels of the modality
    :param width: number of features in each output
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.channels = channels
        self.memory = nn.LSTM(2 * channels + 1, width, batch_first=True)
        # Single-row 2-D convolutions accept channels-last input, saving two transposes per layer.
        self.convolutions = nn.ModuleList()
        for inputs, dilation in zip((channels + 1, width, width), DILATIONS, strict=True):
            layer = nn.Conv2d(inputs, width, (1, 3), padding=(0, dilation), dilation=(1, dilation))
            nn.init.kaiming_normal_(layer.weight)
            self.convolutions.append(layer)

    def forward(self, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        inputs = _append_missing_flag(values) * mask[..., None]
        return self.memory(inputs)[0], self._convolve(inputs, mask[..., None])

    def compute_local_features(self, values: Tensor, mask: Tensor) -> Tensor:
        """Return the second output of :meth:`forward`, without the cost of the LSTM."""
        return self._convolve(_append_missing_flag(values) * mask[..., None], mask[..., None])

    def _convolve(self, inputs: Tensor, mask: Tensor) -> Tensor:
        local = to_row_layout(inputs[..., self.channels :].contiguous())
        row_mask = to_row_layout(mask)
        for convolution in self.convolutions:
            # Masking every layer makes batch padding equivalent to the edge of a tile.
            local = convolution(local).mul_(row_mask).relu_()
        return from_row_layout(local)


class PointwiseEncoder(nn.Module):
    """Encodes each bin independently, so a window's features depend on its bins only.

    :param channels: number of channels of the modality
    :param width: number of features in each output
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.channels = channels
        self.levels = nn.Linear(channels, width)
        self.changes = nn.Sequential(
            nn.Linear(channels + 1, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )

    def forward(self, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        levels, changes = _append_missing_flag(values).tensor_split([self.channels], dim=-1)
        return self.levels(levels).relu_(), self.changes(changes)


def to_row_layout(values: Tensor) -> Tensor:
    """View (tiles, bins, channels) as (tiles, channels, 1, bins), without a copy."""
    return values[:, None].permute(0, 3, 1, 2)


def from_row_layout(features: Tensor) -> Tensor:
    """Invert :func:`to_row_layout`. Indexing the row would give the gradient a slower layout."""
    return features.permute(0, 2, 3, 1).squeeze(1)


def _append_missing_flag(values: Tensor) -> Tensor:
    """Replace NaN by 0, and append a column that is 1 where the modality is missing."""
    return torch.cat([values.nan_to_num(), values[..., :1].isnan().to(values.dtype)], dim=-1)


ENCODERS = Registry[Callable[[int, int], Encoder]](
    "encoder", "attn_env.encoders", {"dts": ModalityEncoder, "pointwise": PointwiseEncoder}
)
