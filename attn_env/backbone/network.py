"""The backbone network, and its output for a batch of tiles."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..errors import InputError
from ..storage.bundle import Bundle, wrap_load_errors
from .encoder import ENCODERS, ModalityEncoder
from .evidence import UNCERTAINTIES, WindowLeverage
from .runtime import raise_mmap_threshold
from .spec import BackboneSpec

BUNDLE_NAME = "dts-backbone"


class EncodedTiles(NamedTuple):
    """The encoders' output for a batch of tiles. No field depends on a label."""

    values: Tensor  # (tiles, bins, columns), the input
    features: Tensor  # (tiles, bins, features), undefined where masked
    mask: Tensor  # (tiles, bins), 1 where a bin has data
    pooled: Tensor  # (tiles, features), the mean features d
    gates: Tensor  # (tiles, 3 H), the contribution of d to the state cell's gates
    initial_state: Tensor  # (tiles, H)
    bin_logits: Tensor  # (tiles, bins, classes), the window head's output
    salience: Tensor  # (tiles, starts), a window's mean distance from the median logits
    standardized_salience: Tensor  # (tiles, starts), with mean 0 and variance 1 per tile
    window_bin_counts: Tensor  # (tiles, starts), a window's bins with data, at least 1
    valid_starts: Tensor  # (tiles, starts), the action mask
    nearest_valid_start: Tensor  # (tiles, starts), the valid start that each start maps to


