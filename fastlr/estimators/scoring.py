"""Scoring the models of a cross-validation on their held-out rows, where those rows are."""

__lazy_modules__ = ["sklearn.metrics"]  # slow to import

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.metrics import accuracy_score

from fastlr.backends import (
    Backend,
    is_partitioned,
    map_partitions,
    predict_rows,
    read_target_matrix,
    read_targets,
    sum_log_likelihoods,
    take_rows,
)
from fastlr.data import LabelIndicators, TargetMatrix, encode_labels, to_host
from fastlr.errors import InputError, Parameter
from fastlr.estimators.exact import LogisticRegression
from fastlr.estimators.model import (
    FittedModel,
    get_compact_model,
    get_fitted_model,
    set_fitted_model,
)
from fastlr.estimators.scorers import Scorer
from fastlr.estimators.search_routing import RoutedMetadata, take_argument_rows
from fastlr.interfaces import Prediction
from fastlr.penalty import Penalty


class FoldResult(NamedTuple):
    """The fit of one fold at one point of the grid."""

    model: FittedModel
    penalty: Penalty
    iteration_count: int


class FoldModel(LogisticRegression):
    """The estimator that a scorer gets. Its predictions include the offsets of the scored rows.

    Attributes
    ----------
    scored_X : object
        The X that the scorer gets.
    predict_scored : callable
        Returns a kind of prediction for the rows of `scored_X`, before `format_result`.
    offset : array-like or None
        The default for any other X.
    """

    scored_X: Any = None
    predict_scored: Callable[[Prediction], np.ndarray]
    offset: Any = None

    # Pairs give coupled probabilities under either `voting`.
    predict_proba = LogisticRegression.predict_proba
    predict_log_proba = LogisticRegression.predict_log_proba

    @classmethod
    def from_result(cls, search: LogisticRegression, result: FoldResult) -> Self:
        """Return a fitted estimator with the other parameters of the cross-validation `search`."""
        names = inspect.signature(cls).parameters.keys() & vars(search).keys()
        options = {name: getattr(search, name) for name in names}
        estimator = cls(C=result.penalty.C, l1_ratio=result.penalty.l1_ratio, **options)
        set_fitted_model(estimator, result.model)
        estimator.n_iter_ = np.array(result.iteration_count)
        return estimator

    def _predict(self, kind: Prediction, X: Any, offset: Any) -> np.ndarray:
        if X is not self.scored_X or not (offset is None or offset is self.offset):
            model = _select_voting(get_fitted_model(self), kind)
            return np.asarray(
                to_host(model.predict(kind, X, self.offset if offset is None else offset))
            )
        return get_compact_model(self).format_result(kind, self.predict_scored(kind))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, offset: Any = None) -> float:
        """Return the accuracy."""
        return float(accuracy_score(y, self.predict(X, offset), sample_weight=sample_weight))


def _select_voting(model: FittedModel, kind: Prediction) -> FittedModel:
    is_probability = kind in (Prediction.PROBABILITIES, Prediction.LOG_PROBABILITIES)
    return model._replace(voting="soft") if is_probability else model


def score_estimator(
    search: Any, X: Any, y: Any, sample_weight: Any, offset: Any, metadata: RoutedMetadata
) -> float:
    """Return the `scoring` of the fitted estimator `search`.

    Labels and predictions come from one pass, as a lazy X may order its rows differently in each.
    """
    model = get_fitted_model(search)
    model.require_offset(offset)
    scorer = Scorer(search.scoring)
    kinds = scorer.prediction_kinds
    read_partition = functools.partial(_read_scorer_inputs, model, kinds)
    results = map_partitions(read_partition, model.schema, X, y, sample_weight, offset)
    if not (partitions := list(filter(None, results))):
        raise InputError(t"{Parameter('missing', 'drop')} leaves no row to score.")
    repeats, labels, weights, offsets, *predictions = map(
        np.concatenate, zip(*partitions, strict=True)
    )
    indices = np.repeat(np.arange(len(repeats)), repeats)
    if not (is_partitioned(X) or scorer.is_metric or (repeats == 1).all()):
        X = take_rows(X, indices)
    estimator = FoldModel()
    estimator.__dict__.update(vars(search), offset=offsets if len(offsets) else None)
    estimator.scored_X = X
    estimator.predict_scored = dict(zip(kinds, predictions, strict=True)).__getitem__
    arguments = take_argument_rows(metadata.score_arguments, indices, len(repeats))
    if metadata.is_score_weighted:
        arguments["sample_weight"] = weights
    return scorer(estimator, X, labels, arguments)


def _read_scorer_inputs(
    model: FittedModel, kinds: list[Prediction], X: Any, y: Any, sample_weight: Any, offset: Any
) -> list[np.ndarray] | None:
    """Return how often each row is scored, and the targets, weights, offsets and predictions.

    Absent offsets are empty. The result is None if all rows are dropped.
    """
    rows = model.encode_rows(X, y, sample_weight, offset, may_drop=True)
    row_count = rows.table.n_rows
    kept = np.arange(row_count) if rows.is_dropped is None else np.flatnonzero(~rows.is_dropped)
    if not len(kept):
        return None
    weights = rows.weights[kept] if len(rows.weights) else np.ones(len(kept))
    if rows.matrix is None:
        classes, labels, _ = encode_labels(y, row_count, None, rows.is_dropped)
        targets = classes[labels[kept]]
    else:
        positions, targets, factors = _expand_matrix(rows.matrix.take(kept), model.classes, None)
        kept = kept[positions]
        weights = weights[positions] * factors
    offsets = _format_offsets(rows.offsets[kept]) if len(rows.offsets) else np.empty(0)
    predictions = [_select_voting(model, kind).predict_encoded(kind, rows) for kind in kinds]
    repeats = np.bincount(kept, minlength=row_count)
    return [repeats, targets, weights, offsets, *(values[kept] for values in predictions)]


