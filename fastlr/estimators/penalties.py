"""The penalty of an exact estimator, with the parts that depend on the training rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastlr.backends import Backend, sum_moments
from fastlr.errors import InputError, Parameter
from fastlr.estimators.standardization import compute_exact_moments, compute_penalty_scales
from fastlr.penalty import Penalty


def make_penalty(estimator: Any, backend: Backend, C: float, l1_ratio: float) -> Penalty:
    """Apply the parameters `penalty_factor`, `bounds` and `standardize` of `estimator`."""
    schema = backend.schema
    penalty = Penalty.from_options(schema, C, l1_ratio, estimator.penalty_factor, estimator.bounds)
    if estimator.standardize:
        scales = compute_penalty_scales(compute_exact_moments(backend), schema)
        penalty = penalty._replace(scales=scales)
    return _fix_reference_levels(penalty, backend, estimator.bounds)


def _fix_reference_levels(penalty: Penalty, backend: Backend, option: Any) -> Penalty:
    """Fix at 0 the first level with weight of each feature that has a bound on a level.

    The other levels' coefficients are then contrasts. Otherwise the intercept could offset any
    shift of all levels, and so satisfy a bound without changing a prediction. Levels without weight
    are fixed too, if their bounds allow 0. `option` is the parameter ``bounds``.
    """
    schema = backend.schema
    if penalty.bounds is None or not schema.levels:
        return penalty
    bounds = schema.to_user(penalty.bounds)
    spans = [span for span in schema.level_spans.values() if np.isfinite(bounds[:, span]).any()]
    if not spans:
        return penalty
    has_weight = schema.to_user(sum_moments(backend)[0, 1:] > 0)
    allows_zero = (bounds[0] <= 0) & (bounds[1] >= 0)
    is_fixed = np.zeros(schema.n_columns, bool)
    for span in spans:
        reference = span.start + has_weight[span].argmax()
        if isinstance(option, Mapping) and not allows_zero[reference]:
            _require_unnamed_reference(schema.coef_names[reference], option)
        is_fixed[span] = allows_zero[span] & ~has_weight[span]
        is_fixed[reference] = True
    return penalty._replace(
        bounds=schema.to_internal(np.where(is_fixed, 0.0, bounds)),
        references=schema.to_internal(is_fixed),
    )


def _require_unnamed_reference(name: str, option: Mapping[str, Any]) -> None:
    if name in option:
        raise InputError(
            t"{Parameter('bounds')} exclude 0 for {name!r}, but that is the first level of its "
            t"column, which is fixed at 0 so that the other levels are contrasts with it. Bound "
            t"those levels, or put another level first among the categories."
        )
