"""The supervised training loop, and its use for a backbone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from ..data.splits import select_split
from ..data.study import Study
from ..data.tiles import Tiles, TileSampler
from ..options import convert_numpy_scalars, validate_settings
from ..sources import Data, load_study
from .augmentation import Augmenter, mix_channels
from .episodes import MASKED_LOGIT, Episodes, WindowSelector, select_most_salient
from .network import Backbone, count_window_bins, sum_windows
from .runtime import require_finite, select_device, use_seed, use_threads
from .settings import BackboneSettings
from .spec import BackboneSpec

WARMUP_FRACTION = 0.1
WEIGHT_DECAY = 0.1
MAX_GRADIENT_NORM = 5.0

EPOCH_COUNT = 30
MIN_UPDATES, MAX_UPDATES = 800, 3000
SMOOTH_MAX_SHARPNESS = 10.0
SPARSITY_WEIGHT = 0.2
# Applied earlier, the penalty would suppress weak patterns before the encoders learn them.
SPARSITY_START_FRACTION = 0.3
MEDIAN_UPDATE_RATE = 0.1
MAX_INVERSE_TEMPERATURE = 3

# Receives the completed fraction of the training, in (0, 1].
ProgressCallback = Callable[[float], object]


class SupervisedTrainer(ABC):
    """The training loop of every network that learns from labels.

    It runs AdamW with gradient clipping, a linear warm-up and a cosine decay. A subclass samples
    the batches and computes the losses. Between calls, the network is in evaluation mode.

    :param network: the module to train
    :param learning_rate: the peak of the schedule
    :param total_updates: the length of the schedule
    """

    logged_losses: tuple[str, ...]

    def __init__(self, network: nn.Module, learning_rate: float, total_updates: int) -> None:
        self.network = network.eval()
        self.learning_rate = learning_rate
        self.total_updates = total_updates
        self.completed_updates = 0
        self.curves: dict[str, list[float]] = {name: [] for name in self.logged_losses}
        self._parameters = list(network.parameters())
        self.optimizer = torch.optim.AdamW(self._parameters, weight_decay=WEIGHT_DECAY, fused=True)

    @abstractmethod
    def sample_tiles(self) -> Tiles:
        """Sample one training batch."""

    @abstractmethod
    def compute_losses(self, tiles: Tiles, glimpses: Tensor | None) -> Mapping[str, Tensor]:
        """Return the scalar losses of a batch by name. Their sum is minimised."""

    def finish_update(self) -> None:  # noqa: B027
        """Update any running statistics, after the optimizer's step."""

    def train(self, update_count: int, on_progress: ProgressCallback | None = None) -> None:
        """Run ``update_count`` updates on sampled batches, calling ``on_progress`` after each."""
        with self._use_training_mode():
            for _ in range(update_count):
                self.update(self.sample_tiles())
                if on_progress is not None:
                    on_progress(self.completed_updates / self.total_updates)

    def update(self, tiles: Tiles, glimpses: Tensor | None = None) -> None:
        """Take one gradient step.

        :param tiles: the batch
        :param glimpses: window starts to train on, (tiles, steps, windows), if the network
            reads windows and a policy has selected them
        """
        with self._use_training_mode():
            self._take_step(tiles, glimpses)

    @contextmanager
    def _use_training_mode(self) -> Iterator[None]:
        """Switch modes in the outermost context only, because a switch visits every module."""
        if self.network.training:
            yield
            return
        self.network.train()
        try:
            yield
        finally:
            self.network.eval()  # An encoder's dropout must not affect the env or a prediction.

    def _take_step(self, tiles: Tiles, glimpses: Tensor | None) -> None:
        losses = self.compute_losses(tiles, glimpses)
        require_finite(losses)
        for name, curve in self.curves.items():
            curve.append(losses[name].item() if name in losses else curve[-1])

        progress = (self.completed_updates + 0.5) / self.total_updates
        schedule = min(progress / WARMUP_FRACTION, math.cos(math.pi / 2 * progress) ** 2)
        self.optimizer.param_groups[0]["lr"] = self.learning_rate * schedule
        self.optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        norm = nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM, foreach=True)
        require_finite({"network's gradient": norm})
        self.optimizer.step()

        self.finish_update()
        self.completed_updates += 1


