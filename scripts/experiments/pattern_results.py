"""Measure the results of docs/guides/patterns.md, and draw its picture."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tyro

from attn_env import Study, evaluate, simulate_maze
from attn_env.data.tiles import HIT_COVERAGE
from attn_env.env.registration import DEFAULT_TASK, get_task_spec
from attn_env.figures import save_figure
from attn_env.patterns import Signatures
from attn_env.report.analysis import Analysis
from attn_env.report.figures import gallery_figure
from attn_env.report.figures.layout import add_footnote
from attn_env.report.run import Run
from attn_env.stats import SIGNIFICANCE_LEVEL

MODELS = ("dts-era", "sm2-mrs")
SMALL_MIXTURE = {"restarts": 1, "supervised_sweeps": 2, "prior": "markov"}
PATTERNS_ONLY = {"folds": 3, "audit": False, "completion": False, "measures": False}
PRINTED_PATTERN_COUNT = 6


@contextmanager
def analyse_study(study: Study, models: tuple[str, ...], **options: Any) -> Iterator[Analysis]:
    """Evaluate ``models`` in a temporary directory, and yield the patterns of that run."""
    with TemporaryDirectory() as directory:
        evaluation = evaluate(study, models, out=Path(directory, "run"), **options)
        if evaluation.failures:
            raise RuntimeError(evaluation.failures[0].error)
        yield Analysis(Run(evaluation.folder), study)


def measure_planted(
    seeds: tuple[int, ...] = (100, 101, 102), picture: Path | None = None, quick: bool = False
) -> None:
    """Print which planted gestures the leading patterns of the simulator cover.

    :param seeds: a study for each
    :param picture: a new file for the gallery of the first seed
    :param quick: use the most salient windows of the shipped backbone, in place of training
    """
    settings: dict[str, Any] = {"width": 16, "updates": 600}
    if quick:
        settings = {"backbone": str(get_task_spec(DEFAULT_TASK).backbone), "looks": "most-salient"}
    for seed in seeds:
        study = simulate_maze(seed=seed)
        options = {"seed": seed, "settings": settings, **PATTERNS_ONLY}
        with analyse_study(study, MODELS[:1], **options) as analysis:
            assert analysis.signatures is not None
            print(f"Seed {seed}: {len(analysis.significant)} significant")
            for row in analysis.table.head(PRINTED_PATTERN_COUNT).iter_rows(named=True):
                kind, share = _find_planted_kind(
                    analysis.signatures, row["pattern"], row["favours"]
                )
                print(
                    f"  {row['pattern']} ({row['description']}): {row['difference']:+.1%} for "
                    f"{row['favours']}, q = {row['q']:.4f}; {share:.0%} cover {kind}",
                    flush=True,
                )
            if picture and seed == seeds[0]:
                figure = gallery_figure(analysis.signatures, table=analysis.table)
                save_figure(add_footnote(figure, "Simulated data."), picture)


def _find_planted_kind(signatures: Signatures, pattern: str, label: str) -> tuple[str, float]:
    """Return the planted kind that most windows of ``pattern`` cover, and their share."""
    rows = signatures.windows[signatures.find_rows(pattern, label)]
    kinds = Counter(
        known.kind
        for index, start, end in rows.select("index", "start", "end").rows()
        for known in signatures.study[index].patterns
        if min(end, known.end) - max(start, known.start) >= HIT_COVERAGE * (known.end - known.start)
    )
    kind, count = (kinds.most_common(1) or [("nothing", 0)])[0]
    return kind, count / len(rows)


def measure_null(first_seed: int = 0, count: int = 40, quick: bool = False) -> None:
    """Print how many studies without an effect have a significant pattern.

    :param first_seed: the studies have consecutive seeds from this one
    :param count: the number of studies
    :param quick: fit only a briefly trained most-salient, in place of dts-era and sm2-mrs
    """
    models: tuple[str, ...] = MODELS
    settings = {"width": 8, "updates": 120, "patterns": 6, "sweeps": 15, **SMALL_MIXTURE}
    if quick:
        models, settings = ("most-salient",), {"width": 4, "updates": 10}
    false_positive_seeds, p_values = [], []
    for seed in range(first_seed, first_seed + count):
        study = simulate_maze(24, 2, effect_size=0, seed=seed)
        with analyse_study(
            study, models, seed=seed, settings=settings, **PATTERNS_ONLY
        ) as analysis:
            assert not analysis.untested_reason
            p_values.append(analysis.table["p"].to_numpy())
            if len(analysis.significant):
                false_positive_seeds.append(seed)
            print(f"Seed {seed}: {len(analysis.significant)} significant", flush=True)
    fraction = np.mean(np.concatenate(p_values) < SIGNIFICANCE_LEVEL)
    print(
        f"{len(false_positive_seeds)} of {count} report a pattern {false_positive_seeds}; "
        f"{fraction:.1%} of all p are below {SIGNIFICANCE_LEVEL}"
    )


if __name__ == "__main__":
    commands = {"planted": measure_planted, "null": measure_null}
    tyro.extras.subcommand_cli_from_dict(commands)  # type: ignore[arg-type]
