"""What all estimators share: opening the data, progress, prediction, saving and export."""

__lazy_modules__ = ["tqdm.auto"]  # slow to import

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.callback import CallbackSupportMixin
from sklearn.utils.metadata_routing import AutoRequestMixin
from tqdm.auto import tqdm

from fastlr.backends import Backend, map_partitions, open_backend
from fastlr.data.limits import require_model_limits
from fastlr.estimators.attributes import CoefAttribute, sparsify_coef
from fastlr.estimators.export import ExportMixin
from fastlr.estimators.model import get_compact_model, get_fitted_model, has_probabilities
from fastlr.estimators.model_file import save_estimator
from fastlr.estimators.parameters import require_supported_targets
from fastlr.interfaces import Prediction
from fastlr.io.archive import File
from fastlr.kernels.runtime import limit_blas_threads


class _requires_probabilities:
    """Hide a method under hard voting. Unlike ``available_if``, give the reason in the error."""

    def __init__(self, method: Callable[..., np.ndarray]) -> None:
        self.method = method

    def __get__(self, estimator: Any, owner: Any = None) -> Callable[..., np.ndarray]:
        if estimator is None:
            return self.method
        if not has_probabilities(estimator):
            raise AttributeError('Votes are not probabilities: set voting="soft" to get them.')
        return MethodType(self.method, estimator)


@dataclass(kw_only=True, repr=False, eq=False)
class LinearClassifier(
    ExportMixin, CallbackSupportMixin, AutoRequestMixin, ClassifierMixin, BaseEstimator
):
    """An estimator whose fit results in a `FittedModel`. The fields are its parameters."""

    target_type: str = "classes"
    multi_class: str = "multinomial"
    voting: str = "hard"
    fit_intercept: bool = True
    class_weight: Any = None
    standardize: bool = False
    missing: str = "error"
    handle_unknown: str = "error"
    n_jobs: int | None = None
    random_state: Any = None
    verbose: int = 0

    coef_ = CoefAttribute(order="F")  # sparse rows are scored from coef_.T without a copy

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing == "indicator"  # "drop" cannot predict such rows
        tags.classifier_tags.multi_label = self.target_type == "multilabel"
        return tags

    @property
    def coef_names_(self) -> np.ndarray:
        """The name of each column of ``coef_``; that of a level is ``column[level]``."""
        return get_fitted_model(self).schema.coef_names

    @property
    def feature_importances_(self) -> np.ndarray:
        """Per column of X, the largest L1 norm among its columns of ``coef_``."""
        model = get_fitted_model(self)
        importances = np.zeros(model.schema.n_features)
        np.maximum.at(importances, model.schema.column_features, np.abs(model.coef).sum(axis=0))
        return importances

    def sparsify(self) -> Self:
        """Store ``coef_`` as a CSR matrix. Each prediction then expands a temporary copy."""
        model = get_compact_model(self)
        self.coef_ = sparsify_coef(model.schema.make_compact_array(model.coef))
        return self

    def densify(self) -> Self:
        """Store ``coef_`` as an array, as after a fit."""
        self.coef_ = get_fitted_model(self).coef
        return self

    def _predict(self, kind: Prediction, X: Any, offset: Any) -> np.ndarray:
        return get_fitted_model(self).predict(kind, X, offset)

    def decision_function(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return a score per class, or for two classes the margin of the second.

        With ``multi_class="ovo"``, a score is the votes plus a tie-breaker below 1/3, or under soft
        voting the log-probability.
        """
        return self._predict(Prediction.SCORES, X, offset)

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the class with the highest score for each row."""
        return self._predict(Prediction.LABELS, X, offset)

    @_requires_probabilities
    def predict_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the probability of each class, in the order of ``classes_``."""
        return self._predict(Prediction.PROBABILITIES, X, offset)

    @_requires_probabilities
    def predict_log_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """Return the log-probabilities, exact even where the probabilities underflow."""
        return self._predict(Prediction.LOG_PROBABILITIES, X, offset)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, offset: Any = None) -> float:
        """Return the accuracy: the fraction of the weight on rows that are predicted correctly.

        Counts and probabilities score the fraction of each row that is in the predicted class. A
        multilabel row is correct only if all its labels are.
        """
        model = get_fitted_model(self)
        model.require_offset(offset)
        sums = map_partitions(model.count_correct, model.schema, X, y, sample_weight, offset)
        correct, total = np.sum(list(sums), axis=0)
        model.require_scored_weight(total)
        return float(correct / total)

    def save(self, path: File) -> None:
        """Write the model for `fastlr.load`, to a path or a binary file object.

        If that fails, an old file at the path stays intact.
        """
        save_estimator(self, path)


@contextlib.contextmanager
def open_training_data(
    estimator: LinearClassifier, X: Any, y: Any, sample_weight: Any, offset: Any, **fields: Any
) -> Iterator[Backend]:
    """Call `open_backend` with the options of `estimator`, and further `fields`.

    BLAS has one thread meanwhile, since encoding targets would already leave the others spinning.
    """
    require_supported_targets(estimator)
    with (
        limit_blas_threads(),
        open_backend(
            X,
            y,
            sample_weight,
            offset,
            class_weight=estimator.class_weight,
            intercept=estimator.fit_intercept,
            handle_unknown=estimator.handle_unknown,
            missing=estimator.missing,
            target_type=estimator.target_type,
            n_jobs=estimator.n_jobs,
            **fields,
        ) as backend,
    ):
        width = backend.schema.n_declared_columns
        require_model_limits(estimator.multi_class, len(backend.classes), width)
        yield backend


@contextlib.contextmanager
def show_progress(
    verbose: int, unit: str, quantity: str, total: int | None = None
) -> Iterator[Callable[[float], None] | None]:
    """Yield a function that advances the bar and shows a number, or None if not `verbose`."""
    if not verbose:
        yield None
        return
    with tqdm(desc="fastlr", unit=unit, total=total) as bar:

        def advance_bar(value: float) -> None:
            bar.set_postfix({quantity: f"{value:.3g}"}, refresh=False)
            bar.update()

        yield advance_bar
