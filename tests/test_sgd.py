"""SGD against a NumPy reference, and learning_rate="auto" against the exact optimum."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastlr import LogisticRegression, SGDLogisticRegression, datasets, loss_and_gradient
from tests import reference
from tests.support import assert_same_model, make_data

STRATEGIES = ["multinomial", "ovr", "ovo"]


def run_reference_sgd(
    X, y, weights, learning_rate, epochs, batch_size=None, C=np.inf, l1_ratio=0.0, offset=None
):
    """Return coefficients, intercept first, and each epoch's mean log loss and accuracy."""
    X = np.c_[np.ones(len(X)), X]
    class_count = y.max() + 1
    size = batch_size or len(X)
    W = np.zeros((1 if class_count == 2 else class_count, X.shape[1]))
    penalty = np.r_[0, np.ones(X.shape[1] - 1)] / (C * weights.sum())
    history = np.zeros((2, epochs))
    offset = np.zeros((len(X), 1)) if offset is None else offset.reshape(len(X), -1)
    for epoch in range(epochs):
        for rows in np.split(np.arange(len(X)), range(size, len(X), size)):
            log_probabilities = reference.compute_log_probabilities(X[rows] @ W.T + offset[rows])
            scores = np.array(
                [
                    -log_probabilities[np.arange(len(rows)), y[rows]],
                    log_probabilities.argmax(1) == y[rows],
                ]
            )
            history[:, epoch] += scores @ weights[rows] / weights.sum()
            residuals = (np.exp(log_probabilities) - np.eye(class_count)[y[rows]])[:, -len(W) :]
            gradient = residuals.T * weights[rows] @ X[rows] / (len(rows) * weights.mean())
            W -= learning_rate * (gradient + (1 - l1_ratio) * penalty * W)
            W = np.sign(W) * np.maximum(np.abs(W) - learning_rate * l1_ratio * penalty, 0)
    return W, history


def make_sgd_model(**parameters):
    return SGDLogisticRegression(**({"C": np.inf, "tol": None, "random_state": 0} | parameters))


def stack_coefficients(model):
    return np.c_[model.intercept_, model.coef_]


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("steps", [1, 2, 25])
def test_full_batch_matches_gradient_descent(class_count, steps):
    X, y = make_data(classes=class_count)
    X = 3 * X + 2
    model = make_sgd_model(learning_rate=0.05, batch_size=None, max_iter=steps).fit(X, y)
    expected, history = run_reference_sgd(X, y, np.ones(len(y)), 0.05, steps)
    assert_allclose(stack_coefficients(model), expected, rtol=1e-11, atol=1e-14)
    assert_allclose([model.history_["loss"], model.history_["accuracy"]], history, rtol=1e-11)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    ("C", "l1_ratio", "batch_size"), [(0.1, 0, 7), (0.1, 1, 1), (0.05, 0.5, 290), (4e-4, 0, 7)]
)
def test_minibatches_follow_the_proximal_update(
    convert, class_count, C, l1_ratio, batch_size, random
):
    X, y = make_data(columns=12, classes=class_count, density=0.15)
    weights = random.integers(4, size=len(y))
    settings = {"C": C, "l1_ratio": l1_ratio}
    model = make_sgd_model(
        learning_rate=0.2, batch_size=batch_size, shuffle=False, max_iter=3, **settings
    )
    expected, history = run_reference_sgd(X, y, weights, 0.2, 3, batch_size, **settings)
    assert_allclose(stack_coefficients(model.fit(convert(X), y, weights)), expected, atol=1e-12)
    assert_allclose(model.history_["accuracy"], history[1], atol=0.02)  # rounding decides ties


