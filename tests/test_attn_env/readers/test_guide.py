"""The examples in own-study.md and study-toml.md run as documented."""

import re
import tomllib

import polars as pl
import pytest
from helpers import ROOT, build_export, build_exported_study

from attn_env import load_study
from attn_env.commands.cli import main
from attn_env.readers.config import schema

GUIDE = (ROOT / "docs/tutorials/own-study.md").read_text()
REFERENCE = (ROOT / "docs/reference/study-toml.md").read_text()


def find_toml_blocks(page):
    return re.findall(r"```toml\n(.*?)```", page, flags=re.S)


@pytest.mark.usefixtures("skip_figures")
def test_the_guide_leads_from_exports_to_predictions(write_files, capsys, monkeypatch):
    (config,) = find_toml_blocks(GUIDE)
    files = build_exported_study()
    files["new/raw/A_same.csv"] = build_export(8)
    files["new/raw/B_reordered.csv"] = build_export(8, order=(3, 2, 0, 1))
    files["new/raw/C_faster.csv"] = build_export(8, rate=100)
    files["new/study.toml"] = config.partition("[[sheet]]")[0]
    monkeypatch.chdir(write_files(files))

    assert main(["check", "my-study"]) == 0
    drafted = load_study(write_files({"my-study/study.toml": capsys.readouterr().out}) / "my-study")
    study = load_study(write_files({"my-study/study.toml": config}) / "my-study")
    assert drafted.labels.tolist() == study.labels.tolist() == list("010101")
    assert drafted.groups.tolist() == study.groups.tolist()
    assert study[0].streams["gaze"].values[0].tolist() == [0.5, 1 - 840 / 1080]

    assert main(["train-agent", "--data", "my-study", "--out", "runs/mine", "--updates", "3"]) == 0
    assert main(["predict", "runs/mine", "new", "--out", "runs/new"]) == 0
    same, reordered, faster = pl.read_csv("runs/new/predictions.csv")["score.1"]
    assert reordered == pytest.approx(same, abs=1e-6)
    assert faster == pytest.approx(same, abs=0.02)


@pytest.mark.parametrize("text", find_toml_blocks(REFERENCE), ids=lambda text: text[:30])
def test_the_references_examples_are_valid(text):
    assert schema.validate_config(tomllib.loads(text), "example").source[0].modalities


def test_the_reference_names_every_setting_and_preset():
    names = {name for model in schema.Settings.__subclasses__() for name in model.model_fields}
    names = names - {"one_of"} | set(schema.load_presets())
    assert [
        name for name in names if not re.search(rf"[`\[{{.] ?{name}\b|, {name} =", REFERENCE)
    ] == []
