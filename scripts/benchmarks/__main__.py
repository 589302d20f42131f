"""Time every interface beside its peer, for the manual. Needs the extra ``benchmark``.

Run ``python -m scripts.benchmarks`` on an idle machine. ATTN_ENV_DATA names the real data.
"""

import os
import platform
import sys
from multiprocessing import get_context
from pathlib import Path

import tyro

from . import print_group

GROUPS = sorted({path.stem for path in Path(__file__).parent.glob("[a-z]*.py")} - {"timing"})


def main(groups: tuple[str, ...] = (), /, device: str = "cpu", peer: Path | None = None) -> None:
    """Print the tables of benchmark groups in Markdown.

    :param groups: modules of scripts/benchmarks; by default all that can run on the device
    :param device: the torch device
    :param peer: another checkout of this project, to time beside this one in the groups
        train_agent and evaluate
    """
    if unknown := set(groups) - set(GROUPS):
        sys.exit(f"There is no group {min(unknown)!r}; there are {', '.join(GROUPS)}.")
    print(f"{platform.platform()}, {os.cpu_count()} cores, device {device}\n", flush=True)
    failed, options = [], {"device": device, "peer": peer}
    for group in groups or GROUPS:
        # A new process isolates each group from the previous one's threads and memory.
        process = get_context("spawn").Process(target=print_group, args=(group, options))
        process.start()
        process.join()
        if process.exitcode:
            failed.append(group)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    tyro.cli(main)
