"""Summaries against statsmodels, and against identities."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import fastlr
from fastlr import LogisticRegression, SeparationWarning
from tests.support import LAYOUTS, draw_labels, make_data

COVARIANCES = ["nonrobust", "HC0", "HC1", "cluster"]
STATISTICS = ["coef", "std_err", "conf_int", "deviance", "null_deviance", "aic", "bic"]
parametrize_binary_and_softmax = pytest.mark.parametrize("class_count", [2, 3])
parametrize_covariances = pytest.mark.parametrize("cov", COVARIANCES)
parametrize_layouts = pytest.mark.parametrize("convert", LAYOUTS.values(), ids=LAYOUTS)


def summarise(X, y, sample_weight=None, offset=None, cov="nonrobust", groups=None, **options):
    model = LogisticRegression(C=np.inf, **options).fit(X, y, sample_weight, offset)
    groups = groups if cov == "cluster" else None
    return model.summary(X, y, sample_weight, offset, cov, groups, weight_type="frequency")


def assert_same_summary(summary, expected, tolerance=1e-7):
    for name in STATISTICS:
        assert_allclose(
            getattr(summary, name), getattr(expected, name), rtol=tolerance, err_msg=name
        )


def test_spector_data_matches_statsmodels():
    data = sm.datasets.spector.load_pandas()
    expected = sm.Logit(data.endog, sm.add_constant(data.exog)).fit(disp=0, tol=1e-14)
    model = LogisticRegression(C=np.inf).fit(data.exog, data.endog)
    summary = model.summary(data.exog, data.endog, alpha=0.1)
    assert summary.names.tolist() == ["intercept", "GPA", "TUCE", "PSI"]
    attribute_names = {"coef": "params", "std_err": "bse", "z": "tvalues", "p_value": "pvalues"}
    for name, statsmodels_name in (
        attribute_names | {"log_likelihood": "llf", "aic": "aic", "bic": "bic"}
    ).items():
        assert_allclose(getattr(summary, name), getattr(expected, statsmodels_name), rtol=1e-8)
    assert_allclose(summary.conf_int, expected.conf_int(0.1), rtol=1e-8)
    assert_allclose(summary.odds_ratio, np.exp(expected.params), rtol=1e-8)
    assert_allclose(summary.null_deviance, -2 * expected.llnull, rtol=1e-8)


@parametrize_layouts
@parametrize_binary_and_softmax
@parametrize_covariances
def test_against_statsmodels(convert, class_count, cov, random):
    X, y = make_data(9000, 4, class_count, density=0.6)
    groups = random.integers(40, size=len(y))
    summary = summarise(convert(X), y, cov=cov, groups=groups)
    model = (sm.Logit if class_count == 2 else sm.MNLogit)(y, sm.add_constant(X))
    options = {"cov_kwds": {"groups": groups}} if cov == "cluster" else {}
    expected = model.fit(disp=0, tol=1e-13, cov_type=cov.replace("HC1", "HC0"), **options)
    factor = len(y) / (len(y) - len(summary.coef)) if cov == "HC1" else 1
    assert_allclose(summary.coef, expected.params.T.ravel(), rtol=1e-7, atol=1e-10)
    assert_allclose(summary.covariance, factor * expected.cov_params(), rtol=1e-6, atol=1e-11)
    assert_allclose([summary.aic, summary.bic], [expected.aic, expected.bic])


@parametrize_binary_and_softmax
@parametrize_covariances
def test_frequency_weights_equal_repeated_rows(class_count, cov, random):
    X, y = make_data(200, 3, class_count)
    weights = random.integers(4, size=200)
    groups = random.integers(12, size=200)
    weights[groups == 5] = 0
    offset = random.normal(size=(200, class_count) if class_count > 2 else 200)
    rows = np.repeat(np.arange(200), weights)
    summary = summarise(X, y, weights, offset, cov, groups)
    assert_same_summary(summary, summarise(X[rows], y[rows], None, offset[rows], cov, groups[rows]))
    assert summary.n_obs == len(rows)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_offsets_match_statsmodels(fit_intercept, random):
    X, _ = make_data(500, 3)
    offset = 2 * random.normal(size=500) + 3
    y = 1 * (X[:, 0] + offset + random.logistic(size=500) > 3)
    summary = summarise(X, y, offset=offset, cov="HC0", fit_intercept=fit_intercept)
    model = sm.GLM(y, sm.add_constant(X) if fit_intercept else X, sm.families.Binomial(), offset)
    expected = model.fit(tol=1e-13, cov_type="HC0")
    assert_allclose([summary.coef, summary.std_err], [expected.params, expected.bse], rtol=1e-6)
    null_deviance = expected.null_deviance if fit_intercept else -2 * model.loglike(np.zeros(3))
    assert_allclose([summary.deviance, summary.null_deviance], [expected.deviance, null_deviance])


def test_softmax_offsets_shift_the_coefficients(random):
    X, y = make_data(400, 2, 3)
    shift = random.normal(size=(2, 3))
    baseline, shifted = (summarise(X, y, offset=offset, cov="HC0") for offset in (None, X @ shift))
    difference = (baseline.coef - shifted.coef).reshape(2, 3)
    assert_allclose(difference[:, 1:], (shift[:, 1:] - shift[:, :1]).T, atol=1e-8)
    assert_allclose(shifted.std_err, baseline.std_err)
    intercepts = np.zeros(3)
    for _ in range(200):  # iterative scaling
        probabilities = softmax(X @ shift + intercepts, axis=1)
        intercepts += np.log(np.bincount(y) / probabilities.sum(axis=0))
    assert_allclose(shifted.null_deviance, -2 * np.log(probabilities[np.arange(400), y]).sum())


@pytest.mark.parametrize("class_count", [3, 4])
def test_zero_weight_class_is_omitted(class_count):
    X, y = make_data(400, 2, class_count)
    summary = summarise(X, y, 1.0 * (y > 0), cov="HC1")
    assert_same_summary(summary, summarise(X[y > 0], y[y > 0], cov="HC1"))
    assert summary.names[0] == "2: intercept"
    assert "against 1" in summary.title


@parametrize_layouts
@parametrize_binary_and_softmax
def test_z_scores_are_invariant_to_feature_scale(convert, class_count):
    X, y = make_data(2000, 3, class_count)
    X[:, 2] = (10 * X[:, 2]).round()
    scales = np.array([1e-8, 1e8, 1])
    baseline = summarise(X, y, cov="HC0")
    summary = summarise(convert(X * scales + [0, 0, 1.7e9]), y, cov="HC0")
    slopes = ~summary.is_intercept
    assert_allclose(summary.z[slopes], baseline.z[slopes], rtol=1e-7)
    assert_allclose(
        summary.coef[slopes] * np.tile(scales, class_count - 1), baseline.coef[slopes], 1e-7
    )
    assert_allclose(summary.std_err[0], 1.7e9 * summary.std_err[3], rtol=1e-6)


@parametrize_binary_and_softmax
@pytest.mark.parametrize("cov", ["nonrobust", "HC0"])
def test_z_scores_are_accurate_for_nearly_collinear_columns(class_count, cov, random):
    years = random.integers(-10, 11, 3000).astype(float)
    y = draw_labels(np.outer(np.sin(years / 5), np.arange(class_count)), random)
    centred, raw = (summarise(np.vander(x, 4)[:, :3], y, cov=cov) for x in (years, years + 2010))
    assert_allclose(raw.z[1::4], centred.z[1::4], rtol=1e-6)  # the cubic terms


def test_summary_refines_a_large_tol_fit_without_mutating_it():
    X, y = make_data(60_000, 20)
    model = LogisticRegression(C=np.inf, tol=1e-2).fit(X, y)
    before = pickle.dumps(model)
    assert_same_summary(model.summary(X, y), summarise(X, y, tol=1e-12))
    assert pickle.dumps(model) == before


@parametrize_layouts
@parametrize_binary_and_softmax
@pytest.mark.parametrize(
    ("kind", "unidentified"),
    [
        ("duplicate", ["x0", "x3"]),
        ("shifted duplicate", ["intercept", "x0", "x3"]),
        ("dummies", ["intercept", "x2", "x3"]),
        ("constant", ["x3"]),
        ("ones", ["x3"]),
        ("zeros", ["x3"]),
    ],
)
def test_unidentified_coefficients_are_listed(convert, class_count, kind, unidentified):
    X, y = make_data(400, 3, class_count)
    X[:, 2] = X[:, 2] > 0
    extra = {"duplicate": 3 * X[:, 0], "shifted duplicate": X[:, 0] + 1, "dummies": 1 - X[:, 2]}
    extra |= {"constant": np.full(400, 0.3), "ones": np.ones(400), "zeros": np.zeros(400)}
    summary = summarise(convert(np.column_stack([X, extra[kind]])), y, cov="HC1")
    assert [name.split()[-1] for name in summary.not_identified] == unidentified * (class_count - 1)
    assert "Not identified: " in str(summary)
    reduced = summarise(X, y, cov="HC1")
    is_identified = ~np.isnan(summary.p_value)
    is_shared = np.isin(reduced.names, summary.names[is_identified])
    assert_allclose(summary.conf_int[is_identified], reduced.conf_int[is_shared], rtol=1e-6)
    assert_allclose(summary.aic, reduced.aic)


@parametrize_binary_and_softmax
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_reference_levels_are_omitted(class_count, fit_intercept, random):
    X, y = make_data(600, 1, class_count)
    frame = pd.DataFrame({"town": random.choice(list("abc"), 600), "age": X[:, 0]})
    frame["rank"] = pd.Categorical(random.integers(2, 5, 600), categories=[1, 2, 3, 4])
    names = ["town[a]"] * (not fit_intercept) + ["town[b]", "town[c]", "age", "rank[3]", "rank[4]"]
    dummies = pd.get_dummies(frame, prefix_sep="[").rename(columns="{}]".format)
    dummies = dummies.rename(columns={"age]": "age"})[names]
    options = {"cov": "cluster", "groups": np.arange(600) // 7, "fit_intercept": fit_intercept}
    summary = summarise(frame, y, **options)
    expected = summarise(dummies, y, **options)
    assert_array_equal(summary.names, expected.names)
    assert_same_summary(summary, expected)


@parametrize_layouts
@parametrize_binary_and_softmax
@pytest.mark.parametrize("kind", ["constant", "dummies"])
def test_null_model_has_an_intercept_if_the_columns_span_one(convert, class_count, kind, random):
    X, y = make_data(400, 2, class_count)
    X[:, 1] = X[:, 1] > 0
    offset = random.normal(size=(400, class_count) if class_count > 2 else 400)
    design = convert(np.c_[X, np.full(400, 2.5) if kind == "constant" else 1 - X[:, 1]])
    for values in (None, offset):
        summary = summarise(design, y, offset=values, fit_intercept=False)
        assert_allclose(summary.null_deviance, summarise(X, y, offset=values).null_deviance)
    assert summary.is_intercept.tolist() == [False, False, kind == "constant"] * (class_count - 1)


@parametrize_binary_and_softmax
@parametrize_covariances
def test_reference_class_equals_relabelling(class_count, cov):
    X, y = make_data(400, 2, class_count)
    groups = np.arange(400) % 20 if cov == "cluster" else None
    model = LogisticRegression(C=np.inf).fit(X, y)
    summary = model.summary(X, y, cov=cov, groups=groups, reference_class=1)
    expected = summarise(X, np.where(y == 1, -1, y), cov=cov, groups=groups)
    assert_same_summary(summary, expected)
    assert_array_equal(summary.names, expected.names)
    assert summary.title == expected.title.replace("-1", "1")


def test_loaded_model_gives_the_same_summary(tmp_path):
    X, y = make_data()
    model = LogisticRegression(C=np.inf).fit(X, y)
    model.save(tmp_path / "model")
    assert_same_summary(fastlr.load(tmp_path / "model").summary(X, y), model.summary(X, y))


def test_data_other_than_the_training_data_raises(random):
    X, y = make_data()
    model = LogisticRegression(C=np.inf).fit(X, y)
    for arguments in [
        (X[1:], y[1:]),
        (X, random.permutation(y)),
        (X[:, ::-1], y),
        (1e6 * X, y),
        (X, y + 1),
        (X, y, np.full(300, 2.0)),
        (X, y, None, np.zeros(300)),
    ]:
        with pytest.raises(ValueError, match="that the model was fitted on"):
            model.summary(*arguments)
    with pytest.raises(ValueError, match="fitted with"):
        copy.copy(model).set_params(C=1).fit(X, y).set_params(C=np.inf).summary(X, y)
    with pytest.raises(ValueError, match="3 features"):
        model.summary(X[:, :3], y)
    X[200, 1] = np.nan
    with pytest.raises(ValueError, match="NaN in column 1"):
        model.summary(X, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"C": 1.0}, r"penalty.*C=np\.inf"),
        ({"C": 1.0, "penalty_factor": [0, 0, 0, 1]}, r"penalty.*C=np\.inf"),
        ({"bounds": {"x2": (5, 6)}}, r"active bound, as on 'x2'.*C=np\.inf"),
        ({"multi_class": "ovr"}, "multinomial"),
        ({"multi_class": "ovo"}, "multinomial"),
    ],
)
def test_models_without_valid_p_values_raise(options, message):
    X, y = make_data(classes=2 + ("multi_class" in options))
    X = pd.DataFrame(X).add_prefix("x")
    with pytest.raises(ValueError, match=message):
        LogisticRegression(**{"C": np.inf} | options).fit(X, y).summary(X, y)


def test_inactive_bounds_and_zero_penalty_factors_are_accepted():
    X, y = make_data()
    assert_same_summary(summarise(X, y, bounds=(-9, 9), multi_class="ovo"), summarise(X, y))
    model = LogisticRegression(penalty_factor=np.zeros(4)).fit(X, y)
    assert_same_summary(model.summary(X, y), summarise(X, y))


def test_separated_fit_raises_and_names_the_columns():
    X, _ = make_data()
    with pytest.warns(SeparationWarning):
        model = LogisticRegression(C=np.inf).fit(X, X[:, 2] > 0)
    with pytest.raises(ValueError, match=r"'x2'.*firth=True"):
        model.summary(X, X[:, 2] > 0)


def test_too_many_coefficients_raise():
    frame = pd.DataFrame({"shop": pd.Categorical(np.arange(18_000) // 3)})
    with pytest.raises(ValueError, match="limited to 5,000 coefficients"):
        summarise(frame, np.arange(18_000) % 2)


def test_text_html_and_frame_output():
    X, y = make_data(columns=2)
    frame = pd.DataFrame(X, columns=["<script>a & b", "two\nlines\x1b[0m"])
    summary = summarise(frame, np.array(["<i>", "yes"])[y])
    html = summary._repr_html_()
    lines = str(summary).splitlines()
    assert "&lt;script&gt;a &amp; b" in html
    assert "<script>" not in html
    assert "<i>" not in html
    assert len({len(line) for line in lines[1:7]}) == 1
    name, coef, std_err, *_ = lines[5].split()
    assert name == r"two\nlines\x1b[0m"
    assert_allclose([float(coef), float(std_err)], [summary.coef[2], summary.std_err[2]], rtol=1e-4)
    assert summary.to_frame().loc["<script>a & b", "upper"] == summary.conf_int[1, 1]
    assert_allclose(np.array(lines[5].split()[-2:], float), np.exp(summary.conf_int[2]), rtol=1e-4)
    odds = summary.to_frame(exponentiate=True)[["odds_ratio", "lower", "upper"]]
    assert_allclose(odds, np.exp(np.c_[summary.coef, summary.conf_int]))
    assert summary.to_frame("polars")["name"].to_list() == summary.names.tolist()
