"""Train the backbone and then the policy, with an optional joint phase at the end."""

import copy
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import polars as pl
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from attn_env.backbone.episodes import (
    DistinctSelector,
    RandomSelector,
    WindowSelector,
    select_most_salient,
)
from attn_env.backbone.network import Backbone, export_weights
from attn_env.backbone.parallel import TaskPool
from attn_env.backbone.runtime import select_device, use_seed
from attn_env.backbone.settings import BackboneSettings
from attn_env.backbone.training import MIN_UPDATES, BackboneTrainer
from attn_env.data.lengths import MAX_TRIAL_BINS
from attn_env.data.study import Study
from attn_env.data.training_summary import compute_fingerprint
from attn_env.env.inference import PolicySelector, compute_attention
from attn_env.env.sb3 import AttentionCurves
from attn_env.env.task import Task
from attn_env.errors import InputError
from attn_env.formatting import format_names
from attn_env.storage.bundle import wrap_load_errors

from ..cross_fitting import EnsembleTrainer
from ..ensemble import Ensemble
from ..evidence import compute_span
from ..settings import CHECKPOINT_SECONDS, AgentSettings
from .checkpoints import CheckpointStore, get_agent_state, restore_agent, restore_global_rngs
from .curves import LearningCurves
from .factory import AgentFactory
from .learning import learn_policy, validate_tensorboard

UPDATES_PER_ROLLOUT = 2
ENSEMBLE_PROGRESS_FRACTION = 0.5
# Beside an ensemble, the backbone only guides the windows. Its classifier then trains in fewer
# updates, and on few trials the whole backbone does.
CLASSIFIER_INTERVAL, TRIAL_EPOCH_COUNT, MIN_TRIAL_UPDATES = 4, 100, 300
POLICY_ONLY_SETTINGS = {"algo", "policy", "hyperparameters"}


@dataclass(frozen=True)
class TrainingOutputs:
    """Where training reports to. No field affects the trained weights.

    :param on_progress: called with the completed fraction
    :param checkpoints: the directory for checkpoints; None for no checkpoints
    :param checkpoint_seconds: the minimum time between two checkpoints
    :param tensorboard: the directory for TensorBoard logs; None for no logs
    :param held_out: recordings that are not trained on, for the held-out learning curves
    """

    on_progress: Callable[[float], object] = lambda fraction: None
    checkpoints: str | Path | None = None
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    tensorboard: str | Path | None = None
    held_out: Study | None = None


def train(
    study: Study, settings: AgentSettings, pretrained: Backbone | None, outputs: TrainingOutputs
) -> AgentTrainer:
    """Train on all of ``study``, and return the finished trainer.

    :param study: the labelled training recordings
    :param settings: the agent's settings
    :param pretrained: a backbone to use frozen; None to train one
    :param outputs: where to report. Training resumes from the latest of its checkpoints.
    """
    validate_training(settings, pretrained, outputs.tensorboard is not None)
    device = select_device(settings.device, settings.width)
    with use_seed(settings.seed, device), TaskPool(settings.threads, device) as pool:
        trainer = AgentTrainer(study, settings, pretrained, device, outputs)
        trainer.run(pool)
    return trainer


def validate_training(
    settings: AgentSettings, pretrained: Backbone | None, use_tensorboard: bool
) -> None:
    """Raise if ``settings`` conflict with each other, ``pretrained`` or ``use_tensorboard``."""
    if pretrained:
        _validate_pretrained(settings.select_fields(BackboneSettings), pretrained.spec.settings)
    if settings.has_policy:
        if use_tensorboard:
            validate_tensorboard()
        AgentFactory.for_training(settings, pretrained is not None).validate_training()
        return
    unused = list(settings.model_dump(include=POLICY_ONLY_SETTINGS, exclude_defaults=True))
    if use_tensorboard:
        unused.append("tensorboard")
    if unused:
        raise InputError(
            f"With looks={settings.looks!r} and reads={settings.reads!r} no policy is "
            f"trained, so omit {format_names(unused)}."
        )


