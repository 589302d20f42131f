"""The default hyperparameters on the glimpse envs, and the factory that applies them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from attn_env.errors import InputError
from attn_env.formatting import format_names
from attn_env.options import merge_settings

from ..algorithms import ALGORITHMS, Algorithm, Recipe, extend_recipe
from ..settings import AgentSettings
from ..training.factory import AgentFactory, find_base_algorithm, import_class
from .settings import GLIMPSE_PRESET, GLIMPSE_SETTINGS

_FUSED = {"optimizer_kwargs": {"eps": 1e-5, "fused": True}}
_MLP = extend_recipe(
    Recipe(learning_rate=3e-3, discount=1.0, envs=256),
    n_steps=16,
    ent_coef=0.01,
    policy_kwargs={"activation_fn": "ReLU"} | _FUSED,
)
_PPO = extend_recipe(replace(_MLP, minibatches=4), n_epochs=3, gae_lambda=0.8)
_ONE_UPDATE = replace(_MLP, learning_rate=0.01)
_A2C = extend_recipe(
    _ONE_UPDATE, n_steps=4, gae_lambda=0.8, normalize_advantage=True, use_rms_prop=False
)
_REPLAY = extend_recipe(
    Recipe(learning_rate=2e-3, discount=0.99, envs=256),
    buffer_size=100_000,
    learning_starts=10_000,
    batch_size=256,
    train_freq=2,
    gradient_steps=4,
    tau=0.02,
    policy_kwargs={"net_arch": [64, 64], "optimizer_kwargs": {"fused": True}},
)
_SOFT = extend_recipe(_REPLAY, ent_coef=0.01)
_DETERMINISTIC = extend_recipe(replace(_REPLAY, learning_rate=1e-3), action_noise=0.4)


def _add_evidential(mlp: Recipe) -> dict[str, Recipe]:
    return {
        "evidential": replace(mlp, policy=".glimpse.policy:GlimpseEvidentialPolicy"),
        "mlp": mlp,
    }


# A recipe for each policy of each built-in algorithm; the first is the default.
RECIPES: dict[str, Mapping[str, Recipe]] = {
    "ppo": _add_evidential(_PPO),
    "a2c": _add_evidential(_A2C),
    "reinforce": _add_evidential(replace(_ONE_UPDATE, envs=128, discount=0.8)),
    "sac": {"mlp": _SOFT},
    "td3": {"mlp": _DETERMINISTIC},
    "ddpg": {"mlp": _DETERMINISTIC},
    "dqn": {
        "mlp": extend_recipe(
            _REPLAY,
            tau=1.0,
            target_update_interval=4096,
            exploration_fraction=0.5,
            exploration_final_eps=0.1,
        )
    },
    "tqc": {
        "mlp": extend_recipe(
            _SOFT, top_quantiles_to_drop_per_net=0, policy_kwargs={"n_quantiles": 5}
        )
    },
    "trpo": {
        "mlp": extend_recipe(
            replace(_MLP, minibatches=2, hyperparameters={}),
            n_steps=16,
            gae_lambda=0.8,
            n_critic_updates=3,
            cg_max_steps=10,
            target_kl=0.02,
            policy_kwargs={"activation_fn": "ReLU"} | _FUSED,
        )
    },
    "recurrent-ppo": {
        "mlp": extend_recipe(
            replace(_PPO, policy="MlpLstmPolicy"),
            n_epochs=2,
            policy_kwargs={"lstm_hidden_size": 64, "net_arch": [64], "enable_critic_lstm": False},
        )
    },
}


class GlimpseFactory(AgentFactory):
    """Builds the algorithm and policy that ``settings`` name, for a ``DTSStateWrapper``."""

    @classmethod
    def for_training(cls, settings: AgentSettings, is_frozen: bool = False) -> Self:
        """Return a factory, with validated settings, for any algorithm.

        A registered algorithm gets the glimpse recipes of the built-in one that it extends, and
        keeps the arguments of its own class. It is stored under the built-in name.
        """
        if ":" in settings.algo or settings.algo in RECIPES:
            factory = super().for_training(settings)
        else:
            algorithm = ALGORITHMS[settings.algo]
            algorithm_class = import_class(algorithm.cls)
            arguments = dict(next(iter(algorithm.recipes.values())).hyperparameters)
            arguments.pop("policy_kwargs", None)  # They belong to a policy of the tile envs.
            changes: dict[str, Any] = {"algo": find_base_algorithm(algorithm_class)}
            changes["hyperparameters"] = merge_settings(arguments, settings.hyperparameters or {})
            factory = cls(settings.model_copy(update=changes))
            factory.algorithm_class = algorithm_class
        defaults = AgentSettings(**GLIMPSE_PRESET).model_dump(exclude=GLIMPSE_SETTINGS)
        if unused := [name for name, value in defaults.items() if getattr(settings, name) != value]:
            raise InputError(
                f"A glimpse env has no use for {format_names(unused)}. Its glimpses are set by the "
                "env's arguments, such as --env-set width=5 max_glimpses=4."
            )
        factory.validate_training()
        return factory

    def get_algorithm(self, name: str) -> Algorithm:
        return replace(ALGORITHMS[name], recipes=RECIPES[name])

    @property
    def action_kind(self) -> str:
        """The kind of action space that the algorithm and its policy work best with."""
        if self.algorithm.discrete:
            return "discrete"
        return "multi-discrete" if self.is_on_policy and self.policy_name == "mlp" else "box"
