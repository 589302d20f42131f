"""DTS-ERA's evidence networks, and the layers that the neural baselines share with them.

Features have shape (tiles, channels, 1, bins) in channels-last memory format, in which 2-D layers
are much faster on a CPU than the 1-D ones.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, avg_pool2d, linear, max_pool1d, max_pool2d

from attn_env.backbone.encoder import DILATIONS, from_row_layout, to_row_layout
from attn_env.backbone.episodes import MASKED_LOGIT
from attn_env.backbone.spec import BackboneSpec

OVERVIEW_POSITION_COUNT, RECURRENT_POSITION_COUNT = 40, 20
FIRST_KERNEL_SIZE, KERNEL_SIZE, OVERVIEW_DILATIONS = 7, 5, (1, 2, 4, 8)
POOLING_SHARPNESS = 4.0
HAAR_WIDTHS = (1, 4, 16)  # Powers of 2.
POOLING_BLOCK = 128
# About half of a pyramid's receptive field, in positions of any scale.
RECEPTIVE_RADIUS = 5

# A pyramid's number of filters at one scale, and each of its layers' kernel size and dilation.
type Stage = tuple[int, Sequence[tuple[int, int]]]


def build_convolution(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    dilation: int = 1,
    stride: int = 1,
    bias: bool = False,
) -> nn.Conv2d:
    """Return a Conv2d with kernel (1, ``kernel_size``) and symmetric padding."""
    return nn.Conv2d(
        in_channels,
        out_channels,
        (1, kernel_size),
        stride=(1, stride),
        padding=(0, dilation * (kernel_size // 2)),
        dilation=(1, dilation),
        bias=bias,
    )


def build_block(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    dilation: int = 1,
    stride: int = 1,
    relu: bool = True,
) -> nn.Sequential:
    """Return a convolution, batch normalisation and, if ``relu``, a ReLU."""
    convolution = build_convolution(in_channels, out_channels, kernel_size, dilation, stride)
    block = nn.Sequential(convolution, nn.BatchNorm2d(out_channels))
    if relu:
        block.append(nn.ReLU(inplace=True))
    return block


def average_bins(features: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of ``features`` over the bins in ``mask``, shape (tiles, channels)."""
    weights = mask / mask.sum(1, keepdim=True).clamp(min=1)
    return torch.bmm(weights[:, None], features[:, :, 0].transpose(1, 2))[:, 0]


class Evidence(NamedTuple):
    """The output of one head of an evidence network. Its sum over positions is the head's logits.

    :param terms: shape (tiles, classes, positions)
    :param stride: the number of bins per position
    :param pooling: a mean over time, a maximum, or the mean of each block's maximum
    :param radius: how many positions on each side share a term in the attributions
    """

    terms: Tensor
    stride: int
    pooling: Literal["mean", "max", "block-max"]
    radius: int = 1


def pool_densely(logits: Tensor, mask: Tensor, stride: int) -> Evidence:
    """Weight ``logits`` (tiles, classes, positions) equally within ``mask`` (tiles, positions)."""
    weights = mask / mask.sum(1, keepdim=True).clamp(min=1)
    return Evidence(logits * weights[:, None], stride, "mean")


def pool_sparsely(logits: Tensor, mask: Tensor, stride: int, block: int | None = None) -> Evidence:
    """Average, over blocks of ``block`` positions, each class's softmax-weighted ``logits``.

    By default all positions are one block, so that a single event can decide.
    """
    if block is None:
        weights = logits.mul(POOLING_SHARPNESS).add_(MASKED_LOGIT * (1 - mask[:, None])).softmax(-1)
        return Evidence(logits * weights * mask[:, None], stride, "max")
    position_count = mask.shape[1]
    padding = (0, -position_count % block)
    logits = nn.functional.pad(logits, padding).unflatten(-1, (-1, block))
    mask = nn.functional.pad(mask, padding)[:, None].unflatten(-1, (-1, block))
    weights = (POOLING_SHARPNESS * logits + MASKED_LOGIT * (1 - mask)).softmax(-1)
    block_weights = mask.sum(-1, keepdim=True) / mask.sum((2, 3), keepdim=True).clamp(min=1)
    terms = (logits * weights * block_weights).flatten(2)[..., :position_count]
    return Evidence(terms, stride, "block-max")


def _find_extent(mask: Tensor) -> Tensor:
    """Return the mask of all but the padding. Masking gaps too would turn them into events."""
    return mask.flip(1).cummax(1).values.flip(1)


