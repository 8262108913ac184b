"""Firth's method against SciPy's minimiser on the explicit penalised likelihood."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn.exceptions import ConvergenceWarning

from fastlr import LogisticRegression
from fastlr.inference import firth, profile
from tests.support import LAYOUTS, assert_same_model, make_data


def make_firth_model(**options):
    return LogisticRegression(**{"C": np.inf, "firth": True} | options)


def minimise_penalised_loss(design, y, offset=0.0, fixed_index=None, value=0.0, start=None):
    """Return the minimum and the coefficients, with `fixed_index`, if given, fixed at `value`."""

    def expand(free):
        return free if fixed_index is None else np.insert(free, fixed_index, value)

    def compute_loss(free):
        margins = design @ expand(free) + offset
        curvatures = special.expit(margins) * special.expit(-margins)
        log_determinant = np.linalg.slogdet(design.T * curvatures @ design)[1]
        return (np.logaddexp(0, margins) - y * margins).sum() - log_determinant / 2

    if start is None:
        start = np.zeros(design.shape[1] - (fixed_index is not None))
    result = optimize.minimize(compute_loss, start, jac="3-point", options={"gtol": 1e-8})
    return result.fun, expand(result.x)


def make_case(kind):
    X, y = make_data(40, 2)
    X[:, 1] += 2
    if kind == "complete":
        y = 1 * (X[:, 0] > 0)
    elif kind == "quasi":
        X[:, 0] = (y == 1) & (X[:, 0] > 0)
    return X, y


@pytest.mark.parametrize("kind", ["overlapping", "quasi", "complete"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_estimates_intervals_and_p_values(kind, fit_intercept, random):
    X, y = make_case(kind)
    offset = random.normal(size=len(y)) / 2
    model = make_firth_model(fit_intercept=fit_intercept).fit(X, y, offset=offset)
    summary = model.summary(X, y, offset=offset, alpha=0.1)
    design = np.column_stack([np.ones(len(y)), X]) if fit_intercept else X
    minimum, expected = minimise_penalised_loss(design, y, offset)
    assert model.converged_
    assert_allclose(model.coef_[0], expected[-2:], atol=1e-5)
    assert_allclose(summary.coef, expected, atol=1e-5)
    for index, (lower, upper) in enumerate(summary.conf_int):
        assert lower < summary.coef[index] < upper
        losses = [
            minimise_penalised_loss(design, y, offset, index, value)[0]
            for value in (lower, upper, 0)
        ]
        tail_probabilities = stats.chi2.sf(2 * (np.array(losses) - minimum), 1)
        assert_allclose(tail_probabilities, [0.1, 0.1, summary.p_value[index]], rtol=1e-5)


def test_saturated_model_adds_one_half_to_each_count():
    counts = np.array([[7, 3], [0, 5], [4, 0]])
    frame = pd.DataFrame({"dose": np.repeat(["a", "b", "c"], 2)})
    model = make_firth_model().fit(frame, [0, 1] * 3, counts.ravel())
    log_odds = np.log((counts[:, 1] + 0.5) / (counts[:, 0] + 0.5))
    assert_allclose(model.intercept_, log_odds[0], atol=1e-8)
    assert_allclose(model.coef_[0], log_odds - log_odds[0], atol=1e-8)
    summary = model.summary(frame, [0, 1] * 3, counts.ravel(), weight_type="frequency")
    assert summary.names.tolist() == ["intercept", "dose[b]", "dose[c]"]


@pytest.mark.parametrize("convert", LAYOUTS.values(), ids=LAYOUTS)
def test_intervals_are_invariant_to_weighting_layout_and_scale(convert, random):
    X, y = make_case("quasi")
    X[:, 1] = (10 * X[:, 1]).round()
    weights = random.integers(4, size=len(y))
    rows = np.repeat(np.arange(len(y)), weights)
    rescaled = convert(X * [1e-6, 1] + [0, 1.7e9])
    model = make_firth_model().fit(rescaled, y, weights)
    summary = model.summary(rescaled, y, weights, weight_type="frequency")
    expected = make_firth_model().fit(X[rows], y[rows]).summary(X[rows], y[rows])
    assert_allclose(summary.conf_int[1:] * [[1e-6], [1]], expected.conf_int[1:], rtol=1e-5)


def test_duplicate_columns_get_equal_coefficients():
    X, y = make_case("quasi")
    augmented = np.column_stack([X, X[:, 1], np.full(len(y), 4.0)])
    model = make_firth_model().fit(augmented, y)
    baseline = make_firth_model().fit(X, y)
    assert_allclose(model.coef_[0], baseline.coef_[0, [0, 1, 1, 1]] * [1, 0.5, 0.5, 0], atol=1e-7)
    summary = model.summary(augmented, y)
    assert summary.not_identified == ["x1", "x2", "x3"]
    assert_allclose(summary.conf_int[:2], baseline.summary(X, y).conf_int[:2], rtol=1e-5)


def test_constant_offset_shifts_only_the_intercept():
    X, y = make_case("complete")
    model = make_firth_model().fit(X, y, offset=np.full(len(y), 50.0))
    model.intercept_ += 50
    assert_same_model(model, make_firth_model().fit(X, y), 1e-6)


@pytest.mark.parametrize(
    ("options", "class_count", "message"),
    [({"C": 1.0}, 2, r"C=np\.inf"), ({"bounds": (0, 1)}, 2, "bounds"), ({}, 3, "two classes")],
)
def test_unsupported_options_raise(options, class_count, message):
    with pytest.raises(ValueError, match=message):
        make_firth_model(**options).fit(*make_data(classes=class_count))


def test_robust_covariance_raises():
    X, y = make_data()
    with pytest.raises(ValueError, match="no robust form"):
        make_firth_model().fit(X, y).summary(X, y, cov="HC0")


def test_sampling_weights_raise():
    X, y = make_data(40, 2)
    with pytest.raises(ValueError, match=r"firth=True.*sampling weights.*class_weight"):
        make_firth_model(class_weight={1: 2}).fit(X, y).summary(X, y)


def test_reference_class_mirrors_the_profile():
    X, y = make_case("quasi")
    model = make_firth_model().fit(X, y)
    expected = model.summary(X, y)
    summary = model.summary(X, y, reference_class=1)
    assert_allclose(summary.conf_int, -expected.conf_int[:, ::-1], rtol=1e-6)
    assert_allclose(summary.p_value, expected.p_value, rtol=1e-6)


def summarise_heavy_tails(seed):
    random = np.random.default_rng(seed)
    X = random.standard_t(2, size=(20, 2))
    y = 1 * (X[:, 0] + random.logistic(size=20) > 0)
    return np.column_stack([np.ones(20), X]), y, make_firth_model().fit(X, y).summary(X, y)


def test_limit_is_on_the_lowest_of_several_constrained_minima():
    design, y, summary = summarise_heavy_tails(3)
    minimum = minimise_penalised_loss(design, y)[0]
    limit = summary.conf_int[2, 0]
    starts = np.outer([0, 1, 2, 4, 8, 16], summary.coef[:2])
    loss = min(minimise_penalised_loss(design, y, 0, 2, limit, start)[0] for start in starts)
    assert limit < -8  # the local minimum that continues from the estimate gives -1.71
    assert_allclose(2 * (loss - minimum), stats.chi2.isf(0.05, 1), rtol=1e-5)
    assert "local maximum" not in " ".join(summary.notes)


def test_estimates_are_the_lowest_of_several_minima():
    design, y, summary = summarise_heavy_tails(7)
    starts = np.outer([0, 0.1, 0.3, 1, 4], summary.coef)
    minima = [minimise_penalised_loss(design, y, start=start) for start in starts]
    lowest, expected = min(minima, key=lambda minimum: minimum[0])
    assert any(value > lowest + 1e-3 for value, _ in minima)
    assert_allclose(summary.coef, expected, atol=1e-5)
    assert "local maximum" not in " ".join(summary.notes)


def test_estimates_at_a_local_optimum_are_noted(monkeypatch):
    monkeypatch.setattr(firth, "_MIN_RESTART_GAIN", np.inf)
    design, y, summary = summarise_heavy_tails(7)
    starts = np.outer([1, 4, 8, 16], summary.coef)
    local, *others = (minimise_penalised_loss(design, y, start=start)[0] for start in starts)
    assert min(others) < local - 1e-3
    assert "local maximum" in " ".join(summary.notes)


def test_limits_do_not_depend_on_near_collinearity(random):
    X, y = make_data(200, 5, strength=0.1)
    offset = random.normal(size=200)
    expected = make_firth_model().fit(X, y, offset=offset).summary(X, y, offset=offset)
    X[:, 4] = X[:, 2] + 1e-5 * X[:, 4]
    for rows in (random.permutation(200) for _ in range(6)):
        arguments = X[rows], y[rows], None, offset[rows]
        summary = make_firth_model().fit(*arguments).summary(*arguments)
        assert_allclose(summary.conf_int[:3], expected.conf_int[:3], atol=1e-6)
        assert_allclose(1e-5 * summary.conf_int[5], expected.conf_int[5], atol=1e-6)


def test_constrained_fits_that_do_not_converge_give_no_limits(monkeypatch):
    X, y = make_case("complete")
    model = make_firth_model().fit(X, y)
    monkeypatch.setattr(profile, "FULL_PRECISION", replace(profile.FULL_PRECISION, max_iter=0))
    monkeypatch.setattr(profile, "_MAX_ITERATIONS", 5)
    summary = model.summary(X, y)
    assert np.isnan(summary.conf_int).all()
    assert "did not converge for 'intercept', 'x0', 'x1'" in str(summary)


def test_fit_that_did_not_converge_has_no_summary():
    X, y = make_case("complete")
    with pytest.warns(ConvergenceWarning):
        model = make_firth_model(max_iter=1).fit(X, y)
    with pytest.raises(ValueError, match="did not converge"):
        model.summary(X, y)
