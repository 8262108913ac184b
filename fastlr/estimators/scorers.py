"""The signature and the calling convention of a scikit-learn scorer."""

__lazy_modules__ = ["sklearn.metrics"]  # slow to import

import copy
import inspect
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.metrics import get_scorer, log_loss

from fastlr.estimators.model import get_compact_model
from fastlr.interfaces import Prediction

_PREDICTION_KINDS = {
    "predict": Prediction.LABELS,
    "decision_function": Prediction.SCORES,
    "predict_proba": Prediction.PROBABILITIES,
    "predict_log_proba": Prediction.LOG_PROBABILITIES,
}


class Scorer:
    """The parameter ``scoring`` as a callable.

    scikit-learn has no public accessors for the arguments of ``make_scorer``, so they are read from
    the attributes that its own ``LogisticRegressionCV`` reads. A scorer without those attributes is
    called like a plain function.

    Attributes
    ----------
    function : callable
        Takes an estimator, X and y.
    is_metric : bool
        Whether `function` comes from ``make_scorer``, and so passes X only to the estimator.
    prediction_kinds : list of Prediction
        The predictions that `function` may request.
    """

    def __init__(self, scoring: Any) -> None:
        self.function = get_scorer(scoring or "accuracy")
        metric = getattr(self.function, "_score_func", None)
        methods = getattr(self.function, "_response_method", list(_PREDICTION_KINDS))
        self.prediction_kinds = [_PREDICTION_KINDS[name] for name in np.atleast_1d(methods)]
        self.is_metric = metric is not None
        self._is_log_loss = metric is log_loss
        self._parameters = inspect.signature(metric or self.function).parameters
        self._bound_arguments = getattr(self.function, "_kwargs", {})

    @property
    def accepts_weights(self) -> bool:
        """Whether the scorer can be called with ``sample_weight``."""
        return any(
            name == "sample_weight" or parameter.kind == parameter.VAR_KEYWORD
            for name, parameter in self._parameters.items()
        )

    def __call__(self, estimator: Any, X: Any, y: np.ndarray, arguments: dict[str, Any]) -> float:
        """Score a `FoldModel`, with the keyword `arguments`.

        A function with a parameter ``offset`` also gets the offset. A metric gets the classes,
        since a fold may lack some, and sees the second of two classes as the positive label 1.
        """
        if not self.is_metric:
            if estimator.offset is not None and "offset" in self._parameters:
                arguments = {"offset": estimator.offset} | arguments
            return float(self.function(estimator, X, y, **arguments))
        bound_arguments = self._bound_arguments | arguments
        if y.ndim == 2:
            estimator, y, arguments = self._adapt_to_multilabel(estimator, y, arguments)
        elif self._needs_class_indices(estimator.classes_, bound_arguments):
            y = get_compact_model(estimator).find_class_indices(y, len(y))
            estimator = copy.copy(estimator)
            estimator.classes_ = np.arange(len(estimator.classes_))
        if y.ndim == 1 and "labels" in self._parameters and "labels" not in bound_arguments:
            arguments = {"labels": estimator.classes_} | arguments
        with config_context(enable_metadata_routing=True):  # otherwise only weights are accepted
            return float(self.function(estimator, X, y, **arguments))

    def _adapt_to_multilabel(
        self, estimator: Any, y: np.ndarray, arguments: dict[str, Any]
    ) -> tuple[Any, np.ndarray, dict[str, Any]]:
        """Return the arguments under which a metric sees independent labels.

        scikit-learn would take one or two labels for a binary model, and its log loss needs
        exclusive classes, so that gets each pair of a row and a label as a binary row.
        """
        adapted = copy.copy(estimator)
        adapted.classes_ = np.arange(2 if self._is_log_loss else max(y.shape[1], 3))
        if not self._is_log_loss:
            return adapted, y, arguments
        positive = estimator.predict_scored(Prediction.PROBABILITIES).ravel()
        adapted.predict_scored = lambda _: np.column_stack([1 - positive, positive])
        if (weights := arguments.get("sample_weight")) is not None:
            arguments = arguments | {"sample_weight": np.repeat(weights, y.shape[1])}
        return adapted, y.ravel(), arguments

    def _needs_class_indices(self, classes: np.ndarray, arguments: dict[str, Any]) -> bool:
        """Return whether the metric would misread `classes`, and `arguments` name none of them.

        Its positive label may default to 1, and it assumes a sorted order, which the columns of a
        target matrix need not have.
        """
        if arguments.get("pos_label") is not None or arguments.get("labels") is not None:
            return False
        positive = self._parameters.get("pos_label")
        if len(classes) == 2 and positive is not None and positive.default in (None, 1):
            return True
        return bool((classes[1:] < classes[:-1]).any())
