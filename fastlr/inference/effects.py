"""Average marginal effects on the probabilities, with standard errors by the delta method."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from fastlr.backends import (
    Counterfactual,
    EffectSums,
    map_partitions,
    sum_probabilities,
    sum_slopes,
)
from fastlr.data.booleans import find_boolean_features
from fastlr.inference.estimates import Estimates
from fastlr.inference.formula_effects import sum_formula_effects
from fastlr.inference.partial_effects import PartialEffects, stack_effects, subtract_reference
from fastlr.inference.tables import EstimateTable
from fastlr.kernels.runtime import limit_blas_threads


@dataclass(frozen=True, repr=False, eq=False)
class MarginalEffects(EstimateTable):
    """The result of ``table.marginal_effects``. It prints as a table.

    Arrays have an entry per effect. With two classes, the effects are on the probability of the
    modelled class. Softmax lists all classes in turn, and their effects sum to zero. An effect
    that the training data do not identify is NaN.

    Attributes
    ----------
    names : ndarray of str
        For softmax, ``class: column``.
    effect, std_err, z, p_value : ndarray
    conf_int : ndarray of shape (effects, 2)
        The confidence intervals of `effect` at level ``1 - alpha``.
    """

    effect: np.ndarray
    std_err: np.ndarray

    @property
    @np.errstate(divide="ignore", invalid="ignore")
    def z(self) -> np.ndarray:
        return self.effect / self.std_err

    def to_frame(self, backend: str = "pandas") -> Any:
        """Return a frame of "pandas", indexed by name, or of "polars", with a column of names."""
        return self._make_frame(self._get_columns(), backend)

    def _get_columns(self) -> dict[str, np.ndarray]:
        return {"effect": self.effect, "std_err": self.std_err} | self._get_test_columns(self.z)


def compute_marginal_effects(
    estimates: Estimates, X: Any, sample_weight: Any, offset: Any, alpha: float
) -> MarginalEffects:
    """Average the effects over the rows of X, in one pass that holds a batch at a time."""
    estimates.encoder.require_offset(offset)
    with limit_blas_threads():
        total = _sum_partitions(estimates, (X, None, sample_weight, offset), set())
    estimates.encoder.require_scored_weight(total.weight)
    averaging = "equal weights" if sample_weight is None else "their sample weights"
    note = (
        "Slopes for numbers; differences from the reference for levels and booleans. The rows are "
        f"averaged with {averaging}."
    )
    return _tabulate_effects(estimates, total, alpha, note)


def _sum_partitions(estimates: Estimates, data: tuple[Any, ...], booleans: set[Any]) -> Any:
    """Add up the partitions' effects. The features `booleans` are such, whatever their dtype."""
    if estimates.formula is None:
        function = partial(_sum_column_effects, estimates, booleans)
        schema = estimates.terms.schema
    else:
        function = partial(sum_formula_effects, estimates, booleans)
        schema = estimates.formula.make_schema()
    results = map_partitions(function, schema, *data)
    total = next(results)
    for result in results:
        if result.booleans != total.booleans:  # a partition of missing values lacks the dtype
            results.close()
            return _sum_partitions(estimates, data, result.booleans | total.booleans)
        total = total.add(result)
    return total


def _sum_column_effects(
    estimates: Estimates, booleans: set[int], X: Any, _: Any, sample_weight: Any, offset: Any
) -> PartialEffects:
    """Sum slopes for numeric columns, and differences for levels, booleans and indicators."""
    terms = estimates.terms
    schema = terms.schema
    rows = estimates.encoder.encode_rows(X, None, sample_weight, offset, may_drop=True)
    booleans = booleans | find_boolean_features(X, schema)
    # The user's columns, counted from the intercept, index this array of internal ones.
    internal = np.append(0, 1 + schema.to_user(np.arange(schema.n_columns)))
    is_listed = terms.is_reported & ~estimates.is_intercept
    is_binary = np.arange(len(internal)) > schema.widths.sum()
    is_binary[1 + schema.first_columns[sorted(booleans)]] = True
    is_numeric = is_listed & ~is_binary
    differences = [
        ([column], _make_binary_settings(estimates, internal[column]))
        for column in np.flatnonzero(is_listed & is_binary)
    ]
    for span in schema.level_spans.values():
        columns = np.arange(span.start, span.stop) + 1
        is_numeric[columns] = False
        levels = columns[estimates.is_varying[internal[columns]]]
        if len(levels) > 1:
            levels = levels[np.argsort(terms.is_reported[levels], kind="stable")]  # reference first
            settings = scipy.sparse.eye_array(len(columns), format="csr")[levels - columns[0]]
            differences.append((levels[1:], Counterfactual(internal[columns], settings)))
    numeric = np.flatnonzero(is_numeric)
    sums = [_sum_user_slopes(estimates, rows, internal[numeric])]
    counterfactuals = [counterfactual for _, counterfactual in differences]
    sums += map(subtract_reference, sum_probabilities(estimates.model, rows, counterfactuals))
    listed = np.concatenate([numeric, *(columns for columns, _ in differences)])
    order = np.argsort(listed)
    return PartialEffects(
        terms.column_names[listed[order]].tolist(),
        EffectSums(*(array[:, order] for array in stack_effects(sums))),
        rows.weights.sum() if len(rows.weights) else rows.table.n_rows,
        booleans,
    )


def _make_binary_settings(estimates: Estimates, column: int) -> Counterfactual:
    """Return the settings 0 and 1 of an internal `column`."""
    centre, scale = estimates.terms.scaling
    settings = (np.array([[0.0], [1.0]]) - centre[column - 1]) * scale[column - 1]
    return Counterfactual(np.array([column]), settings)


def _sum_user_slopes(estimates: Estimates, rows: Any, columns: np.ndarray) -> EffectSums:
    values, gradients = sum_slopes(estimates.model, rows, columns)
    scale = estimates.terms.scaling.scale[columns - 1]
    return EffectSums(values * scale, gradients * scale[:, None, None])


def _tabulate_effects(
    estimates: Estimates, total: PartialEffects, alpha: float, note: str
) -> MarginalEffects:
    terms = estimates.terms
    covariance = estimates.covariance
    classes = terms.classes if terms.has_class_prefix else terms.modelled_classes
    # The probabilities sum to 1, which gives the effects on the first class.
    size = len(terms.classes) - 1
    mixing = np.vstack([-np.ones(size), np.eye(size)])[list(map(terms.classes.index, classes))]
    effect, gradients = (np.tensordot(mixing / total.weight, array, 1) for array in total.sums)
    is_estimable = estimates.null_space.find_estimable(gradients.reshape(-1, gradients.shape[-1]))
    effect = np.where(is_estimable.reshape(-1, size).all(axis=1), effect.ravel(), np.nan)
    whitened = gradients.reshape(len(effect), len(covariance.factor)) @ covariance.factor
    std_err = np.where(np.isnan(effect), np.nan, np.sqrt(covariance.compute_variances(whitened)))
    with np.errstate(divide="ignore", invalid="ignore"):
        p_value = covariance.compute_p_values(effect / std_err)
    subject = "each class" if terms.has_class_prefix else f"class {classes[0]!r}"
    return MarginalEffects(
        title=f"Average marginal effects on the probability of {subject}",
        names=terms.format_names(classes, total.names),
        effect=effect,
        std_err=std_err,
        p_value=p_value,
        conf_int=effect[:, None] + covariance.compute_quantile(alpha) * std_err[:, None] * [-1, 1],
        alpha=alpha,
        degrees_of_freedom=covariance.degrees_of_freedom,
        notes=(note, *covariance.notes),
    )
