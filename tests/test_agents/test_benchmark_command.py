import sys

import gymnasium as gym
import numpy as np
import polars as pl
import pytest

from attn_env import study_from_arrays, write_long_table
from attn_env.commands.cli import main

MODULE = """
from stable_baselines3 import A2C

import attn_env

attn_env.register_task("Short-v0", "cue-chain", difficulty={"recordings": 100, "windows": 3})


class MyA2C(A2C):
    pass


class Broken(A2C):
    def train(self):
        raise RuntimeError("no update")
"""
ENV = "my_benchmark:Short-v0"
CONTROLS = ["no-glimpse", "random", "evenly-spaced", "best-fixed", "full-view"]


@pytest.fixture(autouse=True)
def _enter_project(tmp_path, monkeypatch):
    (tmp_path / "my_benchmark.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("attn_env.backbone.glimpse_training.UPDATE_COUNT", 4)
    yield
    sys.modules.pop("my_benchmark", None)
    gym.registry.pop("Short-v0", None)


def run_benchmark(arguments):
    return main(["benchmark", "--jobs", "1", *arguments.split()])


def test_run_with_own_task_and_algorithm_is_extended_without_repeating_jobs(tmp_path, capsys):
    names = f"--envs {ENV} --algos my_benchmark:MyA2C ppo/mlp"
    assert run_benchmark(f"{names} --seeds 0 --timesteps 4096 --out run") == 0
    assert f"{ENV} (simulated)" in capsys.readouterr().out
    first = pl.read_csv("run/scores.csv")
    assert first.columns[:6] == ["env", "policy", "seed", "accuracy", "cost", "return"]
    assert first["policy"].to_list() == ["my_benchmark:MyA2C", "ppo/mlp", *CONTROLS, "oracle"]
    last_points = pl.read_csv("run/curves.csv").filter(step=4096)
    assert last_points["policy", "return"].equals(first["policy", "return"].head(2))
    assert len(list(tmp_path.glob("run/*.png"))) == 3

    assert run_benchmark("--resume run") == 1
    assert "never imports" in capsys.readouterr().err
    assert run_benchmark(f"--resume run {names} my_benchmark:Broken --seeds 0 1") == 1
    output = capsys.readouterr()
    assert "5 jobs to do of 8" in output.out
    assert "2 jobs failed" in output.err
    assert "no update" in output.err
    scores = pl.read_csv("run/scores.csv")
    assert scores.filter(seed=0).equals(first)
    assert len(scores) == 2 * len(first)


def test_study_is_not_called_simulated_and_changed_data_is_scored_again(tmp_path, capsys):
    def write_study(seed):
        values = np.random.default_rng(seed).normal(size=(40, 1, 10))
        study = study_from_arrays(values, np.arange(40) % 2, np.arange(40).astype(str))
        (tmp_path / "study.csv").unlink(missing_ok=True)
        write_long_table(study, "study.csv")

    write_study(0)
    sweep = "--env-sweep max_glimpses=1,2"
    assert run_benchmark(f"--data study.csv --algos --seeds 0 {sweep} --out run") == 0
    assert "simulated" not in capsys.readouterr().out
    scores = pl.read_csv("run/scores.csv")
    assert scores["policy"].to_list() == 2 * CONTROLS
    assert scores["setting"].unique().sort().to_list() == ["max_glimpses=1", "max_glimpses=2"]
    write_study(1)
    assert run_benchmark("--resume run") == 0
    assert "2 jobs to do of 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--envs CueChain", "did you mean 'CueChain-v0'"),
        ("--envs CartPole-v1", "must be registered by attn_env.register_task"),
        (f"--envs {ENV} --algos ppo pop", "There is no algorithm 'pop'"),
        (f"--envs {ENV} --algos dqn/evidential", "dqn cannot train the policy 'evidential'"),
        (f"--envs {ENV} --env-set costs=1", "has no argument 'costs'"),
        (f"--envs {ENV} {ENV}", "without duplicates"),
        ("--seeds 1 1", "without duplicates"),
        ("--timesteps 0", "--timesteps must be positive"),
    ],
)
def test_invalid_options_fail_before_any_job(tmp_path, capsys, arguments, message):
    assert run_benchmark(f"{arguments} --out run") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
