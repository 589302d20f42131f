"""DTS-ERA's score: a weighted sum of evidence over time, from cross-fitted networks."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import nn

from attn_env.backbone.network import export_weights, load_weights
from attn_env.backbone.parallel import TaskPool
from attn_env.backbone.spec import BackboneSpec
from attn_env.data.tiles import BinnedStudy
from attn_env.env.inference import Attention
from attn_env.models.attention import Attributions
from attn_env.models.sufficiency import select_attended_bins
from attn_env.storage.bundle import Bundle

from .convolutions import Evidence
from .evidence import (
    InputBatch,
    build_network,
    compute_heads,
    iterate_batches,
    join_segments,
    spread_over_bins,
)

MEMBER_COUNT = 3
WEIGHT_PREFIX = "evidence."
# Formats 1 and 2 multiplied their score by log(this number * (classes - 1)).
FORMAT_2_ODDS = 20.0
FORMAT_2_SOURCES = ("state", "windows")


class Source(BaseModel, frozen=True):
    """One head's term of a score, ``slope * (logits - centre)``.

    :param share: its fraction of the standardised weights, for display
    """

    slope: float
    centre: list[float]
    share: float


class Score(BaseModel, frozen=True):
    """A linear function of the logits of ``sources``, whose names begin with their family."""

    sources: dict[str, Source]
    intercept: list[float]

    @property
    def active_sources(self) -> dict[str, Source]:
        """The sources with a non-zero slope."""
        return {name: source for name, source in self.sources.items() if source.slope}


class EnsembleSpec(BaseModel, frozen=True):
    """What ``model.json`` stores of an ensemble, under ``ensemble``.

    :param span: the number of bins that the overview reads at once
    :param families: the families of networks
    :param member_count: the number of networks in each family; ``kernels`` has one
    :param score: the model's score
    :param window_score: the score from selected windows alone; None if no network reads them
    :param joins_segments: whether a network reads across a recording's long gaps
    """

    span: int = Field(ge=1)
    families: tuple[str, ...]
    member_count: int = Field(ge=1, le=MEMBER_COUNT)
    score: Score
    window_score: Score | None
    joins_segments: bool = True


@dataclass(frozen=True)
class Ensemble:
    """The evidence networks, as a list of members for each family, and the score that they feed."""

    backbone_spec: BackboneSpec
    spec: EnsembleSpec
    networks: nn.ModuleDict

    @classmethod
    def build(cls, backbone_spec: BackboneSpec, spec: EnsembleSpec, overview_width: int) -> Self:
        """Return an ensemble of untrained networks, whose weights use torch's global generator."""
        networks = nn.ModuleDict()
        for family in spec.families:
            networks[family] = nn.ModuleList(
                build_network(family, backbone_spec, spec.span, overview_width)
                for _ in range(1 if family == "kernels" else spec.member_count)
            )
        return cls(backbone_spec, spec, networks)

    @property
    def shares(self) -> dict[str, float]:
        """The fraction of the weights by the first part of the sources' names; all may be 0."""
        shares: dict[str, float] = defaultdict(float)
        for name, source in self.spec.score.sources.items():
            shares[name.partition(".")[0]] += source.share
        return dict(shares)

    def compute_score(
        self, binned: BinnedStudy, get_attention: Callable[[], Attention], pool: TaskPool
    ) -> np.ndarray:
        """Return the logits, (recordings, classes). A recording without values gets the log priors.

        :param binned: the recordings
        :param get_attention: returns the agent's pass over them; called only if a source reads it
        :param pool: runs the members, while this thread runs the agent
        """
        sources, tasks = self.spec.score.active_sources, []
        total = np.tile(self.spec.score.intercept, (binned.recording_count, 1))
        total -= sum(source.slope * np.array(source.centre) for source in sources.values())
        for kind in self._list_kinds(sources):
            is_visible = select_attended_bins(get_attention()) if kind == "windows" else None
            names = [name for name in sources if name.startswith(kind)]
            for member in range(len(self.get_members(kind))):
                tasks.append(pool.submit(self.compute_logits, binned, names, is_visible, member))
        if sources.keys() & FORMAT_2_SOURCES:
            total += self._sum_backbone_sources(get_attention())
        pool.complete_tasks()
        for task in tasks:
            for name, logits in task.get_result().items():
                total += sources[name].slope / len(self.get_members(name)) * logits
        total[binned.bin_counts == 0] = np.log(self.backbone_spec.class_shares)
        return total

    def compute_attributions(self, attention: Attention) -> Attributions:
        """Return the terms of each recording's logits. One without values gets the log priors."""
        binned, sources = attention.binned, self.spec.score.active_sources
        is_attended = select_attended_bins(attention)
        per_bin = np.zeros((len(binned.values), len(attention.classes)))  # The last is padding.
        remainder = np.tile(self.spec.score.intercept, (binned.recording_count, 1))
        for source in sources.values():
            remainder -= source.slope * np.array(source.centre)
        remainder += self._sum_backbone_sources(attention)

        for batch, name, evidence in self._run(binned, sources, is_attended):
            scale = sources[name].slope * batch.weights[:, None, None] / len(self.get_members(name))
            terms = spread_over_bins(evidence, batch.mask).transpose(1, 2).cpu().numpy()
            if evidence.pooling == "mean":
                # A mean's centre belongs to its bins, so that a typical bin contributes nothing.
                mask = batch.mask.cpu().numpy()[..., None]
                centres = mask / mask.sum(axis=1, keepdims=True).clip(1) * sources[name].centre
                terms = terms - centres
                np.add.at(remainder, batch.recordings, (scale * centres).sum(axis=1))
            np.add.at(per_bin, batch.rows, scale * terms)
        remainder[binned.bin_counts == 0] = np.log(self.backbone_spec.class_shares)
        return Attributions(binned, per_bin[:-1], remainder)

    def classify_bins(self, binned: BinnedStudy, is_visible: np.ndarray) -> np.ndarray:
        """Return logits, (recordings, classes), from the bins in the mask ``is_visible`` alone."""
        score = cast(Score, self.spec.window_score)
        sources = score.active_sources
        total = np.tile(score.intercept, (binned.recording_count, 1))
        for name, logits in self.compute_logits(binned, sources, is_visible).items():
            total += sources[name].slope * (logits - sources[name].centre)
        return total

    def export_weights(self) -> dict[str, np.ndarray]:
        """Return the networks' weights, named as ``weights.safetensors`` stores them."""
        return export_weights(self.networks, WEIGHT_PREFIX)

    @classmethod
    def from_bundle(cls, bundle: Bundle, backbone_spec: BackboneSpec, overview_width: int) -> Self:
        """Rebuild the ensemble in ``bundle``, of any format."""
        if "blend" in bundle.settings:
            spec, arrays = _migrate_format_2(bundle, backbone_spec)
        else:
            spec, arrays = EnsembleSpec.model_validate(bundle.settings["ensemble"]), bundle.arrays
        with torch.random.fork_rng(devices=[]):
            ensemble = cls.build(backbone_spec, spec, overview_width)
        load_weights(ensemble.networks, arrays, WEIGHT_PREFIX)
        return ensemble

    def get_members(self, name: str) -> list[nn.Module]:
        """Return the networks that compute the source or family ``name``."""
        kind = name.partition(".")[0]
        return list(self.networks["changes" if kind == "windows" else kind].children())

    def compute_logits(
        self,
        binned: BinnedStudy,
        names: Collection[str],
        is_visible: np.ndarray | None = None,
        member: int | None = None,
    ) -> dict[str, np.ndarray]:
        """Return each source's logits, centred over classes, shape (recordings, classes).

        :param binned: the recordings
        :param names: sources, or families to compute all of their sources
        :param is_visible: the mask of the bins that the ``windows`` sources read, shape (bins,)
        :param member: the index of the one member to run; None for the mean of all
        """
        shape = (binned.recording_count, len(self.backbone_spec.classes))
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(shape))
        for batch, name, evidence in self._run(binned, names, is_visible, member):
            weights = batch.weights / (len(self.get_members(name)) if member is None else 1)
            logits = evidence.terms.sum(-1).cpu().numpy()
            np.add.at(sums[name], batch.recordings, weights[:, None] * logits)
        return {name: total - total.mean(axis=1, keepdims=True) for name, total in sums.items()}

    def _sum_backbone_sources(self, attention: Attention) -> np.ndarray | float:
        """Return the terms of the backbone's own heads, which formats 1 and 2 read."""
        sources = self.spec.score.active_sources
        pairs = zip(FORMAT_2_SOURCES, (attention.logits, attention.window_logits), strict=True)
        return sum(
            sources[name].slope * attention.average_by_recording(logits)
            for name, logits in pairs
            if name in sources
        )

    def _list_kinds(self, names: Collection[str]) -> list[str]:
        """Return the families that compute ``names``, and then ``windows`` if that is needed."""
        kinds = self.spec.families + ("windows",) * ("changes" in self.spec.families)
        return [kind for kind in kinds if any(name.startswith(kind) for name in names)]

    @torch.inference_mode()
    def _run(
        self,
        binned: BinnedStudy,
        names: Collection[str],
        is_visible: np.ndarray | None,
        member: int | None = None,
    ) -> Iterator[tuple[InputBatch, str, Evidence]]:
        """Yield the evidence of each batch, member and source; see :meth:`compute_logits`."""
        spec, device = self.backbone_spec, next(self.networks.parameters()).device
        if self.spec.joins_segments:
            binned = join_segments(binned, np.arange(binned.recording_count), self.spec.span)
        for kind in self._list_kinds(names):
            members = self.get_members(kind)
            reads_spans = kind in ("overview", "recurrent")
            tiles = binned.make_tiles(overlapping=False) if reads_spans else binned.segments
            visible = is_visible if kind == "windows" else None
            for batch in iterate_batches(spec, binned, tiles, device, visible):
                for network in members if member is None else [members[member]]:
                    for name, evidence in compute_heads(kind, network, spec, batch, names).items():
                        yield batch, name, evidence


def _migrate_format_2(
    bundle: Bundle, backbone_spec: BackboneSpec
) -> tuple[EnsembleSpec, Mapping[str, np.ndarray]]:
    """Express the fixed blend of formats 1 and 2 as one member that reads the backbone's tiles."""
    class_count = len(backbone_spec.classes)
    inverse_temperature = math.log(FORMAT_2_ODDS * (class_count - 1))
    sources = {
        name: Source(
            slope=inverse_temperature * part["share"] * part["slope"],
            centre=part["usual"],
            share=part["share"],
        )
        for name, part in dict(bundle.settings["blend"]).items()
    }
    spec = EnsembleSpec(
        span=backbone_spec.lengths.tile,
        families=("overview",),
        member_count=1,
        score=Score(sources=sources, intercept=[0.0] * class_count),
        window_score=None,
        joins_segments=False,
    )
    arrays = {
        name.replace("overview.", f"{WEIGHT_PREFIX}overview.0.", 1): array
        for name, array in bundle.arrays.items()
    }
    return spec, arrays