def _expand_matrix(
    matrix: TargetMatrix, classes: np.ndarray, class_weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows that a scorer gets: indices into `matrix`, targets and factors of weights.

    A row with fractions appears once for each of its classes. Multilabel rows stay as they are.
    """
    if isinstance(matrix, LabelIndicators):
        return (
            np.arange(len(matrix.bits)),
            matrix.values.astype(np.int64),
            np.ones(len(matrix.bits)),
        )
    positions, labels, fractions = matrix.list_entries()
    factors = fractions if class_weights is None else fractions * class_weights[labels]
    return positions, classes[labels], factors


def _format_offsets(offsets: np.ndarray) -> np.ndarray:
    return offsets[:, 0] if offsets.shape[1] == 1 else offsets


def _read_held_out_targets(backend: Backend, indices: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the row indices, targets, weights and offsets that a scorer gets for `indices`."""
    labels, weights, offsets = read_targets(backend, indices)
    weights = weights if len(weights) else np.ones(len(indices))
    if (matrix := read_target_matrix(backend, indices)) is None:
        return indices, backend.classes[labels], weights * backend.class_weights[labels], offsets
    positions, y, factors = _expand_matrix(matrix, backend.classes, backend.class_weights)
    offsets = offsets[positions] if len(offsets) else offsets
    return indices[positions], y, weights[positions] * factors, offsets


@dataclass
class FoldValidation:
    """The models of a cross-validation, and the rows that each fold holds out.

    Attributes
    ----------
    results : list of lists of FoldResult
        By fold and candidate, which is an index into the flattened grid.
    test_rows : list of ndarray
        Each fold's ascending row indices.
    """

    backend: Backend
    results: list[list[FoldResult]]
    test_rows: list[np.ndarray]

    def predict(
        self, result: FoldResult, indices: np.ndarray, voting: str, kind: Prediction
    ) -> np.ndarray:
        """Return one kind of prediction for the rows at the ascending `indices`."""
        model = _select_voting(result.model._replace(voting=voting), kind)
        return predict_rows(self.backend, model.make_predictor(), kind, indices)

    def score_log_loss(self, folds: slice, candidates: np.ndarray) -> np.ndarray:
        """Return the negative mean log loss, of shape (fold, candidate)."""
        predictors = [
            [fold[index].model._replace(voting="soft").make_predictor() for index in candidates]
            for fold in self.results[folds]
        ]
        sums, weights = sum_log_likelihoods(self.backend, predictors, self.test_rows[folds])
        return sums / np.where(weights > 0, weights, np.nan)

    def estimate_standard_error(self, scores: np.ndarray, candidate: int) -> float:
        """Return the standard error of the mean of `scores`, (fold, candidate), over the folds."""
        values = scores[~np.isnan(scores[:, candidate]), candidate]
        if len(values) < 2:
            raise InputError(
                t"{Parameter('selection', '1se')} needs the scores of at least 2 splits for a "
                t"standard error, but {Parameter('cv')} gave {len(values)}."
            )
        return values.std(ddof=1) / np.sqrt(len(values))

    def warn_if_inaccurate(self, candidates: np.ndarray) -> None:
        """Warn if the scores of `candidates` are poor approximations. Those of folds are exact."""

    def score(self, search: Any, X: Any, metadata: RoutedMetadata) -> np.ndarray:
        """Return the `scoring` of the estimator `search`, of shape (fold, candidate)."""
        if search.scoring == "neg_log_loss":
            return self.score_log_loss(slice(None), np.arange(len(self.results[0])))
        folds = range(len(self.results))
        return np.array([self._score_fold(fold, search, X, metadata) for fold in folds])

    def _score_fold(self, fold: int, search: Any, X: Any, metadata: RoutedMetadata) -> np.ndarray:
        backend = self.backend
        indices, y, weights, offsets = _read_held_out_targets(backend, self.test_rows[fold])
        scores = np.full(len(self.results[fold]), np.nan)
        if not (weights.any() if metadata.is_score_weighted else len(indices)):
            return scores
        arguments = take_argument_rows(metadata.score_arguments, indices, backend.n_rows)
        if metadata.is_score_weighted:
            arguments["sample_weight"] = weights
        scorer = Scorer(search.scoring)
        held_out = indices if is_partitioned(X) or scorer.is_metric else take_rows(X, indices)
        for candidate, result in enumerate(self.results[fold]):
            estimator = FoldModel.from_result(search, result)
            estimator.scored_X = held_out
            estimator.predict_scored = functools.partial(
                self.predict, result, indices, search.voting
            )
            if backend.has_offset:
                estimator.offset = _format_offsets(offsets)
            scores[candidate] = scorer(estimator, held_out, y, arguments)
        return scores
