"""The evidential policy on the observations of ``DTSStateWrapper``."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from scipy.special import logit
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from ..policies.distribution import squash_actions, validate_use_sde
from ..policies.on_policy import build_optimizer
from . import kernels
from .state import FORCED_STOP_INDEX, UNCERTAINTY_INDEX

POINTER_FILTER_COUNT = 8
INITIAL_READ_LOGIT, FORCED_LOGIT = 2.0, 30.0


class _Distribution:
    """The action distribution of a batch, in NumPy.

    :param policy: the policy
    :param observations: shape (batch, observation size)
    :param outputs: the head's value, spread and logits, (batch, 2 + choices of all columns)
    """

    def __init__(
        self, policy: GlimpseEvidentialPolicy, observations: Tensor, outputs: Tensor
    ) -> None:
        inputs, head = observations.numpy(force=True), outputs.numpy(force=True)
        self.bounds, self.anchors = policy.bounds, policy.anchors
        self.logits = head[:, 2:].copy()
        self.logits[:, -2:] += inputs[:, FORCED_STOP_INDEX, None] * [-FORCED_LOGIT, FORCED_LOGIT]
        shape = (len(inputs), policy.profile_count, position_count := len(self.anchors))
        profiles = inputs[:, policy.feature_count :].reshape(shape).swapaxes(0, 1).copy()
        weights = (parameter.numpy(force=True) for parameter in (policy.filters, policy.pointer))
        self.pointer_inputs = (profiles.reshape(len(profiles), -1), *weights)
        if position_count > 1:
            pointer_logits = kernels.compute_pointer_logits(*self.pointer_inputs)
            self.logits[:, :position_count] += pointer_logits.reshape(-1, position_count)
        self.components = kernels.compute_components(
            head[:, 1].copy(), inputs[:, UNCERTAINTY_INDEX].copy(), position_count
        )

    def select_actions(self, deterministic: bool) -> np.ndarray:
        """Return raw actions, (batch, columns). Sampling uses the generators that SB3 seeds."""
        scores = self.logits
        if not deterministic:  # The Gumbel-max trick.
            scores = scores - torch.rand(scores.shape).log_().neg_().log_().numpy()
        choices = [scores[:, first:last].argmax(1) for first, last in pairwise(self.bounds)]
        actions = np.stack(choices, axis=1).astype(np.float32)
        if len(self.anchors) > 1:
            alphas, scales, _ = self.components
            noise = 0 if deterministic else np.random.standard_t(2 * alphas)  # noqa: NPY002
            actions[:, 0] = self.anchors[choices[0]] + scales * noise
        return actions

    def evaluate(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the result of :func:`kernels.evaluate_distribution` for the raw ``actions``."""
        return kernels.evaluate_distribution(
            self.logits, self.bounds, self.anchors, self.components, actions
        )


