"""Score models on the test sets of docs/reference/results.md. Never choose a default by them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import polars as pl
import tyro

from .markdown import print_table
from .tables import EXAMPLES, evaluate_cached, get_uea_path

GESTURE_SETS = ("ERing", "Libras", "NATOPS", "Handwriting", "RacketSports")


def iter_runs(table: str, out: Path, models: tuple[str, ...]) -> Iterator[tuple[str, Path]]:
    """Evaluate ``models``, and yield each study's name with its run directory."""
    if table == "children":
        yield "Maze", evaluate_cached(out / "maze", "maze", models)
        yield "Cilia", evaluate_cached(out / "cilia", EXAMPLES / "cilia.toml", models)
        return
    for name in GESTURE_SETS:
        train, test = get_uea_path(name, "TRAIN"), get_uea_path(name, "TEST")
        options = {"test": test, "hold_out_by": "recording", "audit": False}
        yield name, evaluate_cached(out / name, train, models, **options)


def read_scores(run: Path, measure: str) -> dict[str, str]:
    """Return each model's ``measure`` over recordings with its interval, in percent."""
    rows = pl.read_csv(run / "scores.csv").filter(level="recording")
    return {
        model: f"{100 * score:.1f} ({100 * low:.0f}-{100 * high:.0f})"
        for model, score, low, high in rows.select("model", f"^{measure}(_low|_high)?$").rows()
    }


def main(
    table: Literal["gestures", "children"],
    /,
    out: Path = Path("runs/held-out"),
    models: tuple[str, ...] = ("minirocket", "multirocket-hydra"),
) -> None:
    """Print accuracy on gestures, or balanced accuracy on children. A second call resumes."""
    measure = "accuracy" if table == "gestures" else "balanced_accuracy"
    columns = {name: read_scores(run, measure) for name, run in iter_runs(table, out, models)}
    names = dict.fromkeys(model for scores in columns.values() for model in scores)
    rows = ([name, *(scores.get(name) for scores in columns.values())] for name in names)
    print_table([["Model", *columns], *rows])


if __name__ == "__main__":
    tyro.cli(main)
