"""The topic models among the baselines: HMTM, MedLDA, sLDA and multimodal LDA."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from attn_env.data.lengths import compute_default_slice_seconds
from attn_env.data.study import Recording, Study
from attn_env.errors import InputError
from attn_env.models import Model
from attn_env.models.findings import Margins

from ..emissions.emission import find_observed_slices
from ..estimator import SM2MRSClassifier
from ..margin.classifier import ignore_progress
from ..margin.tuning import InnerFolds, tune_classifier
from ..slices import Slices
from .base import SliceBaseline, find_token_views

TOPIC_COUNTS = (10, 20, 40)
CODEBOOK_SIZE = 32
GIBBS_ITERATIONS, LDA_EPOCHS, LDA_BATCHES = 300, 5, 8


@dataclass(eq=False, repr=False, kw_only=True)
class MixtureBaseline(Model[Margins]):
    """A configuration of SM²-MRS, without weights for phases or words.

    :param modalities: the modalities to read; by default the words, or else the first modality
    :param slice_seconds: the length of a slice; by default that of all modalities together
    :param new_participants: hold whole groups out of the inner folds, not single recordings
    :param seed: the seed of the initializations and the inner folds
    """

    modalities: tuple[str, ...] = ()
    slice_seconds: float | None = None
    new_participants: bool = True
    seed: int = 0

    configuration: ClassVar[dict[str, Any]]

    def validate_params(self) -> None:
        SM2MRSClassifier(**self.get_params()).validate_params()

    def fit(
        self, X: Iterable[Recording], y: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Fit to ``X``. ``y`` and ``groups`` override its labels and participants."""
        study, parameters = Study(X), self.get_params() | self.configuration
        if not self.modalities:
            has_words = bool(study.token_modalities)
            parameters["modalities"] = (
                find_token_views(study) if has_words else (min(study.channels),)
            )
        if self.slice_seconds is None:
            parameters["slice_seconds"] = compute_default_slice_seconds(study)
        self.mixture_ = SM2MRSClassifier(**parameters, phases=False, word_weights=False)
        self.trained_on_ = self.mixture_.fit(study, y, groups).trained_on_
        return self

    def compute_findings(self, study: Study) -> Margins:
        return Margins(study, self.classes_, self.mixture_.compute_findings(study).scores)


class HMTM(MixtureBaseline):
    """A hidden Markov topic model, followed by logistic regression on its topic shares."""

    configuration: ClassVar = {"prior": "markov", "classifier": "logistic"}


class MedLDA(MixtureBaseline):
    """Single-level topics of one modality, trained jointly with a dense max-margin classifier."""

    configuration: ClassVar = {"prior": "none", "classifier": "dense"}


class DocumentBaseline(SliceBaseline):
    """A topic model of whole recordings, with a tuned logistic regression on their topics."""

    def _fit_classifier(self, shares: list[np.ndarray], folds: InnerFolds) -> int:
        """Fit to the best of ``shares``, each (recordings, topics), and return its index."""
        settings = self.spec_.settings.model_copy(update={"classifier": "logistic"})
        results = [tune_classifier([block], folds, settings, ignore_progress) for block in shares]
        losses = [result.validation.losses.sum() if result.validation else 0 for result in results]
        best = int(np.argmin(losses))
        self.scorer_ = results[best].config.fit_scorer(shares[best], folds.targets)
        return best


class MultimodalLDA(DocumentBaseline):
    """LDA whose topics span all modalities. Numeric views become words through k-means."""

    def _fit_slices(self, slices: Slices, folds: InnerFolds) -> None:
        self.codebooks_ = {}
        for view, values in slices.values.items():
            if not sparse.issparse(values):
                observed = values[find_observed_slices(values)]
                kmeans = KMeans(min(CODEBOOK_SIZE, len(observed)), random_state=self.seed)
                imputer = SimpleImputer(keep_empty_features=True)
                self.codebooks_[view] = make_pipeline(imputer, StandardScaler(), kmeans).fit(
                    observed
                )
        documents = self._build_documents(slices)
        options = {
            "learning_method": "online",
            "learning_offset": 1.0,
            "learning_decay": 0.51,
            "batch_size": math.ceil(documents.shape[0] / LDA_BATCHES),
            "max_iter": LDA_EPOCHS,
            "mean_change_tol": 0.01,
            "random_state": self.seed,
        }
        models = [LatentDirichletAllocation(count, **options) for count in TOPIC_COUNTS]
        shares = [model.fit_transform(documents) for model in models]
        self.topics_ = models[self._fit_classifier(shares, folds)]

    def _compute_scores(self, slices: Slices) -> np.ndarray:
        return self.scorer_.compute_scores(self.topics_.transform(self._build_documents(slices)))

    def _build_documents(self, slices: Slices) -> sparse.csr_array:
        """Return the counts of all views' words and codes, shape (recordings, terms)."""
        blocks = []
        for view, values in slices.values.items():
            if view not in self.codebooks_:
                blocks.append(slices.count_words(view))
                continue
            codes = self.codebooks_[view].predict(values) if len(slices) else np.empty(0)
            one_hot = (np.arange(CODEBOOK_SIZE)[:, None] == codes) & find_observed_slices(values)
            blocks.append(sparse.csr_array(slices.sum_per_recording(one_hot).T))
        return sparse.hstack(blocks, "csr")


class SupervisedLDA(DocumentBaseline):
    """tomotopy's sLDA of the words, with a binary response for each class."""

    reads_words_only = True

    def validate_params(self) -> None:
        super().validate_params()
        if find_spec("tomotopy") is None:
            raise InputError("slda needs tomotopy: pip install tomotopy.")

    def _fit_slices(self, slices: Slices, folds: InnerFolds) -> None:
        self.validate_params()
        from tomotopy import SLDAModel

        documents, responses = self._build_documents(slices), np.eye(folds.class_count)
        topics = SLDAModel(k=TOPIC_COUNTS[1], vars="b" * len(responses), seed=self.seed)
        for words, target in zip(documents, folds.targets, strict=True):
            if words:
                topics.add_doc(words, responses[target].tolist())
        topics.train(GIBBS_ITERATIONS, workers=1)
        self.serialized_topics_ = topics.saves()  # The model itself cannot be pickled or copied.
        # The training topics depend on the labels, so the classifier needs label-free ones.
        self._fit_classifier([self._infer_topics(documents)], folds)

    def _compute_scores(self, slices: Slices) -> np.ndarray:
        return self.scorer_.compute_scores(self._infer_topics(self._build_documents(slices)))

    def _infer_topics(self, documents: list[list[str]]) -> np.ndarray:
        from tomotopy import SLDAModel

        topics = SLDAModel.loads(self.serialized_topics_)
        shares = np.full((len(documents), topics.k), 1 / topics.k)
        for row, words in enumerate(documents):
            if words:
                shares[row] = topics.infer(topics.make_doc(words), workers=1)[0]
        return shares

    def _build_documents(self, slices: Slices) -> list[list[str]]:
        """Return each recording's words, as strings of their column indices."""
        views = [view for view, values in slices.values.items() if sparse.issparse(values)]
        if not views:
            raise InputError(f"slda reads words, and modalities={self.modalities} has none.")
        counts = sparse.hstack([slices.count_words(view) for view in views], "csr")
        words = counts.indices.astype(str)
        return [
            words[start:end].repeat(counts.data[start:end].astype(int)).tolist()
            for start, end in pairwise(counts.indptr)
        ]
