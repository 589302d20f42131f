"""Recordings that `predict` classifies, beside aeon's MiniRocketClassifier once it is compiled.

Ours starts from the raw recordings, and its time depends on which sources have a weight. The peer
gets ready arrays of the same bins, cut or padded to one length, and as many threads.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from aeon.classification.convolution_based import MiniRocketClassifier

from agents import DTSERAClassifier
from attn_env import Study, load_study
from attn_env.backbone.runtime import use_threads
from attn_env.backbone.spec import BackboneSpec

from ..experiments.tables import load_uea
from .timing import HEADER, Table, format_row, time_workloads

# Enough for the sources to get weights. A model without any would only return the priors.
UPDATES = 200


def convert_to_arrays(study: Study, spec: BackboneSpec) -> np.ndarray:
    """Return shape (recordings, channels, mean bins), so that both models read as many values."""
    binned = spec.prepare(study)
    sizes = binned.bin_counts
    length, levels = round(sizes.mean()), np.nan_to_num(binned.values[:-1, ~spec.is_change])
    parts = np.split(levels, np.cumsum(sizes)[:-1])
    return np.stack([np.resize(part, (length, part.shape[1])).T for part in parts])


def compare_with_minirocket(name: str, study: Study, cases: Sequence[tuple[int, int]]) -> Table:
    """Fit both on ``study``, and yield a row for each recording count and thread count."""
    model = DTSERAClassifier(updates=UPDATES).fit(study)
    sources = [kind for kind, share in model.ensemble_.shares.items() if share]  # type: ignore[union-attr]
    assert sources, f"No source has a weight on {name}."
    arrays = convert_to_arrays(study, model.backbone_.spec)
    for thread_count in sorted({threads for _, threads in cases}):
        peer = MiniRocketClassifier(n_jobs=thread_count, random_state=0).fit(arrays, study.labels)
        for count in (count for count, threads in cases if threads == thread_count):
            with use_threads(thread_count):
                ours, peer_cost = time_workloads(
                    partial(partial, model.predict, study[:count]),
                    partial(partial, peer.predict, arrays[:count]),
                    rounds=3,
                )
            work = f"{name} ({', '.join(sources)}), {count} x {arrays.shape[2]} bins"
            yield format_row(
                f"{work}, threads: {thread_count}", ours, "MiniRocket", peer_cost, count
            )


def build_table() -> Table:
    yield HEADER
    mazes, rackets = load_study("maze-sim"), load_uea("RacketSports", "TRAIN")
    yield from compare_with_minirocket("Simulated mazes", mazes, [(1, 1), (240, 1), (240, 2)])
    yield from compare_with_minirocket("RacketSports", rackets, [(len(rackets), 1)])
