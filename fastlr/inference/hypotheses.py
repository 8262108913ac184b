"""Joint tests: Wald's, of linear restrictions, and the likelihood ratio of nested models."""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy.special import chdtrc, fdtrc

from fastlr.errors import Argument, InputError, Row, format_list
from fastlr.inference.estimates import Estimates

_MIN_CONTRAST_PIVOT = 1e-12  # a normalised row of a contrast matrix with less is redundant
_MIN_EIGENVALUE = 1e-10  # of the largest; a sandwich with a smaller one is singular
_LIKELIHOOD_TOLERANCE = 1e-9  # relative; a larger difference is not rounding error


class HypothesisTest(NamedTuple):
    """The result of a joint test.

    Attributes
    ----------
    statistic : float
        Chi-squared with `df` degrees of freedom under the hypothesis. With G clusters,
        ``statistic / df`` is instead F with `df` and ``G - 1`` degrees of freedom.
    df : int
        The number of independent restrictions.
    p_value : float
    """

    statistic: float
    df: int
    p_value: float


def run_wald_test(estimates: Estimates, coef: np.ndarray, matrix: np.ndarray) -> HypothesisTest:
    """Test ``L @ coef = 0`` by ``(L b)^T (L V L^T)^-1 (L b)``, for L of shape (row, term).

    A QR factorisation replaces ``L V L^T``, which would square the condition number.
    """
    covariance = estimates.covariance
    matrix = _select_independent_rows(matrix)
    whitened = matrix @ estimates.terms.convert_contrasts(covariance.factor)
    basis, triangle = np.linalg.qr(whitened.T)
    values = scipy.linalg.solve_triangular(triangle, matrix @ coef, trans="T")
    eigenvalues, eigenvectors = np.linalg.eigh(covariance.apply_meat(basis.T) @ basis)
    df = len(matrix)
    if df > covariance.degrees_of_freedom or eigenvalues[0] <= _MIN_EIGENVALUE * eigenvalues[-1]:
        raise InputError(
            t"The robust covariance of these {df} restrictions is not positive definite, as when "
            t"there are too few clusters. Test fewer {Argument('terms')}."
        )
    statistic = float((values @ eigenvectors) ** 2 @ (1 / eigenvalues))
    if covariance.degrees_of_freedom == np.inf:
        return HypothesisTest(statistic, df, float(chdtrc(df, statistic)))
    p_value = fdtrc(df, covariance.degrees_of_freedom, statistic / df)
    return HypothesisTest(statistic, df, float(p_value))


def _select_independent_rows(matrix: np.ndarray) -> np.ndarray:
    scaled = matrix[:, matrix.any(axis=0)]
    scaled /= np.abs(scaled).max(axis=1, keepdims=True)
    triangle, order = scipy.linalg.qr(scaled.T, mode="r", pivoting=True)
    return matrix[order[: np.count_nonzero(abs(triangle.diagonal()) > _MIN_CONTRAST_PIVOT)]]


def build_contrast_matrix(
    estimates: Estimates, terms: Any, is_identified: np.ndarray
) -> np.ndarray:
    """Convert the argument `terms` of ``wald_test`` to a valid matrix of shape (row, term)."""
    names = estimates.terms.names
    items = np.atleast_1d(np.asarray(terms, object))
    if items.ndim == 1 and len(items) and all(isinstance(item, str) for item in items):
        is_selected = np.any([_find_terms(estimates, name) for name in items], axis=0)
        matrix = (np.flatnonzero(is_selected)[:, None] == np.arange(len(names))).astype(float)
    else:
        matrix = _read_contrast_matrix(terms, len(names))[:, _match_labels(terms, names)]
    if (is_invalid := matrix.any(axis=0) & ~is_identified).any():
        raise InputError(
            t"{Argument('terms')} involves {format_list(names[is_invalid])}, which the data do "
            t"not identify. Leave them out of the test, or drop the redundant columns."
        )
    return matrix


def _find_terms(estimates: Estimates, name: str) -> np.ndarray:
    """Return a mask of the terms that `name` stands for. A column's name covers all classes."""
    terms = estimates.terms
    groups = {
        terms.schema.get_feature_name(feature): np.arange(span.start, span.stop)
        for feature, span in terms.schema.level_spans.items()
    }
    groups |= {} if estimates.formula is None else estimates.formula.term_columns
    column_names = terms.column_names[terms.columns]
    is_selected = (terms.names == name) | (column_names == name)
    is_selected |= np.isin(terms.columns - 1, groups.get(name, []))
    if not is_selected.any():  # a list column has the features name[0], name[1], ...
        is_selected = np.strings.startswith(column_names.astype(str), f"{name}[")
    if not is_selected.any():
        known = list(dict.fromkeys([*groups, *column_names]))
        raise InputError(
            t"{Argument('terms')} names {name!r}, which has no coefficient in the table. Expected "
            t"one of {format_list(known, 20)}."
        )
    return is_selected


