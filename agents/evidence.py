"""The families of evidence networks: their sizes, their training and their per-bin outputs."""

import copy
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, conv_transpose1d, cross_entropy

from attn_env.backbone.augmentation import Augmenter, mix_channels, warp_time
from attn_env.backbone.encoder import DILATIONS
from attn_env.backbone.spec import BackboneSpec
from attn_env.backbone.tile_classifier import build_network_inputs
from attn_env.backbone.training import SupervisedTrainer
from attn_env.data.lengths import MAX_TRIAL_BINS, TRIAL_QUANTILE
from attn_env.data.tiles import BinnedStudy, Tiles, TileSampler

from .convolutions import (
    POOLING_BLOCK,
    ChangePyramid,
    Evidence,
    LevelPyramid,
    ModalityNetworks,
    Overview,
    RecurrentEncoder,
)
from .kernels import RandomKernels

# The families that are trained by gradient descent. The family "kernels" has a closed form.
FAMILIES = ("changes", "levels", "overview", "recurrent")
MAX_SPAN = 1280
# Filters at each scale, as multiples of the backbone's width.
CHANGES_WIDTHS = (0.75, 1, 1, 1)
LEVELS_WIDTHS = (0.5, 0.75, 1, 1.5, 2, 2)
MIN_COARSE_POSITIONS = 6
LEVELS_EPOCH_COUNT = 75
INFERENCE_BATCH_BINS = 4096
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 16, 24
LOSS_NAME = "loss"


def compute_span(binned: BinnedStudy) -> int:
    """Return the number of bins that covers ``TRIAL_QUANTILE`` of the recordings entirely."""
    bin_counts = binned.bin_counts[binned.bin_counts > 0]
    return min(math.ceil(np.quantile(bin_counts, TRIAL_QUANTILE)), MAX_SPAN)


def build_network(family: str, spec: BackboneSpec, span: int, overview_width: int) -> nn.Module:
    """Return an untrained network that maps inputs and a mask to a list of ``Evidence``.

    :param family: one of ``FAMILIES``, or ``kernels``
    :param spec: the backbone's channels, classes and width
    :param span: the result of :func:`compute_span`
    :param overview_width: the number of filters in each layer of the overview
    """
    depth = max(1, int(math.log2(span / MIN_COARSE_POSITIONS)) + 1)

    def scale_widths(multiples: Sequence[float]) -> list[int]:
        return [math.ceil(multiple * spec.settings.width) for multiple in multiples[:depth]]

    modalities = range(len(spec.channels))
    if family == "kernels":
        return RandomKernels(spec, span)
    if family == "recurrent":
        return ModalityNetworks(RecurrentEncoder(spec, span, i) for i in modalities).eval()
    network: nn.Module
    if family == "overview":
        network = Overview(spec, overview_width, span)
    elif family == "levels":
        network = LevelPyramid(spec, scale_widths(LEVELS_WIDTHS[-depth:]))
    else:
        widths = scale_widths(CHANGES_WIDTHS)
        network = ModalityNetworks(ChangePyramid(spec, widths, i) for i in modalities)
    return network.to(memory_format=torch.channels_last).eval()


@dataclass(frozen=True)
class Schedule:
    """How each member of a family is trained.

    :param crop: the number of bins in a training example
    :param batch_size: the number of examples per update
    :param update_count: the number of updates
    :param max_noise_std: the upper limit of the noise on the change columns
    :param mixes_channels: whether each modality's channels are scaled and mixed at random
    :param warps_time: whether the speed of each example is perturbed
    :param learning_rate: the peak learning rate
    :param label_smoothing: the cross-entropy's label smoothing
    """

    crop: int
    batch_size: int
    update_count: int
    max_noise_std: float = 0.5
    mixes_channels: bool = True
    warps_time: bool = False
    learning_rate: float = 0.01
    label_smoothing: float = 0.1


def has_few_labels(span: int, recording_count: int, label_count: int) -> bool:
    """Return whether long recordings share so few labels that their levels are soon memorised.

    The parameters are those of :func:`plan_schedule`.
    """
    return span > MAX_TRIAL_BINS and label_count <= recording_count / 2


