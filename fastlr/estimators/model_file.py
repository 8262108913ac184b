"""The contents of a model file. docs/model-files.md describes the format."""

import copy
import functools
import inspect
import io
import math
import os
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from fastlr.data import CompactArray, Imputation, Schema, to_host
from fastlr.data.limits import MAX_COEFFICIENTS
from fastlr.errors import InputError
from fastlr.estimators.attributes import (
    get_compact_attribute,
    has_wide_attribute,
    set_wide_attribute,
)
from fastlr.estimators.model import (
    FittedModel,
    PartialFitState,
    get_compact_model,
    set_fitted_model,
)
from fastlr.estimators.parameters import RULES, check_parameters, draw_seed
from fastlr.io import archive
from fastlr.solvers import Moments

FORMAT = "fastlr model"
VERSION = 4

# The keys of the format, by the field that they store. Fields may be renamed; keys may not.
_STATE_KEYS = {
    "multi_class": "multi_class",
    "has_offset": "has_offset",
    "references": "references",
    "class_totals": "class_totals",
    "missing_counts": "missing_counts",
    "target_type": "target_type",
}
_IMPUTATION_KEYS = {"means": "means", "indicated": "indicated"}
_DESCENT_KEYS = {
    "class_totals": "class_totals",
    "moments": "moments",
    "step_count": "steps",
    "rng": "random",
    "used_columns": "columns",
}
_COMPACT_KEYS = {"values": "values", "columns": "columns", "width": "width"}
_MOMENT_KEYS = {"weight": "weight", "density": "density", "mean": "mean", "variance": "variance"}
_WIDE_SEARCH_ATTRIBUTES = ("coefs_paths_", "column_deviations_")
_PREDICTION_RULES = {
    name: RULES[name] for name in ("voting", "missing", "handle_unknown", "n_jobs")
}


def _write_fields(record: Any, keys: dict[str, str]) -> dict[str, Any]:
    return {key: getattr(record, name) for name, key in keys.items()}


