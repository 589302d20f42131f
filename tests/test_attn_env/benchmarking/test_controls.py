from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from attn_env.benchmarking import glimpse_rules
from attn_env.benchmarking.controls import score_controls
from attn_env.benchmarking.glimpse_rules import build_rules, read_by_rule, read_everything
from attn_env.env.glimpse.data import GlimpseData
from attn_env.env.registration import make_core

ENV, WINDOWS, WIDTH, COST = "Glimpse-v0", 6, 2, 0.05


@pytest.fixture(autouse=True)
def _train_briefly(monkeypatch):
    monkeypatch.setattr("attn_env.backbone.glimpse_training.UPDATE_COUNT", 48)


def build_data(windows, has_locations=True):
    """The class is the sign of ``a`` in each recording's window, where ``b`` moves."""
    count, rng = len(windows), np.random.default_rng(0)
    targets, rows = np.arange(count) % 2, np.arange(count)
    values = 0.1 * rng.standard_normal((count, WINDOWS, WIDTH, 2))
    values[rows, windows, :, 0] += 3 * (2 * targets[:, None] - 1)
    values[rows, windows, 0, 1] += 2
    spans = np.stack([WIDTH * windows, WIDTH * (windows + 1), 0 * windows], axis=-1)
    return GlimpseData.from_simulation(
        values.reshape(count, -1, 2),
        targets,
        {"a": ("x",), "b": ("y",)},
        spans[:, None] * has_locations,
        defaults={"width": WIDTH, "positions": WINDOWS, "max_glimpses": 2, "cost": COST / WIDTH},
    )


def get_measures(data, **arguments):
    scores, budgets = score_controls(ENV, 0, {"data": data, **arguments})
    return {name: score.measures for name, score in scores.items()}, budgets


def test_controls_reach_analytic_scores_when_location_is_random():
    data = build_data(np.random.default_rng(1).integers(WINDOWS, size=1500))
    measures, budgets = get_measures(data, preview=True)
    accuracies = {name: values["accuracy"] for name, values in measures.items()}
    blind = 0.5 + 0.5 * 2 / WINDOWS
    expected = dict.fromkeys(("random", "evenly-spaced", "best-fixed"), blind)
    expected |= {"no-glimpse": 0.5, "greedy": 1, "full-view": 1, "oracle": 1}
    assert accuracies == pytest.approx(expected, abs=0.07)
    costs = [measures[name]["cost"] for name in ("no-glimpse", "greedy", "oracle", "full-view")]
    assert costs == pytest.approx([0, COST, COST, WINDOWS * COST], abs=1e-9)
    assert measures["oracle"]["return"] == pytest.approx(accuracies["oracle"] - COST)
    assert budgets.filter(policy="random")["cost"].to_list() == pytest.approx([COST, 2 * COST])


def test_best_fixed_finds_position_and_modality_and_unknown_locations_have_no_oracle():
    data = build_data(np.full(200, 5), has_locations=False)
    measures, _ = get_measures(data, choose_modality=True)
    assert list(measures) == ["no-glimpse", "random", "evenly-spaced", "best-fixed", "full-view"]
    assert measures["best-fixed"]["return"] == pytest.approx(1 - COST / 2)
    assert measures["evenly-spaced"]["accuracy"] < 0.75


def test_held_out_recordings_affect_neither_selection_nor_training():
    data = build_data(np.full(200, 5), has_locations=False)
    is_held_out = np.isin(data.names, make_core(ENV, data=data, split="held-out").data.names)
    values = data.values.reshape(len(data), WINDOWS, WIDTH, 2).copy()
    values[is_held_out, 0] = 3 * values[is_held_out, 5]
    values[is_held_out, 5, :, 0] *= -1
    measures, _ = get_measures(replace(data, values=values.reshape(-1, 2)), max_glimpses=1)
    assert measures["best-fixed"]["accuracy"] == 0


@pytest.mark.parametrize("arguments", [{"causal": True}, {"preview": True, "width": (1, 2)}])
def test_every_rule_reads_distinct_windows_within_its_count(arguments):
    core = make_core(ENV, data=build_data(np.arange(60) % WINDOWS), max_glimpses=3, **arguments)
    rng, recordings = np.random.default_rng(0), np.arange(len(core.data))
    rules = [variants[-1] for variants in build_rules(core, rng).values()]
    rules.append(partial(glimpse_rules.select_fixed, [(4, 0, 0), (0, 0, 0), (2, 0, 0)]))
    counts = rng.integers(1, 4, len(recordings))
    for rule in rules:
        episodes = read_by_rule(rule, counts, core, recordings).episodes
        assert episodes.counts.tolist() == counts.tolist()
        for positions, count in zip(episodes.positions, counts, strict=True):
            assert len(set(positions[:count])) == count


def test_full_view_reads_every_bin_of_recordings_of_any_length():
    data = build_data(np.zeros(12, int))
    data = replace(data, length=np.arange(1, 13))
    core = make_core(ENV, data=data, split="all", width=5)
    episodes, costs, _ = read_everything(np.random.default_rng(0), core, np.arange(12))
    for index, length in enumerate(data.length):
        read = episodes.values[index, : episodes.counts[index], :, 0]
        expected = data.values[data.first[index] :][:length, 0]
        assert set(read[~np.isnan(read)]) == set(expected)
    assert costs == pytest.approx(data.length * COST / WIDTH)
