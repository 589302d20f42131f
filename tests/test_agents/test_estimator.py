"""Invariances, parameters and stored settings of DTSERAClassifier."""

import copy
import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import activate_sources, crop_study, make_recording, map_streams
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import StratifiedGroupKFold, cross_validate

from agents import DTSERAClassifier
from agents.settings import AgentSettings
from attn_env import InputError, Recording, Stream, Study, Tokens, load_model
from attn_env.backbone.runtime import use_threads
from attn_env.backbone.training import BackboneTrainer
from attn_env.env.sampling import EpisodeBatch
from attn_env.errors import NonFiniteError

TINY = {"width": 4, "overview": 4, "updates": 2}


def make_transcript(index, rng):
    """Return 30 tokens from a vocabulary of 200, one of which determines the class."""
    words = np.array([f"w{n}" for n in rng.integers(200, size=30)], dtype=object)
    label, position = index % 2, rng.integers(30)
    words[position] = ("Yes", "no")[label]
    tokens = {"speech": Tokens(np.arange(30), words)}
    return Recording(f"r{index}", {}, f"p{index}", label, {"at": str(position)}, tokens=tokens)


def insert_gap(study, seconds):
    """Delay every sample after 12.3 s by ``seconds``."""
    return map_streams(study, lambda s: replace(s, time=s.time + seconds * (s.time > 12.3)))


@pytest.fixture(scope="module")
def fit_tiny():
    """Return a function that fits a minimal model whose every source is active."""

    def fit_tiny(study, **settings):
        return activate_sources(DTSERAClassifier(**TINY | settings).fit(study))

    return fit_tiny


@pytest.fixture(scope="module")
def short_study(small_study):
    return crop_study(small_study[::2], 0, 20)


@pytest.fixture(scope="module")
def tiny_model(fit_tiny, short_study):
    with use_threads(1):
        return fit_tiny(short_study)


def test_fit_depends_on_the_seed_but_not_on_the_core_count(fit_tiny, tiny_model, short_study):
    before = random.getstate(), torch.get_rng_state().tolist()
    with use_threads(3):
        same, other = fit_tiny(short_study), fit_tiny(short_study, seed=1)
        assert torch.get_num_threads() == 3
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    np.testing.assert_equal(same.to_bundle().arrays, tiny_model.to_bundle().arrays)
    assert same.ensemble_.spec == tiny_model.ensemble_.spec
    assert not np.allclose(other.predict_proba(short_study), same.predict_proba(short_study))


def test_prediction_is_independent_of_batch_composition(small_model, small_study):
    mixed = Study(
        [*crop_study(small_study[:2], 0, 0.4), *small_study, *crop_study(small_study, 1, 4)]
    )
    together = small_model.predict_proba(mixed)
    np.testing.assert_allclose(small_model.predict_proba(mixed[::-1])[::-1], together, atol=1e-5)
    for index in (0, 5, 20):
        alone = small_model.predict_proba([mixed[index]])[0]
        np.testing.assert_allclose(alone, together[index], atol=1e-5)


def test_prediction_ignores_leading_and_trailing_missing_rows(small_model, small_study):
    def pad_stream(stream):
        time = np.concatenate([np.arange(-50, 0) / 10, stream.time, 50 + np.arange(300) / 10])
        values = np.pad(stream.values, ((50, 300), (0, 0)), constant_values=np.nan)
        return Stream(time, values, stream.channels)

    actual = small_model.predict_proba(map_streams(small_study, pad_stream))
    np.testing.assert_array_equal(actual, small_model.predict_proba(small_study))


def test_prediction_is_independent_of_long_gap_duration(small_model, small_study):
    short, long = insert_gap(small_study, 2), insert_gap(small_study, 3600)
    np.testing.assert_array_equal(small_model.predict_proba(short), small_model.predict_proba(long))
    starts = [small_model.attended_windows(study)["start"].to_numpy() for study in (short, long)]
    np.testing.assert_allclose(starts[1], starts[0] + 3598 * (starts[0] > 13))
    assert not ((starts[1] > 12.3) & (starts[1] < 3612.3)).any()


def test_fit_is_invariant_to_units_and_column_order(fit_tiny, tiny_model, short_study):
    def convert_stream(stream):
        values = stream.values * [1920, 0.001, 7, 1080][: len(stream.channels)] + 100
        return Stream(stream.time, values[:, ::-1], stream.channels[::-1])

    other = map_streams(short_study, convert_stream)
    actual = fit_tiny(other).predict_proba(other)
    np.testing.assert_allclose(actual, tiny_model.predict_proba(short_study), atol=2e-3)


