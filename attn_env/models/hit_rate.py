"""How often attended windows cover the known patterns."""

from dataclasses import dataclass

import numpy as np

from ..data.tiles import KnownPatterns
from ..env.inference import Attention


@dataclass(frozen=True)
class HitRates:
    """Over tiles with a whole known pattern, the fraction of first windows that cover half of it.

    The field names are keys of ``metrics.json``.

    :param all_looks: the same fraction over the windows of every glimpse
    :param found: for each kind of pattern, the fraction that any glimpse hits
    """

    agent: float
    random: float
    most_salient: float
    oracle: float
    tiles: int
    all_looks: float
    found: dict[str, float]

    def __str__(self) -> str:
        if self.agent < self.random < self.all_looks:
            return (
                f"{np.mean(list(self.found.values())):.2f} by the last glimpse, on {self.tiles} "
                "tiles with a known pattern; the first glimpse goes elsewhere, such as to a cue "
                f"(one random window {self.random:.2f})"
            )
        return (
            f"{self.agent:.2f} at the first glimpse, on {self.tiles} tiles with a known pattern "
            f"(random windows {self.random:.2f}, most salient {self.most_salient:.2f}, "
            f"oracle {self.oracle:.2f}); {self.all_looks:.2f} over all glimpses"
        )


def compute_hit_rates(attention: Attention) -> HitRates | None:
    """Return the agent's and the controls' hit rates; None without patterns or glimpses."""
    tile_patterns = KnownPatterns(attention.study, attention.binned).find_in_tiles(attention.tiles)
    holds_pattern = tile_patterns.has_pattern & attention.valid_starts.any(axis=1)
    if not (starts := attention.starts[holds_pattern]).size:
        return None
    is_valid = attention.valid_starts[holds_pattern]
    hits = tile_patterns.compute_hits()[holds_pattern] & is_valid
    chosen = np.take_along_axis(hits[:, None], starts, axis=2)
    most_salient = np.where(is_valid, attention.salience[holds_pattern], -np.inf).argmax(axis=1)
    return HitRates(
        agent=float(chosen[:, 0].mean()),
        random=float((hits.sum(axis=1) / is_valid.sum(axis=1)).mean()),
        most_salient=float(hits[np.arange(len(hits)), most_salient].mean()),
        oracle=float(hits.any(axis=1).mean()),
        tiles=len(hits),
        all_looks=float(chosen.mean()),
        found=tile_patterns.compute_recall_by_kind(attention.starts),
    )
