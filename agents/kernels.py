"""An evidence source for small training sets: ridge regression on fixed random convolutions.

As in MiniRocket (Dempster et al., 2021), a feature is the fraction of positions at which a
kernel's response exceeds a threshold. That is a mean over time, so the logits are sums of terms.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor, nn
from torch.nn.functional import max_pool1d, one_hot, pad

from attn_env.backbone.spec import BackboneSpec
from attn_env.data.wrappers import Whiten

from .convolutions import Evidence, find_level_columns, pool_densely

KERNEL_SIZE, DILATION_COUNT, KERNELS_PER_DILATION, THRESHOLD_COUNT = 9, 8, 96, 4
MIN_POSITION_COUNT = 64
MAX_CHANNELS_PER_KERNEL = 9
# The ridge penalty, as a fraction of the mean squared norm of the standardised features.
RIDGE_PENALTY = 0.03


class RandomKernels(nn.Module):
    """Random zero-sum kernels on the levels, with a linear head on their thresholded responses.

    :param spec: the backbone's channels and classes
    :param span: the number of bins that the most dilated kernel covers
    """

    kernels: Tensor  # (dilations, kernel size * channels, kernels per dilation)
    thresholds: Tensor  # (thresholds, kernels)
    coefficients: Tensor  # (thresholds, kernels, classes)

    def __init__(self, spec: BackboneSpec, span: int) -> None:
        super().__init__()
        self._level_columns = find_level_columns(spec)
        self._stride = max(1, span // MIN_POSITION_COUNT)
        max_dilation = max(1, (span - 1) / (KERNEL_SIZE - 1))
        self._dilations = np.geomspace(1, max_dilation, DILATION_COUNT).round().astype(int)
        channel_count = len(self._level_columns)
        taps = torch.randn(DILATION_COUNT, KERNEL_SIZE, 1, KERNELS_PER_DILATION)
        # Each kernel reads a log-uniform number of channels, with random signs.
        shape = (DILATION_COUNT, 1, channel_count, KERNELS_PER_DILATION)
        counts = (min(channel_count, MAX_CHANNELS_PER_KERNEL) + 1) ** torch.rand_like(taps[:, :1])
        is_read = torch.rand(shape).argsort(2) < counts.floor()
        loadings = torch.randn(shape).sign() * is_read
        # Whitening reveals small differences between channels, but also amplifies their noise.
        loadings[..., ::2] = _compute_colouring(spec) @ loadings[..., ::2]
        kernels = (taps - taps.mean(1, keepdim=True)) * loadings
        thresholds = torch.zeros(THRESHOLD_COUNT, DILATION_COUNT * KERNELS_PER_DILATION)
        self.register_buffer("kernels", kernels.flatten(1, 2))
        self.register_buffer("thresholds", thresholds)
        self.register_buffer("coefficients", torch.zeros(*thresholds.shape, len(spec.classes)))

    def forward(self, values: Tensor, mask: Tensor) -> list[Evidence]:
        """Map ``values`` (tiles, bins, inputs) and ``mask`` (tiles, bins) to one dense head."""
        pairs = zip(self._iterate_indicators(values), self.coefficients, strict=True)
        logits = torch.stack([indicators @ weights for indicators, weights in pairs]).sum(0)
        return [pool_densely(logits.transpose(1, 2), self._downsample(mask), self._stride)]

    def fit_thresholds(self, batches: Iterable[tuple[Tensor, Tensor]], seed: int) -> None:
        """Set each kernel's thresholds to one response from each quantile interval.

        :param batches: training inputs (tiles, bins, inputs) and their masks (tiles, bins)
        :param seed: the seed of the sampled positions and quantiles
        """
        rng, samples = np.random.default_rng(seed), []
        for values, mask in batches:
            responses = self._compute_responses(values)[self._downsample(mask) > 0]
            samples.append(responses[rng.permutation(len(responses))[: 8 * len(values)]])
        ordered = torch.cat(samples).sort(0).values
        quantiles = np.arange(THRESHOLD_COUNT)[:, None] + rng.random(self.thresholds.shape)
        ranks = (quantiles / THRESHOLD_COUNT * len(ordered)).astype(int)
        # The offset keeps the rounding error of a response to constant input below the threshold.
        self.thresholds.copy_(ordered.gather(0, torch.as_tensor(ranks, device=ordered.device)))
        self.thresholds += 1e-3

    def compute_features(self, values: Tensor, mask: Tensor) -> Tensor:
        """Return the fraction of positions above each threshold, shape (tiles, features)."""
        mask = self._downsample(mask)[:, None]
        weights = mask / mask.sum(2, keepdim=True).clamp(min=1)
        return torch.cat([weights @ part for part in self._iterate_indicators(values)], 2)[:, 0]

    def fit_head(self, features: Tensor, targets: np.ndarray, groups: np.ndarray) -> Tensor:
        """Fit the coefficients, and return leave-one-group-out logits, (recordings, classes).

        :param features: from :meth:`compute_features`, shape (recordings, features)
        :param targets: class indices, shape (recordings,)
        :param groups: each recording's held-out group, shape (recordings,)
        """
        features = features.double()
        scales = features.std(0, correction=0) + 0.01
        standardized = (features - features.mean(0)) / scales
        labels = one_hot(torch.as_tensor(targets), self.coefficients.shape[-1]).to(features)
        labels -= labels.mean(0)
        gram = standardized @ standardized.T
        # The added constant is an intercept. Without it, centring would reveal a held-out label.
        mean_norm = gram.diagonal().mean() + 1
        gram += mean_norm
        gram.diagonal().add_(RIDGE_PENALTY * mean_norm)
        precision = torch.linalg.inv(gram)
        duals = precision @ labels
        self.coefficients.copy_(
            (standardized.T @ duals / scales[:, None]).view_as(self.coefficients)
        )
        for group in np.unique(groups):
            rows = np.flatnonzero(groups == group)
            labels[rows] -= torch.linalg.solve(precision[rows][:, rows], duals[rows])
        return labels

    def _downsample(self, mask: Tensor) -> Tensor:
        return max_pool1d(mask, self._stride, ceil_mode=True)

    def _compute_responses(self, values: Tensor) -> Tensor:
        """Return the responses at every ``_stride``-th bin, shape (tiles, positions, kernels)."""
        margin = int(self._dilations[-1]) * (KERNEL_SIZE // 2)
        levels = pad(values[..., self._level_columns], (0, 0, margin, margin))
        offsets = self._dilations[:, None] * (np.arange(KERNEL_SIZE) - KERNEL_SIZE // 2)
        bins = np.arange(0, values.shape[1], self._stride)[:, None] + margin + offsets[:, None]
        pairs = zip(torch.as_tensor(bins, device=values.device), self.kernels, strict=True)
        shape = (len(values), bins.shape[1], -1)
        return torch.cat([levels.index_select(1, b.flatten()).view(shape) @ k for b, k in pairs], 2)

    def _iterate_indicators(self, values: Tensor) -> Iterator[Tensor]:
        """Yield, in one reused buffer, 1 where a response exceeds each of its thresholds."""
        responses = self._compute_responses(values)
        indicators = torch.empty_like(responses)
        for thresholds in self.thresholds:
            yield torch.gt(responses, thresholds, out=indicators)


def _compute_colouring(spec: BackboneSpec) -> Tensor:
    """Return the symmetric matrix that undoes the decorrelation of the levels."""
    (moments,) = (step.moments for step in spec.pipeline.steps if isinstance(step, Whiten))
    blocks = [
        np.linalg.inv(moments[modality].decorrelate) if modality in moments else np.eye(len(names))
        for modality, names in spec.channels.items()
    ]
    return torch.tensor(block_diag(*blocks), dtype=torch.float32)
