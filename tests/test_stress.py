"""A subset of the generated hard problems, and tests of the generator and independent solver."""

import numpy as np
import pytest

from fastlr import LogisticRegression
from tests.stress import check, improve
from tests.stress.problems import COLUMNS, MODES, SHAPES, Problem, make_problem

SEEDS = [
    *range(60),
    101_200,  # a rare class beside nearly collinear columns
    200_109,  # an outlier in the only unpenalised column, which does not separate
    201_431,  # bounds on a face too large for an explicit Hessian
]


@pytest.mark.parametrize("seed", SEEDS)
def test_reported_gap_is_valid_on_generated_problem(seed):
    result = check.check_seed(seed)
    assert result.outcome in (check.CONVERGED, check.SEPARATED, check.REFUSED), result


@pytest.mark.parametrize("seed", range(8))
def test_reported_gap_is_valid_with_soft_targets(seed):
    result = check.check_seed(seed, has_soft_targets=True)
    assert result.outcome in (check.CONVERGED, check.SEPARATED, check.REFUSED), result


def test_seeds_cover_every_kind():
    kinds = [make_problem(seed).kinds for seed in SEEDS]
    for axis, expected in [("shape", SHAPES), ("columns", COLUMNS), ("mode", MODES)]:
        assert {kind[axis] for kind in kinds} == set(expected)


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
@pytest.mark.parametrize("columns", ["timestamp pair", "sentinel"])
def test_independent_solver_detects_a_suboptimal_point(random, columns, l1_ratio):
    """The tested point ignores the informative direction, where its gradient is negligible."""
    signal, noise = random.normal(size=(2, 500))
    y = (2 * signal + noise + random.logistic(size=500) > 0).astype(int)
    model = LogisticRegression(l1_ratio=l1_ratio).fit(noise[:, None], y)
    start = np.rint(random.uniform(1.7e12, 1.73e12, 500))
    X = np.c_[noise, start, start + np.rint(100 * signal)]
    coef = np.c_[model.coef_, 0, 0]
    if columns == "sentinel":
        signal[y.argmax()] = 1e20
        X = np.c_[noise, signal]
        coef = np.c_[model.coef_, 4e-19]
    parameters = {"fit_intercept": True, "l1_ratio": l1_ratio, "multi_class": "multinomial"}
    problem = Problem(X, y, None, None, parameters, {})
    ((objective, fitted),) = improve.list_objectives(problem, coef, model.intercept_, 1.0)
    assert improve.find_relative_decrease(objective, fitted) > 0.1
