"""The model format: versioned, checksummed JSON beside safetensors. Loading runs no code."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from ..errors import InputError
from .files import write_atomically

FORMAT_VERSION = 3
METADATA_FILE, WEIGHTS_FILE = "model.json", "weights.safetensors"
GLIMPSE_AGENT_NAME = "glimpse-agent"


@dataclass(frozen=True)
class Bundle:
    """The stored form of a model.

    :param name: the model's registered name
    :param settings: JSON-serialisable settings and fitted preprocessing
    :param arrays: the weights, by name
    """

    name: str
    settings: dict[str, Any]
    arrays: Mapping[str, np.ndarray]

    def save(self, directory: str | Path) -> None:
        """Create ``directory`` atomically. An existing model is never overwritten."""
        # safetensors copies an array's buffer without applying its strides.
        arrays = {name: np.asarray(array, order="C") for name, array in self.arrays.items()}
        weights = safetensors.numpy.save(arrays)
        metadata = {
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "weights_sha256": hashlib.sha256(weights).hexdigest(),
            "settings_sha256": _hash_settings(self.settings),
            "settings": self.settings,
        }
        with write_atomically(Path(directory)) as staged:
            staged.mkdir()
            (staged / WEIGHTS_FILE).write_bytes(weights)
            (staged / METADATA_FILE).write_text(json.dumps(metadata, indent=1) + "\n")

    @classmethod
    def load(cls, directory: str | Path, *, is_glimpse_agent: bool = False) -> Self:
        """Load a model of any released format from its directory, or from its run's.

        :param is_glimpse_agent: whether to expect a glimpse env's agent, which is not a ``Model``
        """
        directory = Path(directory)
        if (directory / "model").is_dir():
            directory /= "model"
        metadata_path, weights_path = directory / METADATA_FILE, directory / WEIGHTS_FILE
        if not metadata_path.is_file():
            raise InputError(f"{directory} is not a run or a model: it has no {METADATA_FILE}.")
        with wrap_load_errors(metadata_path):
            metadata = json.loads(metadata_path.read_bytes())
            version, settings = metadata["format_version"], metadata["settings"]
            if version not in range(1, FORMAT_VERSION + 1):
                raise InputError(
                    f"{directory} has format version {version}, and this attn-env reads versions "
                    f"1 to {FORMAT_VERSION}. Upgrade attn-env."
                )
            _validate_kind(directory, metadata["name"], is_glimpse_agent)
            weights = weights_path.read_bytes()
            if hashlib.sha256(weights).hexdigest() != metadata["weights_sha256"]:
                raise InputError(f"{weights_path} is damaged: it fails its checksum.")
            if version >= 3 and _hash_settings(settings) != metadata["settings_sha256"]:
                raise InputError(
                    f"{metadata_path} is damaged: its settings fail their checksum. The weights "
                    "depend on the settings and their order, so the file cannot be edited."
                )
            if version == 1 and "agent" in settings:
                settings["agent"]["overview"] = 0  # Format 1 has no overview network.
            return cls(str(metadata["name"]), settings, safetensors.numpy.load(weights))


def _validate_kind(directory: Path, name: str, is_glimpse_agent: bool) -> None:
    if is_glimpse_agent and name != GLIMPSE_AGENT_NAME:
        raise InputError(f"{directory} holds the model {name!r}, not an agent of a glimpse env.")
    if name == GLIMPSE_AGENT_NAME and not is_glimpse_agent:
        raise InputError(
            f"{directory} holds an agent of a glimpse env, which acts in that env only; load it "
            "with agents.GlimpseAgent.load. To classify recordings, run train-agent without --env."
        )


def _hash_settings(settings: dict[str, Any]) -> str:
    """Hash the values and the key order, which determines the order of modalities."""
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()


@contextmanager
def wrap_load_errors(path: str | Path) -> Iterator[None]:
    """Convert the errors that parsing a malformed file raises into a one-line ``InputError``."""
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is damaged: {_describe_error(error)}") from error


def _describe_error(error: Exception) -> str:
    from pydantic import ValidationError

    if isinstance(error, KeyError):
        return f"it lacks the key {error}."
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"])) or error.title
        return f"{location}: {first['msg'].removeprefix('Value error, ')}."
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
