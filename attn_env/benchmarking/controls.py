"""The controls and upper bounds of an env, each with a classifier of its own on a glimpse env."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ..backbone.glimpse_classifier import GlimpseClassifier, GlimpseEpisodes
from ..backbone.glimpse_training import train_glimpse_classifier
from ..backbone.runtime import use_threads
from ..env.glimpse.core import GlimpseCore
from ..env.registration import make_core, resolve_env
from ..stats.accuracy import compute_balancing_weights
from .glimpse_rules import (
    Read,
    Rollout,
    Rule,
    build_rules,
    read_by_rule,
    read_everything,
    read_known_locations,
    select_fixed,
)
from .results import GLIMPSE_CONTROLS, Score
from .tiles import score_tile_controls

MAX_SEARCH_RECORDINGS = 1024

# Reads the given recordings (indices) of a core.
Reader = Callable[[GlimpseCore, np.ndarray], Rollout]


class Controls(NamedTuple):
    """The held-out scores of an env's controls and upper bounds.

    :param scores: each one's score by name
    :param budgets: a control's ``policy``, ``glimpses`` and measures at each number of glimpses
    """

    scores: dict[str, Score]
    budgets: pl.DataFrame


def score_controls(
    env_id: str, seed: int = 0, env_arguments: Mapping[str, Any] | None = None
) -> Controls:
    """Score the controls and upper bounds of an env on its held-out split.

    On a glimpse env, one classifier is first trained on the split "train". It selects each
    control's variant and number of glimpses on "validation". Each control then trains its own on
    both splits, with the network and schedule of the agent's.

    :param env_id: an id, which may be ``module:Id``
    :param seed: the seed of the episodes, the random choices and the classifiers
    :param env_arguments: further arguments of the env
    """

    def load_split(split: str) -> Any:
        return make_core(env_id, **{**(env_arguments or {}), "split": split})

    if not resolve_env(env_id).is_glimpse:
        return Controls(score_tile_controls(load_split("held-out").task, seed), pl.DataFrame())
    with use_threads(1):
        return _score_glimpse_controls(load_split, seed)


def _score_glimpse_controls(load_split: Callable[[str], GlimpseCore], seed: int) -> Controls:
    rng = np.random.default_rng([seed, 4])  # Independent of the classifiers' streams.
    training, held_out = load_split("train+validation"), load_split("held-out")
    choices = _select_rules(load_split("train"), load_split("validation"), training, rng, seed)
    labels, allowed_counts = held_out.data.targets, _list_glimpse_counts(held_out)
    zeros = np.zeros(len(labels))
    answers = np.full(len(labels), labels[0])  # Every constant has the same balanced accuracy.
    scores = {
        "no-glimpse": Score.from_episodes(labels, answers, held_out.data.participants, zeros, zeros)
    }

    curves: dict[Rule, dict[int, Score]] = {}
    for rule, count in dict(choices.values()).items():
        # Half of the episodes have other budgets, for the curve of accuracy against cost.
        counts = [count] * len(allowed_counts) + allowed_counts
        reader = partial(_read_with_random_counts, rng, rule, counts)
        classifier = _train_classifier([reader], training, rng, seed)
        curves[rule] = {
            n: _score_reader(partial(read_by_rule, rule, n), classifier, held_out)
            for n in allowed_counts
        }
    scores |= {name: curves[rule][count] for name, (rule, count) in choices.items()}

    reader = partial(read_everything, rng)
    classifier = _train_classifier([reader], training, rng, seed)
    scores["full-view"] = _score_reader(reader, classifier, held_out)
    if training.has_oracle and held_out.has_oracle:
        scores["oracle"] = _score_oracle(training, held_out, seed)
    budgets = [
        {"policy": name, "glimpses": count, **score.measures}
        for name, (rule, _) in choices.items()
        for count, score in curves[rule].items()
    ]
    return Controls(scores, pl.DataFrame(budgets))


def _score_oracle(training: GlimpseCore, held_out: GlimpseCore, seed: int) -> Score:
    """Score the oracle, whose classifier also trains on random glimpses, as the agent's does.

    A stopping rule ends an episode at its first evidence. Its own prefixes are then nearly all
    noise, and on those alone the classifier can fail to learn.
    """
    rng = np.random.default_rng([seed, 5])
    random_rule = build_rules(training, rng)["random"][0]
    read_randomly = partial(read_by_rule, random_rule, training.rules.max_glimpses)
    classifier = _train_classifier([read_known_locations, read_randomly], training, rng, seed)
    return _score_reader(read_known_locations, classifier, held_out)


def _select_rules(
    train: GlimpseCore,
    validation: GlimpseCore,
    both: GlimpseCore,
    rng: np.random.Generator,
    seed: int,
) -> dict[str, tuple[Rule, int]]:
    """Return each control's rule and number of glimpses, without any held-out recording."""
    variants, max_count = build_rules(train, rng), train.rules.max_glimpses
    sampled_rules = [*variants["random"], *variants.get("greedy", ())]
    readers = [partial(read_by_rule, rule, max_count) for rule in sampled_rules]
    classifier = _train_classifier(readers, train, rng, seed)
    searched_rule = _search_fixed_reads(classifier, both, rng)
    # The search is greedy, so even spacing, which is fixed too, may beat it.
    variants["best-fixed"] = [searched_rule, *variants["evenly-spaced"]]
    names = [name for name in GLIMPSE_CONTROLS if name in variants]
    if train.codec.choice_counts[:3].prod() == 1:  # The rules are identical, so they share a fit.
        return dict.fromkeys(names, _select_variant(variants["random"], classifier, validation))
    return {name: _select_variant(variants[name], classifier, validation) for name in names}


