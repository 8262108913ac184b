"""The default covariance under weights and clusters: formulas, and coverage in simulations."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

from fastlr import LogisticRegression
from tests.support import LAYOUTS, make_data


def summarise(X, y, weights=None, class_weight=None, **options):
    model = LogisticRegression(C=np.inf, class_weight=class_weight).fit(X, y, weights)
    return model.summary(X, y, weights, **options)


def compute_influences(X, y, weights):
    """Return each row's weighted score times the inverse Hessian."""
    p = LogisticRegression(C=np.inf, tol=1e-12).fit(X, y, weights).predict_proba(X)[:, 1:]
    design = sm.add_constant(X)
    residuals = (y[:, None] == 1 + np.arange(p.shape[1])) - p
    curvatures = p[:, :, None] * (np.eye(p.shape[1]) - p[:, None])
    hessian = np.einsum("i,ikl,ia,ib->kalb", weights, curvatures, design, design)
    scores = np.einsum("i,ik,ia->ika", weights, residuals, design).reshape(len(y), -1)
    return scores @ np.linalg.inv(hessian.reshape(scores.shape[1], -1))


@pytest.mark.parametrize("convert", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_sampling_weights_give_the_sandwich_at_any_scale(convert, class_count, scale, random):
    X, y = make_data(300, 3, class_count)
    weights = random.lognormal(size=300) * (np.arange(300) >= 50)
    influences = compute_influences(X, y, weights)
    for cov, lost_count in {None: 1, "HC0": 0, "HC1": influences.shape[1]}.items():
        summary = summarise(convert(X), y, scale * weights, cov=cov)
        expected = influences.T @ influences * 250 / (250 - lost_count)
        assert_allclose(summary.covariance, expected, rtol=1e-6, atol=1e-10)
    assert (summary.weight_type, summary.n_obs) == ("sampling", 250)
    assert np.isnan([summary.log_likelihood, summary.null_deviance, summary.aic, summary.bic]).all()
    assert "treated as sampling weights" in str(summary)


@pytest.mark.parametrize("groups", [None, np.arange(300) % 15])
def test_class_weights_are_sampling_weights_beside_frequencies(groups, random):
    X, y = make_data(300, 2, 3)
    counts = random.integers(4, size=300)
    rows = np.repeat(np.arange(300), counts)
    summary = summarise(X, y, counts, {1: 3}, weight_type="frequency", groups=groups)
    groups = None if groups is None else groups[rows]
    weights = np.where(y[rows] == 1, 3, 1)
    expected = summarise(X[rows], y[rows], weights, weight_type="sampling", groups=groups)
    assert_allclose(summary.conf_int, expected.conf_int)
    assert_allclose(summarise(X[rows], y[rows], None, {1: 3}, groups=groups).z, expected.z)
    assert np.isnan(summary.aic)
    assert "treated as frequencies" in str(summary)
    assert "Class weights are treated as sampling weights" in str(summary)


def test_weights_of_zero_and_one_select_rows():
    X, y = make_data()
    summary = summarise(X, y, np.arange(300) % 2)
    assert str(summary) == str(summarise(X[1::2], y[1::2]))


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        (2, {}, "weight_type='frequency'.*weight_type='sampling'"),
        (0.5, {"cov": "nonrobust"}, "cov='nonrobust'.*weight_type='frequency'"),
        (None, {"cov": "nonrobust", "class_weight": {0: 2}}, "cov='nonrobust'.*class_weight"),
        (0.01, {"cov": "HC1", "weight_type": "frequency"}, "more observations than the 5"),
    ],
)
def test_ambiguous_or_invalid_weight_treatment_raises(weights, options, message):
    with pytest.raises(ValueError, match=message):
        summarise(*make_data(), weights, **options)


