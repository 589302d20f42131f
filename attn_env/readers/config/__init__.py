"""Read the files that a ``study.toml`` declares; see docs/reference/study-toml.md."""

from .columns import FIXED_COLUMNS, META_PREFIX
from .metadata import validate_names
from .reading import read_config, read_table
from .schema import LONG_TABLE

__all__ = [
    "FIXED_COLUMNS",
    "LONG_TABLE",
    "META_PREFIX",
    "read_config",
    "read_table",
    "validate_names",
]
