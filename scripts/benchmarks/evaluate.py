"""``evaluate --data maze`` with its defaults, once, beside the checkout that ``--peer`` names."""

from pathlib import Path

from .commands import compare_checkouts
from .timing import Table


def build_table(peer: Path | None = None) -> Table:
    return compare_checkouts("evaluate --data maze", peer)