class StateCell(nn.GRUCell):
    """A GRU cell on [d, d_att], split so that the product with d is computed once per episode."""

    def initialize(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gate inputs (tiles, 3 H) due to ``pooled``, and the initial state."""
        gates = linear(pooled, self.weight_ih.chunk(2, 1)[0], self.bias_ih)
        return gates, self.advance(gates, gates.new_zeros(len(gates), self.hidden_size))

    @property
    def attended_weight(self) -> Tensor:
        """The input weights of d_att, (3 H, features)."""
        return self.weight_ih.chunk(2, 1)[1]

    def advance(self, gates: Tensor, state: Tensor) -> Tensor:
        """Return the next state, given the inputs of the reset, update and candidate ``gates``."""
        width = self.hidden_size
        recurrent = linear(state, self.weight_hh, self.bias_hh)
        reset, update, _ = (gates + recurrent).sigmoid_().chunk(3, 1)
        input_term = gates.narrow(1, 2 * width, width)
        recurrent_term = recurrent.narrow(1, 2 * width, width)
        candidate = input_term.addcmul(reset, recurrent_term).tanh_()
        return candidate.lerp(state, update)


class Backbone(nn.Module):
    """The Deep Temporal Sets network: encoders, window head, state cell, classifier and evidence.

    Train one with :func:`attn_env.pretrain`, or open one with :meth:`load`.

    :param spec: the architecture, classes and fitted preprocessing
    """

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        raise_mmap_threshold()
        self.spec = spec
        settings, class_count = spec.settings, len(spec.classes)
        width, build_encoder = settings.width, ENCODERS[settings.encoder]
        self._column_counts = [2 * len(channels) for channels in spec.channels.values()]
        self.encoders = nn.ModuleList(
            cast(nn.Module, build_encoder(count // 2, width)) for count in self._column_counts
        )
        local_feature_count = width * len(self._column_counts)
        self.window_head = nn.Linear(local_feature_count, class_count)
        feature_count = 2 * local_feature_count + class_count
        self.state_cell = StateCell(2 * feature_count, width)
        self.classifier = nn.Linear(width, class_count)
        self.evidence = UNCERTAINTIES[settings.uncertainty](width)
        if settings.reads == "soft":
            self.query = nn.Linear(width, feature_count)
        if settings.recall_weight:
            self.recall = nn.Linear(width, sum(self._column_counts) // 2)
        self.leverage: WindowLeverage | None = None  # Set by `fit_leverage`.
        # Stored models fix this name. Code reads the buffer as `median_logits`.
        self.register_buffer("usual_vote", torch.zeros(class_count))

    @property
    def median_logits(self) -> Tensor:
        """The running median of the window head's logits over training bins, (classes,)."""
        return cast(Tensor, self.usual_vote)

    @property
    def device(self) -> torch.device:
        return self.median_logits.device

    def encode(self, tiles: np.ndarray | Tensor) -> EncodedTiles:
        """Run the encoders and the window head.

        :param tiles: preprocessed values, (tiles, bins, columns), with NaN for padding
        """
        values = torch.as_tensor(tiles, device=self.device)
        mask = _find_data_bins(values)
        context, local = self._run_encoders(values, mask)
        bin_logits = self._compute_bin_logits(local) * mask
        deviations = (bin_logits.detach() - self.median_logits[:, None, None]) * mask
        features = torch.cat([*context, *local, deviations.permute(1, 2, 0)], dim=-1)
        pooling_weights = mask / mask.sum(1, keepdim=True).clamp(min=1)
        pooled = torch.bmm(pooling_weights[:, None], features)[:, 0]
        cell_input = pooled if self.spec.settings.pooled else torch.zeros_like(pooled)
        gates, initial_state = self.state_cell.initialize(cell_input)

        window = self.spec.lengths.window
        bin_counts, is_valid = count_window_bins(mask, window)
        # Dividing by the window's length, not its bin count, penalises mostly empty windows.
        salience = sum_windows(deviations.amax(0) - deviations.amin(0), window) / window
        return EncodedTiles(
            values=values,
            features=features,
            mask=mask,
            pooled=pooled,
            gates=gates,
            initial_state=initial_state,
            bin_logits=bin_logits.permute(1, 2, 0),
            salience=salience,
            standardized_salience=_standardize(salience, is_valid),
            window_bin_counts=bin_counts,
            valid_starts=is_valid,
            nearest_valid_start=_find_nearest_valid_starts(is_valid),
        )

    def apply_window_head(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return only the ``bin_logits`` and ``mask`` of :meth:`encode`, for the encoder "dts"."""
        mask, encoders = _find_data_bins(values), cast(list[ModalityEncoder], self.encoders)
        pairs = zip(encoders, values.split(self._column_counts, -1), strict=True)
        local = [encoder.compute_local_features(inputs, mask) for encoder, inputs in pairs]
        return (self._compute_bin_logits(local) * mask).permute(1, 2, 0), mask

    def _run_encoders(
        self, values: Tensor, mask: Tensor
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return every modality's context features, and every modality's local features."""
        pairs = zip(self.encoders, values.split(self._column_counts, -1), strict=True)
        context, local = zip(*(encoder(inputs, mask) for encoder, inputs in pairs), strict=True)
        expected_shape = (*mask.shape, self.spec.settings.width)
        for output in (*context, *local):
            if output.shape != expected_shape:
                raise InputError(
                    f"The encoder {self.spec.settings.encoder!r} must return two tensors of shape "
                    f"(tiles, bins, width) = {expected_shape}, not {tuple(output.shape)}."
                )
        return context, local

    def _compute_bin_logits(self, local: Sequence[Tensor]) -> Tensor:
        """Return centred logits as (classes, tiles, bins): torch is slow on a short last axis."""
        logits = self.window_head.bias[:, None]
        weights = self.window_head.weight.chunk(len(local), 1)
        for weight, features in zip(weights, local, strict=True):
            logits = logits.addmm(weight, features.flatten(0, 1).T)
        return (logits - logits.mean(0)).unflatten(1, local[0].shape[:2])

    def compute_uncertainty(self, states: Tensor) -> Tensor:
        """Return max(nu, 1) ** -0.5, (batch,), for ``states`` of shape (batch, H)."""
        return cast(nn.Module, self.evidence)(states).clamp(min=1).rsqrt_()

    @torch.no_grad()
    def fit_leverage(self, tiles: np.ndarray) -> None:
        """Fit the windows' uncertainty to training ``tiles``, shape (tiles, bins, columns)."""
        encoded = self.encode(tiles)
        self.leverage = WindowLeverage(self.window_head.in_features).to(self.device)
        self.leverage.fit(self._average_local_features(encoded)[encoded.valid_starts])

    def compute_window_uncertainty(self, encoded: EncodedTiles) -> Tensor:
        """Return each window's root leverage, standardised within its tile: (tiles, starts)."""
        if self.leverage is None:
            raise InputError(
                "This backbone has no window uncertainty. Use the backbone of the env that was "
                "made with window_uncertainty=True."
            )
        distances = self.leverage(self._average_local_features(encoded))
        return _standardize(distances, encoded.valid_starts)

    def _average_local_features(self, encoded: EncodedTiles) -> Tensor:
        """Return each window's mean local features, (tiles, starts, local features)."""
        count, mask = self.window_head.in_features, encoded.mask
        local = encoded.features[..., count : 2 * count] * mask[..., None]
        matrix = get_window_matrix(mask.shape[1], self.spec.lengths.window, self.device)
        return matrix @ local / encoded.window_bin_counts[..., None]

    def save(self, directory: str | Path) -> None:
        """Write ``model.json`` and ``weights.safetensors`` to ``directory``."""
        settings = {"backbone": self.spec.model_dump()}
        Bundle(BUNDLE_NAME, settings, export_weights(self)).save(directory)

    @classmethod
    def load(cls, directory: str | Path) -> Backbone:
        """Load from ``directory``, which holds a saved backbone, a saved agent or its run."""
        bundle = Bundle.load(directory)
        if "backbone" not in bundle.settings:
            raise InputError(f"{directory} holds a {bundle.name!r}, which has no backbone.")
        with wrap_load_errors(directory):
            return cls.from_bundle(bundle)

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Backbone:
        """Rebuild the backbone in ``bundle``, without advancing torch's global generator."""
        with torch.random.fork_rng(devices=[]):
            backbone = cls(BackboneSpec.model_validate(bundle.settings["backbone"]))
        if "leverage.mean" in bundle.arrays:
            backbone.leverage = WindowLeverage(backbone.window_head.in_features)
        load_weights(backbone, bundle.arrays)
        return backbone.eval()


def export_weights(module: nn.Module, prefix: str = "") -> dict[str, np.ndarray]:
    """Return the state dict of ``module`` as NumPy arrays, with ``prefix`` before each key."""
    return {
        prefix + name: tensor.cpu().contiguous().numpy()
        for name, tensor in module.state_dict().items()
    }


def load_weights(module: nn.Module, arrays: Mapping[str, np.ndarray], prefix: str = "") -> None:
    """Load into ``module`` the ``arrays`` that :func:`export_weights` returned for ``prefix``."""
    module.load_state_dict(
        {name: torch.tensor(arrays[prefix + name]) for name in module.state_dict()}
    )


@lru_cache(maxsize=4)
@torch.inference_mode(False)  # A matrix cached during inference may be reused in training.
def get_window_matrix(bin_count: int, window: int, device: torch.device) -> Tensor:
    """Return the (starts, bins) matrix that is 1 where a window contains a bin."""
    return torch.ones(bin_count - window + 1, bin_count, device=device).triu().tril(window - 1)


def sum_windows(per_bin: Tensor, window: int) -> Tensor:
    """Sum ``per_bin`` (..., bins) over every run of ``window`` bins, giving (..., starts)."""
    return linear(per_bin, get_window_matrix(per_bin.shape[-1], window, per_bin.device))


def count_window_bins(mask: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """Return each window's bins with data, at least 1, and the action mask: (tiles, starts)."""
    bin_counts = sum_windows(mask, window)
    unpadded_length = mask.flip(1).cummax(1).values.sum(1, keepdim=True)
    starts = torch.arange(bin_counts.shape[1], device=mask.device)
    is_valid = (bin_counts > 0) & (starts <= (unpadded_length - window).clamp(min=0))
    return bin_counts.clamp(min=1), is_valid


def _find_data_bins(values: Tensor) -> Tensor:
    return values.abs().add_(1).nansum(-1).clamp_(max=1)  # Faster than isnan().all().


def average_valid_starts(per_start: Tensor, is_valid: Tensor) -> Tensor:
    """Average ``per_start`` (tiles, starts) where ``is_valid``, giving (tiles, 1)."""
    return (per_start * is_valid).sum(1, keepdim=True) / is_valid.sum(1, True).clamp(min=1)


def _standardize(per_start: Tensor, is_valid: Tensor) -> Tensor:
    """Scale to mean 0 and variance 1 over each tile's valid starts; the others become 0."""
    centred = per_start - average_valid_starts(per_start, is_valid)
    return centred / (average_valid_starts(centred.square(), is_valid) + 1e-6).sqrt() * is_valid


def _find_nearest_valid_starts(is_valid: Tensor) -> Tensor:
    """Map each start to the last valid start up to it, or else to the tile's first valid one."""
    starts = torch.arange(is_valid.shape[1], device=is_valid.device)
    return (starts * is_valid).cummax(1).values.maximum(is_valid.int().argmax(1, keepdim=True))
