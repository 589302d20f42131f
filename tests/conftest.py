import gzip
import os
from unittest.mock import Mock

import pytest
import torch
from helpers import activate_sources, require_real_data

from agents import DTSERAClassifier
from attn_env import load_study, simulate_maze

torch.set_num_threads(1)
# Starting worker processes takes longer than a brief fit, so a test must request them.
os.environ["LOKY_MAX_CPU_COUNT"] = "1"


@pytest.fixture(scope="session")
def small_study():
    return simulate_maze(participants=8, recordings=2, seed=7)


@pytest.fixture(scope="session")
def small_model(small_study):
    """A briefly trained model, for properties that hold for any weights."""
    return activate_sources(DTSERAClassifier(width=8, overview=8, updates=20).fit(small_study))


@pytest.fixture(scope="session")
def maze():
    require_real_data("maze")
    return load_study("maze")


@pytest.fixture
def skip_figures(monkeypatch):
    """Make commands skip their figures and report, which take longer than a brief fit."""
    monkeypatch.setattr("attn_env.report.writing.report_new_run", lambda run, _: run)
    monkeypatch.setattr("attn_env.models.attention.AttentionFindings.save_pictures", Mock())


@pytest.fixture
def write_files(tmp_path):
    """Write text files, by path, and return their root directory."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            data = text.encode()
            (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return tmp_path

    return write


@pytest.fixture
def load_config(write_files):
    """Write a study.toml and its files, and load the study."""

    def load(config, files, labelled=False):
        return load_study(write_files({"study.toml": config, **files}), labelled)

    return load
