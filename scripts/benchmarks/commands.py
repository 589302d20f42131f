"""The short commands, from the start of the process to its end."""

import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

from .timing import HEADER, Cost, Table, format_row

ROOT = Path(__file__).parents[2]
ROUNDS = 3
QUICK_FIT = "--data one-each.csv --split none"
PREPARATION = (
    "simulate --out one.csv --participants 1 --recordings 1",
    "simulate --out one-each.csv --participants 8 --recordings 1",
    f"train-agent {QUICK_FIT} --updates 5 --out agent",
    f"train-mixture {QUICK_FIT} --out mixture",
)
TIMED = {
    "`--help`": "--help",
    "`check`, eight recordings": "check one-each.csv",
    "`check maze`": "check maze",
    "`predict`, DTS-ERA, one recording": "predict agent one.csv",
    "`predict`, DTS-ERA, all of Maze": "predict agent maze",
    "`predict`, SM²-MRS, one recording": "predict mixture one.csv",
}


def time_command(arguments: str, directory: str, checkout: Path = ROOT, rounds: int = 1) -> Cost:
    """Time ``attn-env arguments`` in ``directory``, with the code and entry points of ``checkout``.

    The memory is the peak of the largest process.
    """
    project = tomllib.loads((checkout / "pyproject.toml").read_text("utf-8"))["project"]
    (metadata := Path(directory, "attn_env.egg-info")).mkdir(exist_ok=True)
    (metadata / "PKG-INFO").write_text(f"Name: attn-env\nVersion: {project['version']}\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *map(" = ".join, entries.items()), sep="\n", file=file)
    module, function = project["scripts"]["attn-env"].split(":")
    script = f"from {module} import {function}; exit({function}())"
    command = [sys.executable, "-c", script, *arguments.split()]
    environment = os.environ | {"PYTHONPATH": f"{directory}{os.pathsep}{checkout.resolve()}"}
    timings, peaks = [], []
    for _ in range(rounds):
        start = time.perf_counter()
        with subprocess.Popen(
            command, cwd=directory, env=environment, stdout=subprocess.DEVNULL
        ) as process:
            _, status, usage = os.wait4(process.pid, 0)
        timings.append(time.perf_counter() - start)
        peaks.append(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
        if status:
            sys.exit(f"attn-env {arguments} failed in {checkout}.")
    return Cost(timings, max(peaks))


def compare_checkouts(arguments: str, peer: Path | None) -> Table:
    """Yield the table of one run of ``attn-env arguments`` here, and one in ``peer``."""
    yield HEADER
    with TemporaryDirectory() as directory:
        ours = time_command(arguments, directory)
        peer_cost = time_command(arguments, directory, peer) if peer else None
    yield format_row(f"`{arguments}`", ours, peer.resolve().name if peer else "", peer_cost)


def build_table() -> Table:
    yield HEADER
    with TemporaryDirectory() as directory:
        for arguments in PREPARATION:
            time_command(arguments, directory)
        for work, arguments in TIMED.items():
            yield format_row(work, time_command(arguments, directory, rounds=ROUNDS))
