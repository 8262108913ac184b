"""The combinations that docs/combinations.md lists as unsupported raise an explanatory error."""

import numpy as np
import pandas as pd
import pytest

from fastlr import (
    LogisticRegression,
    LogisticRegressionCV,
    SGDLogisticRegression,
    logistic_path,
    scan,
)
from tests.sources import KINDS, limit_memory, make_table
from tests.support import make_data

X, y = make_data(60, 2)
UNPENALISED = {"C": np.inf}
FIRTH = {"C": np.inf, "firth": True}


@pytest.fixture(params=["pandas", "parquet", "dask frame"])
def make_input(request, tmp_path):
    with limit_memory():
        yield lambda class_count: KINDS[request.param](make_table(2000, class_count), tmp_path)


@pytest.mark.parametrize(
    ("options", "class_count", "message"),
    [
        ({"firth": True}, 2, "needs C=np.inf"),
        (FIRTH | {"bounds": (0, 1)}, 2, "cannot be combined with bounds"),
        (FIRTH, 3, "needs two classes"),
        (FIRTH | {"multi_class": "ovo"}, 3, "needs two classes"),
    ],
)
def test_unsupported_firth_options_raise(make_input, options, class_count, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression(**options).fit(*make_input(class_count))


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (LogisticRegression(), {}, "under a penalty"),
        (LogisticRegressionCV(Cs=[1.0], cv=2), {}, "under a penalty"),
        (LogisticRegression(**UNPENALISED, bounds={"a": (0, 0)}), {}, "active bound"),
        (LogisticRegression(**FIRTH), {"cov": "HC1"}, "no robust form"),
        (LogisticRegression(**UNPENALISED), {"cov": "cluster"}, "go together"),
        (LogisticRegression(**UNPENALISED), {"cov": "HC0", "groups": "a"}, "go together"),
    ],
)
def test_unsupported_summary_options_raise(make_input, model, arguments, message):
    model.fit(*(data := make_input(2)))
    with pytest.raises(ValueError, match=message):
        model.summary(*data, **arguments)


@pytest.mark.parametrize("multi_class", ["ovr", "ovo"])
def test_ovr_and_ovo_summaries_raise(multi_class):
    data = make_data(classes=3)
    with pytest.raises(ValueError, match="share no likelihood"):
        LogisticRegression(**UNPENALISED, multi_class=multi_class).fit(*data).summary(*data)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (SGDLogisticRegression, ["bounds", "penalty_factor", "firth"]),
        (LogisticRegressionCV, ["C", "firth", "warm_start"]),
        (lambda **option: logistic_path(X, y, **option), ["C", "firth", "warm_start"]),
    ],
)
def test_unsupported_parameters_raise_type_error(function, names):
    for name in names:
        with pytest.raises(TypeError, match=f"'{name}'"):
            function(**{name: True})


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (SGDLogisticRegression(), "summary"),
        (LogisticRegression(), "partial_fit"),
        (LogisticRegressionCV(), "partial_fit"),
        (LogisticRegression(multi_class="ovo"), "predict_proba"),
        (SGDLogisticRegression(multi_class="ovo"), "predict_log_proba"),
    ],
)
def test_unsupported_methods_are_absent(model, method):
    assert not hasattr(model, method)


def test_partial_fit_rejects_balanced_class_weight():
    with pytest.raises(ValueError, match="needs all rows"):
        SGDLogisticRegression(class_weight="balanced").partial_fit(X, y, [0, 1])


def test_groups_with_explicit_splits_raise():
    rows = np.arange(60)
    with pytest.raises(ValueError, match="list of splits"):
        LogisticRegressionCV(cv=[(rows[:40], rows[40:])]).fit(X, y, groups=rows)


def test_categorical_model_rejects_an_array():
    model = LogisticRegression().fit(pd.DataFrame({"a": X[:, 0], "kind": ["x", "y"] * 30}), y)
    with pytest.raises(ValueError, match="must be a data frame"):
        model.predict(X)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("parquet", {"y": y}, "must be the name of a column"),
        ("parquet", {"sample_weight": y}, "must be the name of a column"),
        ("libsvm", {"offset": "a"}, "no named columns"),
        ("dask array", {"y": "label"}, "pass the values"),
    ],
)
def test_argument_type_must_match_the_input_type(kind, arguments, message, tmp_path):
    data = KINDS[kind](make_table(100, 2), tmp_path)._replace(**arguments)
    with pytest.raises(ValueError, match=message):
        LogisticRegression().fit(*data)


@pytest.mark.parametrize(
    ("name", "option"),
    [("a.parquet", {"decimal": ","}), ("a.svm", {"header": False}), ("a.csv", {"n_features": 3})],
)
def test_scan_rejects_options_of_another_format(name, option, tmp_path):
    (tmp_path / name).touch()
    with pytest.raises(ValueError, match=f"`{next(iter(option))}` is for"):
        scan(tmp_path / name, **option)