def _apply_stage(stage: nn.Module, features: Tensor, mask: Tensor) -> Tensor:
    """Apply the layers of ``stage``, and after each set the features outside ``mask`` to 0."""
    needs_mask = not mask.all()
    for layer in stage.children():
        features = layer(features)
        if needs_mask:
            features = features * mask[:, None, None].to(features.dtype)
    return features


def _apply_head(head: nn.Module, features: Tensor) -> Tensor:
    """Return a 1 x 1 convolution's logits, centred over classes: (tiles, classes, positions)."""
    weight, bias = cast(Tensor, head.weight).flatten(1), cast(Tensor, head.bias)
    logits = linear(from_row_layout(features), weight - weight.mean(0), bias - bias.mean())
    return logits.transpose(1, 2).float().contiguous()


def find_level_columns(spec: BackboneSpec) -> list[int]:
    """Return the indices of the levels among the columns of ``build_network_inputs``."""
    flag_indices = [columns.stop for columns in spec.columns]
    return np.flatnonzero(np.insert(~spec.is_change, flag_indices, False)).tolist()


def find_modality_columns(spec: BackboneSpec, modality_index: int) -> slice:
    """Return the input columns of a modality: its levels, its changes and a missing-value flag."""
    columns = spec.columns[modality_index]
    return slice(columns.start + modality_index, columns.stop + modality_index + 1)


class Overview(nn.Module):
    """Dilated convolutions over every modality's levels, with ``span`` bins as receptive field.

    :param spec: the backbone's channels and classes
    :param width: the number of filters in each layer
    :param span: the number of bins in an input
    """

    def __init__(self, spec: BackboneSpec, width: int, span: int) -> None:
        super().__init__()
        flag_indices = [columns.stop for columns in spec.columns]
        is_level_or_flag = np.insert(~spec.is_change, flag_indices, True)
        self._input_columns = np.flatnonzero(is_level_or_flag).tolist()
        self._stride = stride = max(1, round(span / OVERVIEW_POSITION_COUNT))
        kernel_size = max(FIRST_KERNEL_SIZE, stride | 1)  # Odd, and at least the stride.
        self.first = build_block(len(self._input_columns), width, kernel_size, stride=stride)
        self.blocks = nn.ModuleList(
            build_block(width, width, KERNEL_SIZE, dilation) for dilation in OVERVIEW_DILATIONS
        )
        self.head = nn.Linear(width, len(spec.classes))

    def forward(self, values: Tensor, mask: Tensor) -> list[Evidence]:
        """Map ``values`` (tiles, bins, inputs) and ``mask`` (tiles, bins) to one dense head."""
        features = self.first(to_row_layout(values[..., self._input_columns]))
        mask = max_pool1d(mask, self._stride, ceil_mode=True)
        feature_mask = to_row_layout(mask[..., None]).to(features.dtype)
        features = features * feature_mask
        for block in self.blocks:
            features = features.addcmul(block(features), feature_mask)
        logits = self.head(from_row_layout(features)).float().transpose(1, 2)
        return [pool_densely(logits, mask, self._stride)]


class RecurrentEncoder(nn.Module):
    """An LSTM on one modality's levels and changes, averaged to about 20 positions per span.

    :param spec: the backbone's channels, classes and width
    :param span: the number of bins in an input
    :param modality_index: the index of the modality in ``spec.channels``
    """

    def __init__(self, spec: BackboneSpec, span: int, modality_index: int) -> None:
        super().__init__()
        self._columns = columns = find_modality_columns(spec, modality_index)
        self._stride = max(1, round(span / RECURRENT_POSITION_COUNT))
        self.lstm = nn.LSTM(columns.stop - columns.start, spec.settings.width, batch_first=True)
        self.head = nn.Linear(spec.settings.width, len(spec.classes))

    def forward(self, values: Tensor, mask: Tensor) -> list[Evidence]:
        """Map ``values`` (tiles, bins, inputs) and ``mask`` (tiles, bins) to one dense head."""
        padding = (0, 0, 0, -mask.shape[1] % self._stride)
        inputs = nn.functional.pad(values[..., self._columns], padding)
        states = self.lstm(inputs.unflatten(1, (-1, self._stride)).mean(2))[0]
        mask = max_pool1d(mask, self._stride, ceil_mode=True)
        return [pool_densely(self.head(states).float().transpose(1, 2), mask, self._stride)]


