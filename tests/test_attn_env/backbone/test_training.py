import numpy as np
import pytest
import torch
from helpers import make_recording

from attn_env import Study, pretrain
from attn_env.backbone.augmentation import Augmenter
from attn_env.backbone.training import SupervisedTrainer, pool_window_logits
from attn_env.data.lengths import Lengths
from attn_env.data.tiles import BinnedStudy, TileSampler
from attn_env.errors import NonFiniteError


def test_resampled_offsets_remove_participant_and_preserve_class_difference():
    offsets, targets = np.array([-1.0, 1.0, -1.0, 1.0]), np.array([0, 0, 1, 1])
    study = Study(
        make_recording(np.arange(8), np.full(8, level)) for level in offsets + 5 * targets
    )
    sampler = TileSampler(
        BinnedStudy.from_study(study, Lengths(bin_seconds=1, tile=4, window=1)), targets
    )
    rng = np.random.default_rng(0)
    tiles = sampler.sample_tiles(rng.random((8000, 2)))
    levels = Augmenter(sampler, np.array([False]), np.arange(4))(tiles, rng)[:, 0, 0]
    by_participant = [levels[tiles.recording == index] for index in range(4)]
    assert [values.mean() for values in by_participant] == pytest.approx([0, 0, 5, 5], abs=0.1)
    assert [values.std() for values in by_participant] == pytest.approx([1] * 4, abs=0.1)


def test_window_loss_updates_only_convolutions_and_window_head(small_model):
    backbone = small_model.backbone_
    encoded = backbone.encode(torch.randn(3, 60, 14))
    outputs = encoded.bin_logits, encoded.mask
    torch.testing.assert_close(backbone.apply_window_head(encoded.values), outputs)
    loss = pool_window_logits(*outputs, 10)[:, 0].sum()
    names, weights = zip(*backbone.named_parameters(), strict=True)
    gradients = torch.autograd.grad(loss, weights, allow_unused=True)
    updated = {
        name for name, gradient in zip(names, gradients, strict=True) if gradient is not None
    }
    assert updated == {name for name in names if "convolutions" in name or "window_head" in name}


def test_divergence_error_names_the_quantity(small_study):
    with pytest.raises(NonFiniteError, match=r"the (salience|\w+ loss|network's gradient) is not"):
        pretrain(small_study, width=4, updates=10, learning_rate=1e30)


class LinearTrainer(SupervisedTrainer):
    """Minimises the sum of the weights, and records the mode of the network."""

    logged_losses = ("sum",)

    def sample_tiles(self):
        return None

    def compute_losses(self, tiles, glimpses):
        assert self.network.training
        return {"sum": self.network.weight.sum()}


def test_training_loop_matches_adamw_with_warmup_and_cosine_decay():
    network = torch.nn.Linear(1, 1, bias=False)
    weight, expected_losses, progress = network.weight.item(), [], []
    for fraction in (np.arange(20) + 0.5) / 20:
        expected_losses.append(weight)
        learning_rate = 0.1 * min(10 * fraction, (1 + np.cos(np.pi * fraction)) / 2)
        weight -= learning_rate * (1 + 0.1 * weight)  # Adam's step is 1 for a constant gradient.
    trainer = LinearTrainer(network, learning_rate=0.1, total_updates=20)
    trainer.train(20, progress.append)
    assert trainer.curves["sum"] == pytest.approx(expected_losses, abs=1e-5)
    assert progress == pytest.approx(np.arange(1, 21) / 20)
    assert not network.training
