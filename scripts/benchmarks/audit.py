"""The audit's permutation test on many recordings of 2 s, each of another participant."""

from functools import partial

from attn_env.evaluation.auditing import compute_ridge_p_value

from .scaling import PERMUTATION_COUNT, format_cost, simulate_random_walks
from .timing import Table, time_once


def build_table() -> Table:
    yield ["Recordings", "Time and peak memory"]
    for count in (2_000, 20_000):
        study = simulate_random_walks(count, seconds=2, channels=4, classes=2)
        cost = time_once(partial(compute_ridge_p_value, study, PERMUTATION_COUNT, seed=0))
        yield [f"{count:,}", format_cost(cost)]
