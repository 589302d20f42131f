"""What the experiment scripts share: their data and cached evaluations."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attn_env
from attn_env.simulators.motifs import Motif

EXAMPLES = Path(__file__).parents[2] / "examples"
BRIEF_MOTIFS = {
    "jump": Motif("jump", "gaze", seconds=0.4),
    "stillness": Motif("still", "gaze", hold=True),
    "swell": Motif("upright swell", "touch", seconds=1.8),
}


def get_data_path(*parts: str) -> Path:
    """Return a path under the directory in the environment variable ``ATTN_ENV_DATA``."""
    return Path(os.environ["ATTN_ENV_DATA"], *parts)


def get_uea_path(name: str, part: str) -> Path:
    """Return the file of the UEA data set ``name``; ``part`` is TRAIN or TEST."""
    return get_data_path("uea", f"{name}_{part}.ts")


def load_uea(name: str, part: str) -> attn_env.Study:
    """Load a UEA file, with each recording as its own held-out unit."""
    return attn_env.load_study(get_uea_path(name, part)).held_out_by("recording")


def evaluate_cached(
    directory: Path, data: attn_env.Study | str | Path, models: Sequence[str], **options: Any
) -> Path:
    """Evaluate ``models`` into ``directory``, resuming any run there, and return it."""
    options |= {"resume" if directory.exists() else "out": directory}
    if failures := attn_env.evaluate(data, models, completion=False, **options).failures:
        sys.exit(f"{directory}: {failures}")
    return directory
