"""A fitted model as scikit-learn's own classes. The result refers to no code of fastlr."""

import copy
import itertools
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, LabelBinarizer, OneHotEncoder
from sklearn.utils import check_array

from fastlr.data import Schema, to_host
from fastlr.errors import InputError, Parameter
from fastlr.estimators.export.common import (
    drop_unknown_levels,
    explain_missing_library,
    format_levels,
    get_intercepts,
    get_link,
    parse_integer_level,
    require_exportable,
)
from fastlr.estimators.model import FittedModel, get_fitted_model
from fastlr.estimators.parameters import get_penalty_parameters

type Steps = list[tuple[str, Any]]


def convert_to_sklearn(estimator: Any) -> Any:
    """Return a classifier, or a pipeline that ends in one, that predicts like `estimator`."""
    model = get_fitted_model(estimator)
    require_exportable(model, "scikit-learn")
    if get_link(model) == "ovo" and model.voting == "soft":
        raise InputError(
            t"Cannot export to scikit-learn: its OneVsOneClassifier only counts votes, and this "
            t"model has {Parameter('voting', 'soft')}. Set {Parameter('voting', 'hard')}."
        )
    if model.is_multilabel and len(model.classes) == 1:
        raise InputError(
            "Cannot export to scikit-learn: its multilabel classifiers need two labels or more. "
            "Fit the one label as a vector y."
        )
    schema = model.schema
    if not (schema.levels or schema.imputation or schema.list_lengths):
        return _build_classifier(estimator, model, schema.names)
    if schema.levels or schema.names is not None:
        encoder = _fit_column_transformer(model)
    else:
        encoder = _fit_imputer(schema)
    return Pipeline([("encode", encoder), ("classify", _build_classifier(estimator, model, None))])


def _build_classifier(estimator: Any, model: FittedModel, names: np.ndarray | None) -> Any:
    """Return a classifier of the columns of ``coef_``, which have these `names`."""
    C, l1_ratio = get_penalty_parameters(estimator)
    # 1 / C would round a given alpha, and a search without a refit averages each separately.
    alpha = getattr(estimator, "alpha_", estimator.alpha if estimator.C == 1 else 1 / float(C))
    template = LogisticRegression(
        alpha=float(alpha), l1_ratio=l1_ratio, fit_intercept=estimator.fit_intercept
    )
    coef = np.array(model.coef, np.float64, order="C")
    intercepts = get_intercepts(model)
    iteration_count = np.max(to_host(getattr(estimator, "n_iter_", 0)))

    def copy_outputs(outputs: slice, classes: np.ndarray, names: np.ndarray | None) -> Any:
        result = _set_input_attributes(clone(template), coef.shape[1], names)
        result.coef_ = coef[outputs]
        result.intercept_ = intercepts[outputs]
        result.classes_ = classes.copy()
        result.n_iter_ = np.array([iteration_count], np.int32)
        return result

    link = get_link(model)
    if link == "softmax":
        result = copy_outputs(slice(None), model.classes, names)
        return result.set_params(class_weight=copy.copy(estimator.class_weight))
    if link == "ovo":
        wrapper = OneVsOneClassifier(template)
        wrapper.pairwise_indices_ = None
    else:
        wrapper = OneVsRestClassifier(template)
        targets = np.eye(2, len(coef), dtype=int) if model.is_multilabel else np.arange(len(coef))
        wrapper.label_binarizer_ = LabelBinarizer(sparse_output=True).fit(targets)
        wrapper.label_binarizer_.classes_ = model.classes.copy()
    member_names = None if link == "ovo" else names  # OneVsOneClassifier passes on an array
    wrapper.estimators_ = [
        copy_outputs(slice(output, output + 1), np.arange(2), member_names)
        for output in range(len(coef))
    ]
    wrapper.classes_ = model.classes.copy()
    return _set_input_attributes(wrapper, coef.shape[1], names)


def _set_input_attributes(estimator: Any, feature_count: int, names: np.ndarray | None) -> Any:
    estimator.n_features_in_ = feature_count
    if names is not None:
        estimator.feature_names_in_ = names.copy()
    return estimator


def _make_step(function: Any, **keywords: Any) -> tuple[str, FunctionTransformer]:
    transformer = FunctionTransformer(function, kw_args=keywords, feature_names_out="one-to-one")
    return function.__name__, transformer