class BackboneTrainer(SupervisedTrainer):
    """Builds a backbone for a study, and trains it alone or between an agent's rollouts.

    :param study: the labelled training recordings
    :param settings: the architecture and the schedule
    :param seed: seed of the batches and the augmentation; the weights use torch's generator
    :param device: where the backbone is trained
    :param selector: selects the windows when :meth:`update` is given none. By default they are
        sampled from a softmax of the salience, with a random temperature per tile.
    """

    logged_losses = ("classifier loss", "window loss")

    def __init__(
        self,
        study: Study,
        settings: BackboneSettings,
        seed: int,
        device: torch.device,
        selector: WindowSelector | None = None,
    ) -> None:
        spec, binned = BackboneSpec.fit(study, settings)
        self.backbone = Backbone(spec).to(device)
        self.sampler = TileSampler(binned, spec.encode_labels(study))
        epoch_updates = EPOCH_COUNT * len(binned.time) // (settings.batch * spec.lengths.tile)
        total_updates = settings.updates or min(max(epoch_updates, MIN_UPDATES), MAX_UPDATES)
        super().__init__(self.backbone, settings.learning_rate, total_updates)
        self._selector = selector
        # Without a policy's windows, only one update in this many trains more than the window head.
        self.classifier_interval = 1
        self._rng = np.random.default_rng([seed, 1])  # Independent of the envs' integer seeds.
        participants = study.groups if settings.new_participants and study.has_groups else None
        self._augmenter = Augmenter(self.sampler, spec.is_change, participants)
        self._batch_median_logits: Tensor
        self._batch_states: Tensor | None

    def state_dict(self) -> dict[str, Any]:
        """Return everything that training changes, except torch's global generator."""
        return {
            "backbone": self.backbone.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "generator": self._rng.bit_generator.state,
            "done": self.completed_updates,
            "curves": self.curves,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the ``state`` that :meth:`state_dict` returned."""
        self.backbone.load_state_dict(state["backbone"])
        self.optimizer.load_state_dict(state["optimizer"])
        self._rng.bit_generator.state = state["generator"]
        self.completed_updates = state["done"]
        self.curves = state["curves"]

    def sample_tiles(self) -> Tiles:
        return self.sampler.sample_tiles(self._rng.random((self.backbone.spec.settings.batch, 2)))

    def compute_losses(self, tiles: Tiles, glimpses: Tensor | None) -> dict[str, Tensor]:
        backbone, spec, settings = self.backbone, self.backbone.spec, self.backbone.spec.settings
        values = self._augment(tiles).to(backbone.device)
        targets = torch.as_tensor(self.sampler.targets[tiles.recording], device=backbone.device)
        losses, self._batch_states = {}, None
        if glimpses is None and self.completed_updates % self.classifier_interval:
            bin_logits, mask = backbone.apply_window_head(values)
        else:
            episodes = self._run_episodes(values, glimpses)
            bin_logits, mask = episodes.encoded.bin_logits, episodes.encoded.mask
            states = torch.cat(episodes.states)
            logits, self._batch_states = backbone.classifier(states[len(tiles) :]), states.detach()
            losses["classifier loss"] = cross_entropy(logits, targets.repeat(settings.steps))
            if settings.recall_weight:
                losses["recall loss"] = settings.recall_weight * compute_recall_loss(episodes)

        window_logits = pool_window_logits(bin_logits, mask, spec.lengths.window)
        losses["window loss"] = cross_entropy(window_logits, targets)
        data_bins = mask.flatten().nonzero()[:, 0]
        data_logits = bin_logits.permute(2, 0, 1).flatten(1).index_select(1, data_bins)
        self._batch_median_logits = data_logits.detach().median(1).values
        if self.completed_updates >= SPARSITY_START_FRACTION * self.total_updates:
            deviations = data_logits - self._batch_median_logits[:, None]
            losses["sparsity loss"] = SPARSITY_WEIGHT * deviations.abs().mean()
        return losses

    def finish_update(self) -> None:
        self.backbone.median_logits.lerp_(self._batch_median_logits, MEDIAN_UPDATE_RATE)
        if self._batch_states is not None:
            self.backbone.evidence.count(self._batch_states)

    def _augment(self, tiles: Tiles) -> Tensor:
        spec, values = self.backbone.spec, torch.as_tensor(self._augmenter(tiles, self._rng))
        if not (spec.settings.new_participants and spec.settings.pooled):
            return values
        # Otherwise the window head learns each participant's amplitude and direction of noise.
        return mix_channels(values, spec.columns).where(torch.tensor(spec.is_change), values)

    def _run_episodes(self, values: Tensor, glimpses: Tensor | None) -> Episodes:
        episodes = Episodes.from_tiles(self.backbone, values)
        if glimpses is not None:
            episodes.take_glimpses(glimpses)
        elif self._selector is None and self.backbone.spec.settings.reads == "windows":
            episodes.take_glimpses(_sample_glimpses(episodes))
        else:
            episodes.finish(self._selector or select_most_salient)
        return episodes


def _sample_glimpses(episodes: Episodes) -> Tensor:
    """Sample starts, (tiles, steps, windows), from a softmax of the salience."""
    settings = episodes.backbone.spec.settings
    salience = episodes.encoded.standardized_salience
    require_finite({"salience": salience})
    inverse_temperature = MAX_INVERSE_TEMPERATURE * torch.rand_like(salience[:, :1])
    probabilities = (inverse_temperature * salience).softmax(1)
    starts = probabilities.multinomial(settings.steps * settings.windows, replacement=True)
    return starts.view(len(starts), settings.steps, settings.windows)


def compute_recall_loss(episodes: Episodes) -> Tensor:
    """Return the error of reconstructing each glimpse's mean levels from the following state.

    Minimising it keeps cues in the state that do not predict the class by themselves.
    """
    levels = episodes.encoded.values[..., ~episodes.backbone.spec.is_change].nan_to_num()
    attended_levels = torch.bmm(episodes.attention_weights.detach(), levels)
    states = torch.stack(episodes.states[1:], dim=1)
    return mse_loss(episodes.backbone.recall(states), attended_levels)


def pool_window_logits(bin_logits: Tensor, mask: Tensor, window: int) -> Tensor:
    """Return a smooth maximum over windows of their mean logits, (tiles, classes).

    Most windows do not contain a rare pattern. A loss on every window would make the head
    identify participants; a loss on the maximum makes it detect the pattern.
    """
    bin_counts, is_valid = count_window_bins(mask, window)
    means = sum_windows(bin_logits.permute(2, 0, 1), window) / bin_counts
    scores = (SMOOTH_MAX_SHARPNESS * means).masked_fill(~is_valid, MASKED_LOGIT)
    return scores.logsumexp(-1).T / SMOOTH_MAX_SHARPNESS


def pretrain(
    data: Data = "maze-sim",
    split: str = "train",
    seed: int = 0,
    device: str | torch.device = "cpu",
    threads: int = 1,
    **settings: Any,
) -> Backbone:
    """Train a backbone for the envs.

    :param data: a study, or anything that :func:`attn_env.load_study` accepts
    :param split: the participants to train on, as in the envs: "train", "held-out" or "all"
    :param seed: seed of the weights, the batches and the augmentation
    :param device: "cpu", "cuda", a ``torch.device``, or "auto" for the faster device
    :param threads: number of torch threads during training
    :param settings: any field of :class:`BackboneSettings`
    :return: the trained backbone, in evaluation mode
    """
    backbone_settings = validate_settings(BackboneSettings, **settings)
    seed, threads = convert_numpy_scalars((seed, threads))
    device = select_device(device, backbone_settings.width)
    with use_threads(threads), use_seed(seed, device):
        trainer = BackboneTrainer(
            select_split(load_study(data), split), backbone_settings, seed, device
        )
        trainer.train(trainer.total_updates)
    return trainer.backbone
