"""The evidential policy for on-policy algorithms, and the paper's literal policy and bonus."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from torch import Tensor, nn

from attn_env.env.spaces import Layout
from attn_env.errors import InputError

from .distribution import (
    EvidentialDistribution,
    EvidentialHead,
    NormalInverseGamma,
    squash_actions,
    validate_observations,
    validate_use_sde,
)

MIN_PAPER_PARAMETER = 1e-6


class EvidentialPolicy(ActorCriticPolicy):
    """Use as ``PPO(EvidentialPolicy, env)`` on an attention env, or with A2C or REINFORCE.

    The rollout buffer stores each raw Student-t action a. The env receives tanh(a / 2), which is
    the paper's sigmoid, rescaled to the bounds of ``action_space``.

    :param observation_space: the env's full observation; normalised observations raise an error
    :param action_space: a ``Box`` of shape (windows,)
    :param lr_schedule: the learning rate as a function of the remaining progress
    :param net_arch: the critic's layer sizes. The actor reads the observation's parts directly.
    :param use_sde: must be False
    :param steering: units of the hidden layer from the state to the anchor logits; 0 for none
    :param kwargs: further arguments of ``ActorCriticPolicy``
    """

    action_space: Box

    def __init__(
        self,
        observation_space: Space,
        action_space: Box,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        use_sde: bool = False,
        steering: int = 0,
        **kwargs: Any,
    ) -> None:
        validate_use_sde(use_sde)
        self.steering = steering
        if not isinstance(net_arch, dict):
            net_arch = {"pi": [], "vf": [64] if net_arch is None else net_arch}
        if net_arch.get("pi"):
            raise InputError("net_arch sets only the evidential policy's critic; omit 'pi'.")
        super().__init__(observation_space, action_space, lr_schedule, net_arch, **kwargs)

    def _build(self, lr_schedule: Schedule) -> None:
        if not isinstance(self.action_space, Box):
            raise InputError("The evidential policy needs continuous actions.")
        # SB3 builds heads only for its built-in distributions, so its Gaussian is replaced.
        super()._build(lr_schedule)
        del self.log_std
        self.action_dist = EvidentialDistribution()
        self.action_net = self._build_head(self.action_space.shape[0])
        self.optimizer = build_optimizer(self, lr_schedule)

    def _build_head(self, window_count: int) -> nn.Module:
        return EvidentialHead(Layout.of_space(self.observation_space), window_count, self.steering)

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> Any:
        # Training batches come from the rollout buffer, and were validated when collected.
        if isinstance(self.action_net, EvidentialHead) and not self.training:
            validate_observations(self.action_net.layout, latent_pi)
        return self.action_dist.proba_distribution(*self.action_net(latent_pi))

    @property
    def actor(self) -> nn.Module:
        """Raise an error: only off-policy algorithms read this attribute."""
        raise InputError(
            "EvidentialPolicy is for PPO, A2C and REINFORCE. SAC takes EvidentialSACPolicy, and "
            "TQC EvidentialTQCPolicy."
        )

    @property
    def squash_output(self) -> bool:
        """Makes SB3 pass actions through ``unscale_action`` instead of clipping them."""
        return True

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        """Map raw actions, shape (batch, windows), into the bounds of the action space."""
        squashed = squash_actions(torch.as_tensor(scaled_action)).numpy()
        low, high = self.action_space.low, self.action_space.high
        # Unlike the parent's formula, this one does not round when the bounds are [-1, 1].
        return np.clip((high + low) / 2 + (high - low) / 2 * squashed, low, high)

    def uncertainties(self, observations: Tensor) -> dict[str, Tensor]:
        """Return the epistemic and the aleatoric variance of each window's raw action."""
        return self.action_net(observations)[1].get_uncertainties()

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"steering": self.steering}


def build_optimizer(policy: ActorCriticPolicy, lr_schedule: Schedule) -> torch.optim.Optimizer:
    """Return the optimizer of ``policy``. Adam is fused by default, which is faster on a CPU."""
    options = {"lr": lr_schedule(1), **policy.optimizer_kwargs}
    if policy.optimizer_class is torch.optim.Adam and "foreach" not in options:
        options.setdefault("fused", True)
    return policy.optimizer_class(policy.parameters(), **options)


class PaperHead(nn.Module):
    """One Student-t per window, whose four parameters are the outputs of a linear layer."""

    def __init__(self, input_size: int, window_count: int) -> None:
        super().__init__()
        self.layer = nn.Linear(input_size, 4 * window_count)
        nn.init.orthogonal_(self.layer.weight, gain=0.01)
        nn.init.zeros_(self.layer.bias)

    def forward(self, observations: Tensor) -> tuple[Tensor, NormalInverseGamma]:
        gamma, *unconstrained = self.layer(observations)[..., None].chunk(4, dim=1)
        nu, alpha_minus_one, beta = (
            nn.functional.softplus(output) + MIN_PAPER_PARAMETER for output in unconstrained
        )
        return torch.zeros_like(gamma), NormalInverseGamma(gamma, nu, 1 + alpha_minus_one, beta)


class PaperPolicy(EvidentialPolicy):
    """The paper's policy, for ``observation="state"``. Its nu is learnt, not counted."""

    def _build_head(self, window_count: int) -> nn.Module:
        return PaperHead(self.features_dim, window_count)


class VecPolicyBonus(VecEnvWrapper):
    """Adds ``weight`` times the policy's epistemic variance, summed over windows, to each reward.

    Set ``policy`` once the model exists. The bonus is also added to ``info["bonus"]``.
    """

    policy: EvidentialPolicy

    def __init__(self, venv: VecEnv, weight: float) -> None:
        super().__init__(venv)
        self.weight = weight

    def reset(self) -> Any:
        return self.venv.reset()

    @torch.no_grad()
    def step_async(self, actions: np.ndarray) -> None:
        # The core's observations are current even after joint training has re-encoded them.
        observations = self.get_attr("observations", 0)[0]
        observations = torch.as_tensor(observations, device=self.policy.device)
        variances = self.policy.uncertainties(observations)["epistemic"]
        self._bonuses = self.weight * variances.flatten(1).sum(1).cpu().numpy()
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info, bonus in zip(infos, self._bonuses.tolist(), strict=True):
            info["bonus"] = info.get("bonus", 0.0) + bonus
        return observations, rewards + self._bonuses, dones, infos