def _validate_pretrained(requested: BackboneSettings, actual: BackboneSettings) -> None:
    explicit = requested.model_dump(exclude_defaults=True, exclude={"new_participants"})
    conflicts = [
        f"{key}={value}" for key, value in explicit.items() if value != getattr(actual, key)
    ]
    if conflicts:
        raise InputError(f"The frozen backbone was not trained with {format_names(conflicts)}.")
    if actual.reads != requested.reads:
        raise InputError(f"The pretrained backbone was trained with reads={actual.reads!r}.")


def build_window_selector(settings: AgentSettings, policy: Any = None) -> WindowSelector:
    """Return a selector that follows ``policy``, or without one the rule ``settings.looks``."""
    selector: WindowSelector = select_most_salient
    if policy is not None:
        selector = PolicySelector(policy)
    elif settings.looks == "random":
        selector = RandomSelector(settings.seed)
    return DistinctSelector(selector) if settings.distinct_windows else selector


class AgentTrainer:
    """Runs the phases of training: the backbone alone, then the policy; and the ensemble beside.

    The backbone's last ``joint_updates`` updates are interleaved with the policy's rollouts. The
    parameters are those of :func:`train`. The results are ``task.backbone``, ``model`` (None
    without a policy), ``ensemble`` (None without an overview), ``policy_curves``, and the
    ``settings`` to store.
    """

    def __init__(
        self,
        study: Study,
        settings: AgentSettings,
        pretrained: Backbone | None,
        device: torch.device,
        outputs: TrainingOutputs,
    ) -> None:
        self.settings, self.outputs = settings, outputs
        self.factory = None
        if settings.has_policy:
            self.factory = AgentFactory.for_training(settings, bool(pretrained))
            self.settings = self.factory.settings
        # The ensemble reads unattended bins and is trained, so it needs pooled and no freezing.
        self.has_ensemble = bool(settings.overview and settings.pooled and not pretrained)
        self.ensemble: Ensemble | None = None
        self.model: BaseAlgorithm | None = None
        self.backbone_trainer: BackboneTrainer | None = None
        if pretrained:
            self.task = Task.from_study(study, copy.deepcopy(pretrained).to(device))
            self.task.backbone.spec = pretrained.spec.add_training_study(study)
        else:
            selector = None if self.factory else build_window_selector(settings)
            backbone_settings = settings.select_fields(BackboneSettings)
            trainer = BackboneTrainer(study, backbone_settings, settings.seed, device, selector)
            if self.has_ensemble and settings.encoder == "dts":
                trainer.classifier_interval = CLASSIFIER_INTERVAL
            is_trial = compute_span(trainer.sampler.binned) <= MAX_TRIAL_BINS
            if self.has_ensemble and is_trial and not settings.updates:
                limit = max(TRIAL_EPOCH_COUNT * len(study) // settings.batch, MIN_TRIAL_UPDATES)
                trainer.total_updates = min(trainer.total_updates, limit)
            self.backbone_trainer = trainer
            self.task = Task(study, trainer.backbone, trainer.sampler)

        self.joint_updates = self.timesteps = 0
        if self.factory:
            if self.factory.has_window_uncertainty:
                self.task.fit_window_uncertainty()  # Creates the buffers that a checkpoint fills.
            self._schedule_policy_training(self.factory)
            if settings.hyperparameters:
                self.factory.dry_run(partial(self.factory.build_model, self.task), device)
        self._curves = LearningCurves(self.timesteps, self._build_held_out_scorer())

        self.checkpoints = None
        if outputs.checkpoints is not None:
            identity = _compute_run_identity(study, settings, pretrained)
            self.checkpoints = CheckpointStore(
                outputs.checkpoints, outputs.checkpoint_seconds, identity
            )

    def run(self, pool: TaskPool) -> None:
        """Run the remaining phases, and delete the checkpoints. The ensemble trains in ``pool``."""
        trainer = self.backbone_trainer
        ensemble_trainer = self._start_ensemble(pool) if self.has_ensemble else None
        self._restore_checkpoint()
        while trainer and trainer.completed_updates < trainer.total_updates - self.joint_updates:
            trainer.train(1)
            self._report_and_checkpoint()
        if self.factory:
            if trainer and self.factory.has_window_uncertainty and not self.model:
                self.task.fit_window_uncertainty()
            self.model = self.model or self.factory.build_model(self.task)
            self._train_policy(self.model)
        if trainer and ensemble_trainer:
            trainer.curves |= self._finish_ensemble(ensemble_trainer)
        self.outputs.on_progress(1.0)
        if self.checkpoints:
            self.checkpoints.delete_all()

    @property
    def policy_curves(self) -> pl.DataFrame:
        """The episode return and the held-out scores, as rows of ``curve, step, value``."""
        return self._curves.build_table()

    def _build_held_out_scorer(self) -> Callable[[], dict[str, float]] | None:
        """Return a function that scores the policy on the scorable held-out recordings, if any."""
        factory, spec = self.factory, self.task.backbone.spec
        held_out = Study(
            recording
            for recording in self.outputs.held_out or ()
            if recording.label in spec.classes and not spec.input_profile.find_rejection(recording)
        )
        if not (factory and held_out):
            return None
        task = Task.from_study(held_out, self.task.backbone)
        return lambda: factory.score_policy(self.model.policy, task)  # type: ignore[union-attr]

    def _schedule_policy_training(self, factory: AgentFactory) -> None:
        """Set ``joint_updates`` and ``timesteps``."""
        trainer, recipe = self.backbone_trainer, factory.recipe
        update_count = trainer.total_updates if trainer else MIN_UPDATES
        if trainer and factory.joint_share:
            self.joint_updates = _round_to_rollouts(factory.joint_share * update_count)
            trainer.total_updates = max(update_count, self.joint_updates)
        batch_count = _round_to_rollouts(recipe.joint_share * update_count)
        episode_count = recipe.episodes or self.settings.batch * batch_count
        episode_length = self.task.backbone.spec.settings.steps
        self.timesteps = self.settings.timesteps or episode_count * episode_length

    def _train_policy(self, model: BaseAlgorithm) -> None:
        callbacks = [EpisodeBoundaryCallback(self._report_and_checkpoint), self._curves]
        if self.backbone_trainer and self.joint_updates:
            callbacks.append(
                JointTrainingCallback(self.backbone_trainer, self.joint_updates, self.timesteps)
            )
        if self.outputs.tensorboard is not None:
            callbacks.append(AttentionCurves())
        learn_policy(model, self.timesteps, callbacks, self.outputs.tensorboard)

    def _start_ensemble(self, pool: TaskPool) -> EnsembleTrainer:
        task, settings = self.task, self.settings
        with use_seed(settings.seed, task.backbone.device):
            return EnsembleTrainer(
                task.study,
                task.sampler.binned,
                task.backbone,
                settings.overview,
                settings.seed,
                pool,
            )

    def _finish_ensemble(self, trainer: EnsembleTrainer) -> dict[str, list[float]]:
        """Set ``ensemble``, and return its loss curves."""

        def report_progress(fraction: float) -> None:
            self.outputs.on_progress(1 - ENSEMBLE_PROGRESS_FRACTION * (1 - fraction))

        task = self.task
        selector = build_window_selector(self.settings, self.model.policy if self.model else None)
        attention = compute_attention(task.backbone, selector, task.study, task.sampler.binned)
        self.ensemble, curves = trainer.finish(attention, report_progress)
        return curves

    def _report_and_checkpoint(self) -> None:
        """Call this at every point from which training can resume."""
        fractions = []
        if self.backbone_trainer:
            fractions.append(
                self.backbone_trainer.completed_updates / self.backbone_trainer.total_updates
            )
        if self.factory and not self.joint_updates:
            fractions.append(self.model.num_timesteps / self.timesteps if self.model else 0.0)
        scale = 1 - ENSEMBLE_PROGRESS_FRACTION if self.has_ensemble else 1
        self.outputs.on_progress(scale * sum(fractions) / len(fractions))
        if self.checkpoints:
            self.checkpoints.save_if_due(self._get_state)

    def _get_state(self) -> dict[str, Any]:
        return {
            "backbone": self.backbone_trainer.state_dict() if self.backbone_trainer else None,
            "agent": get_agent_state(self.model) if self.model else None,
            "curves": self._curves.state,
        }

    def _restore_checkpoint(self) -> None:
        if not self.checkpoints:
            return
        with wrap_load_errors(self.checkpoints.directory):
            state = self.checkpoints.load_latest()
            if state is None:
                return
            if self.backbone_trainer:
                self.backbone_trainer.load_state_dict(state["backbone"])
            if self.factory and state["agent"]:
                self.model = self.factory.build_model(self.task)
                restore_agent(self.model, state["agent"])
            self._curves.state |= state.get("curves", {})
            restore_global_rngs(state)


class JointTrainingCallback(BaseCallback):
    """After each rollout, updates the backbone on the windows that the policy selected in it.

    A rollout consists of whole episodes, so no episode spans two versions of the backbone.

    :param trainer: the backbone's trainer
    :param update_count: the number of updates, which are spread evenly over ``timesteps``
    :param timesteps: the algorithm's total number of env steps
    """

    def __init__(self, trainer: BackboneTrainer, update_count: int, timesteps: int) -> None:
        super().__init__()
        self.trainer, self.update_count, self.timesteps = trainer, update_count, timesteps

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        remaining_timesteps = max(self.timesteps - self.model.num_timesteps, 0)
        later_updates = self.update_count * remaining_timesteps // self.timesteps
        due_updates = self.trainer.total_updates - later_updates - self.trainer.completed_updates
        if due_updates <= 0:
            return
        core = self.training_env.unwrapped.core  # type: ignore[attr-defined]
        tiles, glimpses = core.finished
        batch_size = core.backbone.spec.settings.batch
        for start in islice(cycle(range(0, len(tiles), batch_size)), due_updates):
            rows = slice(start, start + batch_size)
            self.trainer.update(tiles[rows], glimpses[rows])
        # The next episodes were encoded by the previous weights.
        self.model._last_obs = core.restart()


class EpisodeBoundaryCallback(BaseCallback):
    """Calls ``on_episode_boundary`` before each rollout that starts new episodes."""

    def __init__(self, on_episode_boundary: Callable[[], None]) -> None:
        super().__init__()
        self._on_episode_boundary = on_episode_boundary

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        if not self.training_env.get_attr("episodes", 0)[0].glimpses:
            self._on_episode_boundary()


def _round_to_rollouts(update_count: float) -> int:
    return UPDATES_PER_ROLLOUT * max(1, round(update_count / UPDATES_PER_ROLLOUT))


def _compute_run_identity(
    study: Study, settings: AgentSettings, pretrained: Backbone | None
) -> dict[str, Any]:
    """Return the values that must be unchanged for a checkpoint to be resumed."""
    identity = settings.model_dump(mode="json", exclude={"device", "threads"})
    recordings = str([(compute_fingerprint(r), r.label, r.group) for r in study])
    identity["data"] = hashlib.sha256(recordings.encode()).hexdigest()
    identity["backbone"] = None
    if pretrained:
        weights = b"".join(array.tobytes() for array in export_weights(pretrained).values())
        identity["backbone"] = hashlib.sha256(weights).hexdigest()
    return identity
