import re
import shlex
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import tyro
from helpers import ROOT, build_export, build_exported_study

from agents.training import trainer
from attn_env import read_long_table, simulate_maze
from attn_env.commands import cli
from attn_env.sources import SOURCES

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
# This page's example trains for over a million steps.
SLOW_PAGE = "MazeSearch-v0.md"


def train_briefly(study, settings, frozen, outputs):
    brief = {"timesteps": 1} | ({} if frozen else {"updates": 4})
    return trainer.train(study, settings.model_copy(update=brief), frozen, outputs)


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), flags=re.S)


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if find_code_blocks(p, "python") and p.name != SLOW_PAGE],
    ids=lambda p: p.name,
)
def test_the_python_examples_run_and_write_their_files(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("agents.estimator.train", train_briefly)
    exec("\n".join(find_code_blocks(page, "python")), {})
    assert list(tmp_path.iterdir())


def iter_commands(page):
    """Yield the arguments and the redirect target of each attn-env command on the page."""
    text = "\n".join(find_code_blocks(page, "sh")).replace(
        "python scripts/train_agent.py", "attn-env train-agent"
    )
    for line in re.findall(r"^attn-env ([^#\n]*)", text, flags=re.M):
        arguments, _, output = line.partition(">")
        yield shlex.split(arguments), output.strip()


@pytest.mark.usefixtures("skip_figures")
@pytest.mark.parametrize("page", ["README.md", "docs/tutorials/quick-start.md"])
def test_the_first_commands_run_in_order(page, write_files, monkeypatch, capsys):
    """On small studies, with brief fits in this process."""
    files = build_exported_study() | {"new/raw/P09_maze.csv": build_export(9)}
    monkeypatch.chdir(write_files(files))
    monkeypatch.setattr("agents.estimator.train", train_briefly)
    monkeypatch.setitem(SOURCES, "maze-sim", lambda: simulate_maze(participants=4, recordings=1))
    for arguments, output in iter_commands(ROOT / page):
        assert cli.main(arguments) == 0, arguments
        printed = capsys.readouterr().out
        if output:
            Path(output).write_text(printed)
    assert len(list(Path("runs").glob("*/predictions.csv"))) == 3


@pytest.mark.parametrize("page", [p for p in PAGES if any(iter_commands(p))], ids=lambda p: p.name)
def test_every_command_has_the_options_shown(page):
    for (name, *arguments), _ in iter_commands(page):
        (entry,) = entry_points(group="attn_env.commands", name=name)
        assert tyro.cli(entry.load(), args=arguments) is not None


def test_the_example_table_reads(tmp_path):
    (tmp_path / "t.csv").write_text(find_code_blocks(ROOT / "docs/reference/data.md", "csv")[0])
    assert read_long_table(tmp_path / "t.csv").labels.tolist() == ["control", "case"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\(([\w/.-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        text = target.read_text("utf-8", errors="replace")  # It may be a picture.
        headings = re.findall(r"^#+ (.*)", text.lower(), flags=re.M)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings)]
