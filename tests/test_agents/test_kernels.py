"""The random kernels, and the Haar inputs of the level pyramid, against direct computations."""

import numpy as np
import pytest
import torch
from helpers import make_recording

from agents.convolutions import HAAR_WIDTHS, LevelPyramid
from agents.kernels import KERNEL_SIZE, RIDGE_PENALTY, RandomKernels
from attn_env import Study
from attn_env.backbone.settings import BackboneSettings
from attn_env.backbone.spec import BackboneSpec
from attn_env.backbone.tile_classifier import build_network_inputs

BIN_COUNT = 130


@pytest.fixture(scope="module")
def inputs():
    """The specification, inputs and mask of twelve recordings in three classes."""
    values = np.random.default_rng(0).normal(size=(12, BIN_COUNT, 2))
    time = np.arange(BIN_COUNT)
    study = Study(make_recording(time, v, str(i), label=i % 3) for i, v in enumerate(values))
    spec, binned = BackboneSpec.fit(study, BackboneSettings())
    tiles = torch.tensor(binned.values[:-1]).view(12, BIN_COUNT, -1)
    return spec, *build_network_inputs(tiles, spec)


@pytest.fixture
def network(inputs):
    spec, values, mask = inputs
    torch.manual_seed(0)
    network = RandomKernels(spec, BIN_COUNT)
    network.fit_thresholds([(values, mask)], seed=0)
    return network


def test_features_match_a_dilated_convolution(network, inputs):
    _, values, mask = inputs
    weight = network.kernels[-1].unflatten(0, (KERNEL_SIZE, 2)).permute(2, 1, 0)
    responses = torch.conv1d(values[..., :2].mT, weight, stride=2, padding=64, dilation=16)
    expected = (responses > network.thresholds[0, -len(weight) :, None]).float().mean(2)
    features = network.compute_features(values, mask).view(12, *network.thresholds.shape)
    torch.testing.assert_close(features[:, 0, -len(weight) :], expected, atol=0.02, rtol=0)


def test_held_out_logits_match_refitting_and_terms_sum_to_the_logits(network, inputs):
    _, values, mask = inputs
    features, targets, groups = (
        network.compute_features(values, mask),
        np.arange(12) % 3,
        np.arange(12) // 2,
    )
    actual = network.fit_head(features, targets, groups).numpy()

    rows = features.double().numpy()
    rows = (rows - rows.mean(0)) / (rows.std(0) + 0.01)
    mean_norm, labels = np.square(rows).sum(1).mean() + 1, np.eye(3)[targets] - 1 / 3
    gram = rows @ rows.T + mean_norm

    def refit_ridge(is_train):
        penalty = RIDGE_PENALTY * mean_norm * np.eye(is_train.sum())
        duals = np.linalg.solve(gram[is_train][:, is_train] + penalty, labels[is_train])
        return gram[:, is_train] @ duals

    for group in range(6):
        expected = refit_ridge(groups != group)[groups == group]
        np.testing.assert_allclose(actual[groups == group], expected, atol=1e-6)
    logits = network(values, mask)[0].terms.sum(-1).numpy()
    np.testing.assert_allclose(logits - logits.mean(0), refit_ridge(groups >= 0), atol=1e-3)


def test_haar_inputs_are_differences_of_means_where_no_bin_is_missing(inputs):
    spec, values, mask = inputs
    values = values[:1].clone()
    values[0, 60] = 0
    actual = LevelPyramid(spec, [4]).eval().select_inputs(values, mask[:1])[0, :, 5::2]
    levels, expected = values[0, :, 0], torch.zeros(BIN_COUNT, len(HAAR_WIDTHS))
    for column, width in enumerate(HAAR_WIDTHS):
        for index in range(width, BIN_COUNT - width + 1):
            before, after = levels[index - width : index], levels[index : index + width]
            expected[index, column] = (after.mean() - before.mean()) * (before * after).all()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
