"""A fitted model: its parameters, the tables that describe them, and their stored form."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from pydantic import BaseModel

from attn_env.figures.components import ComponentSummary
from attn_env.storage.bundle import Bundle

from .descriptions import describe_patterns, summarize_pattern
from .emissions import get_family
from .inference import Mixture, ViewParameters
from .priors import make_prior
from .scoring import PHASE_COUNT, Scorer, WordScorer
from .spec import MixtureSpec

REGISTERED_NAME = "sm2-mrs"


class TrainingHistory(BaseModel, frozen=True, extra="forbid"):
    """The course of training. The field names are keys of ``model.json``.

    :param elbos: each initialization's ELBO after each unsupervised sweep; the best comes first
    :param converged: whether the best initialization reached the tolerance
    :param cost: the weight of the hinge loss
    :param penalty: the lasso penalty; None without a lasso, or if tuning selected no pattern
    :param sizes: each pattern's expected number of training slices
    :param kept_fraction: the fraction of terms that was selected by weight, in place of the lasso
    :param calibration_scale: the factor in the weights that makes the scores calibrated logits;
        None without inner folds, and in models of attn-env 0.1.0
    :param selection_frequencies: the fraction of inner folds that selected each pattern; likewise
    """

    elbos: list[list[float]]
    converged: bool
    cost: float
    penalty: float | None
    sizes: list[float]
    kept_fraction: float | None = None
    calibration_scale: float | None = None
    selection_frequencies: list[float] | None = None


@dataclass(frozen=True)
class FittedMixture:
    """All fitted parameters. A ``pattern`` argument is an index into the patterns of all views.

    :param spec: the settings and the preprocessing
    :param mixture: the global factors of the generative model
    :param scorer: the linear classifier on pattern shares
    :param history: the course of training
    :param quantiles: each numeric view's box plot quantiles, shape (patterns, columns, 5)
    """

    spec: MixtureSpec
    mixture: Mixture
    scorer: Scorer
    history: TrainingHistory
    quantiles: dict[str, np.ndarray]

    @cached_property
    def pattern_keys(self) -> list[tuple[str, int]]:
        """Each pattern's view, and its index within that view."""
        views = self.mixture.views
        return [(view, index) for view in views for index in range(views[view].pattern_count)]

    @cached_property
    def pattern_names(self) -> list[str]:
        return [f"{view} {index + 1}" for view, index in self.pattern_keys]

    @cached_property
    def prevalence(self) -> np.ndarray:
        """Each pattern's share of its view's training slices, shape (patterns,)."""
        views = [np.array(self.history.sizes[columns]) for columns in self.mixture.columns.values()]
        return np.concatenate([sizes / max(sizes.sum(), 1) for sizes in views])

    @cached_property
    def summaries(self) -> list[ComponentSummary | None]:
        """Each pattern's summary in the units of the data; None if it has no slices."""
        return [
            summarize_pattern(
                self.spec, view, index, self.mixture.views[view].means, self.quantiles
            )
            if size >= 1
            else None
            for (view, index), size in zip(self.pattern_keys, self.history.sizes, strict=True)
        ]

    def build_pattern_table(self) -> pl.DataFrame:
        """Return the rows of ``patterns.csv``."""
        classes, weights, selected = self.spec.classes, self.scorer.weights, self.scorer.selected
        favoured_classes = [
            str(classes[column.argmax()]) if is_selected else None
            for column, is_selected in zip(weights.T, selected, strict=True)
        ]
        frequencies = self.history.selection_frequencies or [np.nan] * len(selected)
        return pl.DataFrame(
            {
                "pattern": self.pattern_names,
                "selected": selected,
                "favours": pl.Series(favoured_classes, dtype=pl.String),
                "share": self.prevalence,
                **{f"weight.{c}": row for c, row in zip(classes, weights, strict=True)},
                "description": describe_patterns(self.pattern_names, self.summaries),
                "selection_frequency": pl.Series(frequencies).fill_nan(None),
            }
        )

    def build_phase_table(self) -> pl.DataFrame:
        """Return the rows of ``phases.csv``: each selected pattern's weights at each phase."""
        scorer = self.scorer
        patterns, phases = np.nonzero(np.outer(scorer.selected, np.ones(scorer.phase_count)))
        weights = scorer.term_weights[:, 0, patterns] + scorer.term_weights[:, 1 + phases, patterns]
        return pl.DataFrame(
            {
                "pattern": pl.Series(self.pattern_names).gather(patterns),
                "phase": phases / (PHASE_COUNT - 1),
                **{f"weight.{c}": row for c, row in zip(self.spec.classes, weights, strict=True)},
            }
        )

    def build_word_table(self) -> pl.DataFrame:
        """Return the rows of ``words.csv``: the weights of each word's tf-idf value."""
        words = [(view, word) for view in self.scorer.words for word in self.spec.views[view]]
        parts = [scorer.weights for scorer in self.scorer.words.values()]
        weights = np.hstack([np.empty((len(self.spec.classes), 0)), *parts])
        table = pl.DataFrame(words, {"view": pl.String, "word": pl.String}, orient="row")
        return table.hstack(
            [
                pl.Series(f"weight.{c}", row)
                for c, row in zip(self.spec.classes, weights, strict=True)
            ]
        )

    def build_state_table(self) -> pl.DataFrame:
        """Return the rows of ``states.csv``: each state's mixing weight of each pattern."""
        weights = np.hstack([view.mixing_weights for view in self.mixture.views.values()])
        states, patterns = np.indices(weights.shape).reshape(2, -1)
        names = pl.Series(self.pattern_names).gather(patterns)
        return pl.DataFrame({"state": states + 1, "pattern": names, "share": weights.ravel()})

    def build_summary_table(self) -> pl.DataFrame:
        """Return the rows of ``portraits.csv``: JSON to plot each pattern, null if it is empty."""
        summaries = [summary and summary.model_dump_json() for summary in self.summaries]
        return pl.DataFrame(
            {"pattern": self.pattern_names, "portrait": pl.Series(summaries, dtype=pl.String)}
        )

    def to_bundle(self) -> Bundle:
        """Return the stored form of the model."""
        scorer = self.scorer
        arrays = {
            "scorer/weights": scorer.term_weights.reshape(len(scorer.intercepts), -1),
            "scorer/usual_shares": scorer.term_means.ravel(),
            "scorer/intercepts": scorer.intercepts,
        }
        for view, words in scorer.words.items():
            arrays[f"words/{view}"] = np.vstack([words.idf, words.weights])
        arrays |= {f"prior/{name}": a for name, a in self.mixture.prior.get_arrays().items()}
        arrays |= {f"boxes/{view}": array for view, array in self.quantiles.items()}
        emissions = {}
        for view_index, (view, parameters) in enumerate(self.mixture.views.items()):
            emission: Any = parameters.emission
            prior = {
                field.name: np.asarray(getattr(emission, field.name)).tolist()
                for field in fields(emission)
            }
            emissions[view] = {"family": emission.name, "prior": prior}
            arrays[f"posterior/{view_index}"] = np.stack(parameters.rho)
            arrays[f"usage/{view_index}"] = parameters.omega
        settings = {
            "mixture": self.spec.model_dump(),
            "emissions": emissions,
            "history": self.history.model_dump(),
        }
        return Bundle(REGISTERED_NAME, settings, arrays)

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self:
        """Rebuild a model from the result of ``to_bundle``."""
        arrays = bundle.arrays

        def select_arrays(prefix: str) -> dict[str, np.ndarray]:
            return {
                key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)
            }

        spec = MixtureSpec.model_validate(bundle.settings["mixture"])
        prior = make_prior(spec.settings.prior, spec.settings.states, spec.settings.width, seed=0)
        prior.freeze_parameters(select_arrays("prior/"))
        views = {}
        for view_index, view in enumerate(spec.views):
            stored = bundle.settings["emissions"][view]
            # Indexing with () converts a 0-d array to a scalar and leaves other arrays unchanged.
            emission = get_family(stored["family"])(
                **{name: np.asarray(p, dtype=float)[()] for name, p in stored["prior"].items()}
            )
            rho, omega = tuple(arrays[f"posterior/{view_index}"]), arrays[f"usage/{view_index}"]
            views[view] = ViewParameters(emission, rho, omega)
        history = TrainingHistory.model_validate(bundle.settings["history"])
        means = arrays["scorer/usual_shares"].reshape(-1, len(history.sizes))
        weights = arrays["scorer/weights"].reshape(-1, *means.shape)
        stored_words = sorted(select_arrays("words/").items())
        words = {view: WordScorer(array[0], array[1:]) for view, array in stored_words}
        scorer = Scorer(weights, means, arrays["scorer/intercepts"], words)
        mixture = Mixture(prior, views, spec.view_weights)
        return cls(spec, mixture, scorer, history, select_arrays("boxes/"))