def plan_schedule(family: str, span: int, recording_count: int, label_count: int) -> Schedule:
    """Return the schedule of ``family``. The rule is in docs/reference/method.md.

    :param family: one of ``FAMILIES``
    :param span: the result of :func:`compute_span`
    :param recording_count: the number of training recordings of a member
    :param label_count: the number of distinct pairs of held-out unit and class among them
    """
    is_trial = span <= MAX_TRIAL_BINS
    if family == "changes":
        return Schedule(min(span, POOLING_BLOCK), 24, 150 if is_trial else 300)
    batch_size = int(np.clip(2560 // span, MIN_BATCH_SIZE, MAX_BATCH_SIZE))
    is_memorisable = has_few_labels(span, recording_count, label_count)
    if is_memorisable:
        batch_size = MIN_BATCH_SIZE // 2
    few_updates = int(np.clip(3 * label_count, 100, 500))
    if family == "recurrent":
        update_count = few_updates // 2 if is_memorisable else 200
        return Schedule(span, batch_size, update_count, warps_time=True, learning_rate=0.03)
    if family == "overview":
        update_count = (
            few_updates if is_memorisable else int(np.clip(5 * recording_count, 200, 500))
        )
        return Schedule(span, batch_size, update_count, warps_time=True, label_smoothing=0.2)
    if is_memorisable:
        return Schedule(min(span, POOLING_BLOCK), MIN_BATCH_SIZE, few_updates * 2 // 3)
    update_count = int(np.clip(LEVELS_EPOCH_COUNT * recording_count // batch_size, 300, 2000))
    if is_trial:
        return Schedule(span, batch_size, update_count, warps_time=True)
    # A long recording may differ by one subtle event, which a distortion would hide.
    return Schedule(span * 7 // 8, batch_size, update_count, 0.0, False, learning_rate=0.005)


def join_segments(binned: BinnedStudy, indices: np.ndarray, tile: int) -> BinnedStudy:
    """Return the recordings at ``indices`` as one segment each, with tiles of ``tile`` bins."""
    joined, bin_counts = copy.copy(binned), binned.bin_counts
    if len(indices) < binned.recording_count:
        is_kept = np.repeat(np.isin(np.arange(len(bin_counts)), indices), bin_counts)
        joined.values, joined.time = binned.values[np.append(is_kept, True)], binned.time[is_kept]
    joined.bin_counts = counts = bin_counts[indices]
    joined.recording_count = len(indices)
    joined.segments = Tiles(np.arange(len(counts)), np.cumsum(counts) - counts, counts)[counts > 0]
    joined.lengths = binned.lengths.model_copy(update={"tile": tile})
    return joined


class EvidenceTrainer(SupervisedTrainer):
    """Minimises the mean of the heads' cross-entropies, on augmented crops of recordings.

    :param network: the result of :func:`build_network`, which is trained in place
    :param spec: the fitted preprocessing
    :param sampler: the source of the crops
    :param participants: each recording's participant, or None to keep their offsets
    :param schedule: the batch size, the number of updates and the augmentation
    :param rng: the only source of randomness, so that trainers can run concurrently
    """

    logged_losses = (LOSS_NAME,)

    def __init__(
        self,
        network: nn.Module,
        spec: BackboneSpec,
        sampler: TileSampler,
        participants: np.ndarray | None,
        schedule: Schedule,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(network, schedule.learning_rate, schedule.update_count)
        self._spec, self._sampler, self._schedule, self._rng = spec, sampler, schedule, rng
        self._augmenter = Augmenter(sampler, spec.is_change, participants, schedule.max_noise_std)
        self._generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
        self._device = next(network.parameters()).device
        self._use_bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))

    def sample_tiles(self) -> Tiles:
        return self._sampler.sample_tiles(self._rng.random((self._schedule.batch_size, 2)))

    def compute_losses(self, tiles: Tiles, glimpses: Tensor | None) -> dict[str, Tensor]:
        values = torch.as_tensor(self._augmenter(tiles, self._rng))
        if self._schedule.warps_time:
            values = warp_time(values, self._generator)
        if self._schedule.mixes_channels:
            values = mix_channels(values, self._spec.columns, self._generator)
        values = values.to(self._device)
        with torch.autocast("cpu", enabled=self._use_bfloat16):
            heads = self.network(*build_network_inputs(values, self._spec))
        logits = torch.cat([head.terms.sum(-1) for head in heads])
        targets = torch.as_tensor(self._sampler.targets[tiles.recording], device=self._device)
        smoothing = self._schedule.label_smoothing
        loss = cross_entropy(logits, targets.repeat(len(heads)), label_smoothing=smoothing)
        return {LOSS_NAME: loss}


@dataclass(frozen=True)
class InputBatch:
    """Padded inputs of an evidence network.

    :param recordings: each tile's recording index, shape (tiles,)
    :param rows: each bin's row in ``BinnedStudy.values``, shape (tiles, bins); -1 for padding
    :param weights: each tile's weight in its recording's mean, shape (tiles,)
    :param values: shape (tiles, bins, inputs)
    :param mask: 1 where a bin has data, shape (tiles, bins)
    """

    recordings: np.ndarray
    rows: np.ndarray
    weights: np.ndarray
    values: Tensor
    mask: Tensor


def iterate_batches(
    spec: BackboneSpec,
    binned: BinnedStudy,
    tiles: Tiles,
    device: torch.device,
    is_visible: np.ndarray | None = None,
) -> Iterator[InputBatch]:
    """Yield ``tiles``, of any lengths, padded to a few lengths: torch compiles kernels by shape.

    :param is_visible: a mask (bins,) for ``tiles`` that cover every bin once. Each run of other
        bins becomes padding, shortened to the length that no convolution reads across.
    """
    weights = tiles.length / np.bincount(tiles.recording, tiles.length)[tiles.recording]
    row_indices = np.arange(len(binned.time))
    if is_visible is not None:
        last_visible = np.maximum.accumulate(np.where(is_visible, row_indices, -len(row_indices)))
        is_kept = row_indices - last_visible <= max(DILATIONS)
        is_kept[tiles.first] = True
        row_indices, ranks = np.where(is_visible, row_indices, -1)[is_kept], is_kept.cumsum() - 1
        first = ranks[tiles.first]
        tiles = Tiles(tiles.recording, first, np.diff(first, append=len(row_indices)))
    step = 2 ** np.maximum(np.log2(tiles.length).astype(int) - 1, 3)
    padded_lengths = -(-tiles.length // step) * step
    for length in np.unique(padded_lengths):
        indices = np.flatnonzero(padded_lengths == length)
        batch_size, bins = max(1, INFERENCE_BATCH_BINS // length), np.arange(length)
        for start in range(0, len(indices), batch_size):
            selected = indices[start : start + batch_size]
            batch = tiles[selected]
            rows = np.where(bins < batch.length[:, None], batch.first[:, None] + bins, -1)
            rows = np.where(rows < 0, -1, row_indices[rows])
            values = torch.as_tensor(binned.values[rows], device=device)
            inputs = build_network_inputs(values, spec)
            yield InputBatch(batch.recording, rows, weights[selected], *inputs)


def compute_heads(
    kind: str, network: nn.Module, spec: BackboneSpec, batch: InputBatch, names: Collection[str]
) -> dict[str, Evidence]:
    """Run as much of ``network`` on ``batch`` as ``names`` need, and return those heads by name.

    :param kind: the network's family, or ``windows`` to read a ``changes`` network's first head
        within the batch's mask alone
    :param names: the sources to compute; ``kind`` stands for all of its sources
    """
    parts: dict[str, Any] = {kind: network}
    if isinstance(network, ModalityNetworks):
        parts = {f"{kind}.{m}": part for m, part in zip(spec.channels, network, strict=True)}
    heads: dict[str, Evidence] = {}
    for prefix, part in parts.items():
        if kind in ("changes", "levels"):
            expected = {name for name in names if name.rpartition(".")[0] == prefix}
            evidence = part.iterate_heads(batch.values, batch.mask)
            while (kind in names or expected - heads.keys()) and (head := next(evidence, None)):
                heads[f"{prefix}.{head.pooling}-{head.stride}"] = head
        elif kind in names or prefix in names:
            inputs = batch.values, batch.mask
            heads[prefix] = part.read_windows(*inputs) if kind == "windows" else part(*inputs)[0]
    return {name: head for name, head in heads.items() if kind in names or name in names}


def spread_over_bins(evidence: Evidence, mask: Tensor) -> Tensor:
    """Divide each position's term among the nearby bins in ``mask``, which preserves the sum.

    :return: shape (tiles, classes, bins); the weights are a triangle of ``evidence.radius``
    """
    terms, stride = evidence.terms, evidence.stride
    if stride == 1:
        return terms
    margin, bin_count = evidence.radius * stride - (stride + 1) // 2, mask.shape[1]
    kernel = torch.bartlett_window(stride + 2 * margin + 2, periodic=False).to(terms)[1:-1]
    kernel = kernel.view(1, 1, -1)
    padded = nn.functional.pad(mask, (0, terms.shape[-1] * stride - bin_count))
    totals = conv1d(padded[:, None], kernel, stride=stride, padding=margin).clamp(min=1e-6)
    rows = (terms / totals).flatten(0, 1)[:, None]
    spread = conv_transpose1d(rows, kernel, stride=stride, padding=margin)
    return spread.view(*terms.shape[:2], -1)[..., :bin_count] * mask[:, None]
