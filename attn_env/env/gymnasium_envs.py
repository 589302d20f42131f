"""The single Gymnasium envs, and a discrete-action wrapper.

Each env's constructor imports its core, so that the glimpse envs never load torch.
"""

# Without it, inspect.signature would evaluate the names that only a type checker imports.
from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete

from ..errors import InputError
from ..options import convert_numpy_scalars
from .batch import (
    METADATA,
    convert_discrete_actions,
    split_info,
)
from .registration import DEFAULT_TASK

if TYPE_CHECKING:
    import torch

    from ..backbone.evidence import Uncertainty
    from ..backbone.network import Backbone
    from ..sources import Data
    from .rewards import RewardTerm
    from .task import Recordings, Task
    from .tasks.loading import GlimpseSource


class CoreEnv(gymnasium.Env[np.ndarray, Any]):
    """One slot of ``core`` as a Gymnasium env."""

    metadata = METADATA
    is_glimpse: ClassVar[bool] = False

    def __init__(self, core: Any) -> None:
        self.core = core
        self.render_mode = core.render_mode
        self.observation_space, self.action_space = core.observation_space, core.action_space
        self.reward_names = core.reward_names

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode.

        :param seed: reseeds the env's generator, unless it is None
        :param options: select the episode, as the env's class describes
        """
        selection = self.core.parse_reset_options(options)
        super().reset(seed=convert_numpy_scalars(seed))
        observations, info = self.core.reset([self.np_random], [selection])
        return observations[0], split_info(info)[0]

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Apply ``action``. An episode is never truncated."""
        observations, rewards, ended, info, final_info = self.core.step(np.asarray(action)[None])
        return (
            observations[0],
            rewards.item(),
            ended.item(),
            False,
            split_info(info | final_info)[0],
        )

    def render(self) -> Any:
        """Return the traces with the attended windows shaded, (400, 800, 3)."""
        return self.core.render(0)


class AttentionEnv(CoreEnv):
    """Select the windows of a recording that reveal its class.

    An episode covers one tile: N consecutive bins of a recording. The agent takes T glimpses of Na
    windows of W bins. A frozen backbone updates its state with each glimpse, and classifies the
    tile after the last. The backbone determines N, T, Na, W and the state's dimension H.

    ## Action space

    ``Box(-1, 1, (Na,), float32)``. The range is divided into n = N - W + 1 equal intervals, one
    per window start. A start without data moves to the last valid start before it.

    ## Observation space

    A float32 ``Box`` of size H + 2 + 2n. It never depends on the label.

    | Size | Field                                            | Min      | Max     |
    |------|--------------------------------------------------|----------|---------|
    | H    | The backbone's state                             | -1       | 1       |
    | 1    | The state's uncertainty, nu ** -0.5              | 0        | 1       |
    | 1    | Glimpses taken, divided by T                     | 0        | 1       |
    | n    | Each window's standardised salience              | -sqrt(n) | sqrt(n) |
    | n    | Each window's fraction that has been read so far | 0        | 1       |

    ## Rewards

    The sum of these terms, each of which is also a key of ``info``:

    - ``correctness``: 1 on the last step if the classifier is correct.
    - ``gain``: the windows' mean true-class probability minus that of the tile's average window,
      times their unread fraction.
    - ``bonus``: ``bonus_weight`` times the new state's uncertainty, divided by T.

    ## Starting state

    ``reset`` samples a class, one of its recordings and a tile in it, each uniformly.
    ``options={"recording": name}`` fixes the recording. Any other option is an error.

    ## Episode end

    An episode terminates after T steps, and is never truncated.

    ## Arguments

    :param task: an env id, or a ``Task`` in place of ``data``, ``backbone`` and ``split``
    :param data: labelled recordings, or their path or name; by default the task's simulated study
    :param backbone: a ``Backbone``, or the directory of one or of a run; by default the shipped one
    :param split: the participants to sample from: "train", "held-out" or "all"
    :param rewards: the terms to sum, as registered names or functions
    :param bonus_weight: lambda, the weight of the epistemic bonus
    :param observation: "full", or "state" for the backbone's state alone
    :param window_uncertainty: whether the observation ends with each window's standardised
        epistemic uncertainty (n more values), which the bonus then pays for
    :param uncertainty: replaces the backbone's source of uncertainty: a registered name, or a
        constructor that takes H. It is fitted to the training tiles.
    :param device: where to move the backbone: "cpu", "cuda", "auto" or a ``torch.device``;
        None leaves it on its device
    :param encode_ahead: whether a small batch on a CPU prefetches later episodes. The tiles are
        the same; the rounding differs.
    :param render_mode: "rgb_array" or None

    ## Version history

    - v0: the first version of MazeAttn, CueAttn and RareAttn.
    """

    def __init__(
        self,
        task: Task | str = DEFAULT_TASK,
        *,
        data: Recordings | str | Path | None = None,
        backbone: Backbone | str | Path | None = None,
        split: str = "train",
        rewards: Iterable[str | RewardTerm] = ("correctness", "gain", "bonus"),
        bonus_weight: float = 0.1,
        observation: str = "full",
        window_uncertainty: bool = False,
        uncertainty: str | Callable[[int], Uncertainty] | None = None,
        device: str | torch.device | None = None,
        encode_ahead: bool = True,
        render_mode: str | None = None,
    ) -> None:
        from .core import AttentionCore
        from .task import make_task

        core = AttentionCore(
            make_task(task, data, backbone, split, uncertainty),
            rewards=rewards,
            bonus_weight=bonus_weight,
            observation=observation,
            window_uncertainty=window_uncertainty,
            device=device,
            encode_ahead=encode_ahead,
            render_mode=render_mode,
        )
        super().__init__(core)
        self.start_count = core.start_count