@pytest.mark.parametrize("class_count", [2, 3])
def test_offsets_apply_in_fit_and_partial_fit(class_count, random):
    X, y = make_data(classes=class_count)
    offset = random.normal(size=300 if class_count == 2 else (300, class_count))
    expected = run_reference_sgd(X, y, np.ones(300), 0.2, 1, 10, offset=offset)[0]
    model, incremental_model = (
        make_sgd_model(learning_rate=0.2, batch_size=10, shuffle=False, max_iter=1)
        for _ in range(2)
    )
    for rows in np.split(np.arange(300), 3):
        incremental_model.partial_fit(
            X[rows], y[rows], classes=range(class_count), offset=offset[rows]
        )
    assert_allclose(stack_coefficients(model.fit(X, y, offset=offset)), expected, atol=1e-12)
    assert_allclose(stack_coefficients(incremental_model), expected, atol=1e-12)
    with pytest.raises(ValueError, match="offset"):
        incremental_model.partial_fit(X, y)


@pytest.mark.parametrize("C", [1.0, np.inf])
def test_partial_fit_on_levels_matches_dummies(C):
    X, y = make_data(columns=1)
    level_codes = np.r_[np.arange(200) % 3, np.full(100, 2)]  # the last call has one level
    frame = pd.DataFrame({"kind": np.array(list("abc"))[level_codes], "x": X[:, 0]})
    dummies = np.c_[np.eye(3)[level_codes], X]
    model, expected = (make_sgd_model(C=C, learning_rate=0.1, shuffle=False) for _ in range(2))
    for rows in np.split(np.arange(300), 3):
        model.partial_fit(frame.iloc[rows], y[rows], classes=[0, 1])
        expected.partial_fit(dummies[rows], y[rows], classes=[0, 1])
    assert_allclose(model.predict_proba(frame), expected.predict_proba(dummies))
    model.partial_fit(frame.assign(kind="d"), y)
    assert list(model.coef_names_) == ["kind[a]", "kind[b]", "kind[c]", "kind[d]", "x"]


def test_noise_has_the_given_scale_and_is_independent_across_steps():
    X = np.zeros((8, 5000))
    y = np.arange(8) % 2
    model = make_sgd_model(learning_rate=0.5, noise=0.3, batch_size=2, max_iter=4).fit(X, y)
    standardised = model.coef_[0] / (0.5 * 0.3 * np.sqrt(16))
    assert_allclose([standardised.mean(), standardised.std()], [0, 1], atol=0.04)
    assert np.mean(standardised**4) == pytest.approx(3, abs=0.3)


def test_normal_init_is_standard_normal():
    model = make_sgd_model(learning_rate=1e-12, init="normal", max_iter=1).fit(
        np.zeros((2, 5000)), [0, 1]
    )
    assert_allclose([model.coef_.mean(), model.coef_.std()], [0, 1], atol=0.04)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("settings", [{}, {"l1_ratio": 0.5}, {"noise": 0.1, "init": "normal"}])
def test_random_state_determines_the_model(strategy, settings):
    X, y = make_data(6000, 6, classes=4, density=0.3)
    X[:, 0] += 1e4
    model = make_sgd_model(C=0.1, multi_class=strategy, max_iter=8, **settings)
    first = stack_coefficients(model.set_params(n_jobs=1).fit(X, y))
    assert_array_equal(stack_coefficients(model.set_params(n_jobs=2).fit(X, y)), first)
    assert_allclose(
        stack_coefficients(model.fit(scipy.sparse.csr_array(X), y)), first, rtol=1e-7, atol=1e-9
    )
    assert not np.allclose(stack_coefficients(model.set_params(random_state=1).fit(X, y)), first)


