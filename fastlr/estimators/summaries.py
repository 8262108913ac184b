"""Checking that a fitted model can be summarised on some data."""

from typing import Any

import numpy as np

from fastlr.backends import Backend, is_partitioned
from fastlr.data.alignment import require_same_row_order
from fastlr.data.groups import stack_groups
from fastlr.errors import InputError, Parameter, format_list
from fastlr.estimators.base import open_training_data
from fastlr.estimators.model import FittedModel, get_fitted_model
from fastlr.estimators.parameters import get_penalty_parameters, uses_alpha
from fastlr.estimators.strategies import ABSENT_INTERCEPT, Strategy
from fastlr.inference import (
    DATA_MISMATCH_PREFIX,
    Formula,
    Summary,
    SummaryOptions,
    compute_summary,
    find_separation,
)
from fastlr.objective import Objective
from fastlr.penalty import Penalty


def summarise_estimator(
    estimator: Any, X: Any, y: Any, sample_weight: Any, offset: Any, options: SummaryOptions
) -> Summary:
    """Return the summary of an exact `estimator`, which is only read."""
    model = get_fitted_model(estimator)
    is_omitted = (
        np.zeros(model.schema.n_columns, bool) if model.references is None else model.references
    )
    _require_maximum_likelihood(estimator, model, is_omitted)
    if model.has_offset != (offset is not None):
        raise InputError(
            DATA_MISMATCH_PREFIX + f"the fit had {'an' if offset is None else 'no'} offset."
        )
    formula = Formula.from_matrix(X)
    groups = _join_group_columns(X, options.groups)
    with (
        open_training_data(
            estimator,
            X,
            y,
            sample_weight,
            offset,
            schema=model.schema,
            groups=groups,
            classes=None if model.target_type == "classes" else model.classes,
        ) as backend,
    ):
        _require_same_rows(model, backend)
        strategy = Strategy("multinomial", backend.class_totals)
        objective = Objective.from_penalty(
            backend, strategy.problems, Penalty(np.inf, uses_alpha=uses_alpha(estimator))
        )
        coef = strategy.gather(model.coef).copy()
        intercept = strategy.gather(model.intercept)
        if formula is not None and backend.intercept:  # its constant is the intercept
            intercept = intercept + coef[..., formula.constant_columns].sum(axis=-1)
            coef[..., formula.constant_columns] = 0
        coefficients = backend.to_internal(coef, intercept)
        if not estimator.converged_:
            found = not options.firth and find_separation(objective, coefficients, np.zeros(1))
            cause = found.explain(len(backend.classes) == 2) if found else "Refit until it does."
            raise InputError(t"The fit did not converge, so it has no standard errors. {cause}")
        gap = max(estimator.gap_, estimator.tol)
        return compute_summary(objective, coefficients, is_omitted, gap, options, model, formula)


def _join_group_columns(X: Any, groups: Any) -> Any:
    """Stack `groups` if it is a list or tuple of two columns in memory."""
    if not (isinstance(groups, list | tuple) and len(groups) == 2):
        return groups
    if all(isinstance(name, str) for name in groups):
        return list(groups)
    if any(is_partitioned(column) or np.ndim(column) != 1 for column in groups):
        return groups
    for column in groups:
        require_same_row_order(X=X, groups=column)
    return stack_groups(list(groups))


def _require_maximum_likelihood(estimator: Any, model: FittedModel, is_omitted: np.ndarray) -> None:
    """Refuse a fit that is not the unconstrained maximum of one likelihood."""
    C, _ = get_penalty_parameters(estimator)
    penalty = Penalty.from_options(model.schema, C, 0.0, estimator.penalty_factor, estimator.bounds)
    penalty = penalty._replace(uses_alpha=uses_alpha(estimator))
    no_penalty = penalty.describe_strength(np.inf)
    if not penalty.find_unpenalised_columns(model.schema.n_columns).all():
        raise InputError(
            t"P-values do not hold under a penalty, and this model has "
            t"{penalty.describe_strength(C)}. Fit with {no_penalty} for a summary."
        )
    if penalty.bounds is not None:
        lower, upper = model.schema.to_user(penalty.bounds)
        coef = model.coef[model.intercept != ABSENT_INTERCEPT]
        is_active = ((coef <= lower) | (coef >= upper)).any(axis=0) & ~is_omitted
        if is_active.any():
            raise InputError(
                t"P-values do not hold under an active bound, as on "
                t"{format_list(model.schema.coef_names[is_active])}. Fit with {no_penalty} "
                t"and without {Parameter('bounds')}."
            )
    if not getattr(estimator, "refit", True) and estimator.cv != "loo":
        raise InputError(
            t"{Parameter('refit', False)} averages the folds' models, so the result has no "
            t"standard errors. Use {Parameter('refit', True)}."
        )
    if model.is_multilabel:
        raise InputError(
            t"{Parameter('target_type', 'multilabel')} fits several models that share no "
            t"likelihood. For a summary, fit one label as a target of two classes."
        )
    if (np.abs(model.intercept) >= -ABSENT_INTERCEPT).all():
        raise InputError("Only one class had any weight, so the fit has no standard errors.")
    if model.multi_class != "multinomial" and len(model.classes) > 2:
        raise InputError(
            t"{Parameter('multi_class', model.multi_class)} fits several models that share no "
            t"likelihood. For a summary use {Parameter('multi_class', 'multinomial')} with "
            t"{no_penalty}, or fit two classes."
        )


def _require_same_rows(model: FittedModel, backend: Backend) -> None:
    """Run the cheap checks. Other differences are detected because they move the optimum."""
    model.schema.require_features(backend.schema.names, backend.schema.n_features, model.name)
    if not np.array_equal(model.classes, backend.classes):
        raise InputError(
            DATA_MISMATCH_PREFIX + f"the classes were {format_list(model.classes)}, and now are "
            f"{format_list(backend.classes)}."
        )
    totals = model.class_totals
    if totals is not None and not np.allclose(totals, backend.class_totals, rtol=1e-9, atol=0):
        raise InputError(
            DATA_MISMATCH_PREFIX + "the number or the weight of each class's rows differs."
        )
