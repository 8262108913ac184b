"""What a summary keeps of its fit, for the tests, effects and intervals that follow the table."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import scipy.sparse

from fastlr.backends import Backend, EncodedRows, InternalModel, sum_moments
from fastlr.inference.covariance import Covariance
from fastlr.inference.formulas import Formula
from fastlr.inference.information import Information
from fastlr.inference.nesting import ColumnSketch
from fastlr.inference.terms import Terms

_MAX_NULL_COSINE = 1e-6  # a smaller cosine between a gradient and a null vector is rounding error


class RowEncoder(Protocol):
    """The methods of a fitted model that validate new rows."""

    @property
    def encode_rows(self) -> Callable[..., EncodedRows]: ...

    def require_offset(self, offset: Any) -> None: ...

    def require_scored_weight(self, total: float) -> None: ...


class NullSpace(NamedTuple):
    """The combinations of internal columns that are zero in all training rows.

    Attributes
    ----------
    basis : ndarray of shape (column, count)
        With a norm of at most 1 after multiplying by `norms`.
    norms : ndarray of shape (column,)
        Positive scales of the columns.
    """

    basis: np.ndarray
    norms: np.ndarray

    @classmethod
    def from_information(cls, backend: Backend, information: Information) -> Self:
        """Take the collinear columns from `information`, and add the constant ones."""
        norms = information.column_norms.reshape(information.gradient.shape)[0]
        constant_columns = 1 + np.flatnonzero(norms[1:] == 0)
        constants = np.zeros((len(norms), len(constant_columns)))
        if len(constant_columns):
            constants[constant_columns, np.arange(len(constant_columns))] = 1
            constants[0] = -sum_moments(backend)[1, constant_columns] / backend.class_totals.sum()
        norms = np.where(norms > 0, norms, norms.max())
        # Every class has the same null space, so the first one's entries span it.
        collinear = information.null_basis[: len(norms)] / np.linalg.norm(
            information.null_basis * information.column_norms[:, None], axis=0
        )
        constants /= np.linalg.norm(constants * norms[:, None], axis=0)
        return cls(np.hstack([collinear, constants]), norms)

    def find_estimable(self, gradients: Any) -> np.ndarray:
        """Tell which rows of a dense or sparse matrix of shape (row, column) the data identify."""
        if not self.basis.size:
            return np.ones(gradients.shape[0], bool)
        squares = gradients.power(2) if scipy.sparse.issparse(gradients) else gradients**2
        lengths = np.sqrt(squares @ self.norms**-2.0)
        return np.abs(gradients @ self.basis).max(axis=1) <= _MAX_NULL_COSINE * lengths


class Estimates(NamedTuple):
    """The estimates and their covariance in internal units. It holds no training rows.

    Attributes
    ----------
    is_varying : ndarray of bool, of shape (column,)
        The internal columns that vary in the training rows.
    class_totals : ndarray of shape (class,)
        Of all classes, including those without weight.
    has_constant : bool
        Whether the null model has an intercept.
    is_intercept : ndarray of bool, of shape (column,)
        In the user's order.
    likelihood_problem : str or None
        Why the likelihood-ratio test is not valid.
    sketch : ColumnSketch or None
        For that test, if it is valid.
    """

    model: InternalModel
    encoder: RowEncoder
    terms: Terms
    covariance: Covariance
    null_space: NullSpace
    is_varying: np.ndarray
    class_totals: np.ndarray
    has_constant: bool
    is_intercept: np.ndarray
    formula: Formula | None
    likelihood_problem: str | None
    sketch: ColumnSketch | None
