"""The fused kernels on target matrices, against NumPy formulas and finite differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_expit, log_softmax

from fastlr.backends import open_backend
from fastlr.estimators.strategies import Strategy
from fastlr.interfaces import MAX_SHRINKAGE
from fastlr.objective import Objective
from fastlr.penalty import Penalty
from tests.support import LAYOUTS
from tests.target_data import make_targets

STEP = 1e-5


def make_objective(X, y, weights, target_type, multi_class="multinomial", **options):
    backend = open_backend(X, y, weights, target_type=target_type, is_scaled=False, **options)
    problems = Strategy(multi_class, backend.class_totals).problems
    return Objective.from_penalty(backend, problems, Penalty(np.inf))


def compute_losses(objective, X, y, weights, coefficients):
    """Return each problem's weighted cross-entropy."""
    backend = objective.backend
    losses = []
    for classes, negative, rows in zip(*objective.problems[:2], coefficients, strict=True):
        margins = X @ rows[:, 1:].T + rows[:, 0]
        if backend.target_type == "multilabel":
            masses = np.eye(2)[y[:, classes[0]]] * backend.class_weights[classes[0]]
        else:
            masses = y * backend.class_weights
        if len(classes) > 1:
            losses.append(-weights @ np.vecdot(masses[:, classes], log_softmax(margins, axis=1)))
            continue
        if backend.target_type != "multilabel":
            others = np.delete(masses, classes, 1) if negative < 0 else masses[:, [negative]]
            masses = np.column_stack([others.sum(axis=1), masses[:, classes]])
        losses.append(-weights @ np.vecdot(masses, log_expit(margins * [-1, 1])))
    return np.array(losses)


@pytest.mark.parametrize("target_type", ["counts", "probabilities", "multilabel"])
@given(
    row_count=st.integers(60, 600),
    column_count=st.sampled_from([1, 7, 45]),
    class_count=st.sampled_from([2, 3, 9]),
    layout=st.sampled_from(list(LAYOUTS)),
    multi_class=st.sampled_from(["multinomial", "ovr", "ovo"]),
    class_weight=st.sampled_from([None, "balanced", {1: 2.5}]),
    seed=st.integers(0, 1000),
)
def test_derivatives_match_finite_differences(
    target_type, row_count, column_count, class_count, layout, multi_class, class_weight, seed
):
    X, y = make_targets(target_type, row_count, column_count, class_count, seed, density=0.6)
    random = np.random.default_rng(seed + 1)
    weights = random.exponential(size=row_count) * (np.arange(row_count) % 11 < 10)
    data = LAYOUTS[layout](X), y, weights
    objective = make_objective(*data, target_type, multi_class, class_weight=class_weight)
    coefficients, direction = random.normal(size=(2, *objective.shape)) / np.sqrt(column_count)
    point = objective.evaluate(coefficients)
    assert_allclose(point.value, compute_losses(objective, X, y, weights, coefficients), 1e-12)

    above, below = (objective.evaluate(coefficients + step * direction) for step in (STEP, -STEP))
    slopes = (point.gradient * direction).sum(axis=(1, 2))
    assert_allclose(slopes, (above.value - below.value) / (2 * STEP), rtol=1e-6, atol=1e-5)
    product = objective.multiply_hessian(coefficients, direction)[0]
    assert_allclose(product, (above.gradient - below.gradient) / (2 * STEP), rtol=1e-6, atol=1e-5)


@given(
    target=st.floats(0, 1),
    margin=st.floats(-40, 40),
    change=st.floats(-1, 1),
    exponent=st.integers(0, 18),
)
def test_a_step_is_feasible_if_neither_probability_falls_too_far(target, margin, change, exponent):
    """The sign of a residual tells which class is observed only if the target is a label."""
    targets = [target, 0.5]
    objective = make_objective(np.zeros((2, 1)), targets, [1.0, 1e-9], "probabilities")
    for step in (change, change * 10.0**exponent):
        arguments = np.array([[[[margin, 0.0]]], [[[step, 0.0]]]])
        shrinkage = max(expit(margin) * step, -expit(-margin) * step)
        assert_array_equal(objective.multiply_hessian(*arguments)[2], shrinkage <= MAX_SHRINKAGE)


@pytest.mark.parametrize("class_count", [2, 3])
def test_residuals_keep_their_digits_beside_a_dominant_class(class_count):
    counts = np.array([[1e15, 1, 2][:class_count]])
    objective = make_objective(np.zeros((1, 1)), counts, None, "counts")
    coefficients = np.zeros(objective.shape)
    coefficients[0, 1 - class_count :, 0] = np.log(3 * counts[0, 1:] / 1e15)
    expected = np.append(-2 * counts[0, 1:].sum(), 2 * counts[0, 1:])[-objective.shape[1] :]
    assert_allclose(objective.evaluate(coefficients).gradient[0, :, 0], expected, rtol=1e-12)
