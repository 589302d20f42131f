"""The DTS state of a glimpse episode, updated from the env's raw observations alone."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium.spaces import Box
from pydantic import BaseModel
from torch import Tensor, nn

from attn_env.backbone.evidence import UNCERTAINTIES
from attn_env.backbone.glimpse_classifier import EMBEDDING_SIZE, GlimpseClassifier
from attn_env.env.glimpse.actions import ActionCodec, Actions
from attn_env.env.glimpse.observations import MAX_VALUE, GlimpseLayout

# The first columns of an encoded observation.
UNCERTAINTY_INDEX, FORCED_STOP_INDEX, CONFIDENCE_INDEX = 0, 1, 2
SCALAR_COUNT = 6


class GlimpseSpec(BaseModel, frozen=True, extra="forbid"):
    """What an agent must know of its env. The field names are keys of ``model.json``.

    :param layout: the parts of a raw observation
    :param codec: the raw action space
    :param channels: the channel names of each modality
    :param classes: the labels, in the order of the answers
    :param min_glimpses: the number of glimpses before which the env ignores a stop
    :param max_glimpses: the budget
    """

    layout: GlimpseLayout
    codec: ActionCodec
    channels: dict[str, tuple[str, ...]]
    classes: tuple[str, ...]
    min_glimpses: int
    max_glimpses: int

    @classmethod
    def from_core(cls, core: Any) -> Self:
        """Describe the ``core`` of a glimpse env."""
        return cls(
            layout=core.layout,
            codec=core.codec,
            channels=core.data.channels,
            classes=tuple(map(str, core.data.classes)),
            min_glimpses=core.rules.min_glimpses,
            max_glimpses=core.rules.max_glimpses,
        )

    def build_policy_codec(self, kind: str) -> ActionCodec:
        """Return the actions of ``kind`` without the answer, which the classifier gives."""
        return replace(self.codec, kind=kind, class_count=0)


class EncodedStep(NamedTuple):
    """The result of reading one raw observation in each episode of a batch."""

    memory: tuple[np.ndarray, ...]  # the running sums and maxima, an input of the next step
    observations: np.ndarray  # (batch, observation size)
    answers: np.ndarray  # (batch,), the classifier's class indices
    states: Tensor  # (batch, width)
    values: np.ndarray  # (batch, glimpse width, channels), the last glimpse; NaN is unread
    positions: np.ndarray  # (batch,), in [0, 1]
    counts: np.ndarray  # (batch,), the number of glimpses read


class StateEncoder(nn.Module):
    """Turns raw observations into a policy's, with one pass over the last glimpse per step.

    An encoded observation holds, in order: the state's uncertainty; -1, 0 or 1 where stopping is
    impossible, optional or forced; the classifier's confidence and logit margin; the budget used;
    the last position; the state; the channel levels of the last glimpse, and their scaled sum over
    all glimpses; each modality's share of the glimpses; and the coverage and the preview.

    :param spec: the env's description
    :param width: the dimension of the state
    :param uncertainty: a name in ``UNCERTAINTIES``. The classifier does not depend on it.
    """

    def __init__(self, spec: GlimpseSpec, width: int = 32, uncertainty: str = "counted") -> None:
        super().__init__()
        self.spec = spec
        self._channel_counts = sizes = [len(names) for names in spec.channels.values()]
        self.classifier = GlimpseClassifier(sum(sizes), len(spec.classes), width)
        self.evidence: Any = UNCERTAINTIES[uncertainty](width)
        self.eval()
        self.raw_space = spec.layout.build_space()
        self.profile_count = spec.layout.coverage_rows + spec.layout.preview_rows
        size = SCALAR_COUNT + width + 2 * sum(sizes) + len(sizes)
        size += self.profile_count * spec.codec.position_count
        self.observation_space = Box(-MAX_VALUE, MAX_VALUE, (size,), np.float32)

    @property
    def policy_kwargs(self) -> dict[str, Any]:
        """The arguments with which ``GlimpseEvidentialPolicy`` reads the encoded observations."""
        codec = self.spec.codec
        counts = [codec.position_count, codec.width_count, codec.modality_count]
        return {"choice_counts": counts, "profile_count": self.profile_count}

    def add_answers(self, actions: Actions, step: EncodedStep) -> np.ndarray:
        """Return the raw env's actions: a policy's ``actions``, with the answers of ``step``."""
        stop = actions.stop | (step.observations[:, FORCED_STOP_INDEX] > 0)
        return self.spec.codec.encode(actions._replace(stop=stop, answer=step.answers))

    @torch.no_grad()
    def forward(self, raw: np.ndarray, memory: tuple[np.ndarray, ...] | None) -> EncodedStep:
        """Read the observations ``raw`` (batch, size); one without a glimpse starts an episode.

        :param memory: that of the previous step, or None before the first
        """
        parts, batch_size = self.spec.layout.split(raw), len(raw)
        has_glimpse = parts.width[:, 0] > 0
        values, mask = parts.values[:, 0].copy(), parts.mask[:, 0]
        values[(mask == 0).repeat(self._channel_counts, axis=-1)] = np.nan
        positions = (parts.position[:, 0] + 1) / 2
        embeddings = np.zeros((batch_size, EMBEDDING_SIZE), np.float32)
        levels = np.zeros((batch_size, values.shape[-1]), np.float32)
        glimpses = (torch.from_numpy(array[has_glimpse]) for array in (values, positions))
        embeddings[has_glimpse], levels[has_glimpse] = map(
            Tensor.numpy, self.classifier.embed(*glimpses)
        )

        sums, maxima, level_sums, modality_sums, counts = memory or (np.float32(0),) * 5
        is_kept = has_glimpse[:, None].astype(np.float32)
        sums, maxima, level_sums, modality_sums, counts = memory = (
            is_kept * sums + embeddings,
            np.maximum(is_kept * maxima, embeddings),
            is_kept * level_sums + levels,
            is_kept * modality_sums + parts.modality[:, 0],
            is_kept * (counts + 1),
        )
        states = self.classifier.compute_states(*map(torch.from_numpy, (sums, maxima, counts)))
        top_logits, top_classes = self.classifier.head(states).log_softmax(1).topk(2)
        best, second = top_logits.numpy().T
        scalars = [
            self.evidence(states).clamp(min=1).rsqrt().numpy(),
            np.where(parts.budget[:, 0] >= 1, 1, -1 * (counts[:, 0] < self.spec.min_glimpses)),
            np.exp(best),
            (best - second) / 2,
            parts.budget[:, 0],
            parts.position[:, 0],
        ]
        columns = [
            np.stack(scalars, axis=1),
            states.numpy(),
            levels,
            level_sums / np.sqrt(counts + 1),
            modality_sums / np.maximum(counts, 1),
            parts.coverage.reshape(batch_size, -1),
            parts.preview.reshape(batch_size, -1),
        ]
        observations = np.concatenate(columns, axis=1, dtype=np.float32)
        observations.clip(-MAX_VALUE, MAX_VALUE, out=observations)
        answers, glimpse_counts = top_classes[:, 0].numpy(), counts[:, 0].astype(np.int64)
        return EncodedStep(memory, observations, answers, states, values, positions, glimpse_counts)
