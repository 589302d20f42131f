"""The training commands, end to end."""

import json
import runpy
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest
from evaluation_helpers import (
    add_rounded_copies,
    convert_to_milliseconds,
    get_values,
    make_gaze_study,
    replace_stream,
    zero_lost_samples,
)
from helpers import ROOT, assert_same_study, build_exported_study, crop_study, run_python
from matplotlib.image import imread
from polars.testing import assert_frame_equal

from attn_env import (
    InputError,
    Study,
    load_study,
    read_long_table,
    simulate_narration,
    write_long_table,
)
from attn_env.backbone.training import BackboneTrainer
from attn_env.commands.cli import main
from attn_env.evaluation.checks import check_study
from attn_env.evaluation.run_directory import claim_run_directory, read_model_verdict
from attn_env.evaluation.schema import read_run
from attn_env.evaluation.training import finish_training_run
from attn_env.evaluation.verdict import SHORTCUT_WARNING, describe_audit
from attn_env.sources import export_reader_config

QUICK = ["--width", "4", "--updates", "4"]
QUICK_MIXTURE = ["--patterns", "2", "--restarts", "1", "--sweeps", "2", "--penalty", "0.01"]
QUICK_BY_COMMAND = {
    "train-agent": QUICK,
    "train-mixture": [*QUICK_MIXTURE, "--cost", "1", "--supervised-sweeps", "0"],
}
SCRIPT = ROOT / "scripts" / "train_agent.py"

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def table():
    assert main(["simulate", "--out", "sim.csv", "--participants", "6", "--recordings", "2"]) == 0
    return "sim.csv"


def test_run_stores_its_files_and_predicts_identically_in_new_process(table, tmp_path, capsys):
    assert main(["train-agent", "--data", table, *QUICK]) == 0
    printed = capsys.readouterr().out
    for expected in ("accuracy (simulated)", "chance is 50.0%", "random windows", "tiles of 6 s"):
        assert expected in printed
    (run,) = (tmp_path / "runs").iterdir()
    assert imread(run / "attention.png").std() > 0.05
    assert sorted(p.name for p in (run / "model").iterdir()) == [
        "model.json",
        "verdict.json",
        "weights.safetensors",
    ]
    assert "simulated-0" not in (run / "model" / "model.json").read_text()

    predictions, windows = pl.read_csv(run / "predictions.csv"), pl.read_csv(run / "windows.csv")
    assert ",".join(predictions.columns) == (
        "recording,participant,label,predicted,score.A,score.B,status"
    )
    assert ",".join(windows.columns) == (
        "recording,participant,tile,step,window,start,end,score,contribution,supports"
    )
    assert windows.select("tile", "step", "window").min().row(0) == (1, 1, 1)
    np.testing.assert_allclose(windows["end"] - windows["start"], 1)
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["accuracy"] == (predictions["label"] == predictions["predicted"]).mean()
    is_a = predictions["label"] == "A"
    sensitivity = (predictions.filter(is_a)["predicted"] == "A").mean()
    specificity = (predictions.filter(~is_a)["predicted"] == "B").mean()
    assert f"class A: sensitivity {sensitivity:.1%}, specificity {specificity:.1%}" in printed
    row_counts = {p.stem: len(pl.read_csv(p)) for p in run.glob("*.csv")}
    row_counts["attributions"] = len(pl.read_parquet(run / "attributions.parquet"))
    assert metrics["table_rows"] == row_counts
    assert not (run / "unfinished.json").exists()

    again = run_python(ROOT / "scripts" / "predict.py", run, table, "--out", "again")
    assert "trained on 8 of these recordings" in again.stdout, again.stderr
    assert metrics["verdict"] in again.stdout
    for name in ("predictions.csv", "windows.csv"):
        stored, new = pl.read_csv(run / name), pl.read_csv(tmp_path / "again" / name)
        tested = new.join(stored, "recording", how="semi", maintain_order="left")
        assert_frame_equal(tested, stored, rel_tol=0, abs_tol=1e-6)


