"""Checksums of the data, the split and the software that a stored result depends on."""

import hashlib
import json
import sys
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from ..data.cropping import compute_duration
from ..data.study import Recording, Study
from ..data.training_summary import compute_fingerprint
from ..models import Model

# A checksum without this prefix is from attn-env 0.1.0.
CHECKSUM_PREFIX = "v2:"
LIBRARIES = (
    *("attn-env", "cvxpy", "gymnasium", "numba", "numpy", "polars", "scikit-learn", "scipy"),
    *("stable-baselines3", "torch"),
)


def hash_json(value: Any) -> str:
    """Return the SHA-256 of ``value`` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def compute_checksum(study: Study, test: Study | None = None) -> str:
    """Return a checksum of all that a model can read: names, labels, times and each channel."""
    sides = [[_describe_recording(recording) for recording in side] for side in (study, test or ())]
    return CHECKSUM_PREFIX + hash_json(sides)


def matches_checksum(checksum: str, study: Study, test: Study | None = None) -> bool:
    """Return whether the stored ``checksum`` is that of ``study`` and ``test``.

    One without ``CHECKSUM_PREFIX`` omits channel names, missing positions and inner timestamps.
    """
    if checksum.startswith(CHECKSUM_PREFIX):
        return checksum == compute_checksum(study, test)
    rows = [
        [*_describe_metadata(r), compute_fingerprint(r), compute_duration(r)]
        for r in (*study, *(test or ()))
    ]
    return checksum == hash_json(rows)


def get_versions() -> dict[str, str]:
    """Return the installed version of each library that can change a score."""
    return {library: version(library) for library in LIBRARIES}


def compute_software_checksum(model: Model) -> str:
    """Return a checksum of the library versions, and of the source and backbone of ``model``.

    The source is that of each top-level package that defines its class or a base, so it includes
    ``attn_env``. An edited checkout keeps its version number, which is why the files are read.
    """
    bases = (base for base in type(model).__mro__ if issubclass(base, Model))
    packages = {base.__module__.partition(".")[0] for base in bases}
    sources = {package: hash_source(package) for package in packages}
    # A job key holds only the path of a backbone, at which another one may be stored later.
    backbone = model.get_params(deep=False).get("backbone")
    paths = Path(backbone).glob("**/*.safetensors") if isinstance(backbone, str | Path) else ()
    return hash_json([get_versions(), sources, _hash_files(sorted(paths))])


@cache
def hash_source(package: str) -> str:
    """Return a checksum of the Python files of the imported ``package``."""
    module = sys.modules.get(package)
    if roots := getattr(module, "__path__", None):
        paths = [path for root in roots for path in sorted(Path(root).rglob("*.py"))]
    else:  # A single module, or an interactive session without a file.
        paths = [Path(getattr(module, "__file__", None) or "")]
    return _hash_files(paths)


def _hash_files(paths: Iterable[Path]) -> str:
    return hash_json([hashlib.sha256(p.read_bytes()).hexdigest() for p in paths if p.is_file()])


def _describe_metadata(recording: Recording) -> list[Any]:
    label, meta = str(recording.label), dict(recording.meta)
    return [recording.name, recording.participant, recording.group, label, meta]


def _describe_recording(recording: Recording) -> list[Any]:
    streams = {
        modality: [stream.channels, int(stream.lost), _hash_arrays([stream.time, stream.values])]
        for modality, stream in recording.streams.items()
    }
    tokens = {
        modality: [_hash_arrays([stream.time]), hash_json(stream.words.tolist())]
        for modality, stream in recording.tokens.items()
    }
    return [*_describe_metadata(recording), streams, tokens, recording.patterns]


def _hash_arrays(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        # NaN has many bit patterns, and the one that arithmetic yields depends on the processor.
        digest.update(np.where(np.isnan(array), np.nan, array).tobytes())
    return digest.hexdigest()
