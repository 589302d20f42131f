"""The views of movement, the terms of the score, the calibration and the descriptions."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from helpers import ROOT, make_recording
from mixture_helpers import make_random_posterior
from scipy.special import logsumexp, softmax
from scipy.stats import poisson, skew

from attn_env import InputError, Recording, Stream, Study, Tokens, load_model, load_study
from attn_env.simulators.maze import simulate_maze
from mixture import SM2MRSClassifier
from mixture.emissions import Poisson
from mixture.inference import run_sweep
from mixture.initialization import count_separate_clusters
from mixture.margin.tuning import InnerFolds
from mixture.settings import MixtureSettings
from mixture.spec import Compression, MixtureSpec

FAST_SETTINGS = {"prior": "markov", "restarts": 1, "supervised_sweeps": 2}


def make_order_study(seed):
    """Return trials whose classes have the same two levels, in opposite orders."""
    rng = np.random.default_rng(seed)
    levels = [np.repeat([0, 3], 10), np.repeat([3, 0], 10)]
    return Study(
        make_recording(
            np.arange(20), rng.normal(levels[n % 2]), f"r{n}", participant=f"p{n}", label=n % 2
        )
        for n in range(40)
    )


def make_word_study(seed):
    """Return texts of 12 neutral words and one of 30 words of their class."""
    rng = np.random.default_rng(seed)

    def make_text(index):
        words = [f"neutral{number}" for number in rng.integers(60, size=13)]
        words[5] = f"class{index % 2}-{rng.integers(30)}"
        tokens = {"text": Tokens(np.arange(13), words)}
        return Recording(f"r{index}", {}, f"p{index}", index % 2, tokens=tokens)

    return Study(map(make_text, range(400)))


@pytest.fixture(scope="module")
def maze_model():
    return SM2MRSClassifier(**FAST_SETTINGS).fit(simulate_maze(30, 4, seed=101))


@pytest.fixture(scope="module")
def maze_findings(maze_model):
    return maze_model.explain(simulate_maze(12, 4, seed=102))


def test_movement_views_separate_time_reversed_gestures(maze_model, maze_findings):
    assert (maze_findings.predicted == maze_findings.study.labels).mean() >= 0.85
    strongest = np.abs(maze_model.fitted_.scorer.weights[0] * maze_findings.shares.std(0)).argmax()
    assert ".turning" in maze_model.get_feature_names_out()[strongest]


def test_attributions_sum_to_scores_and_locate_gestures(maze_model, maze_findings):
    table = maze_findings.build_attribution_table()
    sums = table.group_by("recording", maintain_order=True).agg(pl.col("^logit.*$").sum())
    np.testing.assert_allclose(sums.drop("recording"), maze_findings.scores, atol=1e-9)
    unlocalized = table.filter(pl.col("start").is_null()).select("^logit.*$").to_numpy()
    np.testing.assert_allclose(unlocalized - maze_model.fitted_.scorer.intercepts, 0, atol=1e-9)
    hits = []
    for item in maze_findings.study:
        rows = table.filter(recording=item.name).drop_nulls()
        start, end = rows.select("start", "end").row(rows[f"logit.{item.label}"].arg_max())
        hits.append(any(start < pattern.end and pattern.start < end for pattern in item.patterns))
    assert np.mean(hits) > 0.8  # About 0.3 by chance.


def test_descriptions_are_unique_and_examples_belong_to_their_pattern(maze_model, maze_findings):
    patterns = maze_model.pattern_table()
    assert patterns["description"].is_unique().all()
    assert patterns.filter(pattern="gaze.direction 1")["description"][0].endswith("screen/s")
    frequencies = dict(patterns.group_by("selected").agg(pl.mean("selection_frequency")).rows())
    assert frequencies[True] > 2 * frequencies[False]
    examples = maze_findings.build_example_table().filter(pl.col("pattern").str.contains("e.map"))
    joined = examples.join(maze_findings.build_slice_table(), ["recording", "start"])
    assert len(joined) > 30
    assert joined["pattern"].to_list() == [f"gaze.map {number}" for number in joined["gaze.map"]]


@pytest.mark.parametrize(
    ("make_study", "option", "table"),
    [(make_order_study, "phases", "phases"), (make_word_study, "word_weights", "words")],
)
def test_extra_terms_are_learned_stored_and_attributed(make_study, option, table, tmp_path):
    settings = FAST_SETTINGS | {"movement": False, "patterns": 2, "supervised_sweeps": 0}
    train, test = make_study(0), make_study(1)
    assert SM2MRSClassifier(**settings, **{option: False}).fit(train).score(test) < 0.75
    model = SM2MRSClassifier(**settings).fit(train)
    assert model.score(test) > 0.9
    model.save(tmp_path / "model")
    tables = load_model(tmp_path / "model").explain(test).build_tables()
    assert tables[table]["weight.1"].min() < 0 < tables[table]["weight.1"].max()
    for name, prefix in (("contributions", "score"), ("attributions", "logit")):
        sums = tables[name].group_by("recording", maintain_order=True).agg(pl.sum(f"^{prefix}.*$"))
        np.testing.assert_allclose(sums.drop("recording"), model.explain(test).scores, atol=1e-9)
    unlocalized = tables["attributions"].filter(pl.col("start").is_null())["logit.1"]
    np.testing.assert_allclose(unlocalized, model.fitted_.scorer.intercepts[1], atol=1e-9)


def test_calibration_recovers_the_true_temperature():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(6000, 3))
    targets = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    _, scale = InnerFolds(targets, np.arange(6000), 3, 0).calibrate_scores(logits / 50)
    assert scale == pytest.approx(50, rel=0.05)


def test_confidence_matches_accuracy_on_new_participants():
    def make_study(seed, count):
        values = np.random.default_rng(seed).normal(size=(count, 20))
        return Study(
            make_recording(
                np.arange(20), row + 0.3 * (n % 2), f"r{n}", participant=f"p{n}", label=n % 2
            )
            for n, row in enumerate(values)
        )

    model = SM2MRSClassifier(**FAST_SETTINGS, movement=False).fit(make_study(0, 300))
    test = make_study(1, 800)
    probabilities = model.predict_proba(test)
    np.testing.assert_allclose(probabilities, softmax(model.explain(test).scores, axis=1))
    assert 0.65 < model.score(test) == pytest.approx(probabilities.max(axis=1).mean(), abs=0.06)


def test_released_model_refuses_probabilities():
    stored = ROOT / "tests" / "stored" / "format-2-mixture"
    with pytest.raises(InputError, match="not calibrated"):
        load_model(stored).predict_proba(load_study(stored / "recordings.csv"))


@pytest.mark.parametrize("prior", ["none", "markov"])
def test_recording_elbos_sum_to_the_training_elbo(prior):
    counts = np.random.default_rng(0).poisson(3, (30, 2)).astype(float)
    counts[4], counts[7, 0] = np.nan, np.nan
    posterior = make_random_posterior({"v": (Poisson(), counts)}, [10, 20], prior)
    elbo = run_sweep(posterior) + posterior.mixture.compute_divergence()
    assert posterior.compute_recording_elbos().sum() == pytest.approx(elbo)


def test_score_samples_approaches_the_exact_mixture_likelihood():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.choice([2, 20], (40, 200)))
    study = Study(
        make_recording(np.arange(200), row, f"r{n}", participant=f"p{n}", label=n % 2)
        for n, row in enumerate(counts)
    )
    settings = {"prior": "none", "patterns": 2, "slice_seconds": 1, "emissions": {"m": "poisson"}}
    model = SM2MRSClassifier(**settings, supervised_sweeps=0).fit(study)
    expected = logsumexp(poisson.logpmf(counts[:3, :, None], [2, 20]) - np.log(2), 2).sum(axis=1)
    actual = model.score_samples([*study[:3], replace(study[3], streams={})])
    np.testing.assert_allclose(actual, [*expected, np.nan], rtol=5e-3)


@pytest.mark.parametrize("cluster_count", [None, 11, 23])
def test_pattern_count_follows_separate_clusters(cluster_count):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(1000, 12))
    if cluster_count:
        points += 4 * rng.normal(size=(cluster_count, 12))[np.arange(1000) % cluster_count]
    assert count_separate_clusters(points, 30) == cluster_count


def test_compression_is_invertible_and_removes_skew():
    rng = np.random.default_rng(0)
    counts = (rng.random(5000) < 0.7) * rng.lognormal(4, 1.5, 5000)
    values = np.column_stack([counts, rng.normal(50, 1, 5000)])
    compression = Compression.fit(values)
    compressed = compression.compress(values)
    np.testing.assert_allclose(compression.expand(compressed), values, atol=1e-9)
    assert skew(counts) > 5 > 1.2 > np.abs(skew(compressed)).max()


def test_compression_resolves_the_low_mode_of_a_skewed_column():
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.uniform(0, 5, 400), rng.exponential(500, 600)])[:, None]
    zero, low, high = Compression.fit(values).compress(np.array([0, 5, 500]))
    assert low - zero > 0.15 * (high - zero)


def test_speed_view_is_in_the_units_of_the_data():
    time = np.arange(2000) / 50

    def make_recording(index):
        values = np.outer(time, [3, 4]) * (1 + index % 2)
        stream = Stream(time, values, ("x", "y"), units={"x": "px", "y": "px"})
        return Recording(f"r{index}", {"mouse": stream}, f"p{index}", index % 2)

    model = SM2MRSClassifier(**FAST_SETTINGS, patterns=2).fit(map(make_recording, range(8)))
    descriptions = model.pattern_table().filter(pl.col("pattern").str.contains("speed"))
    speeds = descriptions["description"].str.extract(r"speed at [\d.]+ s: (\d+) px/s")
    assert sorted(speeds) == ["10", "5"]


def test_turn_angles_of_sparse_counts_are_in_range_and_missing_at_rest():
    rng = np.random.default_rng(0)
    counts = rng.poisson(40, (4, 600)) * (rng.random((4, 600)) < 0.2)
    counts[:, 400:] = 0
    study = Study(
        make_recording(np.arange(600), row, f"r{n}", participant=f"p{n}", label=n % 2)
        for n, row in enumerate(counts)
    )
    spec, slices = MixtureSpec.fit_transform(study, MixtureSettings())
    values = spec.compressions["m.speed"].expand(slices.values["m.speed"])
    angles = values[:, spec.views["m.speed"].index("turn angle at 1 s")]
    assert 0 <= np.nanmin(angles) < np.nanmax(angles) <= 180 + 1e-6
    assert np.isnan(angles[slices.starts > 410]).all()
