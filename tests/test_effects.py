"""Marginal effects and intervals of probabilities, against statsmodels and finite differences."""

import pickle
import warnings

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit, logit, softmax
from sklearn.exceptions import DataConversionWarning
from statsmodels.tools.numdiff import approx_fprime

import fastlr
from fastlr import LogisticRegression
from fastlr.inference import formula_effects
from tests.support import LAYOUTS, make_data, measure_peak_bytes

QUANTILE = 1.959963984540054
parametrize_binary_and_softmax = pytest.mark.parametrize("class_count", [2, 3])
parametrize_layouts = pytest.mark.parametrize("convert", LAYOUTS.values(), ids=LAYOUTS)


def summarise(X, y, weights=None, offset=None, missing="error", **options):
    model = LogisticRegression(C=np.inf, missing=missing).fit(X, y, weights, offset)
    return model.summary(X, y, weights, offset, **options)


def make_frame(class_count=2):
    X, y = make_data(500, 4, class_count)
    town = np.array(list("abc"))[np.digitize(X[:, 0], [-0.5, 0.5])]
    columns = {"age": 40 + 9 * X[:, 1], "town": town, "owner": X[:, 2] > 0, "pay": np.exp(X[:, 3])}
    return pd.DataFrame(columns), y


def predict(coef, design, offset=0.0):
    margins = design @ coef.reshape(-1, design.shape[1]).T
    return softmax(np.c_[np.zeros(len(design)), margins] + offset, axis=1)


def apply_delta_method(function, summary):
    """Return the values of a `function` of the coefficients, and their standard errors."""
    jacobian = approx_fprime(summary.coef, function, 1e-6, centered=True)
    return function(summary.coef), np.sqrt(np.vecdot(jacobian @ summary.covariance, jacobian))


def assert_effects(effects, summary, build_design, changes, weights=None, offset=0.0):
    """Compare with `changes`: for each effect, two frames and the distance between them."""
    designs = [(build_design(low), build_design(high), step) for low, high, step in changes]

    def compute_effects(coef):
        values = [
            np.average(predict(coef, high, offset) - predict(coef, low, offset), 0, weights) / step
            for low, high, step in designs
        ]
        return np.array(values).T[int(len(values[0]) == 2) :].ravel()

    expected = apply_delta_method(compute_effects, summary)
    assert_allclose([effects.effect, effects.std_err], expected, rtol=2e-5, atol=1e-9)


def list_changes(frame):
    """Return the changes of the columns of `make_frame`, in their order."""
    age, pay = (
        (frame.assign(**{name: frame[name] - h}), frame.assign(**{name: frame[name] + h}), 2 * h)
        for name, h in (("age", 1e-2), ("pay", 1e-4))
    )
    towns = [(frame.assign(town="a"), frame.assign(town=level), 1) for level in "bc"]
    return [age, *towns, (frame.assign(owner=False), frame.assign(owner=True), 1), pay]


@parametrize_layouts
@pytest.mark.parametrize(("class_count", "column_count"), [(2, 3), (3, 3), (5, 2)])
def test_slopes_match_statsmodels(convert, class_count, column_count):
    X, y = make_data(600, column_count, class_count, density=0.7)
    effects = summarise(convert(X), y, cov="HC0").marginal_effects(convert(X))
    model = (sm.Logit if class_count == 2 else sm.MNLogit)(y, sm.add_constant(X))
    expected = model.fit(disp=0, tol=1e-13, cov_type="HC0").get_margeff()
    assert_allclose(effects.effect, expected.margeff.T.ravel(), rtol=1e-7)
    assert_allclose(effects.std_err, expected.margeff_se.T.ravel(), rtol=1e-6)
    assert_allclose(effects.conf_int[:, 1], effects.effect + QUANTILE * effects.std_err)
    assert effects.names[-1] == (
        "x2" if class_count == 2 else f"{class_count - 1}: x{column_count - 1}"
    )


@parametrize_binary_and_softmax
@pytest.mark.parametrize("convert", [pd.DataFrame.copy, pl.from_pandas])
def test_levels_and_booleans_have_differences(class_count, convert, random):
    frame, y = make_frame(class_count)
    weights = random.random(500)
    offsets = np.c_[np.zeros(500), random.normal(size=(500, class_count - 1))]
    offset = offsets[:, 1] if class_count == 2 else offsets
    summary = pickle.loads(pickle.dumps(summarise(convert(frame), y, weights, offset)))
    effects = summary.marginal_effects(convert(frame), weights, offset)

    def build_design(X):
        return np.c_[np.ones(500), X.age, X.town == "b", X.town == "c", X.owner, X.pay]

    assert_effects(effects, summary, build_design, list_changes(frame), weights, offsets)
    names = [name.split()[-1] for name in effects.to_frame().index[:5]]
    assert names == ["age", "town[b]", "town[c]", "owner", "pay"]
    assert "town[b]" in str(effects)
    with pytest.raises(ValueError, match="offset"):
        summary.marginal_effects(frame)


