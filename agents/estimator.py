"""DTS-ERA as a scikit-learn classifier."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
import torch
from numpy.typing import ArrayLike

from attn_env.backbone.network import Backbone, export_weights, load_weights
from attn_env.data.study import Recording, Study
from attn_env.env.inference import Attention
from attn_env.models import Model, build_curve_table
from attn_env.models.attention import AttentionFindings
from attn_env.options import validate_settings
from attn_env.progress import track_progress
from attn_env.storage.bundle import Bundle

from .ensemble import Ensemble
from .prediction import Prediction
from .settings import CHECKPOINT_SECONDS, DEFAULT_MODEL, AgentSettings
from .training.factory import AgentFactory, summarize_training
from .training.trainer import TrainingOutputs, build_window_selector, train, validate_training

POLICY_PREFIX = "policy."
# The behaviour of models that were stored before these settings existed.
FORMAT_2_SETTINGS = {"window_uncertainty": False, "distinct_windows": False}
_DEFAULTS = AgentSettings.model_construct()


@dataclass(eq=False, repr=False, kw_only=True)
class DTSERAClassifier(Model[AttentionFindings]):
    """Classifies recordings, and reports the windows that it attended to.

    X is a ``Study`` or any sequence of recordings. Each recording is resampled into bins and cut
    into tiles. An episode reads one tile in ``steps`` glimpses of ``windows`` windows each.

    :param width: H, the number of units in each encoder and in the state
    :param steps: T, the number of glimpses per episode
    :param windows: Na, the number of windows per glimpse
    :param bin_seconds: the duration of a bin; None derives it from the data
    :param tile: N, the length of a tile in bins; None derives it from the data
    :param window: W, the length of a window in bins; None derives it from the data
    :param updates: the number of gradient steps of the backbone, which also scales those of the
        evidence networks; None derives them from the size of the data
    :param batch: the number of tiles per backbone update
    :param learning_rate: the peak learning rate of the backbone
    :param new_participants: whether to train for unseen participants, by resampling each
        participant's offset
    :param encoder: ``dts``, ``pointwise`` or the name of a registered encoder
    :param uncertainty: the source of the evidence nu: ``counted`` or a registered name
    :param pooled: whether the state also reads the mean of the whole tile
    :param reads: what a glimpse reads: ``windows``, ``soft`` (weighted bins) or ``nothing``
    :param recall_weight: the weight of the loss for reconstructing the last glimpse's levels
    :param overview: the number of units of the network that reads whole recordings; 0 for no
        evidence networks at all, which is also the case with ``backbone`` or ``pooled=False``
    :param algo: the name of an algorithm in ``ALGORITHMS``, or ``module:Class`` for a subclass of
        an SB3 algorithm
    :param policy: ``evidential``, ``mlp`` or ``paper``; None for the algorithm's default
    :param looks: what selects the windows: ``learnt``, ``random`` or ``most-salient``
    :param observation: the policy's input: ``full``, or ``state`` for the DTS state alone
    :param rewards: the registered names of the reward terms
    :param bonus_weight: lambda, the weight of the epistemic bonus in the reward
    :param window_uncertainty: whether the policy observes each window's epistemic uncertainty and
        the bonus pays for it; None for true with the evidential policy
    :param distinct_windows: whether prediction moves apart the windows of a glimpse that coincide
    :param discount: the discount factor; None for the recipe's
    :param policy_learning_rate: the initial learning rate of the policy, which decays to a tenth;
        None for the recipe's
    :param timesteps: the total number of env steps that train the policy; None for the recipe's
    :param envs: the number of parallel envs; None for the recipe's
    :param joint_share: the fraction of the backbone's updates that use the policy's windows; None
        for the recipe's
    :param steering: the number of units of the evidential policy's hidden layer from the state to
        the window logits; 0 for no such layer
    :param hyperparameters: JSON-compatible arguments of the SB3 algorithm, which override the
        recipe's
    :param seed: the seed of the tile sampling, the initial weights and the policy's exploration
    :param device: ``cpu``, ``cuda``, a ``torch.device``, or ``auto`` for the faster device
    :param threads: the number of threads per torch operation, which affects rounding. Any other
        cores that torch may use run independent networks, which does not.
    :param backbone: a pretrained backbone, or its directory, to use frozen; None trains one
    :param checkpoints: the directory for checkpoints. ``fit`` resumes from the latest one there.
    :param checkpoint_seconds: the minimum time between two checkpoints
    :param tensorboard: the directory for the policy's TensorBoard logs
    :param held_out: recordings on which the policy's learning curves are measured; they never
        affect training
    :param verbose: whether to show a progress bar
    """

    name: ClassVar[str] = DEFAULT_MODEL

    width: int = _DEFAULTS.width
    steps: int = _DEFAULTS.steps
    windows: int = _DEFAULTS.windows
    bin_seconds: float | None = None
    tile: int | None = None
    window: int | None = None
    updates: int | None = None
    batch: int = _DEFAULTS.batch
    learning_rate: float = _DEFAULTS.learning_rate
    new_participants: bool = _DEFAULTS.new_participants
    encoder: str = _DEFAULTS.encoder
    uncertainty: str = _DEFAULTS.uncertainty
    pooled: bool = _DEFAULTS.pooled
    reads: str = _DEFAULTS.reads
    recall_weight: float = _DEFAULTS.recall_weight
    overview: int = _DEFAULTS.overview
    algo: str = _DEFAULTS.algo
    policy: str | None = None
    looks: str = _DEFAULTS.looks
    observation: str = _DEFAULTS.observation
    rewards: tuple[str, ...] = _DEFAULTS.rewards
    bonus_weight: float = _DEFAULTS.bonus_weight
    window_uncertainty: bool | None = None
    distinct_windows: bool = _DEFAULTS.distinct_windows
    discount: float | None = None
    policy_learning_rate: float | None = None
    timesteps: int | None = None
    envs: int | None = None
    joint_share: float | None = None
    steering: int = _DEFAULTS.steering
    hyperparameters: dict[str, Any] | None = None
    seed: int = _DEFAULTS.seed
    device: str | torch.device = _DEFAULTS.device
    threads: int = _DEFAULTS.threads
    backbone: Backbone | str | Path | None = None
    checkpoints: str | Path | None = None
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    tensorboard: str | Path | None = None
    held_out: Study | None = None
    verbose: bool = False

    def validate_params(self) -> None:
        """Raise the errors that ``fit`` would raise about the parameters alone."""
        use_tensorboard = self.tensorboard is not None
        validate_training(self._build_settings(), self._load_pretrained(), use_tensorboard)

    def fit(
        self, X: Iterable[Recording], y: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Train the backbone, the policy and the ensemble on all of ``X``.

        :param X: the training recordings
        :param y: labels that replace the recordings', shape (recordings,)
        :param groups: participants that replace the recordings', shape (recordings,)
        """
        settings, study = self._build_settings(), Study(X).relabel(y, groups)
        with track_progress("Training", shown=self.verbose) as on_progress:
            outputs = TrainingOutputs(
                on_progress,
                self.checkpoints,
                self.checkpoint_seconds,
                self.tensorboard,
                self.held_out,
            )
            trainer = train(study, settings, self._load_pretrained(), outputs)
        backbone, model = trainer.task.backbone, trainer.model
        self.curves_ = trainer.backbone_trainer.curves if trainer.backbone_trainer else {}
        self.ensemble_, self.policy_curves_ = trainer.ensemble, trainer.policy_curves
        effective = backbone.spec.settings.model_dump()
        effective["overview"] = settings.overview if trainer.ensemble else 0
        settings = trainer.settings.model_copy(update=effective)
        if model is None:
            return self._set_fitted_state(settings, backbone, {}, {})
        arrays = export_weights(model.policy, POLICY_PREFIX)
        return self._set_fitted_state(settings, backbone, arrays, summarize_training(model))

    def find_pretraining_recordings(self, study: Study) -> list[str]:
        """Return the names of the recordings of ``study`` that ``backbone`` was trained on."""
        pretrained = self._load_pretrained()
        return pretrained.spec.find_training_recordings(study) if pretrained else []

    def predict_proba(self, X: Iterable[Recording]) -> np.ndarray:
        """Return shape (recordings, classes). An unscorable recording gets the class priors."""
        return self.explain(X).scores

    def attended_windows(self, X: Iterable[Recording]) -> pl.DataFrame:
        """Return a row per attended window: its recording, tile, step, seconds and evidence.

        A recording of ``X`` that cannot be scored has no rows.
        """
        return self.explain(X).build_windows_table()

    def compute_attributions(self, X: Iterable[Recording]) -> pl.DataFrame:
        """Return signed evidence over time: ``recording, start, end`` and ``logit.<class>``.

        The softmax of a recording's column sums is its row of ``predict_proba``. The row with null
        times holds the intercept. A recording of ``X`` that cannot be scored has no rows.
        """
        return self.explain(X).build_attributions_table()

    def compute_findings(self, study: Study) -> AttentionFindings:
        prediction = self._start_prediction(study)
        scores = prediction.compute_probabilities()
        return AttentionFindings(study, self.classes_, scores, prediction)

    def compute_attention(self, X: Iterable[Recording]) -> Attention:
        """Run one deterministic episode on every tile of ``X``, without the input check."""
        return self._start_prediction(self.validate_study(X)).attention

    def get_learning_curves(self) -> pl.DataFrame:
        """Return the training losses and the policy's curves. A loaded model has none."""
        losses = build_curve_table(getattr(self, "curves_", {}))
        return pl.concat([losses, getattr(self, "policy_curves_", losses.clear())])

    def to_bundle(self) -> Bundle:
        settings = {
            "agent": self.settings_.model_dump(),
            "backbone": self.backbone_.spec.model_dump(),
            "training": self.training_,
        }
        arrays = export_weights(self.backbone_)
        if self.policy_:
            arrays |= export_weights(self.policy_, POLICY_PREFIX)
        if self.ensemble_:
            settings["ensemble"] = self.ensemble_.spec.model_dump()
            arrays |= self.ensemble_.export_weights()
        return Bundle(self.name, settings, arrays)

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self:
        settings = AgentSettings.model_validate(FORMAT_2_SETTINGS | bundle.settings["agent"])
        backbone, training = Backbone.from_bundle(bundle), bundle.settings.get("training", {})
        model = cls(**settings.model_dump())
        model.ensemble_ = None
        if settings.overview:
            model.ensemble_ = Ensemble.from_bundle(bundle, backbone.spec, settings.overview)
        return model._set_fitted_state(settings, backbone, bundle.arrays, training)

    def _start_prediction(self, study: Study) -> Prediction:
        selector = build_window_selector(self.settings_, self.policy_)
        return Prediction(study, self.backbone_, selector, self.ensemble_, self.settings_.threads)

    def _build_settings(self) -> AgentSettings:
        values = {name: getattr(self, name) for name in AgentSettings.model_fields}
        return validate_settings(AgentSettings, **values)

    def _load_pretrained(self) -> Backbone | None:
        if isinstance(self.backbone, str | Path):
            return Backbone.load(self.backbone)
        return self.backbone

    def _set_fitted_state(
        self,
        settings: AgentSettings,
        backbone: Backbone,
        arrays: Mapping[str, np.ndarray],
        training: dict[str, Any],
    ) -> Self:
        self.policy_ = None
        self.training_ = {"algo": None, "policy": None} | training
        if settings.has_policy:
            # The policy is rebuilt: SB3's holds an autograd graph, which cannot be copied.
            factory = AgentFactory(settings)
            self.policy_ = factory.build_policy(backbone.spec, training.get("policy_kwargs", {}))
            load_weights(self.policy_, arrays, POLICY_PREFIX)
            self.policy_.to(backbone.device)
            self.training_ |= {"algo": settings.algo, "policy": factory.policy_name}
        self.settings_ = settings
        self.backbone_ = backbone
        self.trained_on_ = backbone.spec
        return self