def _match_labels(terms: Any, names: np.ndarray) -> Any:
    """Return the index that orders the columns of `terms` as `names`, if it labels them by text."""
    labels = list(getattr(terms, "columns", terms.keys() if hasattr(terms, "keys") else ()))
    if not any(isinstance(label, str) for label in labels) or labels == list(names):
        return slice(None)
    if missing := [name for name in names if name not in labels]:
        raise InputError(
            t"The labels of {Argument('terms')} must be the table's names, but they lack "
            t"{format_list(missing)}."
        )
    return [labels.index(name) for name in names]


def _read_contrast_matrix(terms: Any, term_count: int) -> np.ndarray:
    expected = (
        t"{Argument('terms')} must be a name, a list of names, or a contrast matrix with a column "
        t"for each of the {term_count} coefficients"
    )
    try:
        matrix = np.array(terms, float, ndmin=2)
    except (TypeError, ValueError) as error:
        raise InputError(t"{expected}: {error}") from error
    if matrix.shape[1:] != (term_count,) or not len(matrix):
        raise InputError(t"{expected}; its shape is {np.shape(terms)}.")
    is_invalid = ~(np.isfinite(matrix).all(axis=1) & matrix.any(axis=1))
    if is_invalid.any():
        raise InputError(
            t"Each row of the contrast matrix {Argument('terms')} must be finite and not all "
            t"zero, but row {Row(is_invalid.argmax())} is not."
        )
    return matrix


class Fit(NamedTuple):
    """What the likelihood-ratio test needs of a summary."""

    estimates: Estimates
    deviance: float
    null_deviance: float
    parameter_count: int


def run_likelihood_ratio_test(full: Fit, reduced: Fit) -> HypothesisTest:
    """Refer the difference in deviance to the chi-squared distribution."""
    if problem := full.estimates.likelihood_problem or reduced.estimates.likelihood_problem:
        raise InputError(f"The likelihood-ratio test is not valid {problem}. Use wald_test.")
    argument = Argument("reduced_table")
    if not _has_same_rows(full, reduced):
        raise InputError(
            t"{argument} must come from the same rows, classes, weights and offset, also after "
            t"incomplete rows are dropped."
        )
    df = full.parameter_count - reduced.parameter_count
    if df <= 0:
        raise InputError(
            t"{argument} must have fewer parameters than this table's {full.parameter_count}, "
            t"but has {reduced.parameter_count}."
        )
    statistic = reduced.deviance - full.deviance
    if statistic < -_LIKELIHOOD_TOLERANCE * full.deviance:
        raise InputError(t"The model of {argument} is not nested in this one: it fits better.")
    _require_nesting(full.estimates, reduced.estimates)
    statistic = max(statistic, 0.0)
    return HypothesisTest(statistic, df, float(chdtrc(df, statistic)))


def _has_same_rows(full: Fit, reduced: Fit) -> bool:
    """Compare the classes' weights and, since they depend on the offset, the null deviances."""
    first = full.estimates
    second = reduced.estimates
    if not np.array_equal(first.model.metadata.classes, second.model.metadata.classes):
        return False
    return np.allclose(first.class_totals, second.class_totals, _LIKELIHOOD_TOLERANCE, 0) and (
        first.has_constant != second.has_constant
        or abs(reduced.null_deviance / full.null_deviance - 1) <= _LIKELIHOOD_TOLERANCE
    )


def _require_nesting(full: Estimates, reduced: Estimates) -> None:
    """Compare the columns by their values or, if the rows differ in order, by their names."""
    assert full.sketch is not None
    assert reduced.sketch is not None
    known_names = set(full.terms.column_names)
    names = reduced.terms.column_names[reduced.terms.is_reported]
    extra_names = [name for name in names if name not in known_names]
    if full.sketch.is_aligned(reduced.sketch):
        is_nested = full.sketch.contains(reduced.sketch)
    else:
        is_nested = not extra_names and full.has_constant >= reduced.has_constant
    if not is_nested:
        hint = f" Only it has {format_list(extra_names)}." if extra_names else ""
        raise InputError(
            t"The model of {Argument('reduced_table')} is not nested in this one: its columns are "
            t"not linear combinations of this model's, or its rows are in another order.{hint}"
        )
