"""The DTS classifier of the glimpse envs, which reads a set of glimpses and nothing else."""

import math
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

FILTER_COUNT, KERNEL_SIZE = 32, 5
EMBEDDING_SIZE = 64
# Cosines along a glimpse, which keep the order that pooling loses; and along the recording.
COSINE_COUNT, FREQUENCY_COUNT = 3, 6
SHAPE_SCALE, LEVEL_SCALE = 3.0, 0.3
PREDICTION_BATCH_SIZE = 256


class GlimpseEpisodes(NamedTuple):
    """The glimpses of a batch of episodes, padded to one number of steps."""

    values: np.ndarray  # (episodes, steps, width, channels), float32; NaN is unread or missing
    positions: np.ndarray  # (episodes, steps), in [0, 1]
    counts: np.ndarray  # (episodes,), the number of glimpses; later steps are ignored
    labels: np.ndarray  # (episodes,), class indices; only training reads them

    def select(self, rows: np.ndarray | slice) -> Self:
        """Return the episodes in ``rows``."""
        return type(self)(*(field[rows] for field in self))


class GlimpseClassifier(nn.Module):
    """Embeds each glimpse, pools the embeddings as a set, and maps the result to a state.

    The pooling is a sum and a maximum, so one more glimpse updates it in constant time. The
    attribute names of the layers are the weight names in stored agents.

    :param channel_count: the number of channels of all modalities
    :param class_count: the number of classes
    :param width: the dimension of the state
    """

    frequencies: Tensor

    def __init__(self, channel_count: int, class_count: int, width: int = 32) -> None:
        super().__init__()
        self.register_buffer("frequencies", math.pi * torch.arange(1.0, FREQUENCY_COUNT + 1))
        self.filters = nn.Linear(channel_count * KERNEL_SIZE, FILTER_COUNT)
        summary_size = 2 * FILTER_COUNT + (COSINE_COUNT + 2) * channel_count + FREQUENCY_COUNT
        self.embedding = nn.Linear(summary_size, EMBEDDING_SIZE)
        self.state = nn.Sequential(
            nn.Linear(2 * EMBEDDING_SIZE + 1, EMBEDDING_SIZE),
            nn.ReLU(),
            nn.Linear(EMBEDDING_SIZE, width),
            nn.Tanh(),
        )
        self.head = nn.Linear(width, class_count)

    def embed(self, values: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the non-negative embeddings of glimpses, and each channel's mean level.

        :param values: shape (glimpses, width, channels); NaN is unread or missing
        :param positions: shape (glimpses,), in [0, 1]
        """
        bin_count, channel_count = values.shape[1:]
        known_counts = bin_count - values.isnan().sum(1, dtype=values.dtype)
        levels = values.nansum(1) / known_counts.clamp(min=1)
        # The filters read shapes alone: levels vary far more, and would hide a small gesture.
        shapes = (values - levels[:, None]).nan_to_num_().mul_(SHAPE_SCALE)
        # A convolution as one matrix product, which is faster at these sizes than Conv1d.
        padded = nn.functional.pad(shapes.flatten(1), (KERNEL_SIZE // 2 * channel_count,) * 2)
        patches = padded.unfold(1, KERNEL_SIZE * channel_count, channel_count)
        features = self.filters(patches.transpose(0, 1).contiguous()).relu_()
        summary = [
            features.mean(0),
            features.amax(0),
            (_get_cosine_basis(bin_count) @ shapes).flatten(1),
            LEVEL_SCALE * levels,
            known_counts / bin_count - 1,
            LEVEL_SCALE * (positions[:, None] * self.frequencies).cos(),
        ]
        return self.embedding(torch.cat(summary, dim=1)).relu_(), levels

    def compute_states(self, sums: Tensor, maxima: Tensor, counts: Tensor) -> Tensor:
        """Return states, (..., width), in [-1, 1].

        :param sums: the sum of the embeddings read so far, (..., EMBEDDING_SIZE)
        :param maxima: their maximum, or 0 if there are none
        :param counts: their number, (..., 1)
        """
        return self.state(torch.cat([sums * (counts + 1).rsqrt(), maxima, counts.log1p()], dim=-1))

    def forward(self, episodes: GlimpseEpisodes) -> Tensor:
        """Return the logits after 0, 1, ... glimpses, (episodes, steps + 1, classes).

        The logits after an episode's last glimpse are repeated for the remaining steps.
        """
        episode_count, step_count = episodes.positions.shape
        is_read = np.arange(step_count) < episodes.counts[:, None]
        embeddings = torch.zeros(episode_count, step_count + 1, EMBEDDING_SIZE)
        embeddings[:, 1:][torch.from_numpy(is_read)] = self.embed(
            torch.as_tensor(episodes.values[is_read], dtype=torch.float32),
            torch.as_tensor(episodes.positions[is_read], dtype=torch.float32),
        )[0]
        counts = np.minimum(np.arange(step_count + 1), episodes.counts[:, None])[..., None]
        states = self.compute_states(
            embeddings.cumsum(1), embeddings.cummax(1).values, torch.from_numpy(counts).float()
        )
        return self.head(states)

    @torch.inference_mode()
    def predict_prefix_proba(self, episodes: GlimpseEpisodes) -> np.ndarray:
        """Return the probabilities after 0, 1, ... glimpses, (episodes, steps + 1, classes)."""
        starts = range(0, len(episodes.counts), PREDICTION_BATCH_SIZE)
        batches = (episodes.select(slice(i, i + PREDICTION_BATCH_SIZE)) for i in starts)
        return torch.cat([self(batch) for batch in batches]).softmax(-1).numpy()

    def predict_proba(self, episodes: GlimpseEpisodes) -> np.ndarray:
        """Return the probabilities after each episode's last glimpse, (episodes, classes)."""
        return self.predict_prefix_proba(episodes)[:, -1]


@cache
@torch.inference_mode(False)  # A matrix cached during inference may be reused in training.
def _get_cosine_basis(bin_count: int) -> Tensor:
    """Return the rows 1 to ``COSINE_COUNT`` of the discrete cosine transform's matrix."""
    centres = (torch.arange(bin_count) + 0.5) / bin_count
    return (math.pi * torch.arange(1, COSINE_COUNT + 1)[:, None] * centres).cos() * (2 / bin_count)
