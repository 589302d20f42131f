import json
import os
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from helpers import ROOT
from matplotlib.image import imread
from polars.testing import assert_frame_equal
from scipy.special import softmax
from sklearn.metrics import balanced_accuracy_score

from attn_env import Study, Tokens, load_study, make_folds, simulate_narration, write_long_table
from attn_env.commands.cli import main
from mixture import SM2MRSClassifier
from mixture.settings import MixtureSettings

FAST_OPTIONS = ["--restarts", "1", "--supervised-sweeps", "2", "--prior", "markov"]


def test_run_writes_outputs_and_predict_reproduces_them(tmp_path, capsys):
    def prefix_words(recording):
        speech = recording.tokens["speech"]
        words = [rf"={word}$\bad{{$" for word in speech.words]
        return replace(recording, tokens={"speech": Tokens(speech.time, words)})

    table, run = tmp_path / "study.csv", tmp_path / "run"
    options = ["--view-patterns", "gaze.speed", "2", "gaze.direction", "2", "gaze.turning", "2"]
    options += ["--classifier", "l1", *FAST_OPTIONS]
    write_long_table(Study(map(prefix_words, simulate_narration(180, seed=7).study)), table)
    assert main(["train-mixture", "--data", str(table), "--out", str(run), *options]) == 0
    output = capsys.readouterr().out
    for words in ("accuracy (simulated)", "slices of 2 s", "converged", "in every inner fold"):
        assert words in output
    for name in ("patterns", "other-patterns", "states", "timeline", "convergence", "examples"):
        assert imread(run / f"{name}.png").std() > 0.02
    metrics, patterns = (
        json.loads((run / "metrics.json").read_text()),
        pl.read_csv(run / "patterns.csv"),
    )
    assert metrics["scores"] == "margins"
    assert metrics["selected"] == patterns.filter("selected")["pattern"].to_list()
    assert patterns["description"][-1].startswith("'=")
    attributions = pl.read_parquet(run / "attributions.parquet").group_by("recording")
    predictions = pl.read_csv(run / "predictions.csv").filter(status="ok")
    sums = predictions.join(attributions.agg(pl.col("^logit.*$").sum()), "recording")
    probabilities = softmax(sums.select("^logit.*$").to_numpy(), axis=1)
    assert len(sums) == len(predictions)
    np.testing.assert_allclose(probabilities, sums.select("^probability.*$"), atol=1e-5)
    assert "simulated-0" not in (run / "model" / "model.json").read_text()

    assert main(["predict", str(run), str(table), "--out", str(tmp_path / "again")]) == 0
    assert metrics["shareable_verdict"] in capsys.readouterr().out
    for name in ("predictions.csv", "slices.csv", "contributions.csv"):
        stored, new = pl.read_csv(run / name), pl.read_csv(tmp_path / "again" / name)
        tested = new.join(stored, "recording", how="semi", maintain_order="left")
        assert_frame_equal(tested, stored, rel_tol=0, abs_tol=1e-8)


def test_empty_selection_is_reported_by_train_and_predict(small_study, tmp_path, capsys):
    table, run = str(tmp_path / "study.csv"), str(tmp_path / "run")
    write_long_table(small_study, table)
    options = ["--penalty", "1e6", "--patterns", "2", *FAST_OPTIONS]
    assert main(["train-mixture", "--data", table, "--out", run, *options]) == 0
    assert main(["predict", run, table, "--out", str(tmp_path / "again")]) == 0
    output = capsys.readouterr().out
    assert output.count("No pattern was selected") == 2
    assert "gaze.map (from touch)" in output


def test_accuracy_on_authors_split_reaches_paper(maze):
    fold = make_folds(maze, "authors")[0]
    model = SM2MRSClassifier(new_participants=False, restarts=1).fit(maze[fold.train])
    assert model.score(maze[fold.test], maze[fold.test].labels) >= 0.742


def test_sarcasm_accuracy_exceeds_chance_on_unseen_texts():
    if not os.environ.get("ATTN_ENV_DATA"):
        pytest.skip("the sarcasm data is not in $ATTN_ENV_DATA/sarcasm")
    study = load_study(ROOT / "examples" / "sarcasm.toml")
    fold = make_folds(study)[0]
    model = SM2MRSClassifier(prior="none", movement=False, restarts=1, supervised_sweeps=2)
    model.fit(study[fold.train[::6]])
    test = study[fold.test[::3]]
    assert balanced_accuracy_score(test.labels, model.predict(test)) > 0.7


def test_help_lists_every_setting_in_four_groups(capsys):
    with pytest.raises(SystemExit):
        main(["train-mixture", "--help"])
    output = capsys.readouterr().out
    for group in ("view", "mixture", "classification", "optimization"):
        assert f"{group} options" in output
    for name in MixtureSettings.model_fields:
        assert f"--{name.replace('_', '-')}" in output