def test_labels_are_escaped_as_text(small_study, tmp_path, capsys):
    labels = {"A": "=1+1", "B": r"$\bad{$ [/red] 漢"}
    study = crop_study(small_study, 0, 8)
    write_long_table(Study(replace(r, label=labels[r.label]) for r in study), "odd.csv")
    assert main(["train-agent", "--data", "odd.csv", "--out", "run", *QUICK]) == 0
    assert labels["B"] in capsys.readouterr().out
    assert set(pl.read_csv("run/predictions.csv")["label"]) == {"'=1+1", labels["B"]}


@pytest.mark.usefixtures("skip_figures")
def test_shared_participants_are_noted_beside_every_score(table, capsys):
    assert main(["train-agent", "--data", table, "--split", "recordings", *QUICK]) == 0
    assert capsys.readouterr().out.count("(participants on both sides)") == 3


def test_split_none_gives_model_without_score(table):
    assert main(["train-agent", "--data", table, "--split", "none", "--out", "run", *QUICK]) == 0
    assert not [
        key for key in json.loads(Path("run/metrics.json").read_text()) if "accuracy" in key
    ]
    assert read_run("run").subsets["all"].accuracy is None
    assert main(["predict", "run", table]) == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train-agent", "--data", "absent.csv"], "absent.csv is not a file"),
        (["train-agent", "--fold", "9"], "maze-sim: There is no fold 9"),
        (["train-agent", "--out", "taken"], "never overwritten"),
        (["train-mixture", "--resume", "taken"], "has no saved model to resume from"),
        (["train-mixture", "--resume", "absent"], "no such directory"),
        (["predict", "taken", "maze-sim"], "not a run or a model"),
        (["simulate", "--out", "taken/notes.txt", "--participants", "2"], "never overwritten"),
    ],
)
def test_error_is_one_line_and_changes_no_file(arguments, cause, tmp_path, capsys):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "notes.txt").write_text("mine")
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert [p.read_text() for p in tmp_path.rglob("*") if p.is_file()] == ["mine"]


def test_ctrl_c_during_training_leaves_no_run(table, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(BackboneTrainer, "update", lambda *_: signal.raise_signal(signal.SIGINT))
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), "--data", table, "--out", "run"])
    # A shell's background jobs ignore SIGINT.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(SystemExit, match="130"):
            runpy.run_path(str(SCRIPT), run_name="__main__")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert capsys.readouterr().err.endswith("attn-env: interrupted.\n")
    assert not (tmp_path / "run").exists()


def test_help_lists_the_commands_without_importing_torch():
    process = run_python(
        "-X", "importtime", "-c", "from attn_env.commands.cli import main; main(['--help'])"
    )
    assert all(
        name in process.stdout for name in ("train-agent", "train-mixture", "predict", "simulate")
    )
    assert "torch" not in process.stderr


def assign_sessions(study, get_label):
    """Put each of a participant's recordings in another session, shared with one participant."""
    return Study(
        replace(r, label=get_label(index, r), meta={"session": f"{index % 2}-{index // 4}"})
        for index, r in enumerate(study)
    )