@parametrize_layouts
def test_boolean_matrix_matches_the_dummy_effects_of_statsmodels(convert):
    X, y = make_data(300, 2)
    effects = summarise(convert(X > 0), y).marginal_effects(convert(X > 0))
    fit = sm.Logit(y, sm.add_constant(1.0 * (X > 0))).fit(disp=0, tol=1e-13)
    expected = fit.get_margeff(dummy=True)
    assert_allclose([effects.effect, effects.std_err], [expected.margeff, expected.margeff_se])


def test_effects_follow_the_reference_class_and_ignore_the_parametrisation():
    frame, y = make_frame()
    expected = summarise(frame, y).marginal_effects(frame)
    reversed_effects = summarise(frame, y, reference_class=1).marginal_effects(frame)
    assert_allclose(reversed_effects.conf_int, -expected.conf_int[:, ::-1])
    assert reversed_effects.title.endswith("class 0")
    model = LogisticRegression(C=np.inf, fit_intercept=False)
    for X in (frame, frame.assign(one=1)):
        effects = model.fit(X, y).summary(X, y).marginal_effects(X)
        assert_allclose(effects.conf_int, expected.conf_int, rtol=1e-6)


def test_missing_values_are_dropped_or_indicated():
    frame, y = make_frame()
    frame.loc[::5, "age"] = np.nan
    is_missing = frame.age.isna()
    imputed = frame.fillna(frame.age.mean()).assign(indicator=is_missing)
    for missing, X, labels in [("drop", frame.dropna(), y[~is_missing]), ("indicator", imputed, y)]:
        effects = summarise(frame, y, missing=missing).marginal_effects(frame)
        assert_allclose(effects.conf_int, summarise(X, labels).marginal_effects(X).conf_int, 1e-6)
    assert effects.names[-1] == "age[<missing>]"


@parametrize_layouts
@parametrize_binary_and_softmax
def test_unidentified_effects_and_intervals_are_nan(convert, class_count):
    X, y = make_data(400, 2, class_count)
    wide = np.c_[X, X[:, 1] + 1, np.full(400, 3.0), np.zeros(400)]
    summary = summarise(convert(wide), y)
    expected = summarise(X, y)
    std_err = summary.marginal_effects(convert(wide)).std_err.reshape(-1, 5)
    assert_allclose(std_err[:, 0], expected.marginal_effects(X).std_err[::2])
    assert np.isnan(std_err[:, 1:]).all()
    wide[[0, 1, 2], [2, 3, 4]] += 0.1
    limits = np.array(summary.predict_interval(convert(wide)))
    assert np.isnan(limits[:, :3]).all()
    assert_allclose(limits[:, 3:], expected.predict_interval(X[3:]))


def test_class_without_weight_has_no_effects_and_zero_limits():
    X, y = make_data(400, 2, 4)
    summary = summarise(X, y, 1.0 * (y != 1))
    expected = summarise(X[y != 1], y[y != 1])
    assert_allclose(summary.marginal_effects(X).conf_int, expected.marginal_effects(X).conf_int)
    assert_allclose(summary.predict_interval(X), np.insert(expected.predict_interval(X), 1, 0, 2))


def test_invalid_rows_and_weights_raise():
    X, y = make_data()
    summary = summarise(X, y)
    with pytest.raises(ValueError, match=r"sample_weight contains -1.0, first at row 1"):
        summary.marginal_effects(X, [1, -1] * 150)
    with pytest.raises(ValueError, match="non-zero weight"):
        summary.marginal_effects(X, 0)
    X[7, 2] = np.nan
    for method in (summary.marginal_effects, summary.predict_interval):
        with pytest.raises(ValueError, match="NaN in column 2, first at row 7"):
            method(X)


def test_effects_do_not_copy_the_rows():
    X, y = make_data(100_000, 40)
    summary = summarise(X[:2000], y[:2000])
    assert measure_peak_bytes(summary.marginal_effects, X) < X.nbytes / 3


@parametrize_layouts
def test_binary_intervals_match_statsmodels_at_any_origin(convert):
    X, y = make_data(400, 3)
    X[:, 0] = (10 * X[:, 0]).round()
    fit = sm.GLM(y, sm.add_constant(X), sm.families.Binomial()).fit(tol=1e-13, cov_type="HC0")
    expected = fit.get_prediction().conf_int(alpha=0.1).T
    shifted = convert(X + np.array([1.7e9, 0, 0]))
    lower, upper = summarise(shifted, y, cov="HC0", alpha=0.1).predict_interval(shifted)
    assert_allclose([lower[:, 1], upper[:, 1]], expected, rtol=1e-6)
    assert_allclose([upper[:, 0], lower[:, 0]], 1 - expected, rtol=1e-6)