def _make_float_step() -> tuple[str, FunctionTransformer]:
    """Convert to float64, so that booleans and nulls are numbers and means are not rounded."""
    return _make_step(
        check_array, accept_sparse=True, dtype=np.float64, ensure_all_finite="allow-nan"
    )


def _make_numeric_sample(schema: Schema) -> np.ndarray:
    """Return shape (2, feature): rows from which imputers learn the means and the indicators."""
    sample = np.zeros((2, schema.n_features))
    if schema.imputation is not None:
        sample[:, schema.numeric_features] = schema.imputation.means
    sample[1, schema.indicated_features] = np.nan
    return sample


def _list_series_steps() -> Steps:
    """Convert a series of any library to a list. NumPy would round integers beside a null."""
    return [_make_step(nw.from_native, series_only=True), _make_step(nw.Series.to_list)]


def _fit_imputer(schema: Schema) -> Pipeline:
    """Return the encoder of an array. Unlike a ColumnTransformer, it keeps a sparse one sparse."""
    pipeline = Pipeline([_make_float_step(), ("impute", SimpleImputer(add_indicator=True))])
    return pipeline.set_output(transform="default").fit(_make_numeric_sample(schema))


def _fit_column_transformer(model: FittedModel) -> ColumnTransformer:
    """Return the encoder of a frame. Its output has the columns of ``coef_``, in that order."""
    with explain_missing_library():
        import pandas as pd

    schema = model.schema
    known_levels = drop_unknown_levels(model).schema.levels
    numbers = _make_numeric_sample(schema)
    list_names = {j: name for name in schema.list_lengths for j in schema.find_list_features(name)}
    sample: dict[Any, Any] = {}
    encoders = []
    indicators = []
    # A group is a categorical feature, a list column, or adjacent numeric columns.
    for (category, list_name), group in itertools.groupby(
        range(schema.n_features), lambda j: (j if j in schema.levels else None, list_names.get(j))
    ):
        features = list(group)
        names = features if schema.names is None else schema.names[features].tolist()
        if category is not None:
            sample[names[0]] = pd.Series([known_levels[category][0]] * 2, dtype=object)
            encoders.append(
                (_list_category_steps(schema, category, model.handle_unknown), names[0])
            )
            continue
        steps: Steps = [_make_float_step()]
        selection = names if list_name is None else list_name
        if list_name is None:
            sample |= zip(names, numbers[:, features].T, strict=True)
        else:
            sample[list_name] = list(numbers[:, features])
            steps = [*_list_series_steps(), ("stack", FunctionTransformer(np.stack)), *steps]
        imputer = [("impute", SimpleImputer())] if schema.imputation else []
        encoders.append((steps + imputer, selection))
        if np.isnan(numbers[:, features]).any():
            indicators.append(
                ([*steps, ("indicate", MissingIndicator(error_on_new=False))], selection)
            )
    transformers = [
        (str(index), Pipeline(steps), selection)
        for index, (steps, selection) in enumerate(encoders + indicators)
    ]
    transformer = ColumnTransformer(transformers, verbose_feature_names_out=False)
    return transformer.set_output(transform="default").fit(pd.DataFrame(sample))


def _list_category_steps(schema: Schema, feature: int, handle_unknown: str) -> Steps:
    """Return steps that one-hot encode a series, matching its values as the schema does.

    OneHotEncoder alone would distinguish None from NaN, and 1 from "1".
    """
    import pandas as pd

    texts = format_levels(schema, feature)
    # Only integers have other texts, such as "1.0" where a missing value made the column float.
    integer_texts = {
        number: text for text in texts if (number := parse_integer_level(text)) is not None
    }
    categories = np.array([np.nan if text is None else text for text in texts], object)
    if schema.is_unknown is not None:  # such a level keeps its column, but matches no value
        is_unknown = schema.is_unknown[schema.level_spans[feature]]
        categories[is_unknown] = [f"<unknown: {text}>" for text in categories[is_unknown]]
    return [
        *_list_series_steps(),
        _make_step(pd.Categorical),
        _make_step(pd.Categorical.rename_categories, new_categories=integer_texts),
        _make_step(pd.Categorical.map, mapper=str, na_action="ignore"),
        _make_step(np.asarray, dtype=object),
        _make_step(np.reshape, shape=(-1, 1)),
        ("encode", OneHotEncoder(categories=[categories], handle_unknown=handle_unknown)),
    ]
