"""A run of ``train-agent`` on a glimpse env: train, save, and score beside the controls."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from attn_env.benchmarking.controls import score_controls
from attn_env.benchmarking.results import Benchmark
from attn_env.benchmarking.rollouts import score_policy
from attn_env.env.registration import make_core
from attn_env.evaluation.run_directory import MODEL_DIRECTORY, write_metrics
from attn_env.figures import save_figure
from attn_env.formatting import format_count, format_table
from attn_env.progress import track_progress
from attn_env.report.figures.scores import learning_figure
from attn_env.storage.bundle import GLIMPSE_AGENT_NAME
from attn_env.storage.files import write_csv

from ..settings import AgentSettings
from .agent import GlimpseAgent
from .settings import GLIMPSE_SETTINGS
from .training import train_glimpse_agent

AUDIT_NOTE = (
    "This is one split, without the data checks. attn-env evaluate tests whether the groups differ."
)


def run_glimpse_training(
    directory: Path,
    env_id: str,
    settings: AgentSettings,
    env_arguments: Mapping[str, Any],
    *,
    pretrained: GlimpseAgent | None,
    use_tensorboard: bool,
) -> None:
    """Train an agent, write the run into ``directory``, and print its held-out scores.

    :param env_id: a glimpse env
    :param settings: the agent's settings
    :param env_arguments: further arguments of the env, as JSON values
    :param pretrained: an agent whose classifier to use frozen; None trains one
    :param use_tensorboard: whether to write TensorBoard logs
    """
    held_out = make_core(env_id, split="held-out", **env_arguments).data
    note = " (simulated)" if held_out.simulated else ""
    print(f"Env: {env_id}{note}; {format_count(len(held_out), 'recording')} held out", flush=True)

    start_time = time.perf_counter()
    with track_progress("Training") as on_progress:
        agent, curves = train_glimpse_agent(
            env_id,
            settings,
            env_arguments,
            lambda agent: score_policy(agent, env_id, settings.seed, env_arguments).measures,
            pretrained=pretrained,
            tensorboard=directory / "tensorboard" if use_tensorboard else None,
            on_progress=on_progress,
        )
    seconds = time.perf_counter() - start_time
    agent.save(directory / MODEL_DIRECTORY)
    write_csv(curves, directory / "learning.csv")
    figure = learning_figure(curves.filter(pl.col("curve") != "held-out fraction_read"))
    save_figure(figure, directory / "learning.png")
    policy_name = agent.training["policy"]
    print(f"Trained {settings.algo} with the {policy_name} policy in {seconds:.0f} s.", end=" ")
    print("Training the controls' classifiers.", flush=True)

    scores = {"policy": score_policy(agent, env_id, settings.seed, env_arguments)}
    scores |= score_controls(env_id, settings.seed, env_arguments).scores
    result = Benchmark.from_scores(
        {(env_id, name, settings.seed): score for name, score in scores.items()},
        {env_id: held_out.simulated},
    )
    gap_closed = result.gap_closed(env_id)
    write_csv(result.table.rename({"task": "env", "player": "policy"}), directory / "scores.csv")
    metrics = {
        "model": GLIMPSE_AGENT_NAME,
        "env": env_id,
        "env_arguments": env_arguments,
        "simulated": held_out.simulated,
        "algo": settings.algo,
        **agent.training,
        "settings": agent.settings.model_dump(include=GLIMPSE_SETTINGS),
        "fit_seconds": round(seconds, 1),
        **scores["policy"].to_row(),
        "gap_closed": gap_closed,
    }
    write_metrics(directory, metrics)

    rows = [[f"Held out{note}", "cost", "return", "fraction read", "balanced accuracy"]]
    for name, score in scores.items():
        cells = (f"{score.measures[key]:.3f}" for key in ("cost", "return", "fraction_read"))
        rows.append([name, *cells, str(score.accuracy)])
    print(format_table(rows))
    if gap_closed is not None:
        bound = "the oracle" if "oracle" in scores else "full-view"
        print(f"The policy closes {gap_closed:.0%} of the best control's gap in return to {bound}.")
    if not held_out.simulated:
        print(AUDIT_NOTE)
    print(f"Saved in {directory}; see scores.csv, learning.png")