def test_ovr_and_ovo_match_separate_binary_models(random):
    X, y = make_data(classes=3)
    weights = random.random(len(y))
    model = make_sgd_model(C=1.0, learning_rate=0.3, batch_size=None, max_iter=5)
    ovr_coefficients = stack_coefficients(model.set_params(multi_class="ovr").fit(X, y, weights))[1]
    ovo_coefficients = stack_coefficients(model.set_params(multi_class="ovo").fit(X, y, weights))[1]
    rows = y != 1
    assert_allclose(
        ovr_coefficients, run_reference_sgd(X, (y == 1) * 1, weights, 0.3, 5, C=1.0)[0][0]
    )
    assert_allclose(
        ovo_coefficients,
        run_reference_sgd(X[rows], y[rows] // 2, weights[rows], 0.3, 5, C=1.0)[0][0],
    )


def make_hard_problems():
    X, y = make_data(2000, 5)
    random = np.random.default_rng(0)
    order = np.argsort(y)
    rare = random.normal(size=(100_000, 2))
    return {
        "scales": (X * [1e-8, 1e-3, 1, 1e4, 1e8], y, None, 1.0),
        "timestamp": (X + np.eye(5)[0] * 1.7e9, y, None, np.inf),
        "sorted": (X[order], y[order], None, 1.0),
        "constant and duplicate": (np.c_[X, X[:, 0], np.full(2000, 0.1)], y, None, np.inf),
        "strong penalty": (X, y, None, 1e-8),
        "weights": (X, y, random.choice([0, 1, 200], 2000, p=[0.2, 0.78, 0.02]), 1.0),
        "rare class": (rare, random.logistic(size=100_000) + rare[:, 0] > 9.2, None, 1.0),
        "breast cancer": (*load_breast_cancer(return_X_y=True), None, 1.0),
        "wine": (*load_wine(return_X_y=True), None, 1.0),
    }


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", make_hard_problems())
def test_auto_learning_rate_is_within_one_percent_of_optimum(name):
    X, y, weights, C = make_hard_problems()[name]
    model = SGDLogisticRegression(C=C, random_state=0).fit(X, y, weights)
    optimum = reference.solve(X, y, weights, C)
    objective, minimum = (
        loss_and_gradient(X, y, *coefficients, sample_weight=weights, C=C)[0]
        for coefficients in ((model.coef_, model.intercept_), optimum[:2])
    )
    assert objective < 1.01 * minimum


def test_l1_gives_exact_zeros():
    X, y = make_data(3000, 2, strength=3)
    X = np.c_[X, np.random.default_rng(1).normal(size=(3000, 6))]
    model = SGDLogisticRegression(C=0.003, l1_ratio=1.0, random_state=0).fit(X, y)
    assert model.coef_[0, :2].any()
    assert_allclose(model.coef_[0, 2:], 0, atol=1e-3)
    assert np.count_nonzero(model.coef_[0, 2:]) < 6


@pytest.mark.parametrize("estimator", [LogisticRegression, SGDLogisticRegression])
@pytest.mark.parametrize(
    ("make_blobs", "strategy", "accuracy"),
    [(datasets.two_blobs, "multinomial", 0.997)]
    + [(datasets.three_blobs, strategy, 0.996) for strategy in STRATEGIES],
)
def test_accuracy_on_blobs(estimator, make_blobs, strategy, accuracy):
    model = estimator(multi_class=strategy, random_state=0).fit(*make_blobs(1000, random_state=0))
    assert model.score(*make_blobs(100_000, random_state=1)) >= accuracy


def test_partial_fit_over_batches_matches_one_epoch():
    X, y = make_data(classes=3)
    settings = {"learning_rate": 0.1, "batch_size": 10, "shuffle": False}
    model = make_sgd_model(**settings)
    for rows in np.split(np.arange(300), 30):
        model.partial_fit(X[rows], y[rows], classes=[0, 1, 2])
    assert_same_model(model, make_sgd_model(max_iter=1, **settings).fit(X, y), tolerance=1e-12)
    assert len(model.history_["loss"]) == 30


def test_partial_fit_scales_the_penalty_by_cumulative_weight():
    X, y = make_data()
    model = make_sgd_model(C=0.5, learning_rate=1.0, batch_size=None).partial_fit(
        X, y, classes=[0, 1]
    )
    before = model.coef_.copy()
    _, gradient, _ = loss_and_gradient(X[:100], y[:100], model.coef_, model.intercept_)
    assert_allclose(model.partial_fit(X[:100], y[:100]).coef_, before - gradient - before / 200)


def test_partial_fit_with_auto_learning_rate_converges_on_unscaled_data():
    X, y = make_data(40_000, 4, strength=2)
    X = X * [1e-4, 1, 1e3, 5] + [0, 0, 0, 1.7e9]
    model = SGDLogisticRegression(random_state=0)
    for rows in np.split(np.arange(len(y)), [1, 2, *range(200, len(y), 200)]):
        model.partial_fit(X[rows], y[rows], classes=[0, 1])
    assert reference.compute_relative_gap(model.set_params(C=1.0), X, y) < 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": [0, 7]}, "7"),
        ({"classes": [0, 1, 2]}, "not the same"),
        ({"X": np.ones((2, 5))}, "5 feat"),
    ],
)
def test_partial_fit_rejects_inconsistent_input_and_keeps_the_model(arguments, message):
    model = make_sgd_model().partial_fit(*make_data(), classes=[0, 1])
    before = stack_coefficients(model)
    with pytest.raises(ValueError, match=message):
        model.partial_fit(**({"X": np.ones((2, 4)), "y": [0, 1]} | arguments))
    assert_array_equal(stack_coefficients(model), before)


