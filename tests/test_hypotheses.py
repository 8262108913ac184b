"""Wald and likelihood-ratio tests against statsmodels."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

from fastlr import LogisticRegression
from tests.sources import KINDS, limit_memory, make_table
from tests.support import draw_labels, make_data


def make_frame(class_count=2):
    X, y = make_data(500, 3, class_count)
    town = np.array(list("abc"))[np.digitize(X[:, 0], [-0.5, 0.5])]
    return pd.DataFrame({"town": town, "age": X[:, 1], "pay": X[:, 2]}), y


def summarise(X, y, weights=None, offset=None, firth=False, **options):
    model = LogisticRegression(C=np.inf, firth=firth).fit(X, y, weights, offset)
    return model.summary(X, y, weights, offset, **options)


def fit_statsmodels(frame, y, **options):
    dummies = pd.get_dummies(frame, drop_first=True, dtype=float)
    design = sm.add_constant(dummies[sorted(dummies, key=lambda name: "town" not in name)].values)
    return (sm.MNLogit if y.max() > 1 else sm.Logit)(y, design).fit(disp=0, tol=1e-13, **options)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("cov", ["nonrobust", "HC0"])
def test_wald_test_matches_statsmodels(class_count, cov, random):
    frame, y = make_frame(class_count)
    summary = summarise(frame, y, cov=cov)
    fit = fit_statsmodels(frame, y, cov_type=cov)
    rows = np.eye(len(summary.coef)).reshape(class_count - 1, 5, -1)
    contrasts = random.normal(size=(2, len(summary.coef)))
    for terms, matrix in [
        ("town", np.vstack(rows[:, 1:3])),
        (["age", "town[c]", "age"], np.vstack(rows[:, 2:4])),
        (summary.names[-1], rows[-1, 4:]),
        (contrasts[0], contrasts[:1]),
        (np.vstack([contrasts, contrasts.sum(axis=0)]), contrasts),
    ]:
        expected = fit.wald_test(matrix, scalar=True)
        result = summary.wald_test(terms)
        assert_allclose(result, [expected.statistic, len(matrix), expected.pvalue], rtol=1e-6)


def test_wald_test_is_accurate_for_nearly_collinear_columns(random):
    years = random.integers(-10, 11, 3000).astype(float)
    y = draw_labels(np.outer(np.sin(years / 5), np.arange(2)), random)
    centred, raw = (summarise(np.vander(x, 4)[:, :3], y) for x in (years, years + 2010))
    assert_allclose(raw.wald_test(raw.names[1:]), centred.wald_test(raw.names[1:]), rtol=1e-4)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("tonw", "terms names 'tonw'.*'town'"),
        ("town[a]", "no coefficient"),
        ("twin", "terms involves 'twin'"),
        ([], "terms must be a name"),
        (["age", 1], "terms must be a name"),
        (np.ones((1, 4)), r"each of the 6 coefficients; its shape is \(1, 4\)"),
        ([[0, 1, 0, 0, 0, 0], [0, np.nan, 0, 0, 0, 0]], "terms.*row 1 is not"),
        (np.zeros(6), "terms.*row 0 is not"),
        (["town", "age"], "too few clusters"),
    ],
)
def test_invalid_terms_raise(terms, message):
    frame, y = make_frame()
    summary = summarise(frame.assign(twin=frame.pay), y, groups=np.arange(500) % 3)
    with pytest.raises(ValueError, match=message):
        summary.wald_test(terms)


@pytest.mark.parametrize("class_count", [2, 3])
def test_likelihood_ratio_test_matches_statsmodels(class_count):
    frame, y = make_frame(class_count)
    reduced = frame[["age", "pay"]]
    statistic = 2 * (fit_statsmodels(frame, y).llf - fit_statsmodels(reduced, y).llf)
    df = 2 * (class_count - 1)
    result = summarise(frame, y).lr_test(summarise(reduced, y))
    assert_allclose(result, [statistic, df, stats.chi2.sf(statistic, df)])


def test_invalid_likelihood_ratio_tests_raise():
    frame, y = make_frame()
    reduced = frame[["age"]]
    full = summarise(frame[["town", "age"]], y)
    for table, message in [
        (summarise(reduced, y, np.full(500, 0.5)), "sampling weights"),
        (summarise(reduced, y, cov="HC0"), "robust"),
        (summarise(reduced, y, firth=True), "Firth"),
        (summarise(reduced[1:], y[1:]), "same rows"),
        (summarise(reduced, y, offset=frame.pay), "same rows"),
        (summarise(frame, y), "fewer parameters"),
        (summarise(frame[["pay"]], y), "not nested.*'pay'"),
        (summarise(np.c_[3 * y + frame.pay], y), "not nested.*fits better"),
        (LogisticRegression(), "reduced_table must be the result of model.summary"),
    ]:
        with pytest.raises(ValueError, match=message):
            full.lr_test(table)


def test_labelled_contrasts_are_matched_by_name():
    summary = summarise(*make_frame())
    contrast = pd.Series(1.0 * (summary.names == "age"), summary.names)[::-1]
    for terms in (contrast, contrast.to_frame().T, pl.from_pandas(contrast.to_frame().T)):
        assert_allclose(summary.wald_test(terms), summary.wald_test("age"))
    with pytest.raises(ValueError, match=r"labels of terms .* lack 'pay'"):
        summary.wald_test(contrast.rename({"pay": "wage"}))


def test_nesting_is_decided_by_values():
    frame, y = make_frame()
    X = np.c_[frame.age, frame.pay, frame.age * frame.pay]
    full = summarise(X, y)
    total = pd.DataFrame({"total": frame.age + frame.pay}, dtype="float32")
    statistic = 2 * (sm.Logit(y, sm.add_constant(X)).fit().llf - fit_statsmodels(total, y).llf)
    assert_allclose(full.lr_test(summarise(total, y))[:2], [statistic, 2], rtol=1e-6)
    with pytest.raises(ValueError, match="not linear combinations"):
        full.lr_test(summarise(X[:, :1] ** 2, y))
    with pytest.raises(ValueError, match="not linear combinations"):
        summarise(frame, y).lr_test(summarise(frame[["age"]] ** 2, y))


def test_nested_model_may_omit_dropped_rows_or_reorder_rows():
    frame, y = make_frame()
    frame.loc[:9, "pay"] = np.nan
    full = LogisticRegression(alpha=0, missing="drop").fit(frame, y).summary(frame, y)
    complete = frame[10:]
    expected = summarise(complete, y[10:]).lr_test(summarise(complete[["age"]], y[10:]))
    for step in (1, -1):
        reduced = summarise(complete[["age"]][::step], y[10:][::step])
        assert_allclose(full.lr_test(reduced), expected)
    with pytest.raises(ValueError, match=r"not nested.*'pay'"):
        summarise(complete[["town", "age"]], y[10:]).lr_test(
            summarise(complete[["pay"]][::-1], y[10:][::-1])
        )


def test_list_column_is_tested_jointly():
    X, y = make_data(columns=3)
    summary = summarise(pl.DataFrame({"vector": X[:, :2], "age": X[:, 2]}), y)
    assert_allclose(summary.wald_test("vector"), summarise(X, y).wald_test(["x0", "x1"]))


@pytest.mark.parametrize("kind", KINDS)
def test_nesting_is_checked_on_every_source(kind, tmp_path):
    data = make_table(600, classes=2)
    with limit_memory():
        full = summarise(*KINDS[kind](data, tmp_path))
    X = np.asarray(data[0])
    reduced = summarise(X[:, -1:], data[1])
    assert_allclose(full.lr_test(reduced), summarise(*data).lr_test(reduced), rtol=1e-4)
    with pytest.raises(ValueError, match="not linear combinations"):
        full.lr_test(summarise(X[:, -1:] ** 2, data[1]))
