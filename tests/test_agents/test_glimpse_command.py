"""train-agent on glimpse envs, and on envs and algorithms of a user's module."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import polars as pl
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from agents import GlimpseAgent
from attn_env import Study, load_model, write_long_table
from attn_env.backbone.network import export_weights
from attn_env.commands.cli import main

QUICK = "--envs 32 --timesteps 512"
CUE_CHAIN = "--env CueChain-v0 --env-set difficulty.recordings=200"
MODULE = """
from stable_baselines3 import PPO

import attn_env
from attn_env.env.registration import TASKS

class MyPPO(PPO): ...

def simulate(seed):
    return attn_env.simulate_maze(participants=12, recordings=1, seed=seed + 1)

attn_env.register_task("MyGlimpses-v0", data=simulate, max_glimpses=2, positions=3)
attn_env.register_task("MyTiles-v0", data=simulate, backbone=TASKS["MazeAttn-v0"].backbone)
"""


@pytest.fixture(autouse=True)
def _use_brief_classifiers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("attn_env.backbone.glimpse_training.UPDATE_COUNT", 2)
    monkeypatch.setattr("attn_env.backbone.glimpse_training.COLLECTED_EPISODE_COUNT", 64)


@pytest.fixture
def user_module(monkeypatch):
    Path("my_parts.py").write_text(MODULE)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def unload_module():
        sys.modules.pop("my_parts", None)
        for env_id in ("MyGlimpses-v0", "MyTiles-v0"):
            gym.registry.pop(env_id, None)

    yield unload_module
    unload_module()


def run_command(options):
    return main(["train-agent", *options.split()])


def test_run_has_scores_curves_and_an_agent_that_can_be_reused(capsys):
    assert run_command(f"{QUICK} {CUE_CHAIN} --tensorboard --out run") == 0
    printed, scores = capsys.readouterr().out, pl.read_csv("run/scores.csv")
    assert {"policy", "random", "best-fixed", "full-view", "oracle"} <= set(scores["policy"])
    assert "Held out (simulated)" in printed
    final_return = scores.filter(policy="policy")["return"].item()
    assert f"{final_return:.3f}" in printed
    curves, events = pl.read_csv("run/learning.csv"), EventAccumulator("run/tensorboard").Reload()
    assert curves.filter(curve="held-out return")["value"][-1] == pytest.approx(final_return)
    for curve, tag in (("episode return", "episode/return"), ("held-out cost", "held-out/cost")):
        logged = [(point.step, point.value) for point in events.Scalars(tag)]
        np.testing.assert_allclose(logged, curves.filter(curve=curve)["step", "value"], atol=1e-6)

    for command, message in (
        ("predict run maze-sim", "acts in that env"),
        ("report run", "no rep"),
    ):
        assert main(command.split()) == 1
        assert message in capsys.readouterr().err
    assert run_command("--config run/options.toml --backbone run --algo a2c --out second") == 0
    first, second = (GlimpseAgent.load(run).encoder.classifier for run in ("run", "second"))
    np.testing.assert_equal(export_weights(first), export_weights(second))
    assert run_command(f"{QUICK} {CUE_CHAIN} data_seed=1 --backbone run") == 1
    assert "may have seen the held-out" in capsys.readouterr().err


def test_study_file_is_trained_on_and_not_called_simulated(small_study, capsys):
    write_long_table(Study(replace(r, meta={}, patterns=()) for r in small_study), "s.csv")
    assert (
        run_command(f"{QUICK} --env Glimpse-v0 --data s.csv --env-set positions=3 --out run") == 0
    )
    printed = capsys.readouterr().out
    assert "simulated" not in printed
    assert "oracle" not in printed
    assert json.loads(Path("run/metrics.json").read_text())["env_arguments"]["data"] == "s.csv"


@pytest.mark.usefixtures("skip_figures")
@pytest.mark.parametrize(
    ("env_id", "load"), [("MyGlimpses-v0", GlimpseAgent.load), ("MyTiles-v0", load_model)]
)
def test_user_module_is_imported_by_flags_and_never_by_files(env_id, load, user_module, capsys):
    assert run_command(f"{QUICK} --env my_parts:{env_id} --algo my_parts:MyPPO --out run") == 0
    assert json.loads(Path("run/metrics.json").read_text())["algorithm_class"] == "MyPPO"
    assert "held-out accuracy" in pl.read_csv("run/learning.csv")["curve"]
    user_module()
    load("run")
    assert run_command("--config run/options.toml") == 1
    assert "imports a module" in capsys.readouterr().err
    assert "my_parts" not in sys.modules


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--env CueChain-v0 --fold 2", "no use for 'fold'"),
        ("--env CueChain-v0 --window 3", "no use for 'window'"),
        ("--env CueChain-v0 --env-set split=all", "cannot set split"),
        ("--env CueChain-v0 --env-set costs=1", "did you mean 'cost'"),
        ("--env Glimpse-v0", "data"),
        ("--env-set cost=1", "is for the glimpse envs"),
    ],
)
def test_invalid_option_is_rejected_and_leaves_no_run(options, message, capsys):
    assert run_command(f"{options} --out run") == 1
    assert message in capsys.readouterr().err
    assert not Path("run").exists()
