"""The start of a fit that continues from earlier or assigned coefficients."""

from typing import Any

import numpy as np

from fastlr.backends import Backend
from fastlr.data import CompactArray, Schema, to_host
from fastlr.errors import InputError, Parameter
from fastlr.estimators.attributes import densify_coef
from fastlr.estimators.model import FittedModel, get_compact_model
from fastlr.estimators.strategies import Strategy
from fastlr.interfaces import CERTAIN_MARGIN


def get_previous_model(estimator: Any) -> FittedModel | None:
    """Return the result of the last fit, with any coefficients that were assigned since."""
    return get_compact_model(estimator) if "_model" in vars(estimator) else None


def find_start(
    estimator: Any, previous: FittedModel | None, backend: Backend, strategy: Strategy
) -> np.ndarray | None:
    """Return the coefficients of `previous` for a solver, or else those assigned to `estimator`.

    Levels are matched by value, and new ones start at 0. The result is None if there are no
    coefficients, or if the classes, the strategy or the features have changed.
    """
    model = previous or _read_assigned_model(estimator, backend, strategy)
    if model is None:
        return None
    model.require_shapes()
    if not (np.isfinite(model.coef).all() and np.isfinite(model.intercept).all()):
        raise InputError("Cannot start from a coef_ or intercept_ that contains NaN or infinity.")
    model = model._replace(intercept=np.zeros(len(model.coef)) + model.intercept)
    start = model.to_coefficients(backend, strategy)
    if start is None and model.schema.has_same_features(backend.schema):
        return _adapt_model(model, backend.schema, strategy).to_coefficients(backend, strategy)
    return start


def _adapt_model(model: FittedModel, schema: Schema, strategy: Strategy) -> FittedModel:
    """Return `model` on the columns of `schema`, which has the same features."""
    compact = model.schema.make_compact_array(model.coef)
    is_binary = len(model.classes) == 2 and not model.is_multilabel
    return model._replace(
        schema=schema,
        coef=select_matching_columns(compact, model.schema, schema),
        # The intercept of a class that had no weight is no usable start.
        intercept=np.where(np.abs(model.intercept) < CERTAIN_MARGIN, model.intercept, 0.0),
        multi_class=strategy.multi_class if is_binary else model.multi_class,
    )


def select_matching_columns(array: CompactArray, source: Schema, target: Schema) -> np.ndarray:
    """Convert an `array` over the columns of `source` to those of `target`. New ones get 0."""
    columns = source.find_columns(target)
    return np.where(columns < 0, 0.0, array.select_columns(None)[..., columns])


def _read_assigned_model(
    estimator: Any, backend: Backend, strategy: Strategy
) -> FittedModel | None:
    """Return ``coef_`` and ``intercept_`` of an unfitted `estimator`, as a model of `backend`."""
    if getattr(estimator, "coef_", None) is None:
        return None
    coef = np.array(densify_coef(estimator.coef_), np.float64, ndmin=2)
    intercept = np.asarray(to_host(getattr(estimator, "intercept_", 0.0)), np.float64)
    shape = strategy.all_problems.classes.size, backend.schema.n_declared_columns
    if coef.shape != shape or intercept.shape not in ((), shape[:1]):
        raise InputError(
            t"For {Parameter('warm_start')} on these data, coef_ and intercept_ must have the "
            t"shapes {shape} and {shape[:1]}, not {coef.shape} and {intercept.shape}."
        )
    schema = backend.schema.with_columns(None)
    return FittedModel(
        schema,
        backend.classes,
        coef,
        intercept,
        strategy.multi_class,
        target_type=backend.target_type,
    )
