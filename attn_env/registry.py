"""Lookup of components by name, so that a stored model holds names and never code."""

from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .errors import InputError
from .formatting import format_names

# Other distributions also install a top-level package of this name. The docstring of ours
# contains PACKAGE_MARKER.
CONTESTED_PACKAGE = "agents"
PACKAGE_MARKER = b"DTS-ERA"


class Registry[Component]:
    """The built-in, registered and installed components of one kind.

    :param kind: the noun used in error messages, such as ``encoder``
    :param group: the entry-point group through which a distribution adds components
    :param built_in: the components that cannot be replaced, by name
    :cvar has_registrations: whether any registry has a component that other processes lack
    """

    has_registrations = False

    def __init__(
        self, kind: str, group: str, built_in: Mapping[str, Component] | None = None
    ) -> None:
        self.kind, self.group = kind, group
        self.built_in = built_in or {}
        self._registered: dict[str, Component] = {}

    @property
    def names(self) -> list[str]:
        """The names of all components, without importing any."""
        installed = sorted(entry_points(group=self.group).names)
        return list(dict.fromkeys([*self.built_in, *self._registered, *installed]))

    def register(self, name: str, part: Component) -> None:
        """Make ``part`` available as ``name`` in this process."""
        if name in self.built_in:
            raise InputError(f"{name!r} is a built-in {self.kind}; choose another name.")
        self._registered[name] = part
        Registry.has_registrations = True

    def __getitem__(self, name: str) -> Component:
        components = {**self.built_in, **self._registered}
        if name in components:
            return components[name]
        installed = entry_points(group=self.group)
        if name in installed.names:
            return _load_entry_point(installed[name])
        names = self.names
        raise InputError(
            f"There is no {self.kind} {name!r}; there are {format_names(names, len(names))}. "
            f"Register your own first, or install its package (entry points {self.group})."
        )


def _load_entry_point(entry: EntryPoint) -> Any:
    """Load ``entry``; raise if another distribution shadows the package that it names."""
    if entry.module.partition(".")[0] == CONTESTED_PACKAGE:
        # The file is read, not imported, so that no code of the other distribution runs.
        origin = getattr(find_spec(CONTESTED_PACKAGE), "origin", None)
        if origin is None or PACKAGE_MARKER not in Path(origin).read_bytes():
            cause = f"is another distribution's ({origin})" if origin else "is missing or broken"
            raise InputError(
                f"{entry.name} needs attn-env's package {CONTESTED_PACKAGE!r}, but the one here "
                f"{cause}. OpenAI's Agents SDK, for one, installs that name too. Give attn-env a "
                "virtual environment of its own. The env and the mixture model work without it."
            )
    return entry.load()
