"""Passes in float32 on the CPU, and the fits that they steer."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastlr import LogisticRegression
from fastlr.backends import open_backend
from fastlr.backends.cpu.reduction_plan import ReductionPlan
from fastlr.estimators.strategies import Strategy
from fastlr.interfaces import NO_GRAMS, Reduction
from fastlr.solvers import reduced_precision
from tests import optimality
from tests.support import make_data


@pytest.mark.parametrize("convert", [np.asarray, np.float32, np.asfortranarray])
@pytest.mark.parametrize("multi_class", ["multinomial", "ovr"])
def test_pass_equals_that_in_float64(random, convert, multi_class):
    X, y = make_data(1001, 70, 9)
    data = convert(1e6 * X), y, random.exponential(size=1001), random.normal(size=(1001, 9))
    with open_backend(*data) as backend:
        problems = Strategy(multi_class, backend.class_totals).problems
        point = random.normal(size=(*problems.classes.shape, 71))
        actual, expected = (
            rows.plan(problems, Reduction.GRADIENT, NO_GRAMS).run(point, NO_GRAMS, None)
            for rows in (backend.with_reduced_precision(), backend)
        )
    assert_allclose(actual.losses, expected.losses, rtol=1e-6)
    assert 1e-9 < np.abs(actual.vectors - expected.vectors).max() < 1e-3


@pytest.mark.parametrize("tol", [1e-6, 1e-11])
@pytest.mark.parametrize("outlier", [0.0, 1e12])
def test_result_is_proven_in_float64(monkeypatch, tol, outlier):
    monkeypatch.setattr(reduced_precision, "_MIN_PRODUCT_SIZE", 0)
    is_float32 = []
    run = ReductionPlan.run

    def record_precision(plan, *arguments):
        is_float32.append(bool(plan.float32_buffers.values.size))
        return run(plan, *arguments)

    monkeypatch.setattr(ReductionPlan, "run", record_precision)
    X, y = make_data(1500, 70, 9)
    X[700, 3] += outlier
    model = LogisticRegression(tol=tol).fit(X, y)
    assert is_float32[0]
    assert not is_float32[-1]
    assert model.gap_ <= tol
    if not outlier:  # the reference solver does not resolve it
        assert optimality.compute_relative_gap(model, X, y) <= model.gap_ + 1e-13
