"""Train the ensemble's members beside the agent, and weight them on held-out participants."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch

from attn_env.backbone.network import Backbone
from attn_env.backbone.parallel import TaskPool
from attn_env.backbone.spec import BackboneSpec
from attn_env.backbone.training import MIN_UPDATES, ProgressCallback
from attn_env.data.duplicates import merge_duplicate_groups
from attn_env.data.grouping import compute_group_means
from attn_env.data.study import Study
from attn_env.data.tiles import BinnedStudy, TileSampler
from attn_env.env.inference import Attention
from attn_env.models.sufficiency import select_attended_bins, select_salient_bins

from .convolutions import ChangePyramid
from .ensemble import MEMBER_COUNT, Ensemble, EnsembleSpec, Score, Source
from .evidence import (
    FAMILIES,
    LOSS_NAME,
    EvidenceTrainer,
    compute_span,
    has_few_labels,
    iterate_batches,
    join_segments,
    plan_schedule,
)
from .kernels import RandomKernels
from .stacking import compute_t_values, fit_stack

# The random kernels help where recordings are few, and their ridge takes cubic time.
MAX_KERNEL_RECORDINGS = 400
# The score from windows alone has one source per modality, and keeps each that clearly generalises.
WINDOWS_SUFFICIENT_T = 4.0

# Each source's logits, shape (recordings, classes).
type Logits = dict[str, np.ndarray]


class EnsembleTrainer:
    """Builds an ensemble's networks, with torch's global generator, and trains them in ``pool``.

    No task reads the agent or shares a generator, so the order of execution has no effect.

    :param study: the labelled training recordings
    :param binned: the same recordings, preprocessed
    :param backbone: gives the specification and the device; it may be untrained
    :param overview_width: the number of filters in each layer of the overview
    :param seed: the seed of the folds and the batches
    :param pool: runs the training tasks
    """

    def __init__(
        self,
        study: Study,
        binned: BinnedStudy,
        backbone: Backbone,
        overview_width: int,
        seed: int,
        pool: TaskPool,
    ) -> None:
        self._spec = spec = backbone.spec
        self._seed, self._pool, self._device = seed, pool, backbone.device
        self._binned, self._targets, self._groups = binned, spec.encode_labels(study), study.groups
        # With one recording per participant, its mean level is signal rather than an offset.
        self._has_offsets = spec.settings.new_participants and len(set(study.groups)) < len(study)
        self._folds, self._units = make_member_folds(study, binned, spec, seed)
        self._held_out = np.concatenate([indices for _, indices in self._folds])
        span, first_train = compute_span(binned), self._folds[0][0]
        sizes = span, len(first_train), len(set(self._units[first_train]))
        has_kernels = len(study) <= MAX_KERNEL_RECORDINGS and not has_few_labels(*sizes)
        ensemble_spec = EnsembleSpec(
            span=span,
            families=FAMILIES + ("kernels",) * has_kernels,
            member_count=len(self._folds),
            score=Score(sources={}, intercept=[]),
            window_score=None,
        )
        self._ensemble = Ensemble.build(spec, ensemble_spec, overview_width)
        self._ensemble.networks.to(self._device)
        self._schedules = {family: plan_schedule(family, *sizes) for family in FAMILIES}
        if spec.settings.updates:
            for family, schedule in self._schedules.items():
                count = math.ceil(schedule.update_count * spec.settings.updates / MIN_UPDATES)
                self._schedules[family] = replace(schedule, update_count=count)
        self._losses: dict[str, dict[int, list[float]]] = {family: {} for family in FAMILIES}
        self._member_tasks = {
            family: [pool.submit(self._train_member, family, i) for i in range(len(self._folds))]
            for family in FAMILIES
        }

    def finish(
        self, attention: Attention, on_progress: ProgressCallback
    ) -> tuple[Ensemble, dict[str, list[float]]]:
        """Complete the tasks and weight the heads; return the ensemble and its loss curves.

        :param attention: the trained agent's pass over the training study
        :param on_progress: called with the completed fraction
        """
        self._pool.complete_tasks(on_progress)
        logits: Logits = {}
        centres: Logits = {}
        for tasks in self._member_tasks.values():
            family_logits, family_centres = self._pool_folds([task.get_result() for task in tasks])
            logits |= family_logits
            centres |= family_centres
        if "kernels" in self._ensemble.spec.families:
            logits["kernels"], centres["kernels"] = self._fit_kernels()

        # The agent has seen the held-out participants, and a member's own selection of windows has
        # not. Each `windows` source is weighted by the weaker of the two validations.
        read_windows = partial(self._read_windows, select_attended_bins(attention))
        tasks = [self._pool.submit(read_windows, member) for member in range(len(self._folds))]
        self._pool.complete_tasks()
        agent_logits, agent_centres = self._pool_folds([task.get_result() for task in tasks])
        centres |= agent_centres
        targets, units = self._targets[self._held_out], self._units[self._held_out]
        for name, candidate in agent_logits.items():
            candidates = np.stack([candidate, logits[name]], axis=1)
            logits[name] = candidates[:, compute_t_values(candidates, targets, units).argmin()]

        windows = {name: logits[name] for name in agent_logits}
        scores = {
            "score": self._fit_score(logits, centres),
            "window_score": self._fit_score(windows, centres, WINDOWS_SUFFICIENT_T)
            if windows
            else None,
        }
        curves = {
            f"{family} loss": np.mean([losses[i] for i in sorted(losses)], axis=0).tolist()
            for family, losses in self._losses.items()
        }
        return replace(self._ensemble, spec=self._ensemble.spec.model_copy(update=scores)), curves

    def _train_member(self, family: str, member: int) -> Logits:
        """Train one network on its fold, and return its logits for every recording."""
        train, schedule = self._folds[member][0], self._schedules[family]
        trainer = EvidenceTrainer(
            self._ensemble.get_members(family)[member],
            self._spec,
            TileSampler(join_segments(self._binned, train, schedule.crop), self._targets[train]),
            self._groups[train] if self._has_offsets else None,
            schedule,
            np.random.default_rng([self._seed, 2, FAMILIES.index(family), member]),
        )
        trainer.train(schedule.update_count, lambda _: self._pool.raise_if_closed())
        self._losses[family][member] = trainer.curves[LOSS_NAME]
        logits = self._ensemble.compute_logits(self._binned, [family], member=member)
        if family == "changes" and self._spec.settings.reads != "nothing":
            # Each modality selects its own windows, or a noisier one would hide its patterns.
            pyramids = cast(list[ChangePyramid], trainer.network)
            for modality, pyramid in zip(self._spec.channels, pyramids, strict=True):
                is_salient = select_salient_bins(self._binned, self._compute_salience(pyramid))
                name = f"windows.{modality}"
                logits[name] = self._read_windows(is_salient, member)[name]
        return logits

    def _read_windows(self, is_visible: np.ndarray, member: int) -> Logits:
        kinds = [] if self._spec.settings.reads == "nothing" else ["windows"]
        return self._ensemble.compute_logits(self._binned, kinds, is_visible, member)

    @torch.inference_mode()
    def _compute_salience(self, pyramid: ChangePyramid) -> np.ndarray:
        """Return each bin's distance from the median logits of ``pyramid``, shape (bins,)."""
        binned = self._binned
        logits = np.zeros((len(binned.values), len(self._spec.classes)))  # The last is padding.
        for batch in iterate_batches(self._spec, binned, binned.segments, self._device):
            bin_logits = pyramid.compute_bin_logits(batch.values, batch.mask)
            logits[batch.rows] = bin_logits.transpose(1, 2).cpu().numpy()
        return np.ptp(logits[:-1] - np.median(logits[:-1], axis=0), axis=1)

    @torch.no_grad()
    def _fit_kernels(self) -> tuple[np.ndarray, np.ndarray]:
        """Fit the kernels to every recording; return held-out logits and the logits' centre."""
        network = cast(RandomKernels, self._ensemble.get_members("kernels")[0])
        recording_count, class_count = self._binned.recording_count, len(self._spec.classes)
        binned = join_segments(self._binned, np.arange(recording_count), self._ensemble.spec.span)
        batches = list(iterate_batches(self._spec, binned, binned.segments, self._device))
        network.fit_thresholds(((batch.values, batch.mask) for batch in batches), self._seed)
        features = torch.cat([network.compute_features(b.values, b.mask) for b in batches])
        indices = np.concatenate([batch.recordings for batch in batches])
        logits = np.zeros((recording_count, class_count))
        # The members' folds are used, because smaller ones would favour this source over theirs.
        folds = np.full(recording_count, -1)
        for fold, (_, held_out) in enumerate(self._folds):
            folds[held_out] = fold
        logits[indices] = network.fit_head(features, self._targets[indices], folds[indices]).cpu()
        centre = features.mean(0) @ network.coefficients.flatten(0, 1)
        return logits[self._held_out], centre.cpu().numpy()

    def _pool_folds(self, member_logits: Sequence[Logits]) -> tuple[Logits, Logits]:
        """Return each source's held-out logits, and the mean of the centres subtracted from them.

        A member's centre is the class-balanced mean over its own training recordings.
        """
        logits, centres = {}, {}
        for name in member_logits[0]:
            parts, member_centres = [], []
            for (train, held_out), by_name in zip(self._folds, member_logits, strict=True):
                class_means = compute_group_means(by_name[name][train], self._targets[train])
                member_centres.append(np.nanmean(class_means, axis=0))
                parts.append(by_name[name][held_out] - member_centres[-1])
            logits[name], centres[name] = np.concatenate(parts), np.mean(member_centres, axis=0)
        return logits, centres

    def _fit_score(self, logits: Logits, centres: Logits, sufficient_t: float = np.inf) -> Score:
        stack = fit_stack(
            np.stack(list(logits.values()), axis=1),
            self._targets[self._held_out],
            self._units[self._held_out],
            np.array([name.partition(".")[0] for name in logits]),
            sufficient_t,
        )
        rows = zip(logits, stack.slopes, stack.centres, stack.shares, strict=True)
        sources = {
            name: Source(slope=slope, centre=centre + centres[name], share=share)
            for name, slope, centre, share in rows
        }
        return Score(sources=sources, intercept=stack.bias + np.log(self._spec.class_shares))


