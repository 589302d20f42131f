"""The classifier that reads glimpses alone, and its training."""

import numpy as np
import torch
from helpers import property_test
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import conv1d

from attn_env.backbone.glimpse_classifier import SHAPE_SCALE, GlimpseClassifier, GlimpseEpisodes
from attn_env.backbone.glimpse_training import train_glimpse_classifier


def sample_episodes(rng, count, steps=3, width=4):
    """Return episodes whose class shifts channel 0 in the glimpses of the first half only."""
    labels, positions = rng.integers(2, size=count), rng.random((count, steps))
    values = rng.normal(size=(count, steps, width, 2)).astype(np.float32)
    shifts = np.where(positions < 0.5, 2 * labels[:, None] - 1, rng.choice([-1, 1], (count, 1)))
    values[..., 0] += 2 * shifts[..., None]
    values[rng.random(values.shape) < 0.1] = np.nan
    return GlimpseEpisodes(values, positions, rng.integers(steps + 1, size=count), labels)


def build_classifier():
    torch.manual_seed(0)
    return GlimpseClassifier(2, 2, width=8)


@property_test
@given(st.integers(0, 2**31), st.integers(1, 4), st.integers(1, 7))
def test_prefix_probabilities_match_each_reversed_prefix_alone(seed, steps, width):
    classifier = build_classifier()
    episodes = sample_episodes(np.random.default_rng(seed), 3, steps, width)
    actual = classifier.predict_prefix_proba(episodes)
    for row, step in np.ndindex(3, steps + 1):
        order = np.arange(min(step, episodes.counts[row]))[::-1]
        values, positions = episodes.values[row, order], episodes.positions[row, order]
        alone = GlimpseEpisodes(values[None], positions[None], np.array([len(order)]), np.zeros(1))
        np.testing.assert_allclose(actual[row, step], classifier.predict_proba(alone)[0], atol=1e-6)


def test_filters_equal_a_padded_convolution():
    classifier, values, outputs = build_classifier(), torch.randn(3, 6, 2), []
    classifier.filters.register_forward_hook(lambda *call: outputs.append(call[-1].clone()))
    classifier.embed(values, torch.zeros(3))
    kernels = classifier.filters.weight.unflatten(1, (-1, 2)).mT
    shapes = SHAPE_SCALE * (values - values.mean(1, keepdim=True))
    expected = conv1d(shapes.mT, kernels, classifier.filters.bias, padding="same")
    torch.testing.assert_close(outputs[0].permute(1, 2, 0), expected)


def test_training_learns_which_positions_are_informative():
    rng = np.random.default_rng(0)
    classifier = train_glimpse_classifier(lambda count: sample_episodes(rng, count), 2)
    test = sample_episodes(rng, 500)._replace(counts=np.ones(500, dtype=int))
    confidence = classifier.predict_proba(test)[np.arange(500), test.labels]
    assert confidence[test.positions[:, 0] < 0.4].mean() > 0.9
    assert abs(confidence[test.positions[:, 0] > 0.6] - 0.5).mean() < 0.15
