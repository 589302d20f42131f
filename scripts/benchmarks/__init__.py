"""Speed benchmarks. A group is a module with ``build_table``, whose docstring is the caption."""

from importlib import import_module
from inspect import signature
from typing import Any

from ..experiments.markdown import print_table


def print_group(group: str, options: dict[str, Any]) -> None:
    """Print one module's table. A spawned process cannot import this from ``__main__``.

    :param options: passed to ``build_table`` as far as it has parameters of these names
    """
    module = import_module(f"scripts.benchmarks.{group}")
    parameters = signature(module.build_table).parameters
    if options["device"] == "cpu" or "device" in parameters:
        print(f"{module.__doc__}\n")
        print_table(module.build_table(**{k: v for k, v in options.items() if k in parameters}))