def test_prediction_ignores_labels_and_known_patterns(small_model, small_study):
    unlabelled = Study(replace(r, label=None, participant=None, patterns=()) for r in small_study)
    expected = small_model.predict_proba(small_study)
    np.testing.assert_array_equal(small_model.predict_proba(unlabelled), expected)


def test_training_ignores_known_patterns(fit_tiny, tiny_model, short_study):
    model = fit_tiny([replace(r, patterns=()) for r in short_study])
    assert any(r.patterns for r in short_study)
    assert model.attended_windows(short_study).equals(tiny_model.attended_windows(short_study))


def test_short_and_empty_recordings_get_valid_probabilities(small_model, small_study):
    first, second, third = small_study[:3]
    no_gaze = replace(third, streams={"touch": third.streams["touch"]})
    irregular = Study([*crop_study([first], 0, 0), *crop_study([second], 1, 1.05), no_gaze])
    probabilities = small_model.predict_proba(irregular)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert (
        probabilities[0].tolist()
        == small_model.predict_proba(irregular[:1])[0].tolist()
        == [0.5, 0.5]
    )
    assert small_model.attended_windows(irregular[:2]).is_empty()
    windows = small_model.compute_attention(irregular).build_windows_table()
    assert set(windows["recording"]) == {second.name, third.name}
    assert windows.filter(recording=second.name)["end"].max() < 1.2


def test_three_classes_of_short_series_are_learnt_from_levels(tmp_path):
    rng = np.random.default_rng(0)
    y = np.arange(90) % 3 * 10
    study = Study(
        make_recording(np.arange(size), label / 10 + rng.normal(0, 0.4, size), name=str(index))
        for index, (label, size) in enumerate(zip(y, rng.integers(7, 20, 90), strict=True))
    )
    model = DTSERAClassifier(width=8, overview=8, updates=30).fit(
        study[:60], y[:60], groups=np.arange(60)
    )
    assert model.score(study[60:], y[60:]) > 0.9
    model.save(tmp_path / "model")
    loaded = DTSERAClassifier.load(tmp_path / "model")
    assert loaded.predict(study).tolist() == model.predict(study).tolist()
    assert loaded.get_params() == model.get_params()


def test_cross_validate_fits_on_each_training_fold(small_study):
    model, folds = DTSERAClassifier(**TINY, looks="random"), StratifiedGroupKFold(2)
    options = {"groups": small_study.groups, "cv": folds, "return_estimator": True}
    results = cross_validate(model, small_study, small_study.labels, **options)
    assert [len(fitted.seen(small_study)) for fitted in results["estimator"]] == [8, 8]


def test_fitted_model_supports_deepcopy(small_model, small_study):
    copied = copy.deepcopy(small_model).predict_proba(small_study)
    np.testing.assert_array_equal(copied, small_model.predict_proba(small_study))


@pytest.mark.parametrize(
    "sizes", [{"tile": 1}, {"tile": 8, "window": 8}, {"steps": 1, "windows": 1}]
)
def test_minimal_sizes_and_sparse_streams_train(small_study, sizes):
    rare = Stream([3.0], [[1.0, np.nan]], ("once", "never"))
    study = [replace(r, streams={**r.streams, "rare": rare}) for r in crop_study(small_study, 0, 5)]
    study += crop_study(small_study[:1], 0, 0)
    model = DTSERAClassifier(**TINY, **sizes).fit(study)
    np.testing.assert_allclose(model.predict_proba(study).sum(axis=1), 1)


def test_parameters_match_agent_settings():
    parameters = DTSERAClassifier().get_params()
    assert parameters.items() >= AgentSettings().model_dump().items()
    others = set(parameters) - set(AgentSettings.model_fields)
    outputs = {"checkpoints", "checkpoint_seconds", "tensorboard", "held_out", "verbose"}
    assert others == {"backbone", *outputs}


