"""Summaries, separation warnings and Firth fits on files and Dask match those in memory."""

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from fastlr import LogisticRegression, SeparationWarning
from tests.sources import KINDS, limit_memory, make_table

pytestmark = pytest.mark.parametrize("kind", ["parquet", "dask frame"])


@pytest.fixture(autouse=True)
def _out_of_core():
    with limit_memory():
        yield


@pytest.mark.parametrize("cov", ["HC1", "cluster"])
def test_robust_covariance_with_a_duplicate_column_and_groups_as_a_feature(kind, cov, tmp_path):
    data = make_table(classes=2, categories=True, extras=True)
    data.X["twin"] = data.X["a"]
    partitioned = KINDS[kind](data, tmp_path)
    model = LogisticRegression(C=np.inf).fit(*data)
    name, groups = ("kind", data.X["kind"]) if cov == "cluster" else (None, None)
    summary = model.summary(*partitioned, cov, name, weight_type="frequency")
    expected = model.summary(*data, cov, groups, weight_type="frequency")
    assert summary.not_identified == ["a", "twin"]
    assert_allclose(summary.conf_int, expected.conf_int, rtol=1e-6)
    assert_allclose(summary.null_deviance, expected.null_deviance)


def test_separation_by_a_linear_combination_warns_and_firth_matches(kind, tmp_path):
    data = make_table(rows=1000, classes=2)
    data.X["d"] = data.X["a"] + (np.arange(1000) // 10 == 90)
    partitioned = KINDS[kind](data, tmp_path)
    with pytest.warns(SeparationWarning, match="chiefly '[ad]', '[ad]', so"):
        LogisticRegression(C=np.inf).fit(*partitioned)
    models = [
        LogisticRegression(C=np.inf, firth=True).fit(*arguments)
        for arguments in (data, partitioned)
    ]
    assert_allclose(models[0].coef_, models[1].coef_, rtol=1e-6)


@pytest.mark.parametrize("class_count", [2, 3])
def test_analyses_after_the_table_match_those_in_memory(kind, class_count, tmp_path):
    data = make_table(classes=2, categories=True, extras=True)
    rows = np.arange(len(data.y))
    offset = data.offset if class_count == 2 else np.outer(data.offset, [0, 1, -1])
    data = data._replace(y=np.where(rows % 3, data.y, rows // 3 % class_count), offset=offset)
    data = data._replace(X=data.X.drop(columns="d").replace("amber", "red"))
    data.X["flag"] = pd.array(np.where(rows < 100, None, rows % 7 < 3), "boolean")
    data.X.loc[::11, "a"] = np.nan
    model = LogisticRegression(C=np.inf, missing="indicator").fit(*data)
    groups = pd.DataFrame(
        {"firm": (rows % 31).astype(str), "year": pd.to_datetime(rows // 150, unit="D")}
    )
    expected = model.summary(*data, groups=groups)
    partitioned = KINDS[kind](data._replace(X=data.X.join(groups)), tmp_path)
    summary = model.summary(*partitioned, groups=["firm", "year"])
    assert_allclose(summary.conf_int, expected.conf_int, rtol=1e-6)
    assert_allclose(summary.wald_test("kind"), expected.wald_test("kind"), rtol=1e-6)
    pd.testing.assert_frame_equal(
        summary.marginal_effects(partitioned.X, *partitioned[2:]).to_frame(),
        expected.marginal_effects(data.X, *data[2:]).to_frame(),
        rtol=1e-6,
        atol=0,
    )
    limits = summary.predict_interval(partitioned.X, partitioned.offset)
    assert_allclose([*map(np.asarray, limits)], expected.predict_interval(data.X, offset), 1e-6)


def test_formula_effects_and_intervals_read_raw_partitions(kind, tmp_path):
    data = make_table(rows=1000, classes=2, categories=True)
    data.X["kind"] = data.X["kind"].replace("amber", "red")
    matrix = formulaic.model_matrix("a + kind + a:b", data.X)
    summary = LogisticRegression(C=np.inf).fit(matrix, data.y).summary(matrix, data.y)
    partitioned = KINDS[kind](data, tmp_path).X
    effects, expected = (summary.marginal_effects(X) for X in (partitioned, data.X))
    assert_allclose(effects.conf_int, expected.conf_int, rtol=1e-6)
    assert_allclose(summary.predict_interval(partitioned), summary.predict_interval(matrix))