def _read_fields(values: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    return {name: values[key] for name, key in keys.items() if key in values}


def save_estimator(estimator: Any, file: archive.File) -> None:
    """Write a fitted `estimator`. A user's subclass is saved as the class that it derives from."""
    model = get_compact_model(estimator)
    _validate(estimator, model)
    base = next(cls for cls in type(estimator).__mro__ if cls.__module__.startswith("fastlr."))
    attributes = {
        name: to_host(value) for name, value in vars(estimator).items() if _is_attribute(name)
    }
    wide = {"coef_": model.schema.make_compact_array(model.coef)}
    for name in _WIDE_SEARCH_ATTRIBUTES:
        if has_wide_attribute(estimator, name):
            wide[name] = get_compact_attribute(estimator, name)
    attributes |= {name: _encode_compact_array(array) for name, array in wide.items()}
    state = _write_fields(model, _STATE_KEYS)
    header = {
        "format": FORMAT,
        "version": VERSION,
        "estimator": base.__name__,
        "parameters": {
            name: _encode_parameter(name, getattr(estimator, name))
            for name in _list_parameters(base)
        },
        "attributes": attributes | {"n_features_in_": model.schema.n_features},
        "levels": [[feature, levels.tolist()] for feature, levels in model.schema.levels.items()],
        "unknown_levels": model.schema.is_unknown,
        "list_lengths": model.schema.list_lengths,
        "zero_based": model.schema.is_zero_based,
        "imputation": model.schema.imputation
        and _write_fields(model.schema.imputation, _IMPUTATION_KEYS),
        "state": {key: value for key, value in state.items() if value is not None},
        "descent": model.partial_fit_state and _encode_partial_fit_state(model.partial_fit_state),
    }
    archive.write_archive(file, header)


@functools.cache
def _list_parameters(cls: type) -> list[str]:
    return list(inspect.signature(cls).parameters)


def _is_attribute(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def _encode_compact_array(array: CompactArray) -> Any:
    array = array.drop_zero_columns() if array.columns is not None else array
    return array.values if array.columns is None else _write_fields(array, _COMPACT_KEYS)


def _build_compact_array(value: Any) -> CompactArray:
    if not isinstance(value, dict):
        return CompactArray(value, None, value.shape[-1])
    array: Any = CompactArray(**_read_fields(value, _COMPACT_KEYS))
    _require_columns(array.columns, array.width)
    _require(array.values.shape[-1:] == array.columns.shape, "values and columns differ in length")
    return array


def _require_columns(columns: Any, width: Any) -> None:
    _require(
        type(width) is int
        and 0 < width <= MAX_COEFFICIENTS + 1
        and (columns.ndim, columns.dtype) == (1, np.int64)
        and ((columns >= 0) & (columns < width)).all()
        and (np.diff(columns) > 0).all(),
        "columns must be ascending indices below the width",
    )


def _encode_parameter(name: str, value: Any) -> Any:
    if isinstance(value, (np.random.Generator, np.random.RandomState)):
        return draw_seed(copy.deepcopy(value))  # what the next fit would draw from it
    if hasattr(value, "to_dict") and all(isinstance(key, str) for key in value.index):
        return value.to_dict()  # a pandas Series by column name
    if name in ("cv", "scoring") and not isinstance(value, (str, int, np.integer, type(None))):
        # Only a refit needs it, and that is better refused than done with the default.
        return f"<{type(value).__name__}, not saved>"
    return value


def _encode_partial_fit_state(state: PartialFitState) -> dict[str, Any]:
    return _write_fields(state, _DESCENT_KEYS) | {
        "moments": state.moments and _write_fields(state.moments, _MOMENT_KEYS),
        "random": state.rng.bit_generator.state,
    }


def read_estimator(file: archive.File, classes: Iterable[type]) -> Any:
    """Read an instance of one of the estimator `classes`."""
    if archive.is_stream(file, "read"):  # which may lack random access
        name = getattr(file, "name", None)
        return _read_stream(
            io.BytesIO(file.read()), name if isinstance(name, str) else None, classes
        )
    with open(file, "rb") as stream:
        return _read_stream(stream, os.fspath(file), classes)


def _read_stream(stream: BinaryIO, path: str | None, classes: Iterable[type]) -> Any:
    subject = path or "The file object"
    try:
        reader = archive.Reader(stream)
        version = reader.header["version"]
        _require(reader.header["format"] == FORMAT and version >= 1, "it has another format")
        if version <= VERSION:
            return _build_estimator(_migrate(reader.decode(reader.header)), classes)
    except MemoryError:
        raise
    except Exception as error:  # damage can surface anywhere in zipfile, json or NumPy
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"{subject} is damaged, or is no fastlr model file: {cause}", path
        ) from error
    raise InputError(
        f"{subject} is a model file of version {version}, and this fastlr reads up to version "
        f"{VERSION}. Upgrade fastlr.",
        path,
    )


def _migrate(header: dict[str, Any]) -> dict[str, Any]:
    """Return the `header` of any version as that of the present one."""
    if header["version"] < 2:
        header["imputation"] = None
        header["attributes"]["n_dropped_"] = 0
    return header


def _build_estimator(header: dict[str, Any], classes: Iterable[type]) -> Any:
    estimator = {cls.__name__: cls for cls in classes}[header["estimator"]](**header["parameters"])
    attributes = header["attributes"]
    _require(all(map(_is_attribute, attributes)), "it holds an attribute that no model has")
    levels = {feature: np.fromiter(values, object) for feature, values in header["levels"]}
    imputation = header["imputation"] and Imputation(
        **_read_fields(header["imputation"], _IMPUTATION_KEYS)
    )
    coef = _build_compact_array(attributes.pop("coef_"))
    schema = Schema(
        attributes["n_features_in_"], attributes.get("feature_names_in_"), levels, imputation
    )
    _require(
        coef.columns is None or (coef.width == schema.n_columns and not levels),
        "the width of coef_ does not match the features",
    )
    model = FittedModel(
        schema.with_columns(coef.columns),
        attributes["classes_"],
        coef.values,
        attributes["intercept_"],
        **{"multi_class": estimator.multi_class} | _read_fields(header["state"], _STATE_KEYS),
    )
    model.schema.is_zero_based = header.get("zero_based") is True
    model.schema.is_unknown = header.get("unknown_levels")
    model.schema.list_lengths = header.get("list_lengths", {})
    _validate(estimator, model)
    if header["descent"] is not None:
        model = model._replace(partial_fit_state=_build_partial_fit_state(header["descent"], model))
    vars(estimator).update(attributes)
    for name in attributes.keys() & _WIDE_SEARCH_ATTRIBUTES:
        set_wide_attribute(estimator, name, _build_compact_array(attributes[name]))
    set_fitted_model(estimator, model)
    return estimator


def _build_partial_fit_state(values: dict[str, Any], model: FittedModel) -> PartialFitState:
    rng = np.random.default_rng()
    rng.bit_generator.state = values["random"]
    moments = values["moments"] and Moments(**_read_fields(values["moments"], _MOMENT_KEYS))
    state = PartialFitState(**_read_fields(values, _DESCENT_KEYS))
    shapes = {array.shape for array in moments[1:]} if moments else set()
    column_count = model.schema.n_declared_columns
    totals_shape = (len(model.classes), 2) if model.is_multilabel else model.classes.shape
    if state.used_columns is not None:
        _require_columns(state.used_columns, column_count)
        column_count = len(state.used_columns)
    _require(
        state.class_totals.shape == totals_shape and shapes <= {(column_count,)},
        "the state of the descent does not match the coefficients",
    )
    return state._replace(moments=moments, rng=rng)


def _is_mask(value: Any, length: int) -> bool:
    return (value.shape, value.dtype) == ((length,), bool)


def _has_list_features(schema: Schema, name: str) -> bool:
    features = schema.find_list_features(name)
    return (
        len(features) > 0
        and all(schema.get_feature_name(j) == f"{name}[{j - features.start}]" for j in features)
        and schema.levels.keys().isdisjoint(features)
    )


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _count_outputs(model: FittedModel) -> int:
    """Return the rows that ``coef_`` must have, after validating the fields that decide it."""
    count = len(model.classes)
    strategy = model.multi_class
    _require(
        RULES["target_type"].accepts(model.target_type), f"target_type is {model.target_type!r}"
    )
    if model.is_multilabel:
        _require(strategy == "multilabel", f"multi_class is {strategy!r}")
        _require(model.classes.ndim == 1 and count, "classes_ must list the labels")
        return count
    _require(RULES["multi_class"].accepts(strategy), f"multi_class is {strategy!r}")
    _require(model.classes.ndim == 1 and count >= 2, "classes_ must list 2 classes or more")
    return math.comb(count, 2) if count == 2 or strategy == "ovo" else count


def _validate(estimator: Any, model: FittedModel) -> None:
    """Refuse a model whose fields are inconsistent, before any size in it is trusted."""
    check_parameters(estimator, _PREDICTION_RULES)
    schema = model.schema
    rows = _count_outputs(model)
    _require(
        model.coef.shape == (rows, schema.n_columns) and np.shape(model.intercept) in ((), (rows,)),
        f"coef_ and intercept_ must have the shapes {rows, schema.n_columns} and {(rows,)}",
    )
    _require(
        schema.used_columns is None or rows * schema.n_declared_columns <= MAX_COEFFICIENTS,
        f"coef_ has more than {MAX_COEFFICIENTS:,} values",
    )
    _require(
        np.isfinite(model.coef).all() and np.isfinite(model.intercept).all(),
        "coef_ and intercept_ must be finite",
    )
    _require(
        (schema.names is None or schema.names.shape == (schema.n_features,))
        and (model.references is None or np.shape(model.references) == (schema.n_declared_columns,))
        and (schema.is_unknown is None or _is_mask(schema.is_unknown, schema.n_declared_columns))
        and all(
            type(feature) is int
            and 0 <= feature < schema.n_features
            and 0 < len(set(levels)) == len(levels)
            for feature, levels in schema.levels.items()
        ),
        "the names and levels do not match the coefficients",
    )
    _require(
        all(_has_list_features(schema, name) for name in schema.list_lengths),
        "the list columns do not match the features",
    )
    if schema.imputation is not None:
        means, indicated = schema.imputation
        numeric_count = schema.n_features - len(schema.levels)
        _require(
            (means.shape, means.dtype, indicated.dtype) == ((numeric_count,), np.float64, np.int64)
            and np.isfinite(means).all()
            and np.array_equal(indicated, np.intersect1d(indicated, np.arange(numeric_count))),
            "the imputation does not match the numeric columns",
        )
