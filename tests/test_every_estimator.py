"""Edge cases common to all estimators. test_hard_inputs.py covers the exact L2 fit in detail."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from fastlr import (
    LogisticRegression,
    LogisticRegressionCV,
    SeparationWarning,
    SGDLogisticRegression,
    logistic_path,
)
from tests import optimality
from tests.support import assert_same_model, make_data, measure_peak_bytes
from tests.test_frames import make_columns
from tests.test_hard_inputs import make_separated

pytestmark = pytest.mark.filterwarnings("ignore:The best C")
parametrize_binary_and_softmax = pytest.mark.parametrize("class_count", [2, 3])
ESTIMATORS = {
    "L2": LogisticRegression(),
    "L1": LogisticRegression(l1_ratio=1.0),
    "SGD": SGDLogisticRegression(random_state=0),
    "SGD, L1": SGDLogisticRegression(l1_ratio=1.0, random_state=0),
    "CV": LogisticRegressionCV(Cs=3, cv=3),
    "CV, L1": LogisticRegressionCV(Cs=3, cv=3, l1_ratios=[1.0]),
}


@pytest.fixture(params=ESTIMATORS)
def model(request):
    return clone(ESTIMATORS[request.param])


def is_sgd(model):
    return isinstance(model, SGDLogisticRegression)


def set_C(model, C):
    return model.set_params(**{"Cs": [C]} if isinstance(model, LogisticRegressionCV) else {"C": C})


def assert_near_optimum(model, X, y, weights=None):
    """Compare with L-BFGS-B, which needs centred columns."""
    suffix = "_" if isinstance(model, LogisticRegressionCV) else ""
    centred_model = LogisticRegression(
        **{name: getattr(model, name + suffix) for name in ("C", "l1_ratio")}
    )
    centre = X.mean(axis=0, dtype=float)
    centred_model.classes_ = model.classes_
    centred_model.coef_ = model.coef_
    centred_model.intercept_ = model.intercept_ + model.coef_ @ centre
    max_gap = 0.01 if is_sgd(model) else 1e-6
    assert optimality.compute_relative_gap(centred_model, X - centre, y, weights) <= max_gap


COLUMNS = {
    "scales": lambda X: X * np.logspace(-8, 8, 4),
    "a month of timestamps": lambda X: X * [2.6e6, 1, 1, 1] + [1.7e9, 0, 0, 0],
    "seconds of timestamps": lambda X: X * [10, 1, 1, 1] + [1.7e9, 0, 0, 0],
    "two close values": lambda X: np.c_[np.where(X[:, 0] > 0, 1.001, 0.999), X[:, 1:]],
    "float32 far from zero": lambda X: (X + np.array([10, 50, 0, 0])).astype(np.float32),
    "duplicate": lambda X: np.c_[X, X[:, 0]],
    "dummies": lambda X: np.c_[X, np.eye(3)[np.arange(len(X)) % 3]],
}


@parametrize_binary_and_softmax
@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize("penalised", [True, False])
def test_ill_conditioned_columns_reach_the_optimum(model, class_count, kind, penalised):
    X, y = make_data(500, 4, class_count)
    X = COLUMNS[kind](X)
    assert_near_optimum((model if penalised else set_C(model, np.inf)).fit(X, y), X, y)


def test_duplicate_columns_get_equal_coefficients(model):
    X, y = make_data()
    coef = set_C(model, np.inf).fit(np.c_[X, X[:, 0]], y).coef_[0]
    assert coef[0] == pytest.approx(coef[-1])


@parametrize_binary_and_softmax
def test_constant_columns_get_zero_coefficients(model, class_count):
    X, y = make_data(classes=class_count)
    assert_allclose(model.fit(np.c_[X, np.tile([0, 1, 7.3], (300, 1))], y).coef_[:, 4:], 0, 0, 1e-9)


def test_extreme_class_imbalance(model, random):
    X = random.normal(size=(100_000, 2))
    y = np.zeros(100_000, int)
    y[np.argsort(X[:, 0] + random.gumbel(size=len(y)))[-17:]] = 1
    assert_near_optimum(model.fit(X, y), X, y)


@parametrize_binary_and_softmax
@pytest.mark.parametrize("complete", [True, False])
def test_separation_is_reported(model, class_count, complete):
    X, y = make_separated(200, class_count, complete)
    with pytest.warns(SeparationWarning, match="'x0'"):
        set_C(model, np.inf).fit(X, y)
    assert not model.converged_
    assert np.isfinite(model.predict_log_proba(X)).all()


@parametrize_binary_and_softmax
@pytest.mark.parametrize("row_count", [200, 60_000])
def test_paths_report_separation(class_count, row_count):
    X, y = make_separated(row_count, class_count, complete=False)
    with pytest.warns(SeparationWarning, match="'x0'"):
        assert np.isinf(logistic_path(X, y, Cs=3, penalty_factor=[0, 1, 1]).gaps).all()
    with pytest.warns(SeparationWarning, match="'x0'"):
        path = logistic_path(X, y, Cs=[1, np.inf], l1_ratio=0)
    assert np.isinf(path.gaps).tolist() == [False, True]


@parametrize_binary_and_softmax
@pytest.mark.parametrize("name", ["L1", "CV", "CV, L1"])
def test_separable_data_with_a_weak_penalty(name, class_count):
    X, y = make_separated(200, class_count, complete=True)
    assert_near_optimum(set_C(clone(ESTIMATORS[name]), 1e8).fit(X, y), X, y)


def test_strong_penalty_gives_the_intercept_only_model(model):
    X, y = make_data()
    y[:150] = 1
    tolerance = 0.05 if is_sgd(model) else 1e-6
    assert_allclose(
        set_C(model, 1e-8).fit(X, y).intercept_, scipy.special.logit(y.mean()), 0, tolerance
    )


@parametrize_binary_and_softmax
def test_integer_weights_equal_repeated_rows(model, class_count, random):
    X, y = make_data(classes=class_count)
    counts = random.choice([0, 1, 1, 2, 200], 300)
    assert_near_optimum(model.fit(X, y, counts), X.repeat(counts, axis=0), y.repeat(counts))


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_zero_weight_class_has_zero_probability(model, class_weight):
    X, y = make_data(classes=3)
    model.set_params(class_weight=class_weight).fit(X, y, y != 1)
    assert_array_equal(model.predict_proba(X)[:, 1], 0)
    assert model.score(X[y != 1], y[y != 1]) > (-0.65 if hasattr(model, "C_") else 0.6)


@pytest.mark.parametrize(
    ("class_count", "multi_class"), [(2, "multinomial"), (3, "multinomial"), (3, "ovr"), (3, "ovo")]
)
@pytest.mark.parametrize("label", [0, 1])
def test_one_class_with_all_the_weight_has_probability_one(model, class_count, multi_class, label):
    X, y = make_data(classes=class_count)
    model.set_params(multi_class=multi_class, voting="soft").fit(X, y, y == label)
    assert model.converged_
    assert_array_equal(model.predict(X), label)
    assert_allclose(model.predict_proba(X), np.eye(class_count)[np.full(300, label)], atol=1e-6)
    with pytest.raises(ValueError, match="one class"):
        model.fit(X, 0 * y)


def test_class_weight_keyed_by_strings_of_digits(model):
    X, y = make_data()
    labels = np.array(["1", "2"])[y]
    model.set_params(class_weight={"1": 3, "2": 0.5}).fit(X, labels)
    assert_near_optimum(model, X, labels, np.array([3, 0.5])[y])
    with pytest.raises(ValueError, match="class_weight names 1;"):
        model.set_params(class_weight={1: 3}).fit(X, labels)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["X", "y", "sample_weight", "offset"])
def test_non_finite_values_raise_with_location(model, name, value):
    X, y = make_data()
    data = {"X": X, "y": y * 1.0, "sample_weight": np.ones(300), "offset": np.zeros(300)}
    data[name][207] = value
    with pytest.raises(ValueError, match=f"{name} contains .*first at row 207"):
        model.fit(**data)


def make_non_canonical_csr(X):
    """Return the matrix with 64-bit indices, and each entry twice, in descending column order."""
    rows, columns = (indices.repeat(2) for indices in np.nonzero(X[:, ::-1]))
    columns = X.shape[1] - 1 - columns
    indptr = np.searchsorted(rows, np.arange(len(X) + 1))
    return scipy.sparse.csr_array((X[rows, columns] / 2, columns, indptr), X.shape)


@pytest.mark.parametrize(
    "convert",
    [
        make_non_canonical_csr,
        scipy.sparse.csc_matrix,
        scipy.sparse.coo_array,
        np.asfortranarray,
        lambda X: np.broadcast_to(X.repeat(2, axis=1)[:, ::2], X.shape),
        lambda X: X.astype(np.float16),
        lambda X: pd.DataFrame(X).astype("Int64"),
    ],
    ids=[
        "non-canonical",
        "csc",
        "coo",
        "column-major",
        "strided and read-only",
        "float16",
        "nullable",
    ],
)
def test_model_is_independent_of_the_container(model, convert):
    X, y = make_data(density=0.4)
    X = np.rint(3 * X)
    assert_same_model(clone(model).fit(convert(X), y), model.fit(X, y), 1e-6)


def test_out_of_range_sparse_index_raises(model):
    X, y = make_data()
    X = scipy.sparse.csr_array(X)
    X.indices[5] = 4
    with pytest.raises(ValueError, match="malformed sparse"):
        model.fit(X, y)


def test_frames_with_categories(model):
    columns, X, y = make_columns(3)
    frame = pd.DataFrame(columns)
    assert_near_optimum(model.fit(frame, y), X, y)
    with pytest.raises(ValueError, match=r"(?s)same order.*- member"):
        model.predict(frame.iloc[:, ::-1])
    with pytest.raises(ValueError, match="'size' holds the category 'huge'"):
        model.predict(frame.assign(size="huge"))
    X[:, 5:7] = 0
    scores = model.set_params(handle_unknown="ignore").decision_function(frame.assign(size="huge"))
    assert_allclose(scores, X @ model.coef_.T + model.intercept_)


@pytest.mark.parametrize("name", ["L1", "SGD"])
def test_warm_starts(name):
    X, y = make_data(classes=3, strength=3)
    model = clone(ESTIMATORS[name]).set_params(C=100, warm_start=True).fit(X, y)
    assert_near_optimum(model.set_params(C=1e4).fit(X, y), X, y)
    for changed in ((X[:, :3], y), (X[:, :3], y % 2)):
        assert_array_equal(model.fit(*changed).coef_, clone(model).fit(*changed).coef_)


@pytest.mark.parametrize("name", ["L1", "SGD", "CV"])
def test_peak_memory_is_below_rows_times_classes(name):
    X, y = make_data(50_000, 5, 100)
    model = set_C(clone(ESTIMATORS[name]), 0.01).set_params(tol=0.01, n_jobs=2)
    assert measure_peak_bytes(model.fit, X, y) < 50_000 * 100 * 8