@pytest.mark.parametrize("settings", [{"C": 1e-3, "tol": None}, {"C": np.inf}])
def test_divergence_raises(settings):
    X, y = make_data()
    with pytest.raises(ValueError, match="Lower the learning_rate"):
        SGDLogisticRegression(learning_rate=1e6, batch_size=None, **settings).fit(X, y)


@pytest.mark.parametrize("learning_rate", ["auto", 0.1])
def test_nan_input_is_not_reported_as_divergence(learning_rate):
    X, y = make_data()
    X[41, 2] = np.nan
    with pytest.raises(ValueError, match="NaN in column 2, first at row 41"):
        SGDLogisticRegression(learning_rate=learning_rate).fit(X, y)


def test_reaching_max_iter_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert not SGDLogisticRegression(max_iter=2).fit(*make_data()).converged_


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([SGDLogisticRegression(max_iter=50)])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_softmax_intercepts_sum_to_zero(l1_ratio):
    X, y = make_data(500, 4, 3)
    X = X * [1, 10, 0.1, 1] + [5, 0, 50, -3]
    model = SGDLogisticRegression(C=0.05, l1_ratio=l1_ratio, max_iter=20, tol=None, random_state=0)
    assert abs(model.fit(X, y).intercept_.sum()) < 1e-9
    assert abs(model.partial_fit(X, y).intercept_.sum()) < 1e-9


@pytest.mark.parametrize("column_count", [40, 47, 48, 100])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("missing", ["error", "indicator"])
def test_wide_rows_match_separate_columns(column_count, dtype, missing):
    X, y = make_data(301, column_count, density=0.7)
    X = (X + 5 * (np.arange(column_count) % 2)).astype(dtype)
    if missing == "indicator":
        X[::9, 20] = np.nan
    model = SGDLogisticRegression(
        l1_ratio=0.5, batch_size=31, max_iter=3, tol=None, random_state=0, missing=missing
    )
    expected = model.fit(np.asfortranarray(X), y).coef_
    assert_allclose(model.fit(X, y).coef_, expected, atol=1e-10)


def test_columns_that_are_copied_for_shuffling_give_the_same_model():
    X, y = make_data(30_000, 10)
    X[::7, 2] = np.nan
    model = SGDLogisticRegression(max_iter=2, tol=None, missing="indicator", random_state=0)
    expected = model.fit(X, y).coef_
    assert_allclose(model.fit(np.asfortranarray(X), y).coef_, expected, rtol=1e-9)
