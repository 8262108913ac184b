"""What the solvers and the statistics need to know about a loss."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from fastlr.data import get_device
from fastlr.interfaces import GramKind, Problems


def subtract_targets(probabilities: Any, complements: Any, targets: Any) -> Any:
    """Return ``p - y`` without cancellation, for boolean or fractional `targets` y."""
    xp = get_device(probabilities).xp
    if targets.dtype == xp.bool:
        return xp.where(targets, -complements, probabilities)
    return probabilities * (1 - targets) - complements * targets


class Loss(ABC):
    """The cross-entropy ``-sum_k y_k log(p_k)`` of a row's targets y, which may be fractional.

    The probabilities p follow from the raw predictions ``coefficients @ x + offset``. The fused
    kernels evaluate the same formulas on tiles; the methods here serve the less frequent sums.
    Those that take raw predictions accept arrays on any device, with any further axes of rows.

    Attributes
    ----------
    output_count : int
        The rows of coefficients, and so of raw predictions.
    class_count : int
        The classes that one problem distinguishes. Its outputs score the last of them.
    is_shift_invariant : bool
        Whether adding one vector to all rows of coefficients leaves the loss unchanged.
    gram_kind : GramKind
        The Gram matrices of which the exact Hessian consists.
    """

    output_count: int
    class_count: int
    is_shift_invariant: bool
    gram_kind: GramKind

    @abstractmethod
    def compute_probabilities(self, raw_predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return p and ``1 - p``, without cancellation. All arrays have shape (output, row)."""

    @abstractmethod
    def evaluate(self, raw_predictions: Any, targets: Any) -> tuple[Any, Any, Any]:
        """Return each row's loss, and then the result of `compute_probabilities`."""

    def compute_gradient(self, raw_predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return ``p - y``: the derivative in the raw predictions, of shape (output, row)."""
        return subtract_targets(*self.compute_probabilities(raw_predictions), targets)

    def factor_hessian(
        self, raw_predictions: np.ndarray, changes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return weights w and values t such that ``u @ H @ v = sum_k w_k t_k(u) t_k(v)``.

        H is a row's Hessian in its raw predictions, and ``w * t(u)`` is ``H @ u``. The `changes`
        u and the values have shape (output, row, direction), and w has shape (output, row).
        """
        return self.factor_probabilities(*self.compute_probabilities(raw_predictions), changes)

    @abstractmethod
    def factor_probabilities(
        self, probabilities: Any, complements: Any, changes: Any
    ) -> tuple[Any, Any]:
        """Return the result of `factor_hessian`, given that of `compute_probabilities`."""

    @abstractmethod
    def compute_null_intercepts(self, class_totals: np.ndarray, problems: Problems) -> np.ndarray:
        """Return the best intercepts for zero coefficients, of shape (problem, output).

        `class_totals` has shape (class,), or (label, 2) for multilabel targets.
        """

    @abstractmethod
    def assign_classes(
        self, classes: np.ndarray, negative_class: int, is_present: np.ndarray
    ) -> np.ndarray:
        """Map each class of the data to one of a problem's `class_count` classes, or to -1.

        `is_present` is shaped like the class totals, and the result is flattened.
        """

    def sum_problem_weights(self, class_totals: np.ndarray, problems: Problems) -> np.ndarray:
        """Return the total weight of each problem's rows, of shape (problem,)."""
        return np.full(len(problems.classes), class_totals.sum())

    def centre(self, coefficients: np.ndarray) -> np.ndarray:
        """Apply the identifiability constraint in place: shift-invariant outputs sum to zero."""
        if self.is_shift_invariant:
            coefficients -= coefficients.mean(axis=-2, keepdims=True)
        return coefficients

    def pad_to_classes(self, values: np.ndarray) -> np.ndarray:
        """Prepend rows of zeros until `values` has one row per class."""
        zeros = np.zeros((self.class_count - len(values), values.shape[1]), values.dtype)
        return np.concatenate([zeros, values])

    def to_contrasts(self, coefficients: np.ndarray) -> np.ndarray:
        """Return each later class's coefficients minus the first's: (class - 1, column)."""
        padded = self.pad_to_classes(coefficients)
        return padded[1:] - padded[0]

    def from_contrasts(self, contrasts: np.ndarray) -> np.ndarray:
        """Return coefficients of shape (output, column) that have these `contrasts`."""
        return self.pad_to_classes(contrasts)[-self.output_count :]
