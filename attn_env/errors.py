"""The exception tree. Commands print these errors as one message, without a traceback."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class AttnEnvError(Exception):
    """Base class of the errors whose message is written for the user."""


class InputError(AttnEnvError, ValueError):
    """A file, study or setting is invalid."""


class NonFiniteError(AttnEnvError, FloatingPointError):
    """A training quantity became NaN or infinite."""


@contextmanager
def prefix_errors(source: str) -> Iterator[None]:
    """Prefix the message of any ``InputError`` with ``source``, such as a file name."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def validate_path_encoding(*paths: str | Path | None) -> None:
    """Raise if one of ``paths`` is not valid UTF-8, which JSON and polars both require."""
    for path in filter(None, paths):
        try:
            str(path).encode()
        except UnicodeEncodeError:
            escaped = os.fsencode(path).decode(errors="backslashreplace")
            raise InputError(f"The path {escaped} is not valid UTF-8. Rename it.") from None
