"""Which of DTS-ERA's settings apply on a glimpse env, and their defaults there."""

from typing import Any

GLIMPSE_TIMESTEPS = 400_000
GLIMPSE_PRESET: dict[str, Any] = {"bonus_weight": 0.1}
GLIMPSE_SETTINGS = {
    *("width", "updates", "uncertainty", "algo", "policy", "bonus_weight", "discount"),
    *("policy_learning_rate", "timesteps", "envs", "hyperparameters", "seed", "threads"),
}