def test_softmax_intervals_match_the_delta_method(random):
    X, y = make_data(300, 2, 3)
    offset = random.normal(size=(300, 3))
    summary = summarise(X, y, offset=offset, cov="HC1")
    log_odds, std_err = apply_delta_method(
        lambda coef: logit(predict(coef, sm.add_constant(X), offset)).ravel(), summary
    )
    expected = expit([log_odds - QUANTILE * std_err, log_odds + QUANTILE * std_err])
    assert_allclose(summary.predict_interval(X, offset), expected.reshape(2, 300, 3), rtol=1e-6)


def square(values):
    return values**2


@pytest.mark.parametrize(
    ("class_count", "output"), [(2, "pandas"), (3, "pandas"), (2, "numpy"), (2, "sparse")]
)
def test_model_matrix_supplies_terms_and_effects(class_count, output, monkeypatch):
    monkeypatch.setattr(formula_effects, "_MAX_MATRIX_VALUES", 3000)
    frame, y = make_frame(class_count)
    text = "center(age) * town + square(age / 40) + owner + np.log(pay)"
    response, matrix = formulaic.model_matrix(f"y ~ {text}", frame.assign(y=y), output=output)
    with warnings.catch_warnings(action="error", category=DataConversionWarning):
        summary = summarise(matrix, response)
    spec = matrix.model_spec

    def build_design(X):
        return np.asarray(spec.get_model_matrix(X, {"square": square}, output="numpy"), float)

    expected = summarise(build_design(frame)[:, 1:], y)
    assert_allclose(summary.conf_int, expected.conf_int, rtol=1e-6)
    names = [name.split(": ")[-1] for name in summary.names[: matrix.shape[1]]]
    assert names == ["intercept", *spec.column_names[1:]]
    assert_allclose(summary.wald_test("center(age):town"), expected.wald_test(["x6", "x7"]), 1e-6)
    assert_effects(summary.marginal_effects(frame), summary, build_design, list_changes(frame))
    assert_allclose(summary.predict_interval(frame), summary.predict_interval(matrix))


@pytest.mark.parametrize("convert", [pd.DataFrame.copy, pl.from_pandas])
def test_splines_factors_and_incomplete_rows(convert, tmp_path):
    frame, y = make_frame()
    frame.loc[:2, "town"] = ["a", "b", "c"]  # polars orders the levels by first appearance
    frame = frame.assign(rank=np.arange(500) % 3, town=frame.town.astype("category"))
    frame.loc[3, "pay"] = np.nan
    y = np.delete(y, 3)
    text = "bs(age, df=3) + C(rank, contr.treatment(2)) + town + owner + pay"
    matrix = formulaic.model_matrix(text, convert(frame))
    summary = summarise(matrix, y)
    effects = summary.marginal_effects(convert(frame))
    complete = frame.dropna()
    cubic = formulaic.model_matrix(text.replace("bs(age, df=3)", "poly(age, 3)"), complete)
    expected = summarise(cubic, y).marginal_effects(complete)
    assert effects.names[:4].tolist() == ["age", "rank[0]", "rank[1]", "town[b]"]
    assert_allclose(effects.conf_int, expected.conf_int, rtol=1e-6)
    linear = summarise(formulaic.model_matrix("age + rank + pay", complete), y)
    assert summary.lr_test(linear).df == 6
    LogisticRegression(C=np.inf).fit(matrix, y).save(tmp_path / "model")
    assert str(fastlr.load(tmp_path / "model").summary(matrix, y)) == str(summary)
    with pytest.raises(ValueError, match=r"raw data frame.*'age'"):
        summary.marginal_effects(matrix)
    with pytest.raises(ValueError, match="missing value, first at row 3"):
        summary.predict_interval(convert(frame))
    with pytest.raises(ValueError, match="'rank' holds the category 3, first at row 2"):
        summary.marginal_effects(convert(frame.assign(rank=frame["rank"] + 1)))


def test_variable_at_a_discontinuity_has_no_slope():
    frame, y = make_frame()
    frame["age"] = frame.age.round()
    summary = summarise(formulaic.model_matrix("I(age > 40) + pay", frame), y)
    assert np.isnan(summary.marginal_effects(frame).effect).tolist() == [True, False]


def test_slope_at_one_row_where_a_column_is_zero():
    frame, y = make_frame()
    summary = summarise(formulaic.model_matrix("age:I(1e5 * pay)", frame), y)
    effect = summary.marginal_effects(pd.DataFrame({"age": [0], "pay": [1.0]})).effect[0]
    p = expit(summary.coef[0])
    assert_allclose(effect, p * (1 - p) * 1e5 * summary.coef[1], rtol=1e-6)


def test_rows_are_dropped_alike_by_formulaic_and_by_the_model():
    frame, y = make_frame()
    frame.loc[::5, "age"] = np.nan
    matrix = formulaic.model_matrix("age * owner", frame, na_action="ignore")
    effects = summarise(matrix, y, missing="drop").marginal_effects(frame)
    expected = summarise(formulaic.model_matrix("age * owner", frame), y[frame.age.notna()])
    assert_allclose(effects.conf_int, expected.marginal_effects(frame).conf_int, rtol=1e-6)
