"""The loss of two classes."""

from typing import Any

import numpy as np

from fastlr.data import get_device
from fastlr.interfaces import GramKind, Problems
from fastlr.losses.base import Loss

_MIN_NEGATIVE_FRACTION = 1e-16  # of the total weight; less is lost in the subtraction


def _apply_logistic(z: Any) -> tuple[Any, Any, Any]:
    """Return ``exp(-|z|)``, which cannot overflow, then p and ``1 - p``."""
    xp = get_device(z).xp
    tails = xp.exp(-xp.abs(z))
    larger = xp.reciprocal(1 + tails)
    smaller = tails * larger
    is_positive = z > 0
    return tails, xp.where(is_positive, larger, smaller), xp.where(is_positive, smaller, larger)


class BinomialLoss(Loss):
    """``log(1 + exp(z)) - y z``, where the one raw prediction z is the log-odds of class 1."""

    output_count = 1
    class_count = 2
    is_shift_invariant = False
    gram_kind = GramKind.PER_OUTPUT

    def compute_probabilities(self, raw_predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _apply_logistic(raw_predictions)[1:]

    def evaluate(self, raw_predictions: Any, targets: Any) -> tuple[Any, Any, Any]:
        xp = get_device(raw_predictions).xp
        tails, probabilities, complements = _apply_logistic(raw_predictions)
        excess = xp.astype(raw_predictions > 0, tails.dtype) - xp.astype(targets, tails.dtype)
        losses = xp.log1p(tails) + excess * raw_predictions
        return losses[0, ...], probabilities, complements

    def factor_probabilities(
        self, probabilities: Any, complements: Any, changes: Any
    ) -> tuple[Any, Any]:
        return probabilities * complements, changes

    def compute_null_intercepts(self, class_totals: np.ndarray, problems: Problems) -> np.ndarray:
        if class_totals.ndim == 2:
            return np.diff(np.log(class_totals[problems.classes[:, 0]]))
        positive = class_totals[problems.classes]
        if problems.is_pairwise:
            return np.log(positive) - np.log(class_totals[problems.negative_classes, None])
        total = class_totals.sum()
        return np.log(positive) - np.log(
            np.maximum(total - positive, _MIN_NEGATIVE_FRACTION * total)
        )

    def sum_problem_weights(self, class_totals: np.ndarray, problems: Problems) -> np.ndarray:
        selected = class_totals[problems.classes[:, 0]]
        if class_totals.ndim == 2:
            return selected.sum(axis=1)
        if len(selected) and problems.is_pairwise:
            return selected + class_totals[problems.negative_classes]
        return super().sum_problem_weights(class_totals, problems)

    def assign_classes(
        self, classes: np.ndarray, negative_class: int, is_present: np.ndarray
    ) -> np.ndarray:
        assignments = np.full(is_present.shape, -1)
        if is_present.ndim == 2:
            assignments[classes] = 0, 1
            return assignments.ravel()
        assignments[is_present if negative_class < 0 else negative_class] = 0
        assignments[classes] = 1
        return assignments