def _search_fixed_reads(
    classifier: GlimpseClassifier, core: GlimpseCore, rng: np.random.Generator
) -> Rule:
    """Add reads one by one, each maximising the true class's probability minus the cost."""
    recordings = rng.permutation(len(core.data))[:MAX_SEARCH_RECORDINGS]
    weights = compute_balancing_weights(core.data.targets[recordings])

    def compute_objective(reads: list[Read]) -> float:
        rollout = read_by_rule(partial(select_fixed, reads), len(reads), core, recordings)
        probabilities = classifier.predict_proba(rollout.episodes)
        confidence = probabilities[np.arange(len(recordings)), rollout.episodes.labels]
        return weights @ (confidence - rollout.costs)

    reads: list[Read] = []
    candidates: list[Any] = list(np.ndindex(*core.codec.choice_counts[:3]))
    for _ in range(core.rules.max_glimpses):
        unread = [read for read in candidates if read not in reads] or candidates
        reads.append(max(unread, key=lambda read: compute_objective([*reads, read])))
    return partial(select_fixed, reads)


def _select_variant(
    rules: Sequence[Rule], classifier: GlimpseClassifier, core: GlimpseCore
) -> tuple[Rule, int]:
    """Return the rule with the best return, and its number of glimpses.

    That is the largest number within one standard error of the best: on a small validation split,
    a chance difference in accuracy would otherwise leave the control with too few glimpses.
    """
    recordings, counts = np.arange(len(core.data)), _list_glimpse_counts(core)
    weights = compute_balancing_weights(core.data.targets)

    def compute_returns(rule: Rule, count: int) -> np.ndarray:
        episodes, costs, _ = read_by_rule(rule, count, core, recordings)
        return (classifier.predict_proba(episodes).argmax(1) == episodes.labels) - costs

    returns = np.array([[compute_returns(rule, count) for count in counts] for rule in rules])
    rule_index, count_index = np.unravel_index((returns @ weights).argmax(), returns.shape[:2])
    deficits = returns[rule_index, count_index] - returns[rule_index]
    means = deficits @ weights
    errors = np.sqrt((deficits - means[:, None]) ** 2 @ weights**2)
    return rules[rule_index], counts[np.flatnonzero(means <= errors)[-1]]


def _list_glimpse_counts(core: GlimpseCore) -> list[int]:
    return list(range(max(core.rules.min_glimpses, 1), core.rules.max_glimpses + 1))


def _read_with_random_counts(
    rng: np.random.Generator,
    rule: Rule,
    counts: Sequence[int],
    core: GlimpseCore,
    recordings: np.ndarray,
) -> Rollout:
    return read_by_rule(rule, rng.choice(counts, len(recordings)), core, recordings)


def _train_classifier(
    readers: Sequence[Reader], core: GlimpseCore, rng: np.random.Generator, seed: int
) -> GlimpseClassifier:
    """Train on class-balanced episodes, an equal number from each of ``readers``."""
    weights = compute_balancing_weights(core.data.targets)

    def collect(count: int) -> GlimpseEpisodes:
        recordings = rng.choice(len(weights), (len(readers), -(-count // len(readers))), p=weights)
        batches = [
            read(core, rows).episodes for read, rows in zip(readers, recordings, strict=True)
        ]
        return GlimpseEpisodes(*map(np.concatenate, zip(*batches, strict=True)))

    return train_glimpse_classifier(collect, len(core.data.classes), seed)


def _score_reader(read: Reader, classifier: GlimpseClassifier, core: GlimpseCore) -> Score:
    episodes, costs, fractions = read(core, np.arange(len(core.data)))
    answers = classifier.predict_proba(episodes).argmax(1)
    return Score.from_episodes(episodes.labels, answers, core.data.participants, costs, fractions)
