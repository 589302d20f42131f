"""The evidential action distribution: a mixture with one Student-t at every window start."""

import math
from typing import NamedTuple, Self

import torch
from stable_baselines3.common.distributions import Distribution
from torch import Tensor, nn

from attn_env.env.spaces import Layout
from attn_env.errors import InputError

MIN_DEVIATION, DEVIATION_RANGE = 0.04, 0.5
MAX_EVIDENCE_FOR_ALPHA = 96
FILTER_COUNT, KERNEL_SIZE = 8, 5
KNOT_COUNT = 16
BOUNDS_TOLERANCE = 1e-3


class NormalInverseGamma(NamedTuple):
    """A distribution over a Gaussian's mean and variance. The four tensors broadcast together.

    ``log_prob``, ``entropy`` and ``approximate_cdf`` are those of its predictive Student-t.
    """

    gamma: Tensor
    nu: Tensor
    alpha: Tensor
    beta: Tensor

    @classmethod
    def from_uncertainty(cls, gamma: Tensor, uncertainty: Tensor, deviation: Tensor) -> Self:
        """Build it from ``uncertainty``, nu ** -0.5, and the aleatoric standard ``deviation``."""
        nu = uncertainty.clamp(1e-4, 1).pow(-2)
        alpha = 2 + nu.clamp(max=MAX_EVIDENCE_FOR_ALPHA) / 2
        return cls(gamma, nu, alpha, (alpha - 1) * deviation.square())

    @property
    def aleatoric(self) -> Tensor:
        """The expected variance of an action."""
        return self.beta / (self.alpha - 1)

    @property
    def epistemic(self) -> Tensor:
        """The variance of the mean."""
        return self.aleatoric / self.nu

    @property
    def degrees_of_freedom(self) -> Tensor:
        """The degrees of freedom of the Student-t."""
        return 2 * self.alpha

    @property
    def scale(self) -> Tensor:
        """The scale of the Student-t: the square root of the paper's equation 7."""
        return (self._compute_dispersion() / self.degrees_of_freedom).sqrt()

    def get_uncertainties(self) -> dict[str, Tensor]:
        """Return the epistemic and the aleatoric variance by name."""
        return {"epistemic": self.epistemic, "aleatoric": self.aleatoric}

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log density at ``value``.

        ``torch.distributions.StudentT`` broadcasts first, and so evaluates lgamma per anchor.
        """
        dispersion = self._compute_dispersion()
        distance = (value - self.gamma).square() / dispersion
        return self._compute_log_peak(dispersion).addcmul(-0.5 - self.alpha, distance.log1p())

    def entropy(self) -> Tensor:
        """Return the differential entropy."""
        exponent = self.alpha + 0.5
        tail_term = exponent * (exponent.digamma() - self.alpha.digamma())
        return tail_term - self._compute_log_peak(self._compute_dispersion())

    def approximate_cdf(self, value: Tensor) -> Tensor:
        """Return Wallace's (1959) normal approximation; torch has no incomplete beta function."""
        df, t = self.degrees_of_freedom, (value - self.gamma) / self.scale
        z = (df * (t.square() / df).log1p()).sqrt().copysign(t)
        return torch.special.ndtr(z * (8 * df + 1) / (8 * df + 3))

    def to_student_t(self) -> torch.distributions.StudentT:
        """Return the predictive distribution."""
        return torch.distributions.StudentT(
            self.degrees_of_freedom, self.gamma, self.scale, validate_args=False
        )

    def _compute_dispersion(self) -> Tensor:
        """Return the degrees of freedom times the squared scale."""
        return self.beta * (2 + 2 / self.nu)

    def _compute_log_peak(self, dispersion: Tensor) -> Tensor:
        """Return the log density at ``gamma``."""
        constant = (self.alpha + 0.5).lgamma() - self.alpha.lgamma() - math.log(math.pi) / 2
        return constant.sub(dispersion.log(), alpha=0.5)


