"""The compiled driver takes the same steps as the Python driver."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from fastlr import LogisticRegression, logistic_path
from fastlr.solvers import newton
from tests.support import make_data

CONTAINERS = {
    "dense": np.asarray,
    "sparse": scipy.sparse.csr_array,
    "mixed": lambda X: pd.DataFrame({"x": X[:, 0], "z": X[:, 1], "c": pd.Categorical(X[:, 2] > 0)}),
}


@pytest.fixture
def step_counts(monkeypatch):
    """Return a list that collects the number of steps in each call of the compiled driver."""
    counts = []
    take_steps = newton.take_newton_steps

    def take_and_count_steps(*arguments):
        point, history = take_steps(*arguments)
        counts.append(len(history))
        return point, history

    monkeypatch.setattr(newton, "take_newton_steps", take_and_count_steps)
    return counts


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("row_count", [300, 9000])  # one chunk, and several
@pytest.mark.parametrize(
    ("class_count", "multi_class"), [(2, "ovr"), (3, "multinomial"), (3, "ovr"), (3, "ovo")]
)
@pytest.mark.parametrize("l1_ratio", [0.0, 0.9])
def test_drivers_take_the_same_steps(
    step_counts, random, container, row_count, class_count, multi_class, l1_ratio
):
    X, y = make_data(row_count, classes=class_count)
    data = CONTAINERS[container](X), y, random.exponential(size=row_count)
    # Progress is reported from Python, after every step.
    expected = LogisticRegression(multi_class=multi_class, l1_ratio=l1_ratio, verbose=1).fit(*data)
    assert not step_counts
    model = LogisticRegression(multi_class=multi_class, l1_ratio=l1_ratio).fit(*data)
    assert sum(step_counts) >= 2
    assert_array_equal(model.n_iter_, expected.n_iter_)
    assert_allclose(model.history_["loss"], expected.history_["loss"], rtol=1e-13)
    assert_allclose(model.coef_, expected.coef_, rtol=0, atol=1e-12)


def test_drivers_agree_on_the_batches_of_a_path(step_counts, monkeypatch):
    X, y = make_data(80, 12, strength=4)
    path = logistic_path(X, y, Cs=40)
    assert sum(step_counts) >= 10
    monkeypatch.setattr(newton.RefreshPolicy, "is_fused_on_few_rows", False)
    assert_allclose(path.coefs, logistic_path(X, y, Cs=40).coefs, rtol=0, atol=1e-8)


def test_thread_count_does_not_change_the_bits(step_counts):
    X, y = make_data(20_000)
    serial, parallel = (LogisticRegression(n_jobs=n_jobs).fit(X, y) for n_jobs in (1, -1))
    assert min(step_counts) >= 2
    assert_array_equal(serial.coef_, parallel.coef_)


def test_compiled_steps_count_towards_max_iter(step_counts):
    with pytest.warns(ConvergenceWarning):
        model = LogisticRegression(max_iter=2).fit(*make_data(strength=10))
    assert step_counts == model.n_iter_.tolist() == [2]
