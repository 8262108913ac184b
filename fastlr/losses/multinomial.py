"""The softmax loss."""

from typing import Any

import numpy as np

from fastlr.data import get_device
from fastlr.interfaces import GramKind, Problems
from fastlr.losses.base import Loss


def _apply_softmax(z: Any) -> tuple[Any, Any, Any, Any]:
    """Return ``z - max(z)``, the sum of its exponentials less 1 by row, then p and ``1 - p``."""
    xp = get_device(z).xp
    shifted = z - xp.max(z, axis=0, keepdims=True)
    terms = xp.exp(shifted)
    ones = xp.floor(terms)  # of the largest terms; without them, the sum keeps its small digits
    tails = xp.sum(terms - ones, axis=0, keepdims=True)
    tails += xp.sum(ones, axis=0, keepdims=True) - 1
    complements = 1 - terms
    complements += tails
    normalisers = 1 + tails
    complements /= normalisers
    terms /= normalisers
    return shifted, tails[0, ...], terms, complements


class MultinomialLoss(Loss):
    """``logsumexp(z) - y @ z``, with one raw prediction per class."""

    is_shift_invariant = True
    gram_kind = GramKind.PER_PAIR

    def __init__(self, class_count: int) -> None:
        self.output_count = self.class_count = class_count

    def compute_probabilities(self, raw_predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _apply_softmax(raw_predictions)[2:]

    def evaluate(self, raw_predictions: Any, targets: Any) -> tuple[Any, Any, Any]:
        xp = get_device(raw_predictions).xp
        shifted, tails, probabilities, complements = _apply_softmax(raw_predictions)
        terms = xp.where(targets, shifted, 0.0) if targets.dtype == xp.bool else targets * shifted
        return xp.log1p(tails) - xp.sum(terms, axis=0), probabilities, complements

    def factor_probabilities(
        self, probabilities: Any, complements: Any, changes: Any
    ) -> tuple[Any, Any]:
        xp = get_device(probabilities).xp
        # Relative to the most probable class first, whose centred change would cancel.
        references = xp.argmax(probabilities, axis=0, keepdims=True)[..., None]
        references = xp.broadcast_to(references, (*references.shape[:-1], changes.shape[-1]))
        changes = changes - xp.take_along_axis(changes, references, axis=0)
        changes -= xp.sum(probabilities[..., None] * changes, axis=0, keepdims=True)
        return probabilities, changes

    def compute_null_intercepts(self, class_totals: np.ndarray, problems: Problems) -> np.ndarray:
        log_totals = np.log(class_totals[problems.classes])
        return log_totals - log_totals.mean(axis=1, keepdims=True)

    def assign_classes(
        self, classes: np.ndarray, negative_class: int, is_present: np.ndarray
    ) -> np.ndarray:
        assignments = np.full(len(is_present), -1)
        assignments[classes] = np.arange(len(classes))
        return assignments