@pytest.mark.parametrize("column_count", [1, 2])
def test_cluster_t_tests_match_statsmodels(column_count, random):
    X, y = make_data(900, 2)
    groups = random.integers([25, 40], size=(900, 2))[:, :column_count].squeeze()
    summary = summarise(X, y, groups=groups)
    expected = sm.Logit(y, sm.add_constant(X)).fit(
        disp=0, tol=1e-13, cov_type="cluster", cov_kwds={"groups": groups}, use_t=True
    )
    assert summary.degrees_of_freedom == 24
    assert_allclose(summary.covariance, expected.cov_params(), rtol=1e-6)
    assert_allclose(summary.p_value, expected.pvalues, rtol=1e-6)
    assert_allclose(summary.conf_int, expected.conf_int(), rtol=1e-6)
    statistic, df, p_value = summary.wald_test(["x0", "x1"])
    joint = expected.wald_test(np.eye(3)[1:], scalar=True)
    assert_allclose([statistic / df, p_value], [joint.statistic, joint.pvalue], rtol=1e-6)


def test_groups_of_any_type(random):
    X, y = make_data()
    codes = random.integers(9, size=300)
    expected = summarise(X, y, cov="cluster", groups=codes)
    strings = [f"firm {code}" for code in codes]
    days = np.datetime64("2020-01-01") + codes
    for groups in (
        strings,
        pd.Series(strings, dtype="category"),
        pl.Series(strings),
        codes / 7,
        days,
    ):
        assert_allclose(summarise(X, y, groups=groups).conf_int, expected.conf_int)
    singletons = summarise(X, y, cov="cluster", groups=range(300))
    assert_allclose(singletons.covariance, summarise(X, y, cov="HC1").covariance)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov": "HC3"}, "cov must be one of"),
        ({"cov": "cluster"}, "go together"),
        ({"cov": "HC0", "groups": np.arange(300)}, "go together"),
        ({"groups": np.ones((300, 3))}, "one or two columns"),
        ({"groups": (np.arange(300), np.arange(299))}, "differ in shape"),
        ({"groups": np.c_[np.arange(300), [1, np.nan] * 150]}, "missing label, first at row 1"),
        ({"weight_type": "survey"}, "weight_type must be one of"),
        ({"reference_class": "1"}, "reference_class must be one of .* 0, 1. Got '1'"),
        ({"cov": "cluster", "groups": np.arange(299)}, "each of the 300 rows"),
        ({"cov": "cluster", "groups": "firm"}, "groups can name a column only"),
        ({"cov": "cluster", "groups": np.zeros(300)}, "at least 2 clusters"),
        ({"cov": "cluster", "groups": [1, 2, np.nan] * 100}, "missing label, first at row 2"),
        ({"cov": "cluster", "groups": ["a", None] * 150}, "missing label, first at row 1"),
        ({"alpha": 95}, "alpha"),
    ],
)
def test_invalid_summary_arguments_raise(options, message):
    X, y = make_data()
    with pytest.raises(ValueError, match=message):
        LogisticRegression(C=np.inf).fit(X, y).summary(X, y, **options)


def test_two_way_groups_of_mixed_types(random):
    X, y = make_data(600, 2, 3)
    firms, days = random.integers(20, size=(2, 600))
    expected = summarise(X, y, groups=np.c_[firms, days])
    frame = pd.DataFrame({"firm": firms, "day": np.datetime64("2020-01-01") + days})
    for groups in (frame, (frame.firm.astype(str), frame.day)):
        assert_allclose(summarise(X, y, groups=groups).conf_int, expected.conf_int)


def test_negative_two_way_variances_are_repaired():
    X, y = make_data(200, 6)
    groups = np.c_[np.arange(200) % 2, np.arange(200) % 3]
    model = sm.Logit(y, sm.add_constant(X))
    unrepaired = model.fit(disp=0, cov_type="cluster", cov_kwds={"groups": groups}).cov_params()
    summary = summarise(X, y, groups=groups)
    assert unrepaired.diagonal().min() < 0
    assert np.linalg.eigvalsh(summary.covariance).min() > -1e-12
    assert np.linalg.eigvalsh(summary.covariance - unrepaired).min() > -1e-9
    assert "negative eigenvalues" in " ".join(summary.notes)


