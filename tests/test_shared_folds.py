"""Folds that share their sums, and paths that reuse a pass."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import KFold, ShuffleSplit, TimeSeriesSplit

from fastlr import LogisticRegression, LogisticRegressionCV, logistic_path
from fastlr.backends import open_backend
from fastlr.backends.cpu.reduction_plan import ReductionPlan
from fastlr.estimators.folds import iter_fold_batches, make_folds
from fastlr.interfaces import GramKind, GramRequest, Reduction
from tests import optimality
from tests.support import make_data

pytestmark = pytest.mark.filterwarnings("ignore:The best")

SPLITTERS = {
    "disjoint": KFold(4, shuffle=True, random_state=0),
    "two batches": KFold(12),
    "overlapping": ShuffleSplit(4, random_state=0),
    "growing": TimeSeriesSplit(4),
}


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of problems in each gradient pass over all rows."""
    sizes = []
    run = ReductionPlan.run

    def record_run(plan, coefficients, *arguments):
        has_all_rows = len(plan.block.order) in (0, plan.block.design.n_rows)
        if plan.reduction == Reduction.GRADIENT and has_all_rows:
            sizes.append(len(coefficients))
        return run(plan, coefficients, *arguments)

    monkeypatch.setattr(ReductionPlan, "run", record_run)
    return sizes


@pytest.mark.parametrize("multi_class", ["multinomial", "ovr", "ovo"])
@pytest.mark.parametrize("splitter", SPLITTERS)
def test_sums_equal_those_of_each_fold_alone(multi_class, splitter, batch_sizes):
    X, y = make_data(6000, 3, 3)
    X[5, 0] = 1e14  # held out by one fold, whose sums must not lose digits to it
    with open_backend(X, y, 1 + np.arange(6000) % 3, None) as backend:
        folds = make_folds(SPLITTERS[splitter], backend, X, {"groups": None})
        _, strategy, backend, problems = next(iter_fold_batches(folds, backend, multi_class))
        shape = *strategy.problems.classes.shape, 4
        point = np.random.default_rng(0).normal(size=shape) * [1, 1e-14, 1, 1]
        fold_count = len(problems.folds) // len(point)
        grams = GramRequest(GramKind.PER_OUTPUT, np.zeros(problems.classes.shape))
        plan = backend.plan(problems, Reduction.GRADIENT, grams)
        actual = plan.run(np.tile(point, (fold_count, 1, 1)), grams, None)
        assert bool(batch_sizes) == (splitter in ("overlapping", "growing"))
        grams = grams._replace(rates=np.zeros(shape[:2]))
        for fold in range(fold_count):
            plan = backend.select_fold(fold).plan(strategy.problems, Reduction.GRADIENT, grams)
            losses, vectors, matrices, _ = plan.run(point, grams, None)
            is_member = problems.folds == fold
            assert_allclose(actual.losses[is_member], losses, rtol=1e-12)
            assert_allclose(actual.vectors[is_member], vectors, rtol=1e-10)
            assert_allclose(np.tril(actual.grams[is_member]), np.tril(matrices), rtol=1e-9)


@pytest.mark.parametrize("splitter", ["disjoint", "growing"])
@pytest.mark.parametrize(("row_count", "class_count"), [(70_000, 2), (9000, 3)])
def test_folds_that_start_from_all_rows_reach_their_own_optima(splitter, row_count, class_count):
    X, y = make_data(row_count, 14, class_count)
    Cs = [1e-4, 1e-2, 1.0, 1e2, 1e4]
    search = LogisticRegressionCV(Cs=Cs, cv=SPLITTERS[splitter]).fit(X, y)
    assert search.converged_
    train, _ = next(SPLITTERS[splitter].split(X))
    for C, coefficients in zip(Cs, search.coefs_paths_[0, 0], strict=True):
        model = LogisticRegression(C=C, max_iter=100).fit(X[train], y[train])
        model.coef_ = coefficients[:, :-1]
        model.intercept_ = coefficients[:, -1]
        assert optimality.compute_relative_gap(model, X[train], y[train]) <= search.gap_ + 1e-13


def test_path_takes_no_pass_where_the_penalty_has_stopped_mattering(batch_sizes):
    X, y = make_data(70_000, 14)
    Cs = np.geomspace(1e2, 1e8, 13)
    path = logistic_path(X, y, Cs=Cs, l1_ratio=0)
    assert len(batch_sizes) < len(Cs) / 2
    model = LogisticRegression(C=Cs[-1]).fit(X, y)
    model.coef_ = path.coefs[-1]
    model.intercept_ = path.intercepts[-1]
    assert optimality.compute_relative_gap(model, X, y) <= path.gaps[-1] <= 1e-6