@pytest.mark.parametrize(
    ("get_label", "expected"),
    [
        (lambda index, r: "AB"[index % 2], "new session groups"),
        (lambda index, r: "AB"[index // 8], "can be earned by recognising them"),
    ],
    ids=["labels vary within a person", "labels belong to people"],
)
@pytest.mark.usefixtures("skip_figures")
def test_hold_out_by_meta_key_reports_shared_participants(small_study, get_label, expected, capsys):
    write_long_table(assign_sessions(crop_study(small_study, 0, 8), get_label), "s.csv")
    options = ["--data", "s.csv", "--hold-out-by", "meta.session", *QUICK]
    assert main(["train-agent", *options]) == 0
    printed = capsys.readouterr().out
    assert "(participants on both sides)" in printed
    assert expected in printed


@pytest.mark.usefixtures("skip_figures")
def test_unnamed_participants_get_interval_only_with_hold_out_by_recording(small_study, capsys):
    study = crop_study(small_study, 0, 8)
    write_long_table(Study(replace(r, participant=None) for r in study), "s.csv")
    assert main(["train-agent", "--data", "s.csv", *QUICK]) == 0
    assert "(no interval)" in capsys.readouterr().out
    assert main(["train-agent", "--data", "s.csv", "--hold-out-by", "recording", *QUICK]) == 0
    assert "over 4 recordings" in capsys.readouterr().out


def test_simulate_narration_writes_ground_truth_table():
    assert main(["simulate", "--study", "narration", "--recordings", "9", "--out", "n.csv"]) == 0
    assert_same_study(read_long_table("n.csv"), simulate_narration(9).study)
    assert pl.read_csv("n.truth.csv").equals(simulate_narration(9).truth)


@pytest.mark.usefixtures("skip_figures")
def test_duration_confound_reaches_training_and_predict(small_study, capsys):
    short = crop_study(small_study, 0, 10)
    study = Study(a if a.label == "A" else b for a, b in zip(short, small_study, strict=True))
    write_long_table(study, "s.csv")
    assert main(["train-agent", "--data", "s.csv", "--out", "run", *QUICK]) == 0
    assert main(["predict", "run", "s.csv"]) == 0
    assert capsys.readouterr().out.count("Length alone predicts the label: 100%") == 2


def train_mixture(study, *flags):
    write_long_table(study, "s.csv")
    quick = QUICK_BY_COMMAND["train-mixture"]
    return main(["train-mixture", "--data", "s.csv", "--out", "run", *quick, *flags])


@pytest.mark.usefixtures("skip_figures")
@pytest.mark.parametrize("split", ["participants", "none"])
def test_every_data_finding_is_printed_and_stored(split, capsys):
    assert train_mixture(zero_lost_samples(make_gaze_study(60)), "--split", split) == 0
    printed, stored = capsys.readouterr().out, read_run("run").subsets["all"]
    assert stored.findings == check_study(load_study("s.csv"))
    assert {finding.kind for finding in stored.findings} >= {"confound", "missing-code"}
    for finding in stored.findings:
        assert printed.count(finding.message) == stored.verdict.count(finding.message) == 1
    assert "none found" not in describe_audit(stored).values()
    assert ("Better than chance" in stored.verdict) == (SHORTCUT_WARNING in stored.verdict)


@pytest.mark.usefixtures("skip_figures")
def test_millisecond_clock_refuses_training_until_confirmed(capsys):
    study = convert_to_milliseconds(make_gaze_study())
    assert train_mixture(study) == 1
    assert "--confirm-time-unit" in capsys.readouterr().err
    assert not Path("run").exists()
    Path("s.csv").unlink()
    assert train_mixture(study, "--confirm-time-unit") == 0
    assert "in milliseconds" in read_run("run").subsets["all"].verdict


@pytest.mark.usefixtures("skip_figures")
def test_rounded_copies_across_split_void_claim_and_model_verdict_has_no_names():
    Path("split.csv").write_text("fold,recording\n1,copy-r0\n1,r0\n1,copy-r1\n")
    assert train_mixture(add_rounded_copies(make_gaze_study()), "--split", "split.csv") == 0
    stored = read_run("run").subsets["all"]
    assert stored.verdict.startswith("Test recordings that are copies of training recordings: 1.")
    assert (stored.accuracy.recordings, stored.accuracy.groups) == (3, 2)
    shutil.copytree("run/model", "copy")
    for path in ("run", "run/model", "copy"):
        assert read_model_verdict(path) == stored.get_verdict(share=True)
    assert "copy-r0" in stored.verdict
    assert "copy-r0" not in read_model_verdict("copy")


@pytest.mark.usefixtures("skip_figures")
def test_unscorable_test_recording_is_counted_and_masked(capsys):
    study = list(make_gaze_study())
    study[0] = replace_stream(study[0], values=1000 * get_values(study[0]))
    Path("split.csv").write_text("fold,recording\n1,r0\n1,r1\n")
    assert train_mixture(study, "--split", "split.csv") == 0
    assert "could not score 1 test recording (1 out_of_range)" in capsys.readouterr().out
    row = pl.read_csv("run/predictions.csv").select("status", "predicted", "score.a").row(0)
    assert row == ("out_of_range", None, None)
    stored = read_run("run").subsets["all"]
    assert stored.unscored == {"sm2-mrs": {"out_of_range": 1}}
    assert stored.accuracy.recordings == 2


@pytest.mark.parametrize(
    ("command", "step"),
    [
        ("train-agent", "score_model"),
        ("train-mixture", "score_model"),
        ("train-mixture", "write_metrics"),
    ],
)
@pytest.mark.usefixtures("skip_figures")
def test_run_interrupted_after_saving_model_is_finished(command, step, monkeypatch, capsys):
    write_long_table(make_gaze_study(), "s.csv")
    arguments = [command, "--data", "s.csv", *QUICK_BY_COMMAND[command], "--out"]
    assert main([*arguments, "expected"]) == 0
    with monkeypatch.context() as patch:
        patch.setattr(f"attn_env.evaluation.training.{step}", Mock(side_effect=KeyboardInterrupt))
        assert main([*arguments, "run"]) == 130
    assert "To finish: attn-env report run" in capsys.readouterr().err
    monkeypatch.setattr("attn_env.evaluation.fitting.fit_model", Mock(side_effect=AssertionError))
    if step == "score_model":
        assert main([command, "--resume", "run"]) == 0
    else:
        finish_training_run("run")
    assert read_run("run") == read_run("expected")
    assert {p.name for p in Path("run").iterdir()} == {p.name for p in Path("expected").iterdir()}
    for path in Path("expected").glob("*.csv"):
        assert_frame_equal(pl.read_csv(Path("run", path.name)), pl.read_csv(path), abs_tol=1e-6)
    assert main([command, "--resume", "run"]) == 1
    assert "has finished training" in capsys.readouterr().err


@pytest.mark.usefixtures("skip_figures")
def test_training_stores_reader_config(write_files, capsys):
    write_files(build_exported_study())
    main(["check", "my-study"])
    Path("my-study/study.toml").write_text(capsys.readouterr().out)
    quick = QUICK_BY_COMMAND["train-mixture"]
    assert main(["train-mixture", "--data", "my-study", "--out", "run", *quick]) == 0
    assert Path("run/study.toml").read_text() == export_reader_config("my-study")


@pytest.mark.parametrize(
    "arguments",
    [
        ["train-agent", "--out"],
        ["train-mixture", "--out"],
        ["train-mixture", "--resume"],
        ["evaluate", "--out"],
    ],
    ids=" ".join,
)
def test_claimed_directory_refuses_second_command(arguments, capsys):
    with claim_run_directory(Path("run"), "first"):
        assert main([*arguments, "run"]) == 1
        assert [path.name for path in Path("run").iterdir()] == [".lock"]
    assert capsys.readouterr().err == "attn-env: run is in use by another attn-env command.\n"
    assert not Path("run").exists()


def test_claim_is_released_when_its_process_is_killed():
    script = (
        "import pathlib, sys\n"
        "from attn_env.evaluation.run_directory import claim_run_directory\n"
        "with claim_run_directory(pathlib.Path('run'), 'first'):\n"
        "    print('claimed', flush=True)\n"
        "    sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as process:
        assert process.stdout.readline() == "claimed\n"
        with pytest.raises(InputError, match="in use"), claim_run_directory(Path("run"), "second"):
            pass
        process.kill()
    assert Path("run/.lock").exists()
    with claim_run_directory(Path("run"), "third") as directory:
        assert directory == Path("run")
