"""The terms of a summary, and the linear map to them from the internal contrasts."""

from typing import Any

import numpy as np

from fastlr.backends import Backend
from fastlr.inference.formulas import Formula
from fastlr.inference.information import Information
from fastlr.inference.options import find_reference_class

_MIN_LOADING = 1e-6  # relative to the largest in a null vector; a smaller one is rounding error
_CANCELLATION_TOLERANCE = 1e-8  # a sum below this fraction of its absolute terms counts as zero


class Terms:
    """The reported coefficients: in the user's order and units, and without reference levels.

    They are relative to the reference class, whereas the contrasts are relative to the first.

    Attributes
    ----------
    classes : list
        The classes that have weight. `reference_index` is that of the reference class.
    column_names : ndarray of shape (column,)
        In the user's order, the intercept first.
    names, columns : ndarray of shape (term,)
        The name of each term, and its index in `column_names`.
    is_free, is_reported : ndarray of bool, of shape (column,)
        The columns with a coefficient to estimate, in internal order and in the user's order.
    """

    def __init__(
        self,
        backend: Backend,
        is_reference: np.ndarray,
        reference_class: Any,
        formula: Formula | None,
    ) -> None:
        self.schema = backend.schema
        self.scaling = backend.scaling
        self.classes = backend.classes[backend.class_totals > 0].tolist()
        self.reference_index = find_reference_class(self.classes, reference_class)
        self.has_class_prefix = len(backend.classes) > 2
        self.column_names = np.append("intercept", self.schema.coef_names)
        self.is_reported = np.append(backend.intercept, ~is_reference)
        if formula is not None:
            self.column_names[1 : 1 + len(formula.column_names)] = formula.column_names
            if backend.intercept:  # the intercept takes the place of the formula's constant
                self.is_reported[1 + formula.constant_columns] = False
        self.is_free = np.append(backend.intercept, self.schema.to_internal(self.is_reported[1:]))
        self.columns = np.tile(np.flatnonzero(self.is_reported), len(self.classes) - 1)
        self.names = self.format_names(self.modelled_classes, self.column_names[self.is_reported])

    @property
    def reference_class(self) -> Any:
        return self.classes[self.reference_index]

    @property
    def modelled_classes(self) -> list[Any]:
        return self.classes[: self.reference_index] + self.classes[self.reference_index + 1 :]

    def format_names(self, classes: list[Any], names: Any) -> np.ndarray:
        """Return ``class: name`` for each pair, or only the `names` if there are two classes."""
        if self.has_class_prefix:
            names = [f"{label}: {name}" for label in classes for name in names]
        return np.array(names, dtype=object)

    def convert_contrasts(self, vectors: np.ndarray) -> np.ndarray:
        """Map an array of shape (flattened contrast, ...) to one of shape (term, ...)."""
        contrasts = self._unflatten_contrasts(vectors)
        if self.reference_index:
            padded = np.insert(contrasts, 0, 0, axis=-2)
            contrasts = np.delete(padded, self.reference_index, axis=-2)
            contrasts -= padded[..., [self.reference_index], :]
        coef, intercept = self.scaling.to_user(contrasts)
        return self._flatten_terms(self.schema.to_user(coef), intercept)

    def _unflatten_contrasts(self, vectors: np.ndarray) -> np.ndarray:
        """Reshape (flattened contrast, ...) to (..., class - 1, column)."""
        return vectors.T.reshape(*vectors.shape[1:], len(self.classes) - 1, len(self.is_free))

    def _flatten_terms(self, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
        """Join shapes (..., class - 1, column - 1) and (..., class - 1) into (term, ...)."""
        values = np.concatenate([intercept[..., None], coef], axis=-1)[..., self.is_reported]
        return values.reshape(*values.shape[:-2], len(self.names)).T

    def find_identified(self, information: Information) -> np.ndarray:
        """Return a mask of the identified terms: those that no null vector of H changes.

        A constant column is taken to have coefficient 0, which leaves the intercept identified.
        """
        null_basis = self._unflatten_contrasts(information.null_basis)
        norms = self._unflatten_contrasts(information.column_norms)
        loadings = np.abs(null_basis) * norms
        is_involved = loadings > _MIN_LOADING * loadings.max(axis=(1, 2), keepdims=True, initial=0)
        is_aliased = is_involved[..., 1:].any(axis=0) | (norms[:, 1:] == 0)
        # The user's intercept is the margin where all columns are zero, not at their centres.
        centre, scale = self.scaling
        shifts = null_basis * is_involved * np.append(1.0, -centre * scale)
        is_shifted = abs(shifts.sum(axis=2)) > _CANCELLATION_TOLERANCE * abs(shifts).sum(axis=2)
        return ~self._flatten_terms(self.schema.to_user(is_aliased), is_shifted.any(axis=0))
