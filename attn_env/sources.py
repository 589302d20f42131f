"""Resolve a ``--data`` value to a study."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from .data.study import Recording, Study
from .errors import InputError
from .formatting import format_names
from .readers import maze
from .readers.config.reading import export_config, read_config, read_new_files
from .readers.config.schema import CONFIG_NAME, LONG_TABLE, load_config
from .readers.long_table import is_long_table, read_long_table
from .readers.uea import read_ts
from .simulators.maze import simulate_maze
from .simulators.narration import simulate_narration
from .simulators.trials import simulate_cued, simulate_rare

Data = str | Path | Iterable[Recording]
SOURCES: dict[str, Callable[[], Study]] = {
    "maze-sim": simulate_maze,
    "narration-sim": lambda: simulate_narration().study,
    "cue-sim": simulate_cued,
    "rare-sim": simulate_rare,
    "maze": maze.load_maze,
}
READERS = {".toml": read_config, ".ts": read_ts}
# Printed with a held-out score on these sources; docs/reference/results.md has the measurements.
NOTES = {"maze": "Expect about chance on unseen children here, however one fold comes out."}


def load_study(data: Data | Callable[..., Data] = "maze-sim", labelled: bool = True) -> Study:
    """Return the study that ``data`` names, or a study of the recordings in ``data``.

    :param data: a name in ``SOURCES``, a long table, a ``study.toml``, a directory that holds one,
        a ``.ts`` file, recordings, or a function of a seed, which is called with 0
    :param labelled: whether every recording must have a label
    """
    if callable(data):
        data = run_simulator(data, 0, {})
    if not isinstance(data, str | Path):
        return Study(data)
    if isinstance(data, str) and data in SOURCES:
        return SOURCES[data]()
    path = Path(data)
    if path.is_dir():
        if not (path := path / CONFIG_NAME).is_file():
            raise InputError(
                f"{data} holds no {CONFIG_NAME}. attn-env check drafts one, and saves it with "
                "--write."
            )
    elif not path.is_file():
        raise InputError(
            f"{data} is not a file. Give a long table, a {CONFIG_NAME}, a .ts file, "
            f"or one of {format_names(SOURCES)}."
        )
    return READERS.get(path.suffix.lower(), read_long_table)(path, labelled)


def run_simulator[Result](
    simulate: Callable[..., Result], seed: int, difficulty: Mapping[str, Any]
) -> Result:
    """Call ``simulate`` with ``difficulty``, and ``seed`` by name or as the first argument."""
    signature = inspect.signature(simulate)
    try:
        if "seed" in signature.parameters:
            arguments = signature.bind(seed=seed, **difficulty)
        else:
            arguments = signature.bind(seed, **difficulty)
    except TypeError as error:
        raise InputError(
            f"The simulator takes {format_names(signature.parameters, 20)}, and cannot be called "
            f"with a seed and difficulty={dict(difficulty)}: {error}."
        ) from error
    return simulate(*arguments.args, **arguments.kwargs)


def needs_config(data: str | Path, config_path: Path | None = None) -> bool:
    """Return whether ``data`` is a directory or a table that only a config can make readable.

    :param config_path: a run's stored config; if it is for long tables, a long table needs it too
    """
    path = Path(data)
    if data in SOURCES or path.suffix.lower() in READERS:
        return False
    if path.is_dir():
        # A shell creates the empty file before it runs `attn-env check DIR > DIR/study.toml`.
        own_config = path / CONFIG_NAME
        return not (own_config.is_file() and own_config.stat().st_size)
    if not path.is_file():
        return False
    if config_path and load_config(config_path)[0].source[0].preset == LONG_TABLE:
        return True
    return not is_long_table(path)


def export_reader_config(data: Data) -> str | None:
    """Return the reader settings of the ``study.toml`` behind ``data``, or None if it has none.

    The TOML text has no root, sheet, exclusion or comment, so that a run can be shared with it.
    """
    if not isinstance(data, str | Path):
        return None
    if data in SOURCES:
        return export_config(maze.CONFIG_PATH) if data == "maze" else None
    path = Path(data)
    if path.is_dir():
        path /= CONFIG_NAME
    return export_config(path) if path.suffix.lower() == ".toml" else None


def load_with_config(config_path: str | Path, data: str | Path) -> Study:
    """Read new recordings with the channels, screen, axes and loss rules of a stored config.

    :param config_path: a file with the text of :func:`export_reader_config`
    :param data: one file, or a directory with files in the training layout or directly in it;
        no sheet, label or participant is needed
    """
    return read_new_files(Path(config_path), Path(data))