class EvidentialHead(nn.Module):
    """Maps observations to each window's anchor logits and Normal-Inverse-Gamma parameters.

    The attribute names of the layers are the weight names in stored models.

    :param layout: the sizes of the observation's parts
    :param window_count: the number of windows in an action
    :param steering: units of the hidden layer from the state to the logits; 0 for no such layer
    """

    anchors: Tensor

    def __init__(self, layout: Layout, window_count: int, steering: int = 0) -> None:
        super().__init__()
        self.layout = layout
        centres = (torch.arange(layout.starts) + 0.5) / layout.starts
        self.register_buffer("anchors", centres.logit())
        self.filters = nn.Linear(layout.profile_count * KERNEL_SIZE, FILTER_COUNT)
        self.locate = nn.Linear(FILTER_COUNT + layout.profile_count, window_count, bias=False)
        self.spread = nn.Linear(layout.width, window_count)
        for layer in (self.locate, self.spread):
            nn.init.orthogonal_(layer.weight, gain=0.01)
        nn.init.zeros_(self.spread.bias)
        self.steer = None
        if steering:
            knots = nn.Linear(steering, window_count * KNOT_COUNT, bias=False)
            nn.init.orthogonal_(knots.weight, gain=0.01)
            # Interpolation between a few knots makes neighbouring starts share gradients.
            self.steer = nn.Sequential(
                nn.Linear(layout.width + 1, steering),
                nn.Tanh(),
                knots,
                nn.Unflatten(1, (window_count, KNOT_COUNT)),
                nn.Upsample(layout.starts, mode="linear", align_corners=True),
            )

    def forward(self, observations: Tensor) -> tuple[Tensor, NormalInverseGamma]:
        """Return logits of shape (batch, windows, starts), and parameters that broadcast to it."""
        parts = self.layout.split(observations)
        deviation = MIN_DEVIATION + DEVIATION_RANGE * self.spread(parts.state).sigmoid()[..., None]
        components = NormalInverseGamma.from_uncertainty(
            self.anchors, parts.uncertainty[..., None], deviation
        )
        logits = self._convolve_starts(parts.stack_profiles())
        if self.steer:
            logits = logits + self.steer(torch.cat([parts.state, parts.progress], dim=1))
        return logits, components

    def _convolve_starts(self, inputs: Tensor) -> Tensor:
        """Apply two convolutions along the last axis of ``inputs`` (profiles, batch, starts).

        They are written as matrix products, which are several times faster here than ``Conv1d``.
        """
        start_count = self.layout.starts
        padded = nn.functional.pad(inputs, (KERNEL_SIZE // 2, KERNEL_SIZE // 2), mode="replicate")
        patches = padded.unfold(2, start_count, 1).transpose(1, 2).flatten(0, 1).flatten(1)
        hidden = self.filters.bias[:, None].addmm(self.filters.weight, patches).relu_()
        hidden_weight, input_weight = self.locate.weight.split([FILTER_COUNT, len(inputs)], dim=1)
        logits = input_weight.mm(inputs.flatten(1)).addmm_(hidden_weight, hidden)
        return logits.unflatten(1, (-1, start_count)).transpose(0, 1)


class EvidentialDistribution(Distribution):
    """Independent windows, each sampled as an anchor and then a Student-t around that anchor.

    Actions are unbounded and have shape (batch, windows). The policy squashes them for the env.
    """

    def proba_distribution_net(
        self, layout: Layout, window_count: int, steering: int = 0
    ) -> EvidentialHead:
        return EvidentialHead(layout, window_count, steering)

    def proba_distribution(self, logits: Tensor, components: NormalInverseGamma) -> Self:
        self.log_weights, self.components = logits.log_softmax(-1), components
        return self

    def log_prob(self, actions: Tensor) -> Tensor:
        log_densities = self.components.log_prob(actions[..., None])
        return (self.log_weights + log_densities).logsumexp(-1).sum(-1)

    def entropy(self) -> Tensor:
        """Return the joint entropy of anchor and action, an upper bound on the mixture's.

        SB3's fallback, ``-log_prob`` of the stored actions, has zero expected gradient, so
        ``ent_coef`` would have no effect.
        """
        anchor_entropy = -(self.log_weights.softmax(-1) * self.log_weights).sum(-1)
        return (anchor_entropy + self.components.entropy()[..., 0]).sum(-1)

    def sample(self) -> Tensor:
        return self._sample_component().sample()[..., 0]

    def rsample(self) -> Tensor:
        """Return a sample that is differentiable in the scale and in the mixture weights.

        The choice of anchor has no gradient, so the weights use implicit reparameterisation: a
        sample keeps its quantile if it moves by -dF / p when the mixture's CDF changes by dF.
        """
        actions = self._sample_component().rsample()
        with torch.no_grad():
            component_cdfs = self.components.approximate_cdf(actions)
            density = (self.log_weights + self.components.log_prob(actions)).logsumexp(-1).exp()
        quantile = (self.log_weights.exp() * component_cdfs).sum(-1)
        return actions[..., 0] - (quantile - quantile.detach()) / density.clamp(min=1e-3)

    def mode(self) -> Tensor:
        """Return the anchor with the highest weight."""
        return self._gather_anchors(self.log_weights.argmax(-1, keepdim=True))[..., 0]

    def actions_from_params(
        self, logits: Tensor, components: NormalInverseGamma, deterministic: bool = False
    ) -> Tensor:
        return self.proba_distribution(logits, components).get_actions(deterministic)

    def log_prob_from_params(
        self, logits: Tensor, components: NormalInverseGamma
    ) -> tuple[Tensor, Tensor]:
        actions = self.actions_from_params(logits, components)
        return actions, self.log_prob(actions)

    def _sample_component(self) -> torch.distributions.StudentT:
        indices = sample_indices(self.log_weights)
        return self.components._replace(gamma=self._gather_anchors(indices)).to_student_t()

    def _gather_anchors(self, indices: Tensor) -> Tensor:
        return self.components.gamma.expand_as(self.log_weights).gather(-1, indices)


def sample_indices(logits: Tensor) -> Tensor:
    """Sample one index, (..., 1), from each softmax of ``logits`` (..., choices)."""
    cumulative = logits.softmax(-1).cumsum(-1)
    indices = torch.searchsorted(cumulative, torch.rand_like(cumulative[..., :1]))
    return indices.clamp_(max=cumulative.shape[-1] - 1)  # The last sum may round to below 1.


def squash_actions(actions: Tensor) -> Tensor:
    """Apply the paper's sigmoid to ``actions``, rescaled to [-1, 1]."""
    return (actions / 2).tanh()


def validate_use_sde(use_sde: bool) -> None:
    """Raise if ``use_sde`` asks for state-dependent exploration."""
    if use_sde:
        raise InputError("The evidential policy samples its own distribution; set use_sde=False.")


def validate_observations(layout: Layout, observations: Tensor) -> None:
    """Raise if ``observations``, shape (batch, features), have been standardised.

    A policy has no reference to its env, and ``VecNormalize`` leaves the observation space
    unchanged, so only the values show it.
    """
    parts = layout.split(observations)
    low, high = torch.cat([parts.progress, parts.coverage], dim=-1).aminmax()
    if low < -BOUNDS_TOLERANCE or high > 1 + BOUNDS_TOLERANCE:
        raise InputError(
            "The evidential policy needs unnormalised observations, but progress and coverage "
            f"range from {low:.3g} to {high:.3g}, outside [0, 1]. Remove the observation "
            "wrapper, or use VecNormalize(env, norm_obs=False)."
        )
