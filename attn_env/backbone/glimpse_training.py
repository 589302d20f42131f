"""Training of the glimpse classifier, with one schedule for an agent and for its controls."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from .glimpse_classifier import GlimpseClassifier, GlimpseEpisodes
from .runtime import use_seed, use_threads
from .training import SupervisedTrainer

UPDATE_COUNT = 600
BATCH_SIZE = 128
LEARNING_RATE = 5e-3
COLLECTED_EPISODE_COUNT = 1024
NOISE_DEVIATION = 0.1

# Returns the given number of new training episodes.
EpisodeCollector = Callable[[int], GlimpseEpisodes]


class GlimpseTrainer(SupervisedTrainer):
    """Minimises the cross-entropy after every prefix of an episode's glimpses.

    :param classifier: the network to train
    :param seed: the seed of the batches and of the input noise
    :param update_count: the length of the schedule; None for ``UPDATE_COUNT``
    :ivar episodes: the episodes that batches are sampled from; the caller replaces them
    """

    logged_losses = ("classifier loss",)

    def __init__(self, classifier: GlimpseClassifier, seed: int, update_count: int | None) -> None:
        super().__init__(classifier, LEARNING_RATE, update_count or UPDATE_COUNT)
        self.episodes: GlimpseEpisodes
        self._rng = np.random.default_rng([seed, 2])  # Independent of the envs' integer seeds.

    def train_on_new_episodes(self, collect: EpisodeCollector, update_count: int) -> None:
        """Run ``update_count`` updates, and call ``collect`` again after each two epochs."""
        interval = 2 * COLLECTED_EPISODE_COUNT // BATCH_SIZE
        for start in range(0, update_count, interval):
            self.episodes = collect(COLLECTED_EPISODE_COUNT)
            self.train(min(interval, update_count - start))

    def sample_tiles(self) -> Any:
        """Sample episodes, with Gaussian noise on their values."""
        batch = self.episodes.select(self._rng.integers(len(self.episodes.counts), size=BATCH_SIZE))
        noise = torch.randn(batch.values.shape).numpy()
        return batch._replace(values=batch.values + NOISE_DEVIATION * noise)

    def compute_losses(self, tiles: Any, glimpses: Tensor | None) -> dict[str, Tensor]:
        logits = self.network(tiles)
        is_prefix = np.arange(logits.shape[1]) <= tiles.counts[:, None]
        labels = torch.from_numpy(tiles.labels.repeat(is_prefix.sum(1))).long()
        return {"classifier loss": cross_entropy(logits[torch.from_numpy(is_prefix)], labels)}


def train_glimpse_classifier(
    collect: EpisodeCollector, class_count: int, seed: int = 0, updates: int | None = None
) -> GlimpseClassifier:
    """Train a classifier on the glimpses of any policy, on one thread.

    :param collect: returns the given number of new training episodes; it is called repeatedly
    :param class_count: the number of classes
    :param seed: the seed of the weights, the batches and the input noise
    :param updates: the number of gradient steps; None for that of an agent's classifier
    """
    with use_threads(1), use_seed(seed, torch.device("cpu")):
        classifier = GlimpseClassifier(collect(1).values.shape[-1], class_count)
        trainer = GlimpseTrainer(classifier, seed, updates)
        trainer.train_on_new_episodes(collect, trainer.total_updates)
    return classifier
