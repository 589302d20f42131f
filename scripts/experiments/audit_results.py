"""Measure the tables of docs/guides/evaluation.md: how often the audit claims a difference.

The claim depends on the audit's permutation test alone, so the slow default models are omitted.
"""

from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np
import tyro

from attn_env import Study, evaluate, load_study, simulate_maze
from attn_env.evaluation.auditing import compute_ridge_p_value
from attn_env.evaluation.protocol import EvaluationProtocol
from attn_env.models.reference import RIDGE
from attn_env.simulators.motifs import Motif, plant_motifs
from attn_env.simulators.offsets import simulate_offsets
from attn_env.stats import SIGNIFICANCE_LEVEL

from .markdown import print_table

Design = Callable[..., Study]
NULL_DESIGNS: dict[str, Design] = {
    "equal classes": simulate_offsets,
    "80:20 classes": partial(simulate_offsets, rare_share=0.2),
    "labels vary within a person": partial(simulate_offsets, labelled="recordings"),
    "one sitting for each label": partial(simulate_offsets, labelled="sittings"),
}


def iter_effect_designs() -> Iterator[tuple[str, Design]]:
    """Yield the name and the generator of each design whose classes differ."""
    for size, participant_count in ((1, 20), (1, 40), (2, 20)):
        name = f"larger movements, d = {size}, {participant_count} people"
        yield name, partial(simulate_offsets, participant_count, effect_size=size)
    within = partial(simulate_offsets, labelled="recordings", effect_size=0.25)
    yield "larger movements within a person, d = 0.25, 20 people", within
    yield "simulated Maze gestures, 20 people", partial(simulate_maze, 20, 2)
    maze = load_study("maze")
    loops = {"first": Motif("loop", "gaze"), "second": Motif("reverse loop", "gaze")}
    yield "real Maze, loop against reverse loop", partial(plant_motifs, maze, loops)
    jump = {"first": Motif("jump", "gaze", seconds=0.4), "second": None}
    yield "real Maze, 0.4 s jump against nothing", partial(plant_motifs, maze, jump)


def run_audit(design: Design, seed: int, split: str = "participants") -> dict[str, bool]:
    """Evaluate one study, and return which statements its verdict makes."""
    with TemporaryDirectory() as directory:
        evaluation = evaluate(
            design(seed=seed), RIDGE, out=directory, split=split, seed=seed, completion=False
        )
    scores = evaluation.rows["scores"][0]
    return {
        "Claims a difference": evaluation.differs,
        "Interval above chance": scores["balanced_accuracy_low"] > scores["chance"],
        "Beats the baseline": evaluation.audits["all"].over_baseline[RIDGE].beats,
        "Flags the split": "on both sides of this split" in evaluation.verdict,
        "Names identity": "participant identity" in evaluation.verdict,
    }


def run_permutation_test(design: Design, seed: int) -> dict[str, bool]:
    """Run the audit's permutation test alone on one study."""
    p = compute_ridge_p_value(design(seed=seed), EvaluationProtocol().permutation_count, seed)
    return {"Claims a difference": p <= SIGNIFICANCE_LEVEL}


def main(
    table: Literal["no-effect", "recording-split", "power"],
    /,
    seeds: int = 100,
    first_seed: int = 0,
    full: bool = False,
) -> None:
    """Print, in Markdown, for how many of the seeds each statement holds.

    :param full: run a whole evaluation of each study, and not only the test that makes the claim
    """
    designs = dict(iter_effect_designs()) if table == "power" else NULL_DESIGNS
    measure = run_audit if full else run_permutation_test
    if table == "recording-split":
        designs = {name: NULL_DESIGNS[name] for name in ("equal classes", "80:20 classes")}
        measure = partial(run_audit, split="recordings")

    def iter_rows() -> Iterator[list[object]]:
        for index, (name, design) in enumerate(designs.items()):
            outcomes = [measure(design, seed) for seed in range(first_seed, first_seed + seeds)]
            if index == 0:
                yield ["", *outcomes[0]]
            yield [name, *np.sum([list(outcome.values()) for outcome in outcomes], axis=0)]

    print_table(iter_rows())


if __name__ == "__main__":
    tyro.cli(main)
