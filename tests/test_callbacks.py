"""scikit-learn's callbacks, and the routing of metadata to them."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn import config_context
from sklearn.base import clone
from sklearn.callback import FitCallback, ScoringMonitor
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV

from fastlr import InputError, LogisticRegression, LogisticRegressionCV, SGDLogisticRegression
from tests import reference
from tests.support import assert_same_model, make_data


class Recorder(FitCallback):
    """Records the hooks and each iteration's estimator, and stops after `max_count` of those."""

    def __init__(self, max_count=None):
        self.max_count = max_count
        self.hooks = []
        self.estimators = []

    def setup(self, estimator, context):
        self.hooks.append("setup")

    def on_fit_task_begin(self, estimator, context):
        self.hooks.append(f"begin {context.task_name}")

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        self.hooks.append(f"end {context.task_name}")
        if context.task_name == "iteration" and fitted_estimator is not None:
            self.estimators.append(fitted_estimator)
        return len(self.estimators) == self.max_count

    def teardown(self, estimator, context):
        self.hooks.append("teardown")


def list_hooks(iteration_count):
    iterations = ["begin iteration", "end iteration"] * iteration_count
    return ["setup", "begin fit", *iterations, "end fit", "teardown"]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((300, 4), {}),
        ((300, 4), {"multi_class": "ovo"}),
        ((60_000, 3), {}),
        ((40, 300), {}),
        ((100, 300), {"l1_ratio": 1.0, "multi_class": "ovr"}),
    ],
    ids=["softmax", "pairs", "sample", "row space", "working set"],
)
def test_callbacks_see_each_iteration_of_the_same_optimum(shape, options):
    X, y = make_data(*shape, classes=3)
    recorder = Recorder()
    model = LogisticRegression(tol=1e-12, **options)
    expected = clone(model).fit(X, y)
    model.set_callbacks(recorder).fit(X, y)
    assert model.converged_
    assert recorder.hooks == list_hooks(model.n_iter_.max() + 1)
    assert_allclose(model.decision_function(X), expected.decision_function(X), atol=1e-4)
    assert_same_model(recorder.estimators[-1], model)


@pytest.mark.parametrize("estimator", [LogisticRegression, SGDLogisticRegression])
def test_callback_stops_the_fit_without_a_warning(estimator):
    X, y = make_data(strength=4)
    recorder = Recorder(max_count=2)
    model = estimator(random_state=0).set_callbacks(recorder).fit(X, y)
    assert recorder.hooks == list_hooks(2)
    assert model.n_iter_ == len(model.history_["loss"]) == 2
    assert not model.converged_
    assert_same_model(model, recorder.estimators[-1], 1e-12)
    assert getattr(model, "gap_", np.inf) >= reference.compute_relative_gap(model, X, y)


def test_callbacks_do_not_change_gradient_descent():
    X, y = make_data(classes=3)
    recorder = Recorder()
    model = SGDLogisticRegression(random_state=0)
    expected = clone(model).fit(X, y)
    assert_same_model(model.set_callbacks(recorder).fit(X, y), expected, 0)
    assert recorder.hooks == list_hooks(model.n_iter_)
    recorder.hooks.clear()
    assert_same_model(model.partial_fit(X, y), expected.partial_fit(X, y), 0)
    assert recorder.hooks == list_hooks(1)
    assert_same_model(recorder.estimators[-1], model, 0)


def test_estimator_of_an_iteration_ignores_an_earlier_wide_fit():
    X, y = make_data()
    X = scipy.sparse.hstack([X, scipy.sparse.csr_array((300, 5000))], format="csr")
    recorder = Recorder()
    model = LogisticRegression().fit(X, 1 - y)
    previous = model.coef_
    model.set_callbacks(recorder).fit(X, y)
    assert_allclose(recorder.estimators[-1].coef_, -previous, atol=1e-7)


def test_failed_fit_calls_teardown():
    X, y = make_data()
    recorder = Recorder()
    model = LogisticRegression().set_callbacks(recorder)
    with pytest.raises(InputError, match="one class"):
        model.fit(X, 0 * y)
    assert recorder.hooks == ["setup", "begin fit", "teardown"]
    assert vars(model.set_callbacks()) == vars(LogisticRegression())


def test_firth_has_only_the_fit_task():
    recorder = Recorder()
    LogisticRegression(alpha=0, firth=True).set_callbacks(recorder).fit(*make_data())
    assert recorder.hooks == list_hooks(0)


@pytest.mark.filterwarnings("ignore:The best C")
def test_cross_validation_reports_the_iterations_of_the_refit():
    recorder = Recorder()
    model = LogisticRegressionCV(Cs=3, cv=3).set_callbacks(recorder).fit(*make_data())
    assert recorder.hooks == list_hooks(len(model.history_["loss"]) + 1)
    assert_same_model(recorder.estimators[-1], model)


def test_clones_in_a_search_keep_their_callbacks():
    recorder = Recorder()
    model = LogisticRegression().set_callbacks(recorder)
    GridSearchCV(model, {"alpha": [0.1, 1]}, cv=2).fit(*make_data())
    assert recorder.hooks.count("begin fit") == recorder.hooks.count("teardown") == 5


@pytest.mark.parametrize("estimator", [LogisticRegression, SGDLogisticRegression])
def test_scoring_monitor_gets_weights_and_validation_data(estimator, random):
    X, y = make_data()
    weights = random.random(200)
    monitor = ScoringMonitor(scoring_train="neg_log_loss")
    model = estimator(random_state=0).set_callbacks(monitor).fit(X[:200], y[:200], weights)
    expected = -log_loss(y[:200], model.predict_proba(X[:200]), sample_weight=weights)
    assert monitor.get_logs().train_scores[0]["neg_log_loss"] == pytest.approx(expected)
    with config_context(enable_metadata_routing=True):
        monitor = ScoringMonitor(scoring_val="accuracy")
        model.set_callbacks(monitor).fit(X[:200], y[:200], X_val=X[200:], y_val=y[200:])
    assert monitor.get_logs().val_scores[0]["accuracy"] == model.score(X[200:], y[200:])


@pytest.mark.parametrize("estimator", [LogisticRegression, SGDLogisticRegression])
def test_unknown_keyword_arguments_raise(estimator):
    X, y = make_data()
    with pytest.raises(InputError, match="no parameter 'weights'"):
        estimator().fit(X, y, weights=y)
    with config_context(enable_metadata_routing=True), pytest.raises(TypeError, match="weights"):
        estimator().fit(X, y, weights=y)


@pytest.mark.filterwarnings("error")
def test_iteration_estimators_do_not_describe_an_earlier_fit():
    X, y = make_data()
    recorder = Recorder(max_count=1)
    model = LogisticRegression().fit(pd.DataFrame(X[:, :2], columns=["a", "b"]), y)
    model.set_callbacks(recorder).fit(X, y)
    [snapshot] = recorder.estimators
    assert not snapshot.converged_
    assert snapshot.gap_ == np.inf
    assert_allclose(snapshot.predict_proba(X), model.predict_proba(X))