def test_joint_updates_run_between_whole_episodes(small_study, monkeypatch):
    events, compute_losses = [], BackboneTrainer.compute_losses
    encode_batch = EpisodeBatch.from_tiles

    def record_update(self, tiles, glimpses):
        events.append("alone" if glimpses is None else tuple(glimpses.shape))
        return compute_losses(self, tiles, glimpses)

    monkeypatch.setattr(BackboneTrainer, "compute_losses", record_update)
    monkeypatch.setattr(
        EpisodeBatch,
        "from_tiles",
        lambda *arguments: events.append("encode") or encode_batch(*arguments),
    )
    DTSERAClassifier(width=4, overview=0, updates=20).fit(small_study)
    rollout = ["encode", (64, 5, 2), (64, 5, 2), "encode"]
    assert events == ["alone"] * 16 + ["encode"] + rollout * 2


def test_divergence_error_names_the_loss(small_study):
    with pytest.raises(NonFiniteError, match="the policy loss is not finite"):
        DTSERAClassifier(width=4, overview=4, updates=20, policy_learning_rate=1e30).fit(
            small_study
        )


def test_invalid_usage_raises_descriptive_errors(small_study):
    with pytest.raises(NotFittedError):
        DTSERAClassifier().predict(small_study)
    with pytest.raises(InputError, match="width=0"):
        DTSERAClassifier(width=0).fit(small_study)
    with pytest.raises(InputError, match="window of 9 bins exceeds the tile of 5"):
        DTSERAClassifier(tile=5, window=9).fit(small_study)
    with pytest.raises(InputError, match="Recording objects"):
        DTSERAClassifier().fit(np.zeros((4, 2, 30)), [0, 1, 0, 1])


def test_docstring_documents_every_parameter():
    documented = re.findall(r":param (\w+):", DTSERAClassifier.__doc__)
    assert sorted(documented) == sorted(DTSERAClassifier().get_params())


def test_numpy_scalars_and_torch_device_give_the_same_stored_model(small_study, tmp_path):
    def fit_and_read(name, integer, real, device):
        model = DTSERAClassifier(
            **dict.fromkeys(("width", "overview", "updates", "envs", "seed"), integer(4)),
            timesteps=integer(20),
            bonus_weight=real(0.5),
            hyperparameters={"n_epochs": integer(1), "policy_kwargs": {"net_arch": [integer(3)]}},
            device=device,
        )
        model.fit(small_study[:4]).save(tmp_path / name)
        return {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}

    expected = fit_and_read("python", int, float, "cpu")
    assert fit_and_read("numpy", np.int64, np.float32, torch.device("cpu")) == expected


def test_model_json_keeps_its_parameter_names(small_model, tmp_path):
    small_model.save(tmp_path / "model")
    settings = json.loads((tmp_path / "model" / "model.json").read_text())["settings"]
    assert " ".join(settings["agent"]) == (
        "width steps windows bin_seconds tile window updates batch learning_rate new_participants "
        "encoder uncertainty pooled reads recall_weight overview algo policy looks observation "
        "rewards bonus_weight window_uncertainty distinct_windows discount policy_learning_rate "
        "timesteps envs joint_share steering hyperparameters seed device threads"
    )
    assert " ".join(settings["training"]) == (
        "algo policy algorithm_class timesteps envs discount policy_learning_rate policy_kwargs"
    )
    ensemble = settings["ensemble"]
    assert " ".join(ensemble) == "span families member_count score window_score joins_segments"
    assert list(ensemble["score"]["sources"]["overview"]) == ["slope", "centre", "share"]


def test_attended_windows_rejects_recordings_in_another_unit(small_model, small_study):
    pixels = map_streams(small_study, lambda s: replace(s, values=s.values * 1000))
    with pytest.raises(InputError, match="out of the range"):
        small_model.attended_windows(pixels)


def test_agent_learns_from_tokens_and_attends_to_the_informative_one(tmp_path, small_study):
    rng = np.random.default_rng(0)
    study = Study(make_transcript(index, rng) for index in range(140))
    train, test = study[:100], study[100:]
    DTSERAClassifier(width=16, overview=4, updates=200).fit(train).save(tmp_path / "model")
    model = load_model(tmp_path / "model")
    assert model.score(test, test.labels) >= 0.95
    first = model.attended_windows(test).filter(step=1, window=1)
    at = np.array([float(r.meta["at"]) for r in test])
    assert np.mean((first["start"].to_numpy() <= at) & (at < first["end"].to_numpy())) > 0.7
    with pytest.raises(InputError, match=r"speech\.token"):
        model.predict(small_study)
