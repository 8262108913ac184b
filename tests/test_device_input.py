"""Arrays of other libraries: their dtypes, scikit-learn's dispatch, and errors about devices."""

import pickle

import array_api_strict
import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal

import fastlr
from fastlr import InputError, LogisticRegression, LogisticRegressionCV, SGDLogisticRegression
from fastlr.backends.array_api import cuda, plan
from fastlr.data import to_host
from tests import optimality
from tests.devices import read_result, require_cuda_torch, require_cupy, to_strict
from tests.support import assert_same_model, make_data
from tests.test_devices import assert_within_tolerance


@pytest.fixture
def dispatch(monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    with sklearn.config_context(array_api_dispatch=True):
        yield


def assert_refused(model, error, pattern, *data):
    """Assert that a fit on `data` fails, and leaves the fitted `model` as it was."""
    before = pickle.dumps(model)
    with pytest.raises(error, match=pattern):
        model.fit(*data)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("estimator", [LogisticRegression(), LogisticRegressionCV(Cs=[1.0], cv=2)])
def test_dispatch_puts_the_coefficients_on_the_device(to_device, estimator, dispatch, tmp_path):
    X, y = make_data(classes=3)
    moved = to_device(X)
    model = sklearn.clone(estimator).fit(moved, to_device(y))
    expected = sklearn.clone(estimator).fit(X, y)
    assert_allclose(read_result(model.coef_, moved), expected.coef_, atol=1e-7)
    assert_allclose(read_result(model.intercept_, moved), expected.intercept_, atol=1e-7)
    assert_array_equal(read_result(model.predict(moved), moved), expected.predict(X))
    assert_array_equal(model.predict(X[:5]), expected.predict(X[:5]))
    assert model.score(moved, to_device(y)) == pytest.approx(expected.score(X, y))
    assert_allclose(model.feature_importances_, expected.feature_importances_, atol=1e-7)
    model.save(tmp_path / "model.fastlr")
    assert_same_model(fastlr.load(tmp_path / "model.fastlr"), expected)


def test_dispatch_follows_float32(to_device, dispatch, tmp_path):
    X, y = make_data(classes=3)
    X = X.astype(np.float32)
    moved = to_device(X)
    expected = LogisticRegressionCV(Cs=[1.0], cv=2).fit(X, y)
    model = sklearn.clone(expected).fit(moved, y)
    for name in ("coef_", "intercept_", "scores_", "coefs_paths_"):
        assert getattr(model, name).dtype == moved.dtype
        assert_allclose(
            read_result(getattr(model, name), moved), getattr(expected, name), atol=1e-6
        )
    assert model.predict_proba(moved).dtype == moved.dtype
    model.save(tmp_path / "model.fastlr")
    for copy in (fastlr.load(tmp_path / "model.fastlr"), model.to_sklearn()):
        assert_allclose(copy.predict_proba(X), expected.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(("shift", "is_rounded"), [(0, True), (300, True), (3e6, False)])
def test_gap_holds_for_the_dispatched_coefficients(to_device, dispatch, shift, is_rounded):
    X, y = make_data(strength=3)
    X = (X + shift).astype(np.float32)
    moved = to_device(X)
    model = LogisticRegression().fit(moved, y)
    assert (model.coef_.dtype == moved.dtype) == is_rounded
    centred = X.astype(np.float64) - shift
    returned = LogisticRegression().fit(centred, y)
    returned.coef_ = to_host(model.coef_).astype(np.float64)
    returned.intercept_ = to_host(model.intercept_) + shift * returned.coef_.sum(axis=1)
    assert optimality.compute_relative_gap(returned, centred, y) <= model.gap_ + 1e-14 <= model.tol


def test_warm_start_reads_coefficients_on_the_device(to_device, dispatch):
    X, y = map(to_device, make_data(3000, 70))
    model = LogisticRegression(warm_start=True).fit(X, y)
    assert model.n_iter_[0] > model.fit(X, y).n_iter_[0] == 0


def make_host_arrays(library, *arrays):
    if library == "strict":
        return [array_api_strict.asarray(array) for array in arrays]
    return [pytest.importorskip("torch").tensor(array) for array in arrays]


@pytest.mark.parametrize("library", ["strict", "torch"])
@pytest.mark.parametrize("estimator", [LogisticRegression(), SGDLogisticRegression(random_state=0)])
@pytest.mark.parametrize("is_dispatched", [False, True])
def test_host_arrays_take_the_kernels(library, estimator, is_dispatched, request):
    X, y = make_data()
    expected = sklearn.clone(estimator).fit(X, y)
    data = make_host_arrays(library, X, y)
    if is_dispatched:
        request.getfixturevalue("dispatch")
    model = sklearn.clone(estimator).fit(*data)
    reference = data[0] if is_dispatched else X
    assert_array_equal(read_result(model.coef_, reference), expected.coef_)
    assert_array_equal(read_result(model.predict(data[0]), reference), expected.predict(X))


def test_bfloat16_array_takes_the_kernels():
    X, y = make_data()
    X = X.astype(pytest.importorskip("ml_dtypes").bfloat16)
    model = LogisticRegression().fit(X, y)
    assert_array_equal(model.coef_, LogisticRegression().fit(X.astype(np.float32), y).coef_)
    assert_allclose(model.predict_proba(X[:3]), model.predict_proba(X[:3].astype(np.float32)))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_narrow_tensor_with_gradients(device, dtype):
    torch = require_cuda_torch() if device == "cuda" else pytest.importorskip("torch")
    X, y = make_data(3000, 20, 3)
    X = torch.tensor(X * np.logspace(-2, 3, 20), device=device).to(getattr(torch, dtype))
    values = X.double().cpu().numpy()
    weights = torch.ones(len(y), dtype=X.dtype, device=device, requires_grad=True)
    model = LogisticRegression().fit(X.requires_grad_(), torch.tensor(y, device=device), weights)
    assert_within_tolerance(model, LogisticRegression(tol=1e-12).fit(values, y), values, y)
    assert_allclose(to_host(model.predict_proba(X)), model.predict_proba(values), rtol=1e-9)
    search = LogisticRegressionCV(Cs=[1.0], cv=2, scoring="accuracy")
    assert search.fit(X, y).score(X, y) == pytest.approx(model.score(values, y), abs=1e-3)


def test_float16_cupy_array():
    X, y = make_data(3000, 20, 3)
    X = (X * np.logspace(-2, 3, 20)).astype(np.float16)
    model = LogisticRegression().fit(require_cupy().asarray(X), y)
    assert_within_tolerance(model, LogisticRegression(tol=1e-12).fit(X, y), X, y)


@pytest.mark.parametrize(("columns", "classes"), [(40, 20), (47, 32), (15, 300)])
def test_fused_kernels_are_within_tolerance(columns, classes, monkeypatch, random):
    torch = require_cuda_torch()
    pytest.importorskip("triton")
    monkeypatch.setattr(cuda, "_MIN_PRODUCT_SIZE", 0)
    monkeypatch.setattr(fastlr.solvers.reduced_precision, "_MIN_PRODUCT_SIZE", 0)
    X, y = make_data(5001, columns, classes)
    moved = torch.tensor(X, device="cuda")
    model = LogisticRegression().fit(moved, y)
    assert_within_tolerance(model, LogisticRegression(tol=1e-12).fit(X, y), X, y)
    others = y, random.random(len(y)), random.normal(size=(len(y), classes))
    for multi_class in ("multinomial", "ovr"):
        search = LogisticRegressionCV(Cs=[0.1], cv=3, multi_class=multi_class)
        assert_allclose(search.fit(moved, *others).scores_, search.fit(X, *others).scores_, 1e-4)


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize(("columns", "shift"), [(1, 0), (37, 20), (300, 0)])
def test_vector_kernels_are_within_tolerance(dtype, columns, shift, monkeypatch):
    torch = require_cuda_torch()
    pytest.importorskip("triton")
    monkeypatch.setattr(cuda, "_MIN_PRODUCT_SIZE", 0)
    X, y = make_data(5001, 2 * columns)
    moved = torch.tensor(X + shift, device="cuda").to(getattr(torch, dtype))[:, ::2]
    X = moved.double().cpu().numpy()
    model = LogisticRegression().fit(moved, y)
    assert_within_tolerance(model, LogisticRegression(tol=1e-12).fit(X, y), X, y)


@pytest.mark.parametrize("name", ["y", "sample_weight", "offset"])
@pytest.mark.parametrize("device", ["CPU_DEVICE", "device2"])
def test_arguments_on_different_devices_are_refused(name, device):
    X, y = make_data()
    model = LogisticRegression().fit(X, y)
    arguments = {"y": y, "sample_weight": None, "offset": None}
    arguments[name] = to_strict(y, array_api_strict.Device(device))
    pattern = f"X is on .*device1.*, but {name} is on"
    assert_refused(model, InputError, pattern, to_strict(X), *arguments.values())
    with pytest.raises(InputError, match=pattern):
        model.score(to_strict(X), **arguments)


def test_labels_on_a_device_are_refused_with_x_on_the_host(to_device):
    X, y = make_data()
    assert_refused(LogisticRegression().fit(X, y), InputError, "X is on the CPU", X, to_device(y))


def test_sgd_is_refused_but_predicts(to_device):
    X, y = make_data()
    model = SGDLogisticRegression().fit(X, y)
    assert_refused(model, InputError, "not supported with X on a device", to_device(X), y)
    assert model.score(to_device(X), y) == model.score(X, y)


def test_leave_one_out_and_intervals_are_refused(to_device):
    X, y = make_data()
    search = LogisticRegressionCV(Cs=[1.0], cv="loo").fit(X, y)
    assert_refused(search, InputError, "loo.* not supported with X on a device", to_device(X), y)
    summary = LogisticRegression(C=np.inf).fit(X, y).summary(X, y)
    with pytest.raises(InputError, match="predict_interval is not supported with X on a device"):
        summary.predict_interval(to_device(X))


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_sparse_input_is_refused(library):
    X, y = make_data()
    if library == "torch":
        torch = pytest.importorskip("torch")
        sparse = torch.tensor(X, device="cuda" if torch.cuda.is_available() else "cpu").to_sparse()
    else:
        dense = require_cupy().asarray(X)
        sparse = pytest.importorskip("cupyx.scipy.sparse").csr_matrix(dense)
    assert_refused(LogisticRegression().fit(X, y), InputError, "sparse array", sparse, y)


def test_device_without_float64_is_refused():
    X, y = make_data()
    moved = to_strict(X.astype(np.float32), array_api_strict.Device("no_float64"))
    assert_refused(LogisticRegression().fit(X, y), InputError, "no float64", moved, y)


@pytest.mark.parametrize(
    ("value", "pattern"),
    [
        (np.nan, "NaN in column 2, first at row 77"),
        (np.inf, "infinity in column 2, first at row 77"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")  # the simulated device computes in NumPy
def test_non_finite_value_is_located(to_device, value, pattern):
    X, y = make_data()
    model = LogisticRegression().fit(X, y)
    X[77, 2] = value
    assert_refused(model, InputError, pattern, to_device(X), y)
    with pytest.raises(InputError, match=pattern):
        model.predict(to_device(X))


@pytest.mark.parametrize("shape", [(300,), (0, 4), (300, 2, 2)])
def test_wrong_shape_is_refused(to_device, shape):
    X, y = make_data()
    assert_refused(LogisticRegression().fit(X, y), InputError, "2D", to_device(np.ones(shape)), y)


def test_exhausted_memory_is_explained(monkeypatch):
    class OutOfMemoryError(RuntimeError):
        """Like torch's."""

    def fail(*arguments):
        raise OutOfMemoryError

    X, y = make_data()
    model = LogisticRegression().fit(X, y)
    monkeypatch.setattr(plan.DevicePlan, "run", fail)
    assert_refused(model, MemoryError, "device1.* ran out of memory", to_strict(X), y)


def test_exhausted_cuda_memory_is_explained():
    torch = require_cuda_torch()
    X, y = make_data(200_000, 50)
    model = LogisticRegression().fit(X, y)
    moved = torch.tensor(X, device="cuda", dtype=torch.float32)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        assert_refused(model, MemoryError, "ran out of memory", moved, y)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_exhausted_cupy_memory_is_explained():
    cupy = require_cupy()
    X, y = make_data(200_000, 50)
    model = LogisticRegression().fit(X, y)
    moved = cupy.asarray(X, np.float32)
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(size=1)
    try:
        assert_refused(model, MemoryError, "ran out of memory", moved, y)
    finally:
        pool.set_limit(size=0)
