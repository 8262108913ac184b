"""X on a device gives the results of X in NumPy, and stays there."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from fastlr import LogisticRegression, LogisticRegressionCV, SeparationWarning, logistic_path
from fastlr.backends import batches, open_backend, sum_moments
from fastlr.backends.array_api import plan
from fastlr.data import device_table, devices
from fastlr.estimators.strategies import list_problems
from fastlr.interfaces import NO_GRAMS, GramKind, GramRequest, Reduction
from fastlr.solvers import reduced_precision
from tests.devices import read_result, to_strict
from tests.sources import make_table
from tests.support import assert_same_model, make_data, measure_peak_bytes
from tests.target_data import make_targets


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(device_table, "BLOCK_VALUE_COUNT", 1 << 14)


def make_unscaled_data(classes, rows=3000, extras=False):
    X, *others = make_table(rows, classes, extras=extras)
    return X.to_numpy(), *others


def fit_on_both(estimator, to_device, *data):
    return clone(estimator).fit(*map(to_device, data)), clone(estimator).fit(*data)


def compute_objective(model, X, y):
    """Return F in plain NumPy, for two classes or softmax."""
    margins = X.astype(np.float64) @ model.coef_.T + model.intercept_
    margins = margins if margins.shape[1] > 1 else np.c_[np.zeros(len(X)), margins]
    losses = np.logaddexp.reduce(margins, axis=1) - margins[np.arange(len(y)), y]
    ridge = (1 - model.l1_ratio) * (model.coef_**2).sum() / 2
    return losses.sum() + (ridge + model.l1_ratio * np.abs(model.coef_).sum()) / model.C


def assert_within_tolerance(model, expected, X, y):
    """Assert that the gap that `model` reports bounds its distance from the optimum `expected`."""
    assert model.converged_
    gap = compute_objective(model, X, y) / compute_objective(expected, X, y) - 1
    assert -1e-11 <= gap <= model.gap_ + 1e-11 <= model.tol


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_fit_on_unscaled_columns_is_within_tolerance(to_device, classes, l1_ratio, dtype):
    X, y = make_data(4000, 30, classes)
    X = (X * np.logspace(-3, 4, 30) + np.linspace(0, 500, 30)).astype(dtype)
    model = LogisticRegression(l1_ratio=l1_ratio, C=0.1).fit(to_device(X), to_device(y))
    assert type(model.coef_) is np.ndarray
    assert_within_tolerance(model, clone(model).set_params(tol=1e-12).fit(X, y), X, y)


@pytest.mark.parametrize("has_outliers", [False, True])
def test_fit_from_a_sample_is_within_tolerance(to_device, has_outliers, random):
    X, y = make_data(60_000, 3)
    X *= np.where(has_outliers & (random.random(X.shape) < 0.01), 100, 1)
    assert_within_tolerance(*fit_on_both(LogisticRegression(), to_device, X, y), X, y)


def test_working_set_is_within_tolerance(to_device):
    X, y = make_data(200, 400, strength=5)
    model = LogisticRegression(l1_ratio=1, C=0.2).fit(to_device(X), y)
    assert_within_tolerance(model, clone(model).set_params(tol=1e-12).fit(X, y), X, y)


def test_nearly_collinear_timestamps_are_within_tolerance(to_device, random):
    X, y = make_data(2000, 3)
    start = 1.7e9 + 1e7 * random.random(len(X))
    X = np.c_[start, start + 0.01 * X[:, 0], X[:, 1:]]
    model, expected = fit_on_both(LogisticRegression(C=np.inf), to_device, X, y)
    assert model.converged_
    assert_allclose(model.history_["loss"][-1], expected.history_["loss"][-1], rtol=1e-6)


@pytest.mark.parametrize("tol", [1e-6, 1e-11])
def test_float32_steps_are_proven_in_float64(to_device, tol, monkeypatch):
    monkeypatch.setattr(reduced_precision, "_MIN_PRODUCT_SIZE", 0)
    monkeypatch.setattr(device_table, "BLOCK_VALUE_COUNT", 1 << 16)
    widths = []
    run = plan.DevicePlan.run

    def record_width(self, *arguments):
        widths.append(self.xp.finfo(self.dtype).bits)
        return run(self, *arguments)

    monkeypatch.setattr(plan.DevicePlan, "run", record_width)
    X, y = make_data(2000, 40, 20)
    model = LogisticRegression(tol=tol).fit(to_device(X), y)
    assert widths == sorted(widths)
    assert (widths[0], widths[-1]) == (32, 64)
    model.tol += 1e-11  # the rounding that the assertion allows
    assert_within_tolerance(model, clone(model).set_params(tol=1e-13).fit(X, y), X, y)


def run_plan(backend, problems, reduction, grams, coefficients, step):
    has_step = reduction in (Reduction.HESSIAN_PRODUCT, Reduction.DUAL_GRADIENT)
    result = backend.plan(problems, reduction, grams).run(
        coefficients, grams, step if has_step else None
    )
    vectors = result.vectors.ravel()
    if reduction == Reduction.COMPENSATED_GRADIENT:
        sums = result.vectors.reshape(-1, 5, coefficients.shape[2])
        vectors = np.c_[sums[:, 0] + sums[:, 1], *sums[:, 2:].swapaxes(0, 1)]
    scalars = [result.scalars[:, 0], result.scalars[:, 1] > 0] if has_step else []
    return result.losses, vectors, np.tril(result.grams) if grams.kind else 0, *scalars


@pytest.mark.parametrize(
    ("target_type", "multi_class"),
    [
        *itertools.product(["classes", "counts"], ["multinomial", "ovr", "ovo"]),
        ("multilabel", "ovr"),
    ],
)
def test_every_reduction_matches_the_kernels(to_device, target_type, multi_class, random):
    X, y = (
        make_data(700, 3, 4) if target_type == "classes" else make_targets(target_type, 700, 3, 4)
    )
    data = X + 50, y, random.integers(3, size=700) * 1.5, random.normal(size=(700, 4))
    options = {"target_type": target_type, "class_weight": "balanced"}
    folds = random.integers(3, size=(2, 700), dtype=np.uint8)
    backends = [
        open_backend(*arguments, **options).with_folds(folds)
        for arguments in (map(to_device, data), data)
    ]
    assert_allclose(*map(sum_moments, backends), rtol=1e-10)
    problems = list_problems(multi_class, 4)
    count, outputs = problems.classes.shape
    problems = problems.take(np.tile(np.arange(count), 2))._replace(folds=np.repeat([0, 1], count))
    point, step = random.normal(size=(2, 2 * count, outputs, 4))
    step[0] /= 100  # a feasible one
    matrix_counts = {GramKind.PER_OUTPUT: outputs, GramKind.POOLED: 1}
    if outputs > 1:
        matrix_counts |= {GramKind.PER_PAIR: 6, GramKind.INTERCEPTS: 1}
    requests = [(reduction, NO_GRAMS) for reduction in Reduction] + [
        (Reduction.GRADIENT, GramRequest(kind, np.zeros((2 * count, size))))
        for kind, size in matrix_counts.items()
    ]
    for request in requests:
        results = (run_plan(backend, problems, *request, point, step) for backend in backends)
        for actual, expected in zip(*results, strict=True):
            assert_allclose(actual, expected, rtol=1e-10, atol=1e-10, err_msg=str(request))


@pytest.mark.parametrize(
    "options",
    [
        {"multi_class": "ovr"},
        {"multi_class": "ovo"},
        {"multi_class": "ovo", "voting": "soft"},
        {"multi_class": "ovo", "voting": "soft", "class_weight": {1: 0}},
        {"class_weight": {1: 0}},
    ],
    ids=str,
)
def test_predictions_match_and_stay_on_the_device(to_device, options):
    X, y = make_data(900, 4, 4, strength=30)
    model = LogisticRegression(**options).fit(X, 10 * y if "class_weight" not in options else y)
    moved = to_device(X)
    for name in ("predict", "decision_function", "predict_proba", "predict_log_proba"):
        if method := getattr(model, name, None):
            assert_allclose(read_result(method(moved), moved), method(X), rtol=1e-9, atol=1e-300)


def test_narrowed_labels_keep_their_dtype(to_device, monkeypatch):
    monkeypatch.setattr(devices, "_MIN_NARROWED_ROWS", 0)
    X, y = make_data(classes=3)
    model, expected = fit_on_both(LogisticRegression(), to_device, X, 100 * y + 7)
    assert_array_equal(model.classes_, expected.classes_, strict=True)
    assert_same_model(model, expected)


def test_string_labels_are_predicted_in_numpy(to_device):
    X, y = make_data()
    y = np.array(["no", "yes"])[y]
    model = LogisticRegression().fit(to_device(X), y)
    assert_array_equal(model.predict(to_device(X)), model.predict(X))
    assert model.score(to_device(X), y) == model.score(X, y)


@pytest.mark.parametrize("target_type", ["probabilities", "counts", "multilabel"])
@pytest.mark.parametrize("classes", [2, 3])
def test_target_types_match(to_device, target_type, classes):
    X, y = make_targets(target_type, 900, classes=classes)
    model, expected = fit_on_both(LogisticRegression(target_type=target_type), to_device, X, y)
    assert_same_model(model, expected)
    moved = to_device(X)
    for name in ("predict", "predict_proba", "predict_log_proba"):
        actual = read_result(getattr(model, name)(moved), moved)
        assert_allclose(actual, getattr(model, name)(X), rtol=1e-9)
    assert model.score(moved, to_device(y)) == pytest.approx(expected.score(X, y))


@pytest.mark.parametrize(
    "options",
    [
        {"standardize": True, "l1_ratio": 0.5},
        {"bounds": (-0.01, 0.3), "penalty_factor": [0, 1, 2, 3]},
        {"C": np.inf, "firth": True},
    ],
    ids=str,
)
def test_penalty_options_match(to_device, options):
    estimator = LogisticRegression(tol=1e-12, **options)
    data = make_unscaled_data(2, extras=True)
    assert_same_model(*fit_on_both(estimator, to_device, *data), tolerance=1e-5)


@pytest.mark.parametrize("missing", ["drop", "indicator"])
def test_missing_values_match(to_device, missing, random):
    X, y, weights, _ = make_unscaled_data(3, 6000, extras=True)
    X[:, 1:3][random.random((len(X), 2)) < 0.05] = np.nan
    estimator = LogisticRegression(missing=missing, tol=1e-12)
    model, expected = fit_on_both(estimator, to_device, X, y, weights)
    assert_same_model(model, expected, tolerance=1e-5)
    assert model.n_dropped_ == expected.n_dropped_
    assert model.score(to_device(X), y) == pytest.approx(expected.score(X, y))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("cov", ["nonrobust", "HC1", "cluster"])
def test_summary_and_marginal_effects_match(to_device, classes, cov, random, monkeypatch):
    monkeypatch.setattr(batches, "BLOCK_VALUE_COUNT", 1 << 14)
    X, y = make_data(1500, 3, classes)
    X = X * [1, 100, 0.01] + [0, 0, 50]
    groups = random.integers(40, size=len(y)) if cov == "cluster" else None
    model = LogisticRegression(C=np.inf).fit(X, y)
    summary = model.summary(to_device(X), to_device(y), cov=cov, groups=to_device(groups))
    expected = model.summary(X, y, cov=cov, groups=groups)
    assert_allclose([summary.coef, summary.std_err], [expected.coef, expected.std_err], rtol=1e-7)
    effects = summary.marginal_effects(to_device(X))
    assert_allclose(effects.conf_int, expected.marginal_effects(X).conf_int, rtol=1e-6)


@pytest.mark.parametrize("target_type", ["counts", "multilabel"])
def test_cross_validation_of_target_matrices_matches(to_device, target_type):
    estimator = LogisticRegressionCV(Cs=[0.1], cv=3, target_type=target_type)
    model, expected = fit_on_both(estimator, to_device, *make_targets(target_type, 900, classes=3))
    assert_allclose(model.scores_, expected.scores_, rtol=1e-5)


def test_separation_is_reported(to_device):
    X, _ = make_data()
    with pytest.warns(SeparationWarning):
        model = LogisticRegression(C=np.inf).fit(to_device(X), X[:, 0] + X[:, 1] > 0)
    assert not model.converged_


def test_only_samples_of_x_reach_the_host(monkeypatch):
    X, y = make_data(30_000, 8)
    sizes = []
    from_dlpack = np.from_dlpack

    def record_size(array, **options):
        sizes.append(array.size)
        return from_dlpack(array, **options)

    monkeypatch.setattr(devices.np, "from_dlpack", record_size)
    monkeypatch.setattr(device_table, "BLOCK_VALUE_COUNT", 1 << 18)
    X = to_strict(X)
    LogisticRegression(C=np.inf).fit(X, y).summary(X, y, cov="HC1")
    logistic_path(X, y, Cs=3, l1_ratio=1)
    LogisticRegressionCV(Cs=[1.0], cv=2).fit(X, y).predict_proba(X)
    assert 0 < sum(sizes) < X.size / 2


def test_workspace_does_not_grow_with_rows_times_classes():
    X, y = make_data(8000, 4, 200)
    with open_backend(to_strict(X), y, None) as backend:
        gradient_plan = backend.plan(
            list_problems("multinomial", 200), Reduction.GRADIENT, NO_GRAMS
        )
        peak_bytes = measure_peak_bytes(gradient_plan.run, np.ones((1, 200, 5)), NO_GRAMS, None)
    assert peak_bytes < 8 * len(X) * 200 / 10