class _Evaluation(torch.autograd.Function):
    """The values, log probabilities and entropies, as a function of the head and the pointer."""

    @staticmethod
    def forward(
        ctx: Any, distribution: _Distribution, actions: Tensor, outputs: Tensor, *pointer: Tensor
    ) -> tuple[Tensor, ...]:
        results, ctx.jacobians = distribution.evaluate(actions.numpy(force=True))
        ctx.distribution = distribution
        return outputs[:, :1].clone(), *(torch.from_numpy(r).to(outputs.device) for r in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        values, log_probs, entropies = (gradient.numpy(force=True) for gradient in gradients)
        head = log_probs[:, None] * ctx.jacobians[0] + entropies[:, None] * ctx.jacobians[1]
        arrays = [np.hstack([values, head])]
        if (position_count := len(ctx.distribution.anchors)) > 1:
            cells = head[:, 1 : 1 + position_count].flatten()
            arrays += kernels.compute_pointer_gradients(cells, *ctx.distribution.pointer_inputs)
        tensors = [torch.from_numpy(array).to(gradients[0].device) for array in arrays]
        return None, None, *tensors, *[None] * (3 - len(tensors))


class GlimpseEvidentialPolicy(ActorCriticPolicy):
    """Use as ``PPO(GlimpseEvidentialPolicy, env, policy_kwargs=env.policy_kwargs)``.

    The position is a mixture with one Student-t per position, whose evidence nu is the state's.
    Width, modality and stopping are categorical. The rollout buffer stores the raw position and
    the other choices' indices, which ``unscale_action`` maps into the action space.

    :param observation_space: that of a ``DTSStateWrapper``
    :param action_space: that of a ``DTSStateWrapper`` with ``actions="box"``
    :param lr_schedule: the learning rate as a function of the remaining progress
    :param choice_counts: the numbers of positions, widths and modalities
    :param profile_count: the number of observed values per position
    :param net_arch: the sizes of the layers that the actor and the critic share
    :param use_sde: must be False
    :param kwargs: further arguments of ``ActorCriticPolicy``
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Box,
        lr_schedule: Schedule,
        *,
        choice_counts: Sequence[int],
        profile_count: int,
        net_arch: Sequence[int] = (64, 64),
        use_sde: bool = False,
        **kwargs: Any,
    ) -> None:
        validate_use_sde(use_sde)
        self.choice_counts, self.profile_count = list(choice_counts), profile_count
        kwargs.setdefault("activation_fn", nn.ReLU)
        super().__init__(observation_space, action_space, lr_schedule, list(net_arch), **kwargs)

    def _build(self, lr_schedule: Schedule) -> None:
        position_count = self.choice_counts[0]
        self._column_sizes = [*(count for count in self.choice_counts if count > 1), 2]
        self.bounds = np.cumsum([0, *self._column_sizes])
        self.anchors = logit((np.arange(position_count) + 0.5) / position_count)
        self.feature_count = self.features_dim - position_count * self.profile_count
        layers: Any = self.net_arch
        self.trunk = nn.Sequential(*create_mlp(self.feature_count, -1, layers, self.activation_fn))
        self.trunk.apply(partial(self.init_weights, gain=2**0.5))
        self.head = nn.Linear([self.feature_count, *layers][-1], 2 + sum(self._column_sizes))
        self.init_weights(self.head, gain=0.01)
        self.head.bias.data[-2] = INITIAL_READ_LOGIT
        # One small network scores every position, so what it learns at one holds at the others.
        filters = torch.empty(POINTER_FILTER_COUNT, self.profile_count + 1).uniform_(-1, 1)
        self.filters = nn.Parameter(filters / self.profile_count**0.5)
        self.pointer = nn.Parameter(torch.zeros(POINTER_FILTER_COUNT))
        self.optimizer = build_optimizer(self, lr_schedule)

    def forward(self, obs: Any, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Return raw actions, values and log probabilities; only the values have gradients."""
        outputs = self._compute_outputs(obs)
        distribution = _Distribution(self, obs, outputs)
        actions = distribution.select_actions(deterministic)
        log_probs = distribution.evaluate(actions)[0][0]
        return obs.new_tensor(actions), outputs[:, :1], obs.new_tensor(log_probs)

    def evaluate_actions(self, obs: Any, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the values, the log probabilities, and the entropy of the discrete choices."""
        outputs = self._compute_outputs(obs)
        distribution = _Distribution(self, obs, outputs)
        return _Evaluation.apply(distribution, actions, outputs, self.filters, self.pointer)

    def predict_values(self, obs: Any) -> Tensor:
        return self._compute_outputs(obs)[:, :1]

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        distribution = _Distribution(self, observation, self._compute_outputs(observation))
        return observation.new_tensor(distribution.select_actions(deterministic))

    @property
    def squash_output(self) -> bool:
        """Makes SB3 pass actions through ``unscale_action`` instead of clipping them."""
        return True

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        """Map raw actions, (batch, columns), into [-1, 1]; an index goes to its interval."""
        actions = (2 * scaled_action + 1) / np.array(self._column_sizes, np.float32) - 1
        if self.choice_counts[0] > 1:
            actions[:, 0] = squash_actions(torch.as_tensor(scaled_action[:, 0])).numpy()
        return actions

    def _compute_outputs(self, observations: Tensor) -> Tensor:
        return self.head(self.trunk(observations[:, : self.feature_count]))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        sizes = {"choice_counts": self.choice_counts, "profile_count": self.profile_count}
        return super()._get_constructor_parameters() | sizes