class GlimpseEnv(CoreEnv):
    """Classify a whole recording from a few raw glimpses, each of which has a cost.

    A step either reads one window, or stops and answers. No backbone is involved.

    ## Action space

    A position, a width, a modality, whether to stop, and the answer; a component with one choice
    is omitted. Position p of P starts at the fraction p / (P - 1) of the recording.

    - "multi-discrete": one index per component.
    - "box": one number in [-1, 1] per component, in equal intervals; then a score per class.
    - "discrete": each combination of position, width and modality; then each answer.

    ## Observation space

    A flat float32 ``Box``, whose fields ``core.layout.split`` names: the last glimpse (values,
    mask, position, width, modality), each position's coverage, the used fraction of the budget,
    and any preview. It depends neither on the label nor, outside the preview, on an unread sample.

    ## Rewards

    Minus ``cost`` for each bin that is read, and 1 on the last step for a correct answer.

    ## Starting state

    ``reset`` samples a class and one of its recordings, each uniformly. The option ``recording``
    (a name or an index) selects one, and ``start`` omits its part before that second. Any other
    option is an error.

    ## Episode end

    An episode terminates when the agent stops. Once no glimpse is left, any action stops.

    ## Arguments

    None selects the default of the simulator or study.

    :param data: labelled recordings, their path or name, or a function from a seed to recordings
    :param test_data: the held-out recordings; by default a fifth of the participants of ``data``
    :param split: "train", "validation", "train+validation", "held-out" or "all"
    :param data_seed: the seed of a function ``data``
    :param difficulty: further keyword arguments of that function
    :param bin_seconds: the duration of a study's bins
    :param width: the number of bins in a glimpse, or several to choose from
    :param positions: P, the number of positions
    :param max_glimpses: the budget
    :param min_glimpses: the number of glimpses before which ``stop`` is ignored
    :param cost: the cost of one bin
    :param choose_modality: whether a glimpse reads one modality instead of all
    :param modality_costs: each modality's factor of ``cost``, by name; by default they sum to 1
    :param causal: whether a glimpse starts no earlier than the end of the last
    :param preview: whether the observation has each modality's motion energy at each position
    :param accumulate: whether the observation has all glimpses so far, the newest first
    :param hit_reward: the reward for first reading a known location, which may reveal the label
    :param actions: "multi-discrete", "box" or "discrete"
    :param render_mode: "rgb_array" or None

    ## Version history

    - v0: the first version of MazeSearch, CueChain, SensorChoice, EarlyDecision and Glimpse.
    """

    is_glimpse = True

    def __init__(
        self,
        data: GlimpseSource | None = None,
        *,
        test_data: Data | None = None,
        split: str = "train",
        data_seed: int = 0,
        difficulty: Mapping[str, Any] | None = None,
        bin_seconds: float | None = None,
        width: int | Sequence[int] | None = None,
        positions: int | None = None,
        max_glimpses: int | None = None,
        min_glimpses: int | None = None,
        cost: float | None = None,
        choose_modality: bool = False,
        modality_costs: Mapping[str, float] | None = None,
        causal: bool = False,
        preview: bool = False,
        accumulate: bool = False,
        hit_reward: float = 0.0,
        actions: str = "multi-discrete",
        render_mode: str | None = None,
    ) -> None:
        from .glimpse.core import GlimpseCore
        from .glimpse.rules import resolve_rules
        from .tasks.loading import load_glimpse_data

        if data is None:
            raise InputError("This env needs data: a study, its path, or a function of a seed.")
        packed = load_glimpse_data(data, test_data, split, data_seed, difficulty, bin_seconds)
        rules = resolve_rules(
            list(packed.channels),
            packed.defaults,
            width=width,
            positions=positions,
            max_glimpses=max_glimpses,
            min_glimpses=min_glimpses,
            cost=cost,
            choose_modality=choose_modality,
            modality_costs=modality_costs,
            causal=causal,
            preview=preview,
            accumulate=accumulate,
            hit_reward=hit_reward,
        )
        super().__init__(GlimpseCore(packed, rules, actions, render_mode))

    def get_state(self) -> dict[str, np.ndarray]:
        """Return a snapshot of the episode, whose size does not depend on the recording."""
        return self.core.get_state()

    def set_state(self, state: Mapping[str, np.ndarray]) -> np.ndarray:
        """Restore a result of :meth:`get_state`, and return its observation."""
        self.core.set_state(state)
        return self.core.observations[0]


class DiscreteActions(gymnasium.ActionWrapper):
    """Changes the action space to ``Discrete(n)``: one start, for all windows of a glimpse.

    For example, ``DQN("MlpPolicy", DiscreteActions(gym.make("attn_env:MazeAttn-v0")))``.

    :param env: an attention env, which may be wrapped
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.start_count = env.get_wrapper_attr("start_count")
        self.action_space = Discrete(self.start_count)

    def action(self, action: Any) -> np.ndarray:
        return convert_discrete_actions(action, self.start_count, self.env.action_space)
