"""One study's pass through a fitted DTS-ERA. Each result is computed when it is first read."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import softmax

from attn_env.backbone.episodes import WindowSelector
from attn_env.backbone.network import Backbone
from attn_env.backbone.parallel import TaskPool
from attn_env.backbone.runtime import use_exact_kernels, use_threads
from attn_env.data.study import Study
from attn_env.data.tiles import BinnedStudy
from attn_env.env.inference import Attention, compute_attention
from attn_env.models.attention import Attributions

from .ensemble import Ensemble

# Below this number of bins, starting a thread costs more than it saves.
MIN_PARALLEL_BINS = 4096


@dataclass(frozen=True, eq=False)
class Prediction:
    """Implements ``Explanation``, so that a score costs only the networks that have a weight.

    :param study: the recordings
    :param backbone: the agent's network
    :param selector: selects the agent's windows
    :param ensemble: the evidence networks; None if the state's classifier predicts
    :param thread_count: torch's threads per operation
    """

    study: Study
    backbone: Backbone
    selector: WindowSelector
    ensemble: Ensemble | None
    thread_count: int

    @cached_property
    def binned(self) -> BinnedStudy:
        return self.backbone.spec.prepare(self.study)

    @cached_property
    def attention(self) -> Attention:
        with self._use_runtime():
            return compute_attention(self.backbone, self.selector, self.study, self.binned)

    @cached_property
    def attributions(self) -> Attributions:
        if self.ensemble:
            with self._use_runtime():
                return self.ensemble.compute_attributions(self.attention)
        probabilities = np.maximum(self.compute_probabilities(), np.finfo(np.float32).tiny)
        return Attributions(self.binned, None, np.log(probabilities))

    def compute_probabilities(self) -> np.ndarray:
        """Return the model's scores, shape (recordings, classes)."""
        if not self.ensemble:
            return self.attention.recording_probabilities
        is_parallel = len(self.binned.time) >= MIN_PARALLEL_BINS
        device = self.backbone.device
        with use_exact_kernels(), TaskPool(self.thread_count, device, is_parallel) as pool:
            logits = self.ensemble.compute_score(self.binned, lambda: self.attention, pool)
        return softmax(logits, axis=1)

    def classify_bins(self, is_visible: np.ndarray) -> np.ndarray:
        """Return scores, (recordings, classes), from the bins in the mask ``is_visible`` alone."""
        with self._use_runtime():
            if self.ensemble and self.ensemble.spec.window_score:
                return self.ensemble.classify_bins(self.binned, is_visible)
            masked = copy.copy(self.binned)
            masked.values = np.where(np.append(is_visible, False)[:, None], masked.values, np.nan)
            attention = compute_attention(self.backbone, self.selector, self.study, masked)
        return attention.recording_probabilities

    @contextmanager
    def _use_runtime(self) -> Iterator[None]:
        with use_threads(self.thread_count), use_exact_kernels():
            yield
