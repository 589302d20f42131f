"""The algorithms, and the default hyperparameters with which each trains each of its policies.

Classes are named by strings, so that listing them imports neither torch nor sb3-contrib.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from attn_env.options import merge_settings
from attn_env.registry import Registry


@dataclass(frozen=True)
class Recipe:
    """How one algorithm trains one policy.

    :param policy: a class, its ``module:name``, or an SB3 alias such as ``MlpPolicy``
    :param episodes: the number of training episodes; None for one batch per joint backbone update
    :param learning_rate: the initial learning rate, which decays linearly to a tenth
    :param discount: the discount factor
    :param envs: the number of parallel envs. A rollout is one episode in each.
    :param joint_share: the fraction of the backbone's updates that use the policy's windows
    :param minibatches: the number of minibatches per rollout, which sets ``batch_size``
    :param hyperparameters: further arguments of the algorithm's class
    """

    policy: type | str = "MlpPolicy"
    episodes: int | None = 40_000
    learning_rate: float = 3e-3
    discount: float = 0.3
    envs: int = 128
    joint_share: float = 0.0
    minibatches: int | None = None
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Algorithm:
    """An SB3 algorithm and the policies that it can train.

    :param cls: the algorithm's class, or its ``module:name``
    :param recipes: a recipe for each policy name; the first is the default
    :param discrete: whether it needs discrete actions
    """

    cls: type | str
    recipes: Mapping[str, Recipe]
    discrete: bool = False


def extend_recipe(recipe: Recipe, **hyperparameters: Any) -> Recipe:
    """Return ``recipe`` with ``hyperparameters`` merged into its own."""
    merged = merge_settings(recipe.hyperparameters, hyperparameters)
    return replace(recipe, hyperparameters=merged)


def _build_on_policy(cls: str, evidential: Recipe, mlp: Recipe) -> Algorithm:
    paper = replace(evidential, policy=".policies.on_policy:PaperPolicy", learning_rate=3e-3)
    return Algorithm(cls, {"evidential": evidential, "mlp": mlp, "paper": paper})


def _build_soft_actor_critic(cls: str, evidential_policy: str, **hyperparameters: Any) -> Algorithm:
    mlp = extend_recipe(_REPLAY, ent_coef=0.01, **hyperparameters)
    evidential = replace(mlp, policy=evidential_policy, episodes=6_000, learning_rate=0.01)
    return Algorithm(cls, {"evidential": evidential, "mlp": mlp})


_EVIDENTIAL = Recipe(
    ".policies.on_policy:EvidentialPolicy",
    episodes=None,
    learning_rate=0.02,
    discount=0.5,
    joint_share=0.2,
    hyperparameters={"policy_kwargs": {"optimizer_kwargs": {"eps": 1e-5, "fused": True}}},
)
_GAUSSIAN = extend_recipe(Recipe(), policy_kwargs={"log_std_init": -1, "activation_fn": "ReLU"})
_ONE_UPDATE = extend_recipe(
    replace(_GAUSSIAN, envs=64, episodes=50_000, discount=0.0), policy_kwargs={"net_arch": [64]}
)
_A2C = {"normalize_advantage": True, "use_rms_prop": False}
_REPLAY = extend_recipe(
    Recipe(episodes=12_000, envs=64),
    buffer_size=100_000,
    learning_starts=5_000,
    batch_size=256,
    gradient_steps=16,
    policy_kwargs={"net_arch": [64, 64], "optimizer_kwargs": {"fused": True}},
)
# With hidden layers or without weight decay, the actor saturates before the critic has learnt.
_DETERMINISTIC = extend_recipe(
    replace(_REPLAY, episodes=14_000, discount=0.0),
    action_noise=0.6,
    gradient_steps=20,
    policy_kwargs={
        "net_arch": {"pi": [], "qf": [64, 64]},
        "optimizer_class": "AdamW",
        "optimizer_kwargs": {"weight_decay": 0.3},
    },
)
_LSTM = {"lstm_hidden_size": 64, "net_arch": [64], "enable_critic_lstm": False}

ALGORITHMS = Registry[Algorithm](
    "algorithm",
    "attn_env.algorithms",
    {
        "ppo": _build_on_policy(
            "stable_baselines3:PPO",
            extend_recipe(replace(_EVIDENTIAL, minibatches=2), n_epochs=2),
            extend_recipe(replace(_GAUSSIAN, minibatches=2), n_epochs=4),
        ),
        "a2c": _build_on_policy(
            "stable_baselines3:A2C",
            extend_recipe(_EVIDENTIAL, **_A2C),
            extend_recipe(_ONE_UPDATE, **_A2C),
        ),
        "reinforce": _build_on_policy(".training.reinforce:REINFORCE", _EVIDENTIAL, _ONE_UPDATE),
        "sac": _build_soft_actor_critic(
            "stable_baselines3:SAC", ".policies.off_policy:EvidentialSACPolicy"
        ),
        "td3": Algorithm(
            "stable_baselines3:TD3",
            {"mlp": extend_recipe(replace(_DETERMINISTIC, discount=0.3), gradient_steps=32)},
        ),
        "ddpg": Algorithm("stable_baselines3:DDPG", {"mlp": _DETERMINISTIC}),
        "dqn": Algorithm(
            "stable_baselines3:DQN",
            {
                "mlp": extend_recipe(
                    _REPLAY,
                    target_update_interval=1_000,
                    exploration_fraction=0.5,
                    exploration_final_eps=0.3,
                    policy_kwargs={"net_arch": [64]},
                )
            },
            discrete=True,
        ),
        "tqc": _build_soft_actor_critic(
            "sb3_contrib:TQC",
            ".policies.tqc:EvidentialTQCPolicy",
            top_quantiles_to_drop_per_net=0,
            policy_kwargs={"n_quantiles": 5},
        ),
        "trpo": Algorithm(
            "sb3_contrib:TRPO",
            {
                "mlp": extend_recipe(
                    replace(_GAUSSIAN, envs=512, minibatches=1),
                    n_critic_updates=5,
                    cg_max_steps=10,
                    target_kl=0.03,
                )
            },
        ),
        "recurrent-ppo": Algorithm(
            "sb3_contrib:RecurrentPPO",
            {
                "mlp": extend_recipe(
                    replace(_GAUSSIAN, policy="MlpLstmPolicy", episodes=24_000, minibatches=2),
                    n_epochs=2,
                    policy_kwargs=_LSTM,
                )
            },
        ),
    },
)
