"""DTS-ERA's additive score: its attributions, its cross-fitting and its windows."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from helpers import ROOT, crop_study, make_recording
from scipy.special import softmax

from agents import DTSERAClassifier, cross_fitting
from agents.convolutions import Evidence
from agents.cross_fitting import make_member_folds
from agents.evidence import spread_over_bins
from attn_env import Study, load_model, load_study
from attn_env.backbone.tile_classifier import build_network_inputs
from attn_env.models.sufficiency import compute_sufficiency, select_attended_bins

TINY = {"width": 4, "updates": 2, "overview": 4, "looks": "most-salient"}
LOGITS = pl.selectors.starts_with("logit.")


def make_event_study(count, seed):
    """Return noise of 200 s, in which each recording of class 1 has one burst of 6 s."""
    rng, recordings = np.random.default_rng(seed), []
    for index in range(count):
        values, start = rng.normal(0, 0.3, 200), rng.integers(10, 180)
        values[start : start + 6] += index % 2 * np.array([3, -3] * 3)
        facts = {"label": index % 2, "meta": {"start": str(start)}}
        recordings.append(make_recording(np.arange(200), values, str(index), **facts))
    return Study(recordings)


@pytest.fixture(scope="module")
def event_model():
    return DTSERAClassifier(**TINY | {"width": 8, "updates": 160}).fit(make_event_study(40, 0))


@pytest.mark.parametrize("stored_format", [None, 1, 2])
def test_attributions_sum_to_the_probabilities(stored_format, small_model, small_study):
    model, study = small_model, Study([*small_study[:3], *crop_study(small_study[3:5], 2, 9)])
    if stored_format:
        directory = ROOT / "tests" / "stored" / f"format-{stored_format}"
        model, study = load_model(directory), load_study(directory / "recordings.csv")
    table = model.compute_attributions(study)
    sums = table.group_by("recording", maintain_order=True).agg(LOGITS.sum())
    assert (
        sums["recording"].to_list()
        == table.filter(pl.col("start").is_null())["recording"].to_list()
    )
    assert sums["recording"].to_list() == list(study.names)
    actual = softmax(sums.select(LOGITS).to_numpy(), axis=1)
    np.testing.assert_allclose(actual, model.predict_proba(study), atol=1e-5)


@torch.no_grad()
def test_score_matches_direct_calls_of_the_networks(small_model, small_study):
    ensemble, study = small_model.ensemble_, crop_study(small_study[:1], 0, 20)
    attention, spec = small_model.compute_attention(study), small_model.backbone_.spec
    values, mask = build_network_inputs(torch.tensor(attention.binned.values[None, :-1]), spec)
    visible = mask * torch.tensor(select_attended_bins(attention))
    score = ensemble.spec.score
    expected = np.array(score.intercept) - sum(np.array(s.centre) for s in score.sources.values())
    assert list(ensemble.networks) == ["changes", "levels", "overview", "recurrent"]
    for changes, *others in zip(*ensemble.networks.values(), strict=True):
        heads = [head for network in (changes, *others) for head in network(values, mask)]
        heads += [pyramid.read_windows(values, visible) for pyramid in changes]
        expected += sum(head.terms[0].sum(-1).numpy() for head in heads) / 3
    np.testing.assert_allclose(small_model.predict_proba(study)[0], softmax(expected), atol=1e-4)


def test_sources_without_weight_are_skipped_without_changing_the_others(small_model, small_study):
    ensemble, binned = small_model.ensemble_, small_model.backbone_.spec.prepare(small_study[:2])
    names = ["changes.touch.max-2", "levels.max-1", "recurrent.gaze"]
    actual = ensemble.compute_logits(binned, names)
    expected = ensemble.compute_logits(binned, ensemble.spec.families)
    assert list(actual) == names
    np.testing.assert_equal(actual, {name: expected[name] for name in names})


@pytest.mark.parametrize("stride", [2, 3, 8])
def test_spreading_preserves_each_term_and_stays_local(stride):
    mask = torch.ones(1, 5 * stride - 1)
    mask[0, 2 * stride] = 0
    spread = spread_over_bins(Evidence(torch.eye(5)[None], stride, "max"), mask)[0]
    torch.testing.assert_close(spread.sum(1), torch.ones(5))
    assert not spread[:, 2 * stride].any()
    assert not spread[0, 2 * stride :].any()


def test_single_event_is_classified_and_located(event_model):
    study = make_event_study(30, 1)
    assert event_model.score(study) > 0.9
    table = event_model.compute_attributions(study).drop_nulls("start")
    for item in study[1::2]:
        peak = table.filter(recording=item.name).sort("logit.1")["start"][-1]
        assert -4 <= peak - int(item.meta["start"]) <= 10


def test_attended_windows_suffice_and_random_ones_do_not(event_model):
    sufficiency = event_model.explain(make_event_study(30, 1)).compute_checks()["sufficiency"]
    assert sufficiency.budget == pytest.approx(0.1, abs=0.02)
    assert sufficiency.agent > 0.9
    assert sufficiency.random < 0.75


def test_window_classifier_reads_no_other_bin(event_model):
    attention = event_model.compute_attention(make_event_study(4, 2))
    is_visible = select_attended_bins(attention)
    expected = event_model.ensemble_.classify_bins(attention.binned, is_visible)
    assert np.ptp(expected[:, 0]) > 1
    attention.binned.values[:-1][~is_visible] = 9
    actual = event_model.ensemble_.classify_bins(attention.binned, is_visible)
    np.testing.assert_array_equal(actual, expected)


def test_controls_cover_as_many_bins_as_the_agent_and_at_most_a_fifth(small_model, small_study):
    study = Study([*small_study[:4], *crop_study(small_study[4:], 0, 3)])
    attention, counts = small_model.compute_attention(study), []
    bin_counts = attention.binned.bin_counts

    def record_counts(is_visible):
        counts.append([part.sum() for part in np.split(is_visible, bin_counts.cumsum()[:-1])])
        return np.eye(2)[small_model.backbone_.spec.encode_labels(study)]

    assert compute_sufficiency(attention, record_counts).agent == 1
    assert counts == [counts[0]] * 5
    assert ((bin_counts // 10 <= counts[0]) & (counts[0] <= bin_counts / 5)).all()


def test_window_contribution_is_the_sum_of_its_attributions(small_model, small_study):
    findings = small_model.explain(small_study[:2])
    tables = findings.build_tables()
    predicted = dict(zip(small_study.names, findings.predicted, strict=False))
    for row in tables["windows"][::17].iter_rows(named=True):
        is_inside = pl.col("start").is_between(row["start"] - 1e-6, row["end"] - 1e-6)
        rows = tables["attributions"].filter(is_inside, recording=row["recording"])
        sums = rows.select(LOGITS.sum()).row(0, named=True)
        assert row["contribution"] == pytest.approx(sums[f"logit.{predicted[row['recording']]}"])
        assert f"logit.{row['supports']}" == max(sums, key=sums.get)


def test_score_depends_on_the_selected_windows(small_model, small_study):
    attention, ensemble = small_model.compute_attention(small_study[:2]), small_model.ensemble_
    selected, other = (
        ensemble.compute_attributions(replace(attention, starts=starts)).per_bin.sum(axis=0)
        for starts in (attention.starts, attention.starts // 3)
    )
    assert np.abs(selected - other).min() > 1e-5


def test_windows_of_a_glimpse_do_not_coincide(small_model, small_study):
    starts = small_model.compute_attention(small_study).starts
    assert np.abs(np.diff(starts, axis=2)).min() == 2


def test_members_never_train_on_their_held_out_participants(small_model, small_study):
    spec = small_model.backbone_.spec
    folds, _ = make_member_folds(small_study, spec.prepare(small_study), spec, seed=0)
    assert sorted(np.concatenate([held_out for _, held_out in folds])) == list(range(16))
    for train, held_out in folds:
        assert not set(small_study.groups[train]) & set(small_study.groups[held_out])
        assert set(small_study.labels[train]) == set(small_study.labels[held_out])


def test_windows_that_leak_the_label_get_no_weight(monkeypatch):
    """An agent that has memorised the labels could reveal them through its selection alone."""
    study, is_attended = make_event_study(20, 3).relabel(np.arange(20) // 10), np.ones(4000, bool)
    read_windows = cross_fitting.EnsembleTrainer._read_windows

    def leak_labels(self, is_visible, member):
        leak = 10 * np.eye(2)[study.labels] * (is_visible is is_attended)
        return {name: x + leak for name, x in read_windows(self, is_visible, member).items()}

    monkeypatch.setattr(cross_fitting, "select_attended_bins", lambda _: is_attended)
    monkeypatch.setattr(cross_fitting.EnsembleTrainer, "_read_windows", leak_labels)
    assert not DTSERAClassifier(**TINY).fit(study).ensemble_.spec.window_score.active_sources


def test_random_labels_give_the_class_priors():
    study = make_event_study(40, 3).relabel(np.arange(40) // 10 == 0)
    model = DTSERAClassifier(**TINY | {"updates": 40}).fit(study)
    np.testing.assert_allclose(model.predict_proba(study), [[0.75, 0.25]] * 40)
    assert model.attended_windows(study)["supports"].is_null().all()


@pytest.mark.parametrize("labels", [[0, 1], [0, 0, 0, 1], [0, 0, 1, 1]])
def test_classes_with_one_or_two_recordings_train(labels):
    study = make_event_study(len(labels), 4).relabel(labels)
    np.testing.assert_allclose(DTSERAClassifier(**TINY).fit(study).predict_proba(study).sum(1), 1)


def test_overview_learns_order_across_windows(tmp_path):
    """Both classes have one peak and one trough, far apart."""
    rng, time = np.random.default_rng(0), np.arange(80)

    def make_trial(index):
        bumps = np.exp(-(((time[:, None] - rng.normal([20, 60], 3)) / 4) ** 2)) @ [1, -1]
        values = bumps * (-1) ** index + rng.normal(0, 0.1, 80)
        return make_recording(time, values, str(index), label=index % 2)

    study = Study(map(make_trial, range(60)))
    model = DTSERAClassifier(**TINY | {"updates": 40, "overview": 16}).fit(study[:30])
    assert model.score(study[30:], study[30:].labels) > 0.9
    model.save(tmp_path / "model")
    loaded = load_model(tmp_path / "model").predict_proba(study)
    np.testing.assert_allclose(loaded, model.predict_proba(study), atol=1e-6)


def test_format_2_model_can_be_saved_again(tmp_path):
    directory = ROOT / "tests" / "stored" / "format-2"
    model, study = load_model(directory), load_study(directory / "recordings.csv")
    model.save(tmp_path / "model")
    actual = load_model(tmp_path / "model").predict_proba(study)
    np.testing.assert_array_equal(actual, model.predict_proba(study))


def test_ensemble_is_absent_without_pooling_overview_or_trainable_backbone(
    small_model, small_study
):
    frozen = {"backbone": small_model.backbone_, "looks": "most-salient"}
    for settings in (TINY | {"pooled": False}, TINY | {"overview": 0}, frozen):
        model = DTSERAClassifier(**settings).fit(small_study[:4])
        expected = model.compute_attention(small_study[:2]).recording_probabilities
        np.testing.assert_array_equal(model.predict_proba(small_study[:2]), expected)
        assert model.settings_.overview == 0
