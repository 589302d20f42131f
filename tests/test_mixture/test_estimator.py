import pickle
import re
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import pytest
from helpers import make_recording, map_streams
from scipy.special import digamma
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GroupKFold, cross_val_score

from attn_env import InputError, Recording, Stream, Study, Tokens, load_model, simulate_narration
from mixture import SM2MRSClassifier
from mixture.distributions import gamma_divergence
from mixture.emissions import Emission
from mixture.recovery import recovery
from mixture.settings import MixtureSettings
from mixture.training import train_mixture

FAST_SETTINGS = {"prior": "markov", "restarts": 1, "supervised_sweeps": 3, "movement": False}


@pytest.fixture(scope="module")
def narration():
    study, truth = simulate_narration(750, seed=7)
    return study[:600], study[600:], truth


@pytest.fixture(scope="module")
def model(narration):
    return SM2MRSClassifier().fit(narration[0])


def make_level_study(count=40, seed=0, slices=30):
    """Return a one-channel study in which class 1 has more high values."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(count, slices)) + 5 * (rng.random((count, slices)) < 0.1)
    values[1::2] += 5 * (rng.random((count // 2, slices)) < 0.5)
    return Study(
        make_recording(np.arange(slices), row[:slices], f"r{n}", participant=f"p{n}", label=n % 2)
        for n, row in enumerate(values)
    )


def test_default_model_recovers_simulator_ground_truth(model, narration):
    _, test, truth = narration
    scores = recovery(model, test, truth)
    assert min(scores["Gaze"], scores["Speech"], scores["Precision"], scores["Recall"]) >= 0.9
    assert scores["States"] >= 0.92
    assert model.fitted_.mixture.views["gaze.map"].pattern_count == 16
    assert model.score(test, test.labels) > 0.8
    assert model.converged_
    assert np.diff(model.elbos_).min() >= 0
    assert model.elbos_[7] >= max(elbos[-1] for elbos in model.fitted_.history.elbos[1:])


def test_contributions_sum_to_scores(model, narration):
    test = narration[1][:30]
    table = model.contributions(test)
    sums = table.group_by("recording", maintain_order=True).agg(pl.col("^score.*$").sum())
    assert sums["recording"].to_list() == test.names
    np.testing.assert_allclose(sums.drop("recording"), model.decision_function(test), atol=1e-12)
    selected = model.pattern_table().filter("selected")["pattern"]
    assert set(table["pattern"]) == {"intercept", *selected}
    shares = model.transform(test)
    for view, columns in model.fitted_.mixture.columns.items():
        np.testing.assert_allclose(shares[:, columns].sum(axis=1), 1)
        assert model.get_feature_names_out()[columns.start] == f"{view} 1"


def test_contributions_sum_to_scores_beside_unscorable_recording(model, narration):
    test = [*narration[1][:5], replace(narration[1][5], streams={}, tokens={})]
    findings = model.explain(test)
    assert findings.is_scored.tolist() == [True] * 5 + [False]
    table = findings.build_tables()["contributions"]
    sums = table.group_by("recording", maintain_order=True).agg(pl.col("^score.*$").sum())
    np.testing.assert_allclose(sums.drop("recording"), findings.scores, atol=1e-12)
    np.testing.assert_allclose(findings.scores[:5], model.decision_function(test[:5]), atol=1e-9)


def test_numpy_integers_are_accepted(tmp_path):
    integers = {"states": 2, "restarts": 1, "supervised_sweeps": 1, "seed": 3}
    expected = SM2MRSClassifier(prior="markov", view_patterns={"m": 3}, **integers).fit(
        make_level_study()
    )
    numpy_integers = {name: np.int64(value) for name, value in integers.items()}
    model = SM2MRSClassifier(prior="markov", view_patterns={"m": np.int32(3)}, **numpy_integers)
    model.fit(make_level_study()).save(tmp_path / "model")
    scores = load_model(tmp_path / "model").decision_function(make_level_study())
    np.testing.assert_allclose(scores, expected.decision_function(make_level_study()), atol=1e-12)


def test_every_parameter_is_documented_and_has_the_settings_default():
    parameters = SM2MRSClassifier().get_params()
    assert set(re.findall(r":param (\w+):", SM2MRSClassifier.__doc__)) == set(parameters)
    assert parameters == MixtureSettings().model_dump() | {"verbose": False}


@pytest.mark.parametrize("class_count", [2, 10])
def test_progress_is_monotonic_without_large_jumps(class_count):
    fractions, study = [], make_level_study().relabel(np.arange(40) % class_count)
    train_mixture(study, MixtureSettings(**FAST_SETTINGS), fractions.append)
    assert fractions[-1] == 1
    assert 0 <= np.diff(fractions).min() <= np.diff(fractions).max() < 0.2


def test_prediction_is_independent_of_labels_and_batch(model, narration):
    test = narration[1][:30]
    batch_scores = model.decision_function(test)
    single_scores = [
        model.decision_function([replace(r, label=None, participant=None)]) for r in test[:8]
    ]
    np.testing.assert_allclose(np.vstack(single_scores), batch_scores[:8], atol=1e-9)


def test_save_and_pickle_round_trip(model, narration, tmp_path):
    model.save(tmp_path / "model")
    test = narration[1][:30]
    for restored in (load_model(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(
            restored.decision_function(test), model.decision_function(test), atol=1e-12
        )
        assert restored.pattern_table().equals(model.pattern_table())
        assert restored.state_table().equals(model.state_table())
        assert restored.get_params() == model.get_params()
        assert len(restored.seen([*narration[0][:3], *narration[1]])) == 3


def test_degenerate_recordings_get_finite_scores(model, narration):
    typical = narration[1][0]
    gaze, speech = typical.streams["gaze"], typical.tokens["speech"]
    degenerate = [
        replace(typical, tokens={"speech": Tokens(speech.time, ["unheard"] * len(speech.time))}),
        replace(typical, tokens={}),
        replace(typical, streams={}),
        replace(typical, streams={"gaze": Stream([0], [[1e9, -1e9]], gaze.channels)}, tokens={}),
        replace(typical, streams={}, tokens={}),
    ]
    findings = model.compute_findings(Study(degenerate))
    assert np.isfinite(findings.shares).all()
    np.testing.assert_array_equal(findings.scores[-1], model.fitted_.scorer.intercepts)
    assert findings.build_slice_table().head(5)["speech.token"].is_null().all()
    empty = replace(typical, streams={"gaze": Stream([], np.empty((0, 2)), gaze.channels)})
    predicted = model.predict([replace(empty, tokens={"speech": Tokens([], [])})])
    assert predicted.tolist() == [model.classes_[np.argmax(model.trained_on_.class_shares)]]
    tables = model.explain([replace(empty, tokens={"speech": Tokens([], [])})]).build_tables()
    assert [len(tables[name]) for name in ("attributions", "examples", "slices")] == [0, 0, 0]
    with pytest.raises(InputError, match=r"speech\.token"):
        model.predict(degenerate[1:2])


@pytest.mark.parametrize(
    "option",
    [
        {"prior": "none"},
        {"classifier": "logistic"},
        {"classifier": "dense"},
        {"classifier": "l1"},
        {"classifier": "unpruned", "centre_shares": False},
        {"emissions": {"m": "fixed-gaussian"}},
    ],
    ids=str,
)
def test_each_variant_learns(option):
    fitted, test = (
        SM2MRSClassifier(**FAST_SETTINGS | option).fit(make_level_study()),
        make_level_study(seed=1),
    )
    assert fitted.score(test, test.labels) >= 0.9
    if option.get("classifier") in ("logistic", "dense", "unpruned"):
        assert fitted.pattern_table().filter(pl.col("share") > 0.01)["selected"].all()


def test_cvxpy_and_fast_solver_give_same_scores():
    fast, slow = (
        SM2MRSClassifier(**FAST_SETTINGS, patterns=3, solver=solver)
        .fit(make_level_study(16))
        .decision_function(make_level_study(seed=1))
        for solver in ("fast", "cvxpy")
    )
    assert fast.std() > 0.5
    np.testing.assert_allclose(fast, slow, atol=0.02)


def test_unselected_modalities_are_not_required(narration):
    fitted = SM2MRSClassifier(**FAST_SETTINGS, modalities=("speech",)).fit(narration[0][:300])
    test = Study(replace(r, streams={}) for r in narration[1])
    assert fitted.score(test, test.labels) > 0.6


def test_supervised_sweeps_improve_accuracy():
    rng = np.random.default_rng(0)

    def make_recording(index):
        """Return one class-specific word, so that co-occurrence cannot reveal the classes."""
        words = [f"w{2 * rng.integers(10) + index % 2}"]
        return Recording(str(index), {}, str(index), index % 2, tokens={"t": Tokens([0], words)})

    train, test = Study(map(make_recording, range(200))), Study(map(make_recording, range(200)))
    settings = {
        "prior": "none",
        "patterns": 2,
        "classifier": "dense",
        "cost": 10,
        "slice_seconds": 1,
        "word_weights": False,
    }
    unsupervised, supervised = (
        SM2MRSClassifier(**settings, supervised_sweeps=sweeps).fit(train).score(test, test.labels)
        for sweeps in (0, 20)
    )
    assert supervised > unsupervised + 0.1


def test_shares_are_invariant_to_units_and_channel_order(small_study):
    def convert_units(stream):
        factors = [100 if name[-1] in "xy" else 37 for name in stream.channels]
        values = stream.values * factors - 7
        return Stream(stream.time, values[:, ::-1], stream.channels[::-1])

    original, converted = (
        SM2MRSClassifier(**FAST_SETTINGS | {"movement": True}, patterns=3).fit_transform(study)
        for study in (small_study, map_streams(small_study, convert_units))
    )
    np.testing.assert_allclose(original, converted, atol=1e-3)


def make_constant(stream):
    return Stream(stream.time, np.full((len(stream.time), 3), 0.1), ("x", "y", "z"))


@pytest.mark.parametrize("prior", ["gru", "none"])
@pytest.mark.parametrize(
    ("study", "settings"),
    [
        (make_level_study(4, slices=3), {"patterns": 50}),
        (make_level_study(slices=1), {}),
        (make_level_study(2), {}),
        (map_streams(make_level_study(), make_constant), {}),
        (Study(replace(r, tokens={"t": Tokens([0], [r.name])}) for r in make_level_study()), {}),
        (Study([*make_level_study(), Recording("empty", {}, "p0", 0)]), {}),
    ],
    ids=["few points", "one slice", "two recordings", "constant", "no word twice", "empty"],
)
def test_degenerate_studies_give_finite_results(study, settings, prior, tmp_path):
    settings = settings | {"restarts": 1, "supervised_sweeps": 1, "tolerance": 0.1}
    fitted = SM2MRSClassifier(prior=prior, **settings).fit(study)
    fitted.save(tmp_path / "model")
    assert np.isfinite(fitted.elbos_).all()
    assert np.isfinite(fitted.decision_function(study)).all()
    assert np.isfinite(fitted.transform(study)).all()
    table = fitted.pattern_table().with_columns(pl.col("selection_frequency").fill_null(0))
    assert np.isfinite(table.select(pl.col(pl.Float64))).all()


@pytest.mark.parametrize("settings", [{}, {"penalty": 1e6}])
def test_empty_selection_predicts_majority_class_with_caveat(settings):
    study = make_level_study() if settings else map_streams(make_level_study(), make_constant)
    study = study.relabel(["rare"] * 12 + ["common"] * 28)
    findings = SM2MRSClassifier(**FAST_SETTINGS, **settings).fit(study).explain(study)
    assert set(findings.predicted) == {"common"}
    assert "No pattern was selected" in findings.list_caveats()[0]


def test_grouped_inner_folds_do_not_reward_participant_identity():
    rng = np.random.default_rng(0)
    study = Study(
        make_recording(
            np.arange(20),
            rng.normal(n // 6, 0.1, 20),
            str(n),
            participant=str(n // 6),
            label=n // 6 % 2,
        )
        for n in range(72)
    )
    selected = [
        SM2MRSClassifier(**FAST_SETTINGS, patterns=12, new_participants=new)
        .fit(study)
        .pattern_table()["selected"]
        .sum()
        for new in (True, False)
    ]
    assert selected[0] == 0 < selected[1]


@dataclass(frozen=True)
class Exponential(Emission):
    prior_rate: float = 1.0

    name = "test-exponential"
    reads = ("mean",)

    def posterior(self, count, sums):
        return 1 + count, self.prior_rate + sums[0]

    def coefficients(self, posterior):
        shape, rate = posterior
        return digamma(shape) - np.log(rate), -shape / rate

    def divergence(self, posterior):
        return gamma_divergence(*posterior, 1.0, self.prior_rate)

    def mean(self, posterior):
        return posterior[1] / posterior[0]


@pytest.mark.parametrize("family", ["poisson", "bernoulli", "test-exponential"])
def test_other_families_learn_and_are_stored_by_name(family, tmp_path):
    def convert_to_counts(stream):
        return Stream(stream.time, np.floor(stream.values / 2.5).clip(0), stream.channels)

    train, test = (
        map_streams(make_level_study(), convert_to_counts),
        map_streams(make_level_study(seed=1), convert_to_counts),
    )
    SM2MRSClassifier(**FAST_SETTINGS, patterns=3, emissions={"m": family}).fit(train).save(
        tmp_path / "m"
    )
    assert SM2MRSClassifier.load(tmp_path / "m").score(test, test.labels) >= 0.9


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"states": 0}, "states=0"),
        ({"emissions": {"m": "os.system"}}, "no emission family 'os.system'"),
        ({"emissions": {"m": "categorical"}}, "cannot describe m.values"),
        ({"emissions": {"m": "poisson"}}, "needs counts"),
        ({"view_patterns": {"gaze": 3}}, "no view 'gaze', only 'm.direction', 'm.speed'"),
        ({"modalities": ("gaze",)}, "no 'gaze'; it has 'm.a'"),
        ({"relative_to": "m"}, "needs one pair of x and y"),
        ({"slice_seconds": 1e-7}, "too short for samples 1 s apart"),
    ],
)
def test_invalid_setting_raises_with_cause(settings, cause):
    with pytest.raises(InputError, match=cause):
        SM2MRSClassifier(**settings).fit(make_level_study())


def test_sklearn_cross_validation_and_convergence_warning():
    study, folds = make_level_study(), GroupKFold(2)
    options = {"groups": study.groups, "cv": folds, "scoring": "roc_auc"}
    assert (
        cross_val_score(SM2MRSClassifier(**FAST_SETTINGS), study, study.labels, **options).min()
        > 0.9
    )
    with pytest.raises(NotFittedError):
        SM2MRSClassifier().predict(study)
    with pytest.warns(ConvergenceWarning, match="after 2 sweeps"):
        SM2MRSClassifier(**FAST_SETTINGS, sweeps=2).fit(study)


def test_vocabulary_excludes_words_of_one_participant():
    study = Study(
        replace(
            r, participant=f"p{n // 4}", tokens={"t": Tokens([0, 1], ["Hello", f"name{n // 4}"])}
        )
        for n, r in enumerate(make_level_study())
    )
    assert SM2MRSClassifier(**FAST_SETTINGS).fit(study).fitted_.spec.views["t.token"] == ["hello"]
