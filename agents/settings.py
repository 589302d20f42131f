"""DTS-ERA's settings with their defaults and limits, and the named presets.

Each base class of ``AgentSettings`` is one group of options in ``train-agent --help``.
"""

from typing import Annotated, Any, Literal

import tyro
from pydantic import BaseModel, Field, JsonValue

from attn_env.backbone.settings import BackboneSettings

CHECKPOINT_SECONDS = 60.0
DEFAULT_MODEL = "dts-era"
MODEL_PRESETS: dict[str, dict[str, Any]] = {
    DEFAULT_MODEL: {},
    "random-windows": {"looks": "random"},
    "most-salient": {"looks": "most-salient"},
    "dts-only": {"reads": "nothing"},
    "attention-only": {"pooled": False},
    "soft-attention": {"reads": "soft"},
    "no-bonus": {"bonus_weight": 0.0},
    "paper": {
        "algo": "reinforce",
        "policy": "paper",
        "observation": "state",
        "rewards": ("correctness", "bonus"),
        "bonus_weight": 0.1,
        "discount": 1.0,
        "overview": 0,
    },
}
ENV_PRESETS: dict[str, dict[str, Any]] = {
    # The glimpse at the cue is rewarded one step later, and only the state retains the cue.
    "CueAttn-v0": {
        "steering": 64,
        "window_uncertainty": False,
        "bonus_weight": 0.1,
        "discount": 1.0,
        "policy_learning_rate": 0.005,
        "timesteps": 120_000,
    }
}


class NetworkSettings(BackboneSettings, frozen=True):
    """The supervised networks. A setting left as None is derived from the data."""

    overview: int = Field(default=96, ge=0, le=1024)
    """Units of the network on whole recordings. With 0, only the state's classifier predicts."""


class PolicySettings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """Reinforcement learning. A setting left as None comes from the algorithm's recipe."""

    algo: str = "ppo"
    """ppo, a2c, reinforce, sac, td3, ddpg, dqn; with sb3-contrib, tqc, trpo, recurrent-ppo; or
    module:Class, a subclass of an SB3 algorithm."""
    policy: str | None = None
    """evidential (the default where the algorithm has it), mlp, or paper for one Student-t."""
    looks: Literal["learnt", "random", "most-salient"] = "learnt"
    """What selects the windows: the trained policy, or a fixed rule."""
    observation: Literal["full", "state"] = "full"
    """The policy's input: the DTS state with salience and coverage, or the state alone."""
    rewards: tuple[str, ...] = Field(default=("correctness", "gain", "bonus"), min_length=1)
    """The reward terms, by their registered names."""
    bonus_weight: float = Field(default=0.5, ge=0)
    """Lambda: the weight of the epistemic bonus in the reward."""
    window_uncertainty: bool | None = None
    """Observe and reward each window's uncertainty; by default, with the evidential policy."""
    distinct_windows: bool = True
    """When predicting, move apart the windows of a glimpse that coincide."""
    discount: float | None = Field(default=None, ge=0, le=1)
    """Gamma: the discount factor of later rewards."""
    policy_learning_rate: float | None = Field(default=None, gt=0)
    """Initial learning rate of the policy; decays to a tenth. The backbone's is --learning-rate."""
    timesteps: int | None = Field(default=None, ge=1)
    """Total env steps that train the policy. An episode has --steps; the backbone has --updates."""
    envs: int | None = Field(default=None, ge=1, le=65536)
    """Number of parallel envs."""
    joint_share: float | None = Field(default=None, ge=0, le=1)
    """Fraction of the backbone's updates that use the policy's windows. 0 freezes it first."""
    steering: int = Field(default=0, ge=0, le=4096)
    """Units of the evidential policy's hidden layer from the state to the window logits."""
    hyperparameters: Annotated[dict[str, JsonValue] | None, tyro.conf.Suppress] = None
    """Arguments of the SB3 algorithm, which override its recipe's."""


class RuntimeSettings(BaseModel, frozen=True, extra="forbid"):
    """Random seed and hardware."""

    seed: int = Field(default=0, ge=0, lt=2**31)
    """Seed of the split, the tile sampling, the initial weights and the policy's exploration."""
    device: str = "cpu"
    """cpu, cuda, or auto for the faster of them."""
    threads: int = Field(default=1, ge=1, le=1024)
    """Threads per torch operation, which affect rounding. Other cores train networks meanwhile."""


class AgentSettings(
    RuntimeSettings, PolicySettings, NetworkSettings, frozen=True, allow_inf_nan=False
):
    """All settings of DTS-ERA. The field names are keys of ``model.json`` and ``options.toml``."""

    @property
    def has_policy(self) -> bool:
        """Whether a policy is trained to select the windows."""
        return self.looks == "learnt" and self.reads == "windows"

    def select_fields[Group: BaseModel](self, group: type[Group]) -> Group:
        """Return the settings that belong to the base class ``group``."""
        return group(**self.model_dump(include=set(group.model_fields)))