def draw_survey_sample(random):
    """Sample positive rows with a large first column more often, and weight by the inverse."""
    X = random.normal(size=(3000, 2))
    y = random.logistic(size=3000) < 0.8 * X[:, 0] - 1
    probabilities = np.where(y & (X[:, 0] > 0), 0.6, 0.2) * random.uniform(0.5, 1.5, 3000)
    rows = random.random(3000) < probabilities
    return {"X": X[rows], "y": y[rows], "weights": 1000 / probabilities[rows]}


def draw_imbalanced_sample(random):
    X = random.normal(size=(1500, 2))
    y = random.logistic(size=1500) < 0.8 * X[:, 0] - 2.5
    return {"X": X, "y": y, "class_weight": "balanced"}


def draw_clustered_sample(random):
    """Correlate both the columns and the errors, which keep their logistic distribution."""
    groups = np.arange(600) % 30
    values = (random.normal(size=(30, 3))[groups] + 2 * random.normal(size=(600, 3))) / np.sqrt(5)
    errors = stats.logistic.ppf(stats.norm.cdf(values[:, 2]))
    return {"X": values[:, :2], "y": errors < 0.8 * values[:, 0], "groups": groups}


@pytest.mark.parametrize(
    "draw", [draw_survey_sample, draw_imbalanced_sample, draw_clustered_sample]
)
def test_default_intervals_cover_the_true_coefficients(draw):
    random = np.random.default_rng(0)
    lower, upper = np.array([summarise(**draw(random)).conf_int[1:] for _ in range(800)]).T
    truth = np.array([[0.8], [0.0]])
    assert_allclose(((lower < truth) & (truth < upper)).mean(axis=1), 0.95, atol=0.02)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("weight_type", [None, "frequency", "sampling"])
@pytest.mark.parametrize("class_weight", [None, {1: 2.5}])
def test_counts_equal_the_expanded_rows(class_count, weight_type, class_weight, random):
    X = random.normal(size=(60, 2))
    counts = random.poisson(1.2, (60, class_count))
    weights = random.integers(4, size=60) if weight_type else np.ones(60)
    rows, labels = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), class_count)
    model = LogisticRegression(C=np.inf, class_weight=class_weight, target_type="counts")
    model.fit(X, counts, weights)
    for cov in (None, "HC1", "cluster"):
        groups = np.arange(60) % 9 if cov == "cluster" else None
        summary = model.summary(X, counts, weights, cov=cov, groups=groups, weight_type=weight_type)
        options = {"cov": cov, "groups": None if groups is None else groups[rows]}
        expected = summarise(
            X[rows], labels, weights[rows], class_weight, weight_type=weight_type, **options
        )
        assert_allclose(summary.conf_int, expected.conf_int, rtol=1e-6)
        assert str(summary) == str(expected)
    effects = summary.marginal_effects(X, counts.sum(axis=1))
    assert_allclose(effects.conf_int, expected.marginal_effects(X[rows]).conf_int, rtol=1e-6)


@pytest.mark.parametrize("cov", ["nonrobust", "HC0"])
def test_probabilities_match_the_fractional_logit(cov, random):
    X = random.normal(size=(200, 2))
    y = random.beta(np.exp(X[:, 0] / 2), 2)
    model = LogisticRegression(C=np.inf, target_type="probabilities")
    summary = model.fit(X, y).summary(X, y, cov=cov)
    expected = sm.GLM(y, sm.add_constant(X), sm.families.Binomial()).fit(tol=1e-13, cov_type=cov)
    assert_allclose(summary.conf_int, expected.conf_int(), rtol=1e-6)
    with pytest.raises(ValueError, match="quasi-likelihood"):
        summary.lr_test(model.fit(X[:, :1], y).summary(X[:, :1], y))
