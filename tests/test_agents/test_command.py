"""train-agent's options, frozen backbones, checkpoints and curves."""

import json
import tomllib
from pathlib import Path
from unittest.mock import Mock

import polars as pl
import pytest
from helpers import ROOT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from agents import DTSERAClassifier
from agents.command import TrainAgent, parse_hyperparameters
from agents.training.checkpoints import CheckpointStore
from attn_env import write_long_table
from attn_env.commands.cli import main

QUICK = "--data s.csv --width 4 --overview 0 --updates 10 --envs 8 --timesteps 160"
REPLAY = "--set learning_starts=40 gradient_steps=2 batch_size=16"


@pytest.fixture(autouse=True)
def _write_small_table(small_study, skip_figures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_long_table(small_study, "s.csv")


def run_command(options):
    return main(["train-agent", *options.split()])


def read_metrics(run):
    return json.loads(Path(run, "metrics.json").read_text())


@pytest.fixture
def interrupt_after(monkeypatch):
    """Return a function that raises KeyboardInterrupt after ``count`` checkpoints."""

    def set_interrupt(count):
        saves, save = iter(range(1, 1000)), CheckpointStore.save_if_due

        def save_and_interrupt(self, state):
            save(self, state)
            if next(saves) == count:
                raise KeyboardInterrupt

        monkeypatch.setattr(CheckpointStore, "save_if_due", save_and_interrupt)

    return set_interrupt


@pytest.mark.parametrize(
    ("options", "checkpoints"),
    [
        ("--algo ppo --overview 4", 3),
        ("--algo ppo --joint-share 0.4", 9),
        ("--model paper", 10),
        ("--algo recurrent-ppo", 13),
        (f"--algo sac {REPLAY} ent_coef=auto buffer_size=80", 14),
        (f"--algo td3 {REPLAY} gradient_steps=3", 13),
        (f"--algo dqn {REPLAY} train_freq=3 target_update_interval=32 --timesteps 320", 12),
    ],
)
def test_resumed_run_has_the_same_weights_as_an_uninterrupted_one(
    options, checkpoints, interrupt_after, capsys
):
    assert run_command(f"{QUICK} {options} --out complete") == 0
    interrupt_after(checkpoints)
    assert run_command(f"{QUICK} {options} --checkpoint-seconds 0 --out interrupted") == 130
    assert "--resume interrupted" in capsys.readouterr().err
    files = sorted(str(path) for path in Path("interrupted").rglob("*.*"))
    assert files == [
        f"interrupted/checkpoint-{checkpoints}/model.json",
        f"interrupted/checkpoint-{checkpoints}/weights.safetensors",
        "interrupted/options.toml",
    ]
    interrupt_after(10)  # Only a run that restarted from the beginning would reach 10.
    assert run_command("--resume interrupted") == 0
    for name in ("model/weights.safetensors", "learning.csv"):
        assert Path("complete", name).read_bytes() == Path("interrupted", name).read_bytes()
    assert not list(Path("interrupted").glob("checkpoint*"))


def test_resume_rejects_changed_settings_changed_data_and_corruption(
    interrupt_after, small_study, capsys
):
    def get_error(options):
        assert run_command(options) == 1
        return capsys.readouterr().err

    interrupt_after(2)
    assert run_command(f"{QUICK} --checkpoint-seconds 0 --out run") == 130
    assert "differs in 'bonus_weight'" in get_error("--resume run --bonus-weight 0.2")
    write_long_table(small_study.relabel(small_study.labels[::-1]), "relabelled.csv")
    assert "differs in 'data'" in get_error("--resume run --data relabelled.csv")
    assert "never overwritten" in get_error(f"{QUICK} --out run")
    assert "omit --out and --config" in get_error("--resume run --out other")
    assert "has no options.toml" in get_error("--resume .")
    weights = Path("run", "checkpoint-2", "weights.safetensors")
    weights.write_bytes((intact := weights.read_bytes())[:-9])
    assert "fails its checksum" in get_error("--resume run")
    weights.write_bytes(intact)
    assert run_command("--resume run") == 0
    assert "has finished" in get_error("--resume run")


@pytest.mark.parametrize("command", ["train-agent --resume run", "report run"])
def test_run_interrupted_after_saving_its_model_is_finished_without_training(command, monkeypatch):
    assert run_command(f"{QUICK} --out complete") == 0
    save = DTSERAClassifier.save

    def save_and_interrupt(model, directory):
        save(model, directory)
        raise KeyboardInterrupt

    monkeypatch.setattr(DTSERAClassifier, "save", save_and_interrupt)
    assert run_command(f"{QUICK} --out run") == 130
    monkeypatch.setattr(DTSERAClassifier, "fit", Mock(side_effect=AssertionError))
    assert main(command.split()) == 0
    assert Path("run/windows.csv").read_text() == Path("complete/windows.csv").read_text()
    ignored = {"fit_seconds": None}
    assert read_metrics("run") | ignored == read_metrics("complete") | ignored


def test_claimed_directory_rejects_a_second_command_and_a_resume(capsys):
    with TrainAgent(out=Path("run"), data="s.csv").open_run():
        options = Path("run", "options.toml").read_text()
        for flags in (f"{QUICK} --out run", "--resume run"):
            assert run_command(flags) == 1
            assert "in use by another" in capsys.readouterr().err
        assert Path("run", "options.toml").read_text() == options


def test_flags_override_config_and_config_overrides_preset():
    Path("c.toml").write_text(
        'model = "paper"\nalgo = "a2c"\nfold = 2\nbonus-weight = 0.5\nseed = 7\n'
        "[hyperparameters]\nent_coef = 0.01\npolicy_kwargs.net_arch = [5]\n"
    )
    flags = "--bonus-weight 0.1 --set vf_coef=0.2 policy_kwargs.activation_fn=ELU"
    assert run_command(f"{QUICK} --config c.toml {flags} --out run") == 0
    run = read_metrics("run")
    assert [run[key] for key in ("model", "algo", "policy", "fold")] == [
        "paper",
        "a2c",
        "paper",
        "2",
    ]
    assert [run["settings"][key] for key in ("bonus_weight", "seed", "discount")] == [0.1, 7, 1]
    layers = {"net_arch": [5], "activation_fn": "ELU"}
    expected = {"ent_coef": 0.01, "vf_coef": 0.2, "policy_kwargs": layers}
    assert run["settings"]["hyperparameters"] == expected

    assert "discount" not in tomllib.loads(Path("run", "options.toml").read_text())
    assert run_command("--config run/options.toml --out again") == 0
    assert Path("again/windows.csv").read_text() == Path("run/windows.csv").read_text()


def test_set_values_are_json_or_text_and_never_code():
    assignments = [
        "a=1e-3",
        "b.c=[1, 2]",
        "b.d=auto_0.1",
        "e=None",
        "f=False",
        "g=__import__('os')",
    ]
    expected = {"a": 0.001, "b": {"c": [1, 2], "d": "auto_0.1"}, "e": None, "f": False}
    assert parse_hyperparameters(assignments) == expected | {"g": "__import__('os')"}


@pytest.mark.parametrize(
    ("options", "config", "message"),
    [
        (
            "--algo ddpg --policy evidential",
            "",
            "works with 'ppo', 'a2c', 'reinforce', 'sac', 'tqc'",
        ),
        ("--env MazeAtn-v0", "", "no env 'MazeAtn-v0'; did you mean 'MazeAttn-v0'"),
        ("--model best", "", "no model 'best'; there are 'dts-era', "),
        ("--model dts-only --tensorboard", "", "omit 'tensorboard'"),
        ("--set n_epochs", "", "NAME=VALUE"),
        ("--config c.toml", "seed = ", "c.toml is not TOML"),
        ("--config c.toml", "n_epochs = 3", "c.toml: n_epochs=3: Extra inputs"),
        ("--config c.toml", "width = 0", "c.toml: width=0"),
        ("--config c.toml", "data = [1]", "c.toml: data=[1]"),
        ("--config absent.toml", "", "absent.toml"),
    ],
)
def test_invalid_option_is_rejected_before_data_is_read(options, config, message, capsys):
    Path("c.toml").write_text(config)
    assert run_command(f"--data absent.csv {options}") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()


def test_pretrained_backbone_is_never_tested_on_its_training_participants(capsys):
    def read_test_participants(run):
        return set(pl.read_csv(f"{run}/predictions.csv")["participant"])

    assert run_command(f"{QUICK} --out first") == 0
    assert run_command(f"{QUICK} --seed 1 --out other-split") == 0
    assert run_command(f"{QUICK} --seed 1 --backbone first --algo a2c --out second") == 0
    assert (
        read_test_participants("second")
        == read_test_participants("first")
        != read_test_participants("other-split")
    )
    for split in ("--fold 2", "--split recordings"):
        assert run_command(f"{QUICK} --backbone first {split}") == 1
        assert "cannot test it" in capsys.readouterr().err


@pytest.mark.parametrize("options", ["--algo ppo", f"--algo sac {REPLAY}", "--model paper"])
def test_tensorboard_logs_every_curve(options):
    assert run_command(f"{QUICK} {options} --tensorboard --out run") == 0
    events = EventAccumulator("run/tensorboard").Reload()
    curves = [f"reward/{term}" for term in read_metrics("run")["settings"]["rewards"]]
    curves += [f"uncertainty/{kind}" for kind in ("epistemic", "aleatoric", "state")]
    for name in (*curves, "attention/hit_rate", "attention/edge_share"):
        assert [point.step for point in events.Scalars(name)] == [40, 80, 120, 160]
    assert [point.step for point in events.Scalars("episode/return")] == [40, 80, 120, 160]
    assert [point.step for point in events.Scalars("held-out/return")] == [0, 40, 80, 120, 160]
    assert all(point.value > 0 for point in events.Scalars("reward/bonus"))


def test_documented_config_file_is_accepted():
    page = (ROOT / "docs/guides/algorithms.md").read_text()
    Path("c.toml").write_text(page.split("```toml")[1].split("```")[0])
    assert run_command(f"{QUICK} --config c.toml --out run") == 0
    assert read_metrics("run")["policy_kwargs"]["net_arch"] == [64, 64]
    assert read_metrics("run")["settings"]["bonus_weight"] == 0.2


def test_options_file_keeps_its_key_names():
    flags = "--policy-learning-rate 0.01 --looks learnt --overview 4 --seed 1 --fold 2"
    assert run_command(f"{QUICK} {flags} --set n_epochs=1 --checkpoint-seconds 9 --out run") == 0
    assert tomllib.loads(Path("run", "options.toml").read_text()) == {
        "data": "s.csv",
        "fold": "2",
        "checkpoint_seconds": 9.0,
        "width": 4,
        "updates": 10,
        "overview": 4,
        "policy_learning_rate": 0.01,
        "timesteps": 160,
        "envs": 8,
        "seed": 1,
        "hyperparameters": {"n_epochs": 1},
    }


def test_help_groups_the_options(capsys):
    with pytest.raises(SystemExit):
        run_command("--help")
    text = capsys.readouterr().out
    expected_order = ["network options", "--overview", "agent options", "--algo", "runtime options"]
    positions = [text.rindex(label) for label in expected_order]
    assert positions == sorted(positions)
