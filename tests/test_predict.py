"""``attn-env predict``, and the error handling that all commands share."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from helpers import ROOT, build_export, build_exported_study, map_streams

from attn_env import simulate_maze, write_long_table, write_report
from attn_env.commands.cli import main

pytestmark = pytest.mark.usefixtures("skip_figures")
STUDY_CONFIG = """
[[source]]
files = "raw/{participant}_maze.csv"
time = "Time [ms]"
[source.modalities.eyes]
channels = { x = "Gaze X", y = "Gaze Y" }
screen = [1920, 1080]
y_axis = "down"
[[sheet]]
file = "people.csv"
key = { participant = "ID" }
facts = { label = "Group" }
"""


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def new_study(small_model):
    small_model.save("model")
    return simulate_maze(participants=4, recordings=1, seed=8)


def scale_values(study, factor):
    return map_streams(study, lambda stream: replace(stream, values=stream.values * factor))


def test_labels_are_optional_and_a_missing_channel_is_named(new_study, capsys):
    write_long_table(new_study, "all.csv")
    rows = pl.read_csv("all.csv", infer_schema=False)
    rows.drop("label", "participant").write_csv("new.csv")
    assert main(["predict", "model", "new.csv", "--out", "a"]) == 0
    assert pl.read_csv("a/predictions.csv")["predicted"].is_in(["A", "B"]).sum() == 4
    assert "saved without a held-out test" in capsys.readouterr().out
    rows.drop("gaze.left_y").write_csv("less.csv")
    assert main(["predict", "model", "less.csv", "--out", "b"]) == 1
    assert "less.csv: The model was trained on 'gaze.left_y'" in capsys.readouterr().err


def test_unscorable_recording_has_a_status_and_no_label(new_study, capsys):
    write_long_table(type(new_study)([*scale_values(new_study[:1], 0), *new_study[1:]]), "new.csv")
    assert main(["predict", "model", "new.csv", "--out", "out"]) == 0
    predictions = pl.read_csv("out/predictions.csv")
    assert predictions["status"].to_list() == ["constant", "ok", "ok", "ok"]
    assert predictions.select("predicted", "score.A", "score.B").row(0) == (None, None, None)
    assert predictions[1:].null_count().sum_horizontal().item() == 0
    assert "1 recording cannot be scored (constant)" in capsys.readouterr().out


def test_exit_status_is_nonzero_if_no_recording_can_be_scored(new_study, capsys):
    write_long_table(scale_values(new_study, 1920), "pixels.csv")
    assert main(["predict", "model", "pixels.csv", "--out", "out"]) == 1
    assert "4 recordings cannot be scored (out_of_range)" in capsys.readouterr().err
    assert pl.read_csv("out/predictions.csv")["predicted"].null_count() == 4
    assert "0 of 4 recordings classified" in write_report("out").read_text("utf-8")


def test_new_files_are_read_with_the_config_of_the_run(write_files, capsys):
    new_files = {"new/P00_maze.csv": build_export(0), "new/P01_maze.csv": build_export(1)}
    write_files(build_exported_study() | new_files | {"my-study/study.toml": STUDY_CONFIG})
    options = ["--data", "my-study", "--out", "run", "--width", "4", "--updates", "4"]
    assert main(["train-agent", *options, "--looks", "random"]) == 0
    assert main(["predict", "run", "my-study", "--out", "expected"]) == 0
    capsys.readouterr()
    assert main(["predict", "run/model", "new", "--out", "actual"]) == 0
    assert "The model's held-out test: " in capsys.readouterr().out
    expected, actual = (pl.read_csv(f"{name}/predictions.csv") for name in ("expected", "actual"))
    assert actual["score.1"].to_list() == pytest.approx(expected["score.1"][:2].to_list())
    assert 'id="viewer"' in write_report("actual").read_text("utf-8")

    Path("new/study.toml").write_text(
        STUDY_CONFIG.partition("[[sheet]]")[0].replace("raw/", "").replace('y_axis = "down"', "")
    )
    assert main(["predict", "run", "new", "--out", "flipped"]) == 1
    assert "set y_axis" in capsys.readouterr().err


def test_command_finishes_when_stdout_is_closed():
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, ROOT / "scripts" / "simulate.py", "--participants", "2"]
    result = subprocess.run([*command, "--out", "s.csv"], stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (result.returncode, result.stderr) == (0, b"")


def test_non_utf8_argument_is_a_one_line_error(capsys):
    assert main(["predict", "run", os.fsdecode(b"caf\xe9.csv")]) == 1
    assert capsys.readouterr().err == (
        "attn-env: The path caf\\xe9.csv is not valid UTF-8. Rename it.\n"
    )