class SoftmaxHead(nn.Conv2d):
    """Logits at each position, which are averaged over ``window`` positions and pooled sparsely."""

    def __init__(self, feature_count: int, class_count: int, window: int = 1) -> None:
        super().__init__(feature_count, class_count, 1)
        self._window = window | 1

    def pool(self, features: Tensor, mask: Tensor, stride: int) -> list[Evidence]:
        """Return the terms of the strongest event, and those of events that recur in each block.

        A training crop is one block, so the two are then the same, and only one is returned.
        """
        logits = _apply_head(self, features)
        if self._window > 1:
            logits = avg_pool1d(logits * mask[:, None], self._window, 1, self._window // 2)
        blocks = [None] if self.training else [None, POOLING_BLOCK // stride]
        return [pool_sparsely(logits, mask, stride, block) for block in blocks]


class MaxHead(nn.Module):
    """A linear head on each feature's standardised maximum over time.

    It learns a rare event sooner than a softmax over logits, but also a participant's identity.
    """

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.normalization = nn.BatchNorm1d(feature_count, affine=False)
        self.linear = nn.Linear(feature_count, class_count, bias=False)

    def pool(self, features: Tensor, mask: Tensor, stride: int) -> list[Evidence]:
        """Assign each term to the position of its maximum within ``mask``."""
        if not mask.all():
            features = features * mask[:, None, None].to(features.dtype)
        position_count = features.shape[-1]
        maxima, positions = max_pool2d(features, (1, position_count), return_indices=True)
        weight = self.linear.weight - self.linear.weight.mean(0)
        terms = self.normalization(maxima.flatten(1).float())[:, None] * weight
        if self.training:  # The loss reads only the sum of the terms.
            return [Evidence(terms, stride, "max")]
        # A feature that is 0 throughout has no position, so it goes to the first one with data.
        positions = positions.flatten(1).maximum(mask.argmax(1, keepdim=True))
        per_position = terms.new_zeros(*terms.shape[:2], position_count)
        per_position.scatter_add_(2, positions[:, None].expand_as(terms), terms)
        return [Evidence(per_position, stride, "max", RECEPTIVE_RADIUS)]


class Pyramid(nn.Module, ABC):
    """Convolutions at successively halved resolutions, with a sparse head at each scale.

    The coarsest scale also has a dense head.

    :param input_count: the number of input columns
    :param stages: the layers of each scale
    :param heads: each scale's sparse head
    :param class_count: the number of classes
    """

    trains_densely: bool  # Whether the dense head's loss reaches the convolutions.

    def __init__(
        self,
        input_count: int,
        stages: Sequence[Stage],
        heads: Sequence[nn.Module],
        class_count: int,
    ) -> None:
        super().__init__()
        self.stages, self.heads = nn.ModuleList(), nn.ModuleList(heads)
        in_channels = input_count
        for out_channels, layers in stages:
            stage = nn.Sequential()
            for kernel_size, dilation in layers:
                stage.append(build_block(in_channels, out_channels, kernel_size, dilation))
                in_channels = out_channels
            self.stages.append(stage)
        self.dense_head = nn.Conv2d(in_channels, class_count, 1)

    @abstractmethod
    def select_inputs(self, values: Tensor, mask: Tensor) -> Tensor:
        """Return the columns to convolve, shape (tiles, bins, ``input_count``)."""

    @abstractmethod
    def downsample(self, features: Tensor) -> Tensor:
        """Halve the number of positions of ``features``."""

    def forward(self, values: Tensor, mask: Tensor) -> list[Evidence]:
        """Map ``values`` (tiles, bins, inputs) and ``mask`` (tiles, bins) to each head's terms."""
        return list(self.iterate_heads(values, mask))

    def iterate_heads(self, values: Tensor, mask: Tensor) -> Iterator[Evidence]:
        """Yield the heads of :meth:`forward`, finest first, so that a caller can stop early."""
        features = self._encode_first_stage(values, _find_extent(mask))
        for scale, head in enumerate(self.heads):
            if scale:
                features = self.downsample(features)
                mask = max_pool1d(mask, 2, ceil_mode=True)
                features = _apply_stage(self.stages[scale], features, _find_extent(mask))
            yield from cast(SoftmaxHead | MaxHead, head).pool(features, mask, 2**scale)
        logits = _apply_head(
            self.dense_head, features if self.trains_densely else features.detach()
        )
        yield pool_densely(logits, mask, 2 ** (len(self.heads) - 1))

    def _encode_first_stage(self, values: Tensor, mask: Tensor) -> Tensor:
        inputs = self.select_inputs(values, mask).contiguous()
        return _apply_stage(self.stages[0], to_row_layout(inputs), mask)


class LevelPyramid(Pyramid):
    """A pyramid on every input, and on differences between the mean levels after and before a bin.

    The change columns are compressed, so they hardly distinguish a step from noise. These Haar
    coefficients do.

    :param spec: the backbone's channels and classes
    :param widths: the number of filters at each scale
    """

    trains_densely = True

    def __init__(self, spec: BackboneSpec, widths: Sequence[int]) -> None:
        level_columns = find_level_columns(spec)
        haar_count = len(HAAR_WIDTHS) * len(level_columns)
        input_count = len(spec.is_change) + len(spec.channels) + haar_count
        stages = [(widths[0], [(5, 1)]), *((width, [(3, 1), (3, 2)]) for width in widths[1:])]
        heads = [MaxHead(width, len(spec.classes)) for width in widths]
        super().__init__(input_count, stages, heads, len(spec.classes))
        self._level_columns = level_columns
        self.normalization = nn.BatchNorm1d(haar_count, affine=False)

    def select_inputs(self, values: Tensor, mask: Tensor) -> Tensor:
        levels = values[..., self._level_columns].transpose(1, 2).contiguous()
        # Whitened levels are exactly 0 only where they are missing or constant.
        rows = torch.cat([levels, (levels != 0).to(levels.dtype)], dim=1)
        margin, bin_count = max(HAAR_WIDTHS), mask.shape[1]
        sums, differences = nn.functional.pad(rows, (margin, margin)), []
        for width in (2**exponent for exponent in range(margin.bit_length())):
            if width in HAAR_WIDTHS:
                after, count_after = sums.narrow(2, margin, bin_count).chunk(2, dim=1)
                before, count_before = sums.narrow(2, margin - width, bin_count).chunk(2, dim=1)
                is_filled = (count_after + count_before).sub_(2 * width - 1).relu_()
                differences.append((after - before).mul_(is_filled).div_(width))
            sums = sums[..., width:] + sums[..., :-width] if width < margin else sums
        coefficients = self.normalization(torch.cat(differences, dim=1)) * mask[:, None]
        return torch.cat([values, coefficients.transpose(1, 2)], dim=-1)

    def downsample(self, features: Tensor) -> Tensor:
        return avg_pool2d(features, (1, 2), ceil_mode=True, divisor_override=2)


class ChangePyramid(Pyramid):
    """A pyramid on one modality's changes, which hold no participant's offset.

    :param spec: the backbone's channels, window and classes
    :param widths: the number of filters at each scale
    :param modality_index: the index of the modality in ``spec.channels``
    """

    trains_densely = False  # A mean over time would teach it each participant's noise level.

    def __init__(self, spec: BackboneSpec, widths: Sequence[int], modality_index: int) -> None:
        class_count, columns = len(spec.classes), find_modality_columns(spec, modality_index)
        channel_count = (columns.stop - columns.start) // 2
        stages = [(widths[0], [(3, d) for d in DILATIONS]), *((w, [(5, 1)]) for w in widths[1:])]
        heads = [SoftmaxHead(widths[0], class_count, spec.lengths.window)]
        heads += [SoftmaxHead(width, class_count) for width in widths[1:]]
        super().__init__(channel_count + 1, stages, heads, class_count)
        self._columns = slice(columns.start + channel_count, columns.stop)

    def select_inputs(self, values: Tensor, mask: Tensor) -> Tensor:
        return values[..., self._columns]

    def downsample(self, features: Tensor) -> Tensor:
        return max_pool2d(features, (1, 2), ceil_mode=True)

    def compute_bin_logits(self, values: Tensor, mask: Tensor) -> Tensor:
        """Return the first head's logits before pooling, shape (tiles, classes, bins)."""
        return _apply_head(self.heads[0], self._encode_first_stage(values, mask))

    def read_windows(self, values: Tensor, mask: Tensor) -> Evidence:
        """Return the first head's mean over ``mask``. No bin outside ``mask`` affects it."""
        return pool_densely(self.compute_bin_logits(values * mask[..., None], mask), mask, 1)


class ModalityNetworks(nn.ModuleList):
    """An independent network for each modality. They are trained on the same batches."""

    def forward(self, values: Tensor, mask: Tensor) -> list[Evidence]:
        """Return the heads of every network, in order."""
        return [evidence for network in self for evidence in network(values, mask)]
