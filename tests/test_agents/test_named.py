"""The controls and ablations."""

import pickle
from importlib.metadata import entry_points

import numpy as np
import pytest
import torch
from helpers import activate_sources
from scipy import stats
from sklearn.base import clone

from agents import named
from agents.policies.on_policy import PaperHead
from agents.settings import MODEL_PRESETS
from agents.training.factory import AgentFactory
from attn_env import AttentionVecEnv, InputError, load_model
from attn_env.backbone.episodes import Episodes, select_most_salient
from attn_env.env.task import make_task
from attn_env.models.hit_rate import compute_hit_rates


@pytest.fixture(scope="module")
def fitted(small_study):
    models = [cls(width=4, updates=2) for cls in named.PRESET_CLASSES.values()]
    models = [m.set_params(overview=min(m.overview, 4)).fit(small_study[::3]) for m in models]
    return {m.name: activate_sources(m) if m.ensemble_ else m for m in models}


@pytest.fixture
def tiles():
    return np.random.default_rng(0).normal(size=(3, 60, 14)).astype(np.float32)


@pytest.mark.parametrize("name", MODEL_PRESETS)
def test_each_preset_is_registered_and_round_trips(name, fitted, small_study, tmp_path):
    model, study = fitted[name], small_study[:4]
    assert entry_points(group="attn_env.models")[name].load() is type(model)
    assert (
        pickle.loads(pickle.dumps(clone(model))).get_params().items() >= MODEL_PRESETS[name].items()
    )
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model")
    together = model.predict_proba(small_study[:6])[:4]
    np.testing.assert_allclose(loaded.predict_proba(study[::-1])[::-1], together, atol=1e-5)
    if name == "dts-only":
        load_model(tmp_path / "model").explain(study).save_pictures(tmp_path, "")
        assert (tmp_path / "attention.png").read_bytes().startswith(b"\x89PNG")


def test_fixed_rules_select_uniform_or_most_salient_windows(fitted, small_study):
    starts = fitted["random-windows"].compute_attention(small_study).starts
    assert stats.chisquare(np.bincount(starts.ravel(), minlength=51)).pvalue > 0.001
    attention = fitted["most-salient"].compute_attention(small_study)
    assert (attention.starts[..., 0] == attention.salience.argmax(1)[:, None]).all()
    assert (np.abs(np.diff(attention.starts)) == 2).all()


def test_dts_only_has_no_windows_and_no_env(fitted, small_study):
    model = fitted["dts-only"]
    assert model.attended_windows(small_study).is_empty()
    assert compute_hit_rates(model.compute_attention(small_study)) is None
    with pytest.raises(InputError, match="no windows to choose"):
        AttentionVecEnv(backbone=model.backbone_)


@pytest.mark.parametrize(("name", "ignores_tile"), [("attention-only", True), ("dts-era", False)])
def test_initial_state_ignores_the_tile_only_without_pooling(name, ignores_tile, fitted, tiles):
    first, second, _ = Episodes.from_tiles(fitted[name].backbone_, tiles).state
    assert torch.allclose(first, second) == ignores_tile


def test_soft_attention_matches_reference_and_trains_its_query(fitted, tiles):
    backbone = fitted["soft-attention"].backbone_
    tiles[0, 40:] = np.nan
    episodes = Episodes.from_tiles(backbone, tiles)
    episodes.finish(select_most_salient)
    features, pooled = episodes.encoded.features[0, :40], episodes.encoded.pooled[0]
    state = episodes.states[0][0]
    for _ in range(5):
        weights = (features @ backbone.query(state) / np.sqrt(features.shape[1])).softmax(0)
        state = backbone.state_cell(torch.cat([pooled, weights @ features]), state)
    torch.testing.assert_close(episodes.state[0], state)
    assert torch.autograd.grad(episodes.compute_logits().sum(), backbone.query.weight)[0].any()


def test_paper_reward_is_correctness_plus_policy_variance():
    model = AgentFactory(named.Paper(envs=3, bonus_weight=0.3)._build_settings()).build_model(
        make_task()
    )
    torch.nn.init.normal_(model.policy.action_net.layer.weight)
    observations = model.env.reset()
    assert observations.shape == (3, 32)
    for _ in range(6):
        raw = model.policy.action_net.layer(torch.tensor(observations)).detach().numpy()
        nu, excess, beta = np.logaddexp(0, raw.reshape(3, 4, 2)[:, 1:]).transpose(1, 0, 2) + 1e-6
        observations, rewards, _, infos = model.env.step(np.zeros((3, 2)))
        expected = 0.3 * (beta / (nu * excess)).sum(1)
        np.testing.assert_allclose([info["bonus"] for info in infos], expected, rtol=1e-4)
        np.testing.assert_allclose(rewards, expected + [i["correctness"] for i in infos], rtol=1e-4)


@pytest.mark.parametrize("bias", [-1e4, 0.0, 1e4])
def test_paper_head_has_known_initial_variance_and_stays_finite(bias):
    head = PaperHead(3, 1)
    torch.nn.init.constant_(head.layer.bias, bias)
    components = head(torch.zeros(1, 3))[1]
    assert components.epistemic.isfinite()
    assert components.log_prob(torch.tensor(1e6)).isfinite()
    assert bias or components.epistemic.item() == pytest.approx(1.4427, abs=1e-4)
