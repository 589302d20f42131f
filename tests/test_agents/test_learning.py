"""End-to-end training through the command. All runs but the default one are shortened."""

import json

import pytest

from attn_env import simulate_maze, write_long_table
from attn_env.commands.cli import main
from attn_env.simulators.motifs import Motif, plant_motifs


@pytest.fixture
def run_training(tmp_path, skip_figures):
    def run_training(*arguments):
        assert main(["train-agent", "--out", str(tmp_path / "run"), *map(str, arguments)]) == 0
        return json.loads((tmp_path / "run" / "metrics.json").read_text())

    return run_training


def test_default_command_classifies_and_locates_patterns(run_training, capsys):
    metrics = run_training("--env", "MazeAttn-v0")
    assert metrics["balanced_accuracy"] >= 0.9
    assert metrics["hit_rate"]["agent"] >= 0.85
    assert metrics["hit_rate"]["random"] < 0.3
    assert metrics["sufficiency"]["agent"] >= metrics["sufficiency"]["random"] + 0.15
    assert metrics["sufficiency"]["budget"] <= 0.2
    output = capsys.readouterr().out
    assert "Better than chance" in output
    assert "from the agent's first windows alone" in output


def test_null_data_is_reported_as_chance(run_training, tmp_path, capsys):
    write_long_table(simulate_maze(effect_size=0, recordings=2), tmp_path / "null.csv")
    metrics = run_training("--data", tmp_path / "null.csv", "--updates", 80, "--overview", 16)
    assert metrics["interval"][0] < metrics["chance"] < metrics["interval"][1]
    assert metrics["hit_rate"] is None
    assert "Not distinguishable from chance" in capsys.readouterr().out


def test_motif_planted_in_real_gaze_is_located(run_training, maze, tmp_path):
    planted = plant_motifs(maze, {"with": Motif("zigzag", "gaze"), "without": None})
    write_long_table(planted, tmp_path / "planted.csv")
    metrics = run_training("--data", tmp_path / "planted.csv", "--overview", 0)
    assert metrics["hit_rate"]["agent"] >= 0.85


@pytest.mark.usefixtures("maze")
def test_authors_split_is_learnt_and_flagged(run_training, capsys):
    metrics = run_training(
        "--data", "maze", "--split", "authors", "--updates", 300, "--overview", 0
    )
    assert metrics["accuracy"] >= 0.8
    assert "participants are on both sides" in capsys.readouterr().out