def make_member_folds(
    study: Study, binned: BinnedStudy, spec: BackboneSpec, seed: int
) -> tuple[list[tuple[np.ndarray, np.ndarray]], np.ndarray]:
    """Return each member's training and held-out indices, and each recording's unit index.

    Participants are held out; or recordings, if the model is for known participants or a class
    has only one. A class with one recording is never held out. A unit is a pair of such a group
    and a class. Recordings without values are in no fold.
    """
    indices, targets = np.flatnonzero(binned.bin_counts), spec.encode_labels(study)
    candidates = [study.groups] if spec.settings.new_participants else []
    for names in [*candidates, np.array(study.names)]:
        groups = np.unique(merge_duplicate_groups(study, names), return_inverse=True)[1]
        units = groups * len(spec.classes) + targets
        group_counts = np.bincount(np.unique(units[indices]) % len(spec.classes))
        is_single = group_counts[targets[indices]] < 2
        if not is_single.any():
            break
    free = indices[~is_single]
    if not len(free):
        return [(indices, free)], units
    # Unlike `split_groups`, this keeps the number of folds when one class has few groups.
    _, first, group_indices = np.unique(groups[free], return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(seed).random(len(first)), targets[free][first]))
    fold_indices = np.argsort(order)[group_indices] % MEMBER_COUNT
    held_out = [free[fold_indices == fold] for fold in np.unique(fold_indices)]
    return [(np.setdiff1d(indices, part), part) for part in held_out], units
