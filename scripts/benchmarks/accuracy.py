"""Seconds to fit and predict at HIVE-COTE 2's published test accuracy, beside aeon's HIVECOTEV2.

Ours is the first of a fixed list of `updates` that reaches the accuracy. Both may use every core.
The peer is compiled beforehand, and stopped at a timeout, which makes the ratio a lower bound.
"""

import time
from multiprocessing import get_context
from multiprocessing.connection import Connection

from aeon.classification.hybrid import HIVECOTEV2
from aeon.datasets import load_from_ts_file

from agents import DTSERAClassifier

from ..experiments.tables import get_uea_path, load_uea
from .timing import Table

PUBLISHED_ACCURACIES = {"Libras": 92.8, "NATOPS": 92.8}  # From aeon-toolkit/multiverse.
UPDATE_COUNTS = (25, 50, 100, 200, 400, None)
# The peer gets this multiple of our time, up to MAX_TIMEOUT seconds.
TIMEOUT_RATIO, MAX_TIMEOUT = 50, 150


def run_peer(name: str, connection: Connection) -> None:
    """Send None once the peer is compiled, and then its test accuracy."""
    train, test = (load_from_ts_file(str(get_uea_path(name, part))) for part in ("TRAIN", "TEST"))
    small = HIVECOTEV2(**HIVECOTEV2._get_test_params())
    small.fit(train[0][::3], train[1][::3]).predict(test[0][:2])
    connection.send(None)
    connection.send(100 * HIVECOTEV2(n_jobs=-1, random_state=0).fit(*train).score(*test))


def time_peer(name: str, timeout: float) -> tuple[float, float | None]:
    """Return the peer's seconds and accuracy; ``timeout`` and None if it does not finish."""
    context = get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=run_peer, args=(name, sender))
    process.start()
    sender.close()  # If the peer fails, `recv` then raises.
    try:
        receiver.recv()
        start = time.perf_counter()
        accuracy = receiver.recv() if receiver.poll(timeout) else None
        return time.perf_counter() - start, accuracy
    finally:
        process.kill()
        process.join()


def time_ours(name: str) -> tuple[int | None, float, float]:
    """Return the first sufficient ``updates``, or the default, with its seconds and accuracy."""
    train, test = load_uea(name, "TRAIN"), load_uea(name, "TEST")
    DTSERAClassifier(updates=2).fit(train[::3])  # Loads what torch's optimisers import.
    for updates in UPDATE_COUNTS:
        start = time.perf_counter()
        accuracy = round(100 * DTSERAClassifier(updates=updates).fit(train).score(test), 1)
        seconds = time.perf_counter() - start
        if accuracy >= PUBLISHED_ACCURACIES[name]:
            break
    return updates, seconds, accuracy


def build_table() -> Table:
    yield ["Test set", "Target", "`updates`", "Accuracy", "Seconds", "HIVE-COTE 2", "Ratio"]
    for name, target in PUBLISHED_ACCURACIES.items():
        updates, seconds, accuracy = time_ours(name)
        peer_seconds, peer_accuracy = time_peer(name, min(TIMEOUT_RATIO * seconds, MAX_TIMEOUT))
        bound = "over " if peer_accuracy is None else ""
        peer = f"{bound}{peer_seconds:.0f} s" + ("" if bound else f", at {peer_accuracy:.1f}")
        ratio = f"{bound}{peer_seconds / seconds:.0f}x" if accuracy >= target else "not reached"
        cells = name, target, updates or "default", accuracy, f"{seconds:.1f}", peer, ratio
        yield list(map(str, cells))
