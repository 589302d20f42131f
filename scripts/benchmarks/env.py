"""Steps a second with random actions, resets included, beside MazeAttn-v0 and ap-gym."""

from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from attn_env import AttentionVecEnv, study_from_arrays
from attn_env.env.registration import DEFAULT_TASK, GLIMPSE_TASKS, STUDY_TASK

from .timing import HEADER, Cost, Table, Workload, format_row, time_workloads

PEER_ID = "ap_gym:CircleSquare-v0"
BATCH_SIZE = 256
# MazeAttn-v0 encodes 34 episodes of 5 steps at a time, after a warm-up. A call spans one batch.
STEP_COUNTS = {1: 170, BATCH_SIZE: 20}
WARM_UP_RESETS = 9


def sample_actions(space: gymnasium.Space, count: int) -> list[Any]:
    space.seed(0)
    return [space.sample() for _ in range(count)]


def build_single(env_id: str, **arguments: Any) -> Workload:
    env = gymnasium.make(env_id, **arguments)
    actions = sample_actions(env.action_space, STEP_COUNTS[1])
    for _ in range(WARM_UP_RESETS):
        env.reset()

    def step_all() -> None:
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()

    return step_all


def build_batched(env_id: str, **arguments: Any) -> Workload:
    # Our envs spend no step on a reset. ap-gym's vector env has only next-step resets.
    if env_id != PEER_ID:
        arguments["autoreset_mode"] = AutoresetMode.SAME_STEP
    envs = gymnasium.make_vec(env_id, BATCH_SIZE, **arguments)
    return build_stepper(envs, envs.action_space)


def build_sb3(env_id: str, **arguments: Any) -> Workload:
    envs = AttentionVecEnv(BATCH_SIZE, env_id, **arguments)
    return build_stepper(envs, batch_space(envs.action_space, BATCH_SIZE))


def build_stepper(envs: Any, space: gymnasium.Space) -> Workload:
    actions = sample_actions(space, STEP_COUNTS[BATCH_SIZE])
    envs.reset()

    def step_all() -> None:
        for action in actions:
            envs.step(action)

    return step_all


def build_long_recordings(length: int) -> Workload:
    values = np.random.default_rng(0).normal(size=(4, 3, length))
    study = study_from_arrays(values, [0, 1, 0, 1])
    return build_batched(STUDY_TASK, data=study, split="all", width=10, positions=30)


def build_table(device: str) -> Table:
    yield HEADER
    for label, build, slot_count in (
        ("single", build_single, 1),
        (f"`make_vec` of {BATCH_SIZE}", build_batched, BATCH_SIZE),
        (f"`AttentionVecEnv` of {BATCH_SIZE}", build_sb3, BATCH_SIZE),
    ):
        factories = {DEFAULT_TASK: partial(build, DEFAULT_TASK, device=device)}
        if device == "cpu":
            factories |= {env_id: partial(build, env_id) for env_id in GLIMPSE_TASKS}
        costs = dict(zip(factories, time_workloads(*factories.values(), rounds=3), strict=True))
        if device == "cpu" and build is not build_sb3:
            # Interleaved with ours, its batch slows MazeAttn-v0 and so inflates the ratios.
            (costs[PEER_ID],) = time_workloads(partial(build, PEER_ID), rounds=3)
        yield from iter_rows(label, costs, slot_count * STEP_COUNTS[slot_count])
    if device == "cpu":
        builders = [partial(build_long_recordings, length) for length in (300_000, 300)]
        long, short = time_workloads(*builders, rounds=3)
        work = f"`make_vec` of {BATCH_SIZE}, recordings of 300,000 bins"
        yield format_row(work, long, "300 bins", short, BATCH_SIZE * STEP_COUNTS[BATCH_SIZE])


def iter_rows(label: str, costs: dict[str, Cost], step_count: int) -> Table:
    """Compare MazeAttn-v0 with ap-gym, and each glimpse env with MazeAttn-v0."""
    peer_cost, baseline = costs.pop(PEER_ID, None), costs.pop(DEFAULT_TASK)
    peer = "ap-gym's CircleSquare" if peer_cost else ""
    yield format_row(f"`{DEFAULT_TASK}`, {label}", baseline, peer, peer_cost, step_count)
    for env_id, cost in costs.items():
        yield format_row(f"`{env_id}`, {label}", cost, f"`{DEFAULT_TASK}`", baseline, step_count)
