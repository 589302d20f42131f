"""The ``attn-env`` command. Subcommands are the entry points of ``attn_env.commands``."""

import argparse
import atexit
import gc
import io
import sys
from collections.abc import Buffer, Sequence
from functools import partial
from typing import Any

import tyro

from ..errors import AttnEnvError, InputError, validate_path_encoding
from ..registry import Registry

COMMANDS = Registry[Any]("command", "attn_env.commands")
# At the default of 2,000, collections take a tenth of the time of imports and reports.
GC_THRESHOLD = 100_000
DESCRIPTION = "Find the moments in behavioural recordings that tell groups of people apart."


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status.

    :param arguments: the command's name and flags; by default ``sys.argv[1:]``
    """
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    _configure_output()
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(_skip_final_collection)
    try:
        _parse_command(arguments).run()
    except (AttnEnvError, OSError) as error:
        _print_error(str(error), error)
        return 1
    except KeyboardInterrupt as error:
        _print_error("interrupted.", error)
        return 130
    return 0


def _parse_command(arguments: list[str]) -> Any:
    validate_path_encoding(*arguments)
    name, *flags = arguments
    if name not in COMMANDS.names:
        _print_usage(name)
    parse = partial(tyro.cli, COMMANDS[name], prog=f"attn-env {name}", args=flags)
    command, defaults = parse(), None
    # A flag may name a file of defaults, and that file a preset with further ones.
    while hasattr(command, "defaults") and (new_defaults := command.defaults()) != defaults:
        command, defaults = parse(default=new_defaults), new_defaults
    return command


def _print_usage(argument: str) -> None:
    """Exit with the help or an error about ``argument``, without building each command's parser."""
    parser = argparse.ArgumentParser("attn-env", description=DESCRIPTION, suggest_on_error=True)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS.names:
        try:
            summary = (COMMANDS[name].__doc__ or "").partition("\n")[0]
        except InputError as error:
            summary = f"Unavailable: {error}"
        commands.add_parser(name, help=summary.replace("%", "%%"))
    parser.parse_args([argument])


class _PipeWriter(io.FileIO):
    """Discards output once the reader has closed the pipe, so that a command still finishes."""

    def write(self, data: Buffer, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return memoryview(data).nbytes


def _configure_output() -> None:
    """Make printing infallible: neither a closed pipe nor an unencodable label stops a run."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if not isinstance(stream, io.TextIOWrapper):
            continue
        if stream is getattr(sys, f"__{name}__") and not stream.isatty():
            stream.flush()
            buffer = io.BufferedWriter(_PipeWriter(stream.fileno(), "w", closefd=False))
            stream = io.TextIOWrapper(buffer, stream.encoding, line_buffering=True)
            setattr(sys, name, stream)
        stream.reconfigure(errors="backslashreplace")


def _skip_final_collection() -> None:
    """Skip the garbage collection at exit, unless Triton is loaded and would report a leak."""
    if "triton" not in sys.modules:
        gc.freeze()


def _print_error(message: str, error: BaseException) -> None:
    print(f"attn-env: {message}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
