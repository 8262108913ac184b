"""Continuing a model on another batch: the checks, and the columns that the state refers to."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastlr.backends import Backend
from fastlr.data import NO_COLUMNS, CompactArray, Schema, encode_labels, unite_columns
from fastlr.errors import InputError, Parameter
from fastlr.estimators.model import FittedModel, PartialFitState
from fastlr.estimators.warm_start import select_matching_columns
from fastlr.solvers import Moments

_PLACEHOLDER_SEED = np.random.SeedSequence(0)


def require_continuable_model(
    model: FittedModel, multi_class: str, target_type: str, offset: Any
) -> None:
    """Refuse a batch whose strategy or `offset` does not match the `model` so far."""
    if model.is_multilabel != (target_type == "multilabel"):
        raise InputError(
            t"partial_fit cannot continue with {Parameter('target_type', target_type)}, since the "
            t"model was fitted with {model.target_type!r}. Restore that value, or call fit."
        )
    if multi_class != model.multi_class and not model.is_multilabel:
        raise InputError(
            t"partial_fit cannot continue with {Parameter('multi_class', multi_class)}, since the "
            t"model was fitted with {model.multi_class!r}. Restore that value, or call fit."
        )
    if model.has_offset and offset is None:
        raise InputError("Earlier rows had an offset, so these need one. Pass zeros for none.")
    model.require_shapes()


def adopt_schema(backend: Backend, model: FittedModel, state: PartialFitState) -> PartialFitState:
    """Give `backend` the feature names of `model`, and return `state` with any new levels."""
    previous = model.schema
    previous.require_features(backend.schema.names, backend.schema.n_features, model.name)
    if backend.schema.n_declared_columns == previous.n_declared_columns:
        backend.schema = previous.with_columns(backend.schema.used_columns)
        return state
    backend.schema = schema = replace(previous, levels=backend.schema.levels)
    if state.moments is None:
        return state
    # All moments of a new level are 0, since no earlier row had it.
    weight, *arrays = state.moments
    moments = CompactArray(previous.to_user(np.array(arrays)), None, previous.n_columns)
    extended = schema.to_internal(select_matching_columns(moments, previous, schema))
    return state._replace(moments=Moments(weight, *extended))


def list_trained_columns(model: FittedModel | None, schema: Schema) -> np.ndarray:
    """Return the columns in which an earlier `model` of `schema` has coefficients or moments."""
    if model is None or model.schema.n_declared_columns != schema.n_columns:
        return NO_COLUMNS
    state = model.partial_fit_state
    columns = model.schema.used_columns
    moment_columns = state.used_columns if state and state.moments else NO_COLUMNS
    if columns is None or moment_columns is None:
        return np.arange(schema.n_columns)
    return unite_columns(columns, moment_columns)


def copy_generator(rng: np.random.Generator) -> np.random.Generator:
    """Copy a PCG64 generator, in a tenth of the time of ``copy.deepcopy``."""
    bit_generator = np.random.PCG64(_PLACEHOLDER_SEED)
    bit_generator.state = rng.bit_generator.state  # type: ignore[assignment]
    return np.random.Generator(bit_generator)


def check_classes(classes: Any, model: FittedModel | None, target_type: str) -> np.ndarray | None:
    """Return the classes of a stream: those given, which must match the `model` so far.

    Those of a target matrix name its columns, in order, and by default come from the first batch.
    """
    if classes is None:
        if model is None and target_type == "classes":
            raise InputError("classes must be passed on the first call to partial_fit.")
        return None if model is None else model.classes
    if model and np.array_equal(classes, model.classes):
        return model.classes
    distinct, indices, _ = encode_labels(classes, len(classes))
    classes = distinct if target_type == "classes" else distinct[indices]
    if len(classes) > len(distinct):
        raise InputError(f"classes={classes} must name each column of y once.")
    if model and not np.array_equal(classes, model.classes):
        raise InputError(f"classes={classes} is not the same as before: {model.classes}.")
    if len(classes) < 2 and target_type != "multilabel":
        raise InputError("Fitting needs at least 2 classes, but classes holds only one class.")
    return classes
