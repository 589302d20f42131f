"""Ridge regression on label-free features, whose permutation test needs no refit."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import cholesky, qr, solve_triangular
from sklearn.linear_model import Ridge

from ...data.study import Recording, Study
from ...data.training_summary import TrainingSummary
from ...errors import InputError
from ..base import Model
from ..findings import Margins
from .features import BlockScaler, FeatureExtractor, list_block_subsets


@dataclass(eq=False, repr=False, kw_only=True)
class FastRidge(Model[Margins]):
    """Classifies by quantiles, pooled random convolutions, brief events and word frequencies.

    It uses the block of features, or all of them, that best predicts each training group from
    the others. After ``fit``, ``blocks_`` names its choice.

    :param penalty: the L2 penalty, for features whose expected squared norm is one
    :param new_participants: whether to choose the blocks on held-out groups, or else on held-out
        recordings
    :param seed: the seed of the random filters
    """

    penalty: float = 0.1
    new_participants: bool = True
    seed: int = 0

    def validate_params(self) -> None:
        if not (isinstance(self.penalty, Real) and 1e-6 <= float(self.penalty) <= 1e6):
            raise InputError(f"penalty must be from 1e-6 to 1e6, not {self.penalty!r}.")

    def fit(
        self, X: Iterable[Recording], y: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Fit to ``X``. ``y`` and ``groups`` override its labels and participants."""
        self.validate_params()
        study = Study(X).relabel(y, groups)
        self.trained_on_ = TrainingSummary.from_study(study)
        self.extractor_, blocks = FeatureExtractor.fit_transform(study, self.seed)
        self.scaler_ = BlockScaler.fit(blocks)
        targets, class_count = self.trained_on_.encode_labels(study), len(self.classes_)
        by_group = self.new_participants and len(set(study.groups)) > 1
        units = study.groups if by_group else np.arange(len(study))

        def score_blocks(names: list[str]) -> float:
            ridge = LeaveGroupOutRidge(self.scaler_.transform(blocks, names), units, self.penalty)
            return ridge.compute_correlations(targets[None], class_count)[0]

        self.blocks_ = max(list_block_subsets(blocks), key=score_blocks)
        features = self.scaler_.transform(blocks, self.blocks_)
        one_hot, weights = np.eye(class_count)[targets], compute_group_weights(units)
        priors = np.average(one_hot, axis=0, weights=weights)
        self.coef_ = Ridge(self.penalty).fit(features, one_hot / priors, weights).coef_
        # The mean of the class means, so that the decision does not favour the majority class.
        self.centre_ = np.average(features, axis=0, weights=weights * (one_hot @ (1 / priors)))
        return self

    def compute_findings(self, study: Study) -> Margins:
        features = self.scaler_.transform(self.extractor_.transform(study), self.blocks_)
        return Margins(study, self.classes_, (features - self.centre_) @ self.coef_.T)


class LeaveGroupOutRidge:
    """Closed-form leave-one-group-out predictions of a ridge that weights every group equally.

    They are linear in the targets, so any number of label permutations cost one matrix product.

    :param features: shape (recordings, features)
    :param groups: shape (recordings,)
    :param penalty: the L2 penalty
    """

    def __init__(self, features: np.ndarray, groups: np.ndarray, penalty: float) -> None:
        self.weights = compute_group_weights(groups)
        self._sqrt_weights = np.sqrt(self.weights)[:, None]
        centred = features - np.average(features, axis=0, weights=self.weights)
        design = self._sqrt_weights * centred
        if design.shape[1] > len(design):  # Reduce the columns, preserving the Gram matrix.
            design = qr(design.T, mode="r")[0][: len(design)].T
        upper = cholesky(design.T @ design + penalty * np.eye(design.shape[1]))
        intercept = self._sqrt_weights / np.linalg.norm(self._sqrt_weights)
        # The hat matrix H is the product of this factor with its transpose.
        self._factor = np.hstack([intercept, solve_triangular(upper, design.T, trans="T").T])
        _, group_index, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        self._group_count, self._corrections = len(sizes), []
        order = np.argsort(group_index, kind="stable")
        for size in np.unique(sizes):  # Groups of one size are stacked: shape (groups, size).
            rows = order[sizes[group_index[order]] == size].reshape(-1, size)
            basis, singular_values, _ = np.linalg.svd(self._factor[rows], full_matrices=False)
            leverages = singular_values[:, None] ** 2
            self._corrections.append((rows, basis, basis * leverages / (1 - leverages)))

    def predict_centred(self, targets: np.ndarray) -> np.ndarray:
        """Return held-out predictions minus the other groups' mean, shape (recordings, columns)."""
        scaled = self._sqrt_weights * targets
        residuals = scaled - self._factor @ (self._factor.T @ scaled)
        total, training_sums = self.weights @ targets, np.empty_like(residuals)
        for rows, basis, scaled_basis in self._corrections:
            # Multiplies by the inverse of the group's block of I - H.
            residuals[rows] += scaled_basis @ (basis.mT @ residuals[rows])
            training_sums[rows] = total - self.weights[rows][:, None] @ targets[rows]
        training_means = training_sums / (self._group_count - 1)
        return targets - residuals / self._sqrt_weights - training_means

    def compute_correlations(self, labellings: np.ndarray, class_count: int) -> np.ndarray:
        """Correlate each labelling with its held-out predictions.

        :param labellings: class indices, shape (labellings, recordings)
        :param class_count: the number of classes
        :return: shape (labellings,)
        """
        one_hot = (labellings.T[:, None] == np.arange(class_count)[:, None]).astype(float)
        priors = np.tensordot(self.weights, one_hot, 1) / self.weights.sum()
        targets = (one_hot - priors) / np.sqrt(priors)
        predicted = self.predict_centred(targets.reshape(len(one_hot), -1)).reshape(targets.shape)
        covariance, predicted_variance, target_variance = (
            np.einsum("r,rcl,rcl->l", self.weights, left, right)
            for left, right in ((predicted, targets), (predicted, predicted), (targets, targets))
        )
        return covariance / np.sqrt(target_variance * (predicted_variance + 1e-9))


def compute_group_weights(groups: np.ndarray) -> np.ndarray:
    """Return a weight for each recording, such that the weights of each group sum to one."""
    _, group_index, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return 1 / sizes[group_index]
