"""Reference levels.

The indicators of a categorical feature sum to one. So without a penalty, any amount can move from
all of its coefficients to the intercept, and by convention the first level is left with 0.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from fastlr.backends import Backend, find_observed_columns
from fastlr.data import Schema
from fastlr.interfaces import NO_GRAMS, Problems, Reduction
from fastlr.penalty import Penalty

_MIN_RELATIVE_VARIANCE = 1e-13  # a column with less counts as constant


def apply_reference_levels(
    backend: Backend,
    problems: Problems,
    coefficients: np.ndarray,
    is_free: np.ndarray,
    is_partial: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return ``coef`` and ``intercept`` as users see them, and which columns are held at 0.

    `is_free` tells, in internal order, which columns have no penalty and no bound. Levels without
    weight are held at 0 too, unless the `backend` `is_partial`: only some of the training rows.
    """
    schema = backend.schema
    coef, intercepts = backend.to_user(coefficients)
    is_free = schema.to_user(is_free)
    spans: Any = schema.levels and [
        span for span in schema.level_spans.values() if is_free[span].all()
    ]
    if not (spans and len(coef)):  # a fold of one class has no problem
        return coef, intercepts, np.zeros(schema.n_columns, bool)
    is_held = np.zeros((len(coef), schema.n_columns), bool)
    sums = squares = np.ones(is_held.shape)
    if not is_partial:
        sums = _sum_powers(backend, problems, coefficients, 1)
        squares = sums if backend.intercept else _sum_powers(backend, problems, coefficients, 2)
    for span in spans:
        is_held[:, span] = ~(sums[:, span] > 0)
    is_numeric = schema.to_user(np.arange(schema.n_columns) < len(schema.numeric_features))
    for problem, rows in enumerate(coef):
        referenced = spans
        if not backend.intercept:
            is_candidate = is_free & is_numeric & (not is_partial)
            ones, referenced = _find_constant(sums[problem], squares[problem], is_candidate, spans)
        for span in referenced:
            reference = span.start + is_held[problem, span].argmin()
            amounts = rows[:, reference].copy()
            rows[:, span] -= amounts[:, None]
            is_held[problem, reference] = True
            if backend.intercept:
                intercepts[problem] += amounts
            else:
                rows += amounts[:, None] * ones
        rows[:, is_held[problem]] = 0
    return coef, intercepts, np.logical_and.reduce(is_held)


def mark_unknown_levels(
    backend: Backend, multi_class: str, penalty: Penalty, references: np.ndarray
) -> Schema:
    """Return the backend's schema, in which unpenalised levels without rows are unknown.

    Their coefficient of 0 is no estimate: it would predict them as the reference level. They are
    among the `references`, a mask of the columns that are held at 0.
    """
    schema = backend.schema
    if not schema.levels:
        return schema
    is_unpenalised = schema.to_user(penalty.find_unpenalised_columns(schema.n_columns))
    is_unknown = np.zeros(schema.n_columns, bool)
    has_common_reference = backend.intercept and multi_class != "ovo"  # which has rows
    for span in schema.level_spans.values():
        if is_unpenalised[span].all() and references[span].sum() > has_common_reference:
            is_unknown[span] = references[span]
    if is_unknown.any():
        is_unknown &= ~schema.to_user(find_observed_columns(backend))
    return replace(schema, is_unknown=is_unknown) if is_unknown.any() else schema


def _sum_powers(
    backend: Backend, problems: Problems, coefficients: np.ndarray, power: int
) -> np.ndarray:
    """Return each problem's sums of the columns to the `power` 1 or 2, under positive weights."""
    reduction = Reduction.INTERCEPT_COLUMN if power == 1 else Reduction.HESSIAN_DIAGONAL
    plan = backend.plan(problems, reduction, NO_GRAMS)
    sums = plan.run(np.zeros_like(coefficients), NO_GRAMS, None).vectors[..., 1:].sum(axis=1)
    return backend.schema.to_user(sums / backend.scaling.scale**power)


def _find_constant(
    sums: np.ndarray, squares: np.ndarray, is_candidate: np.ndarray, spans: list[slice]
) -> tuple[np.ndarray, list[slice]]:
    """Return coefficients whose margin is 1 in all rows, and the features that need a reference.

    They are those of a constant column, or else all levels of the first feature.
    """
    ones = np.zeros(len(sums))
    total = sums[spans[0]].sum()
    is_constant = is_candidate & (sums**2 > (1 - _MIN_RELATIVE_VARIANCE) * total * squares)
    if is_constant.any():
        column = is_constant.argmax()
        ones[column] = total / sums[column]
        return ones, spans
    ones[spans[0]] = 1
    return ones, spans[1:]
