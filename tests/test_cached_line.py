"""The objective along a line, from cached margins, against passes over X."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastlr import LogisticRegression
from fastlr.backends import open_backend
from fastlr.estimators.strategies import Strategy
from fastlr.objective import Objective, dot
from fastlr.penalty import Penalty
from fastlr.solvers import cached_line, line_search
from tests import optimality
from tests.support import LAYOUTS, draw_labels, make_data


@pytest.mark.parametrize("layout", ["dense", "sparse"])
@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.parametrize(
    ("class_count", "multi_class"), [(2, "ovr"), (4, "ovr"), (4, "multinomial")]
)
def test_line_equals_the_objective(random, layout, is_sampled, class_count, multi_class):
    X, y = make_data(600, 9, class_count, density=0.6)
    weights = random.exponential(size=600) * ((y != 1) | (class_count == 2))  # a class is absent
    offset = random.normal(size=(600, class_count) if class_count > 2 else 600)
    with open_backend(LAYOUTS[layout](X + 3 * (X != 0)), y, weights, offset) as backend:
        problems = Strategy(multi_class, backend.class_totals).problems.take([-1])
        rows = backend.sample_rows(200, 0, random) if is_sampled else backend
        objective = Objective.from_penalty(rows, problems, Penalty(0.1, 0.5))
        start, step = random.normal(size=(2, *objective.shape))
        actual = cached_line._Line(objective, start, step).evaluate(np.full((1, 1, 1), 0.3))
        expected = objective.evaluate(start + 0.3 * step)
    assert_allclose(actual.value, expected.value, rtol=1e-12)
    assert_allclose(actual.gradient.ravel(), dot(expected.gradient, step), rtol=1e-11)


def test_heavy_tails_are_searched_on_cached_margins(monkeypatch):
    random = np.random.default_rng(0)
    X = random.standard_cauchy((3000, 190))
    y = draw_labels(0.05 * X.clip(-30, 30) @ random.normal(size=(190, 3)), random)
    monkeypatch.setattr(line_search, "_CACHED_TRIAL", 1)  # after every rejected step
    lines = []
    make_line = cached_line._Line
    monkeypatch.setattr(cached_line, "_Line", lambda *data: lines.append(1) or make_line(*data))
    model = LogisticRegression().fit(X, y)
    assert lines
    assert optimality.compute_relative_gap(model, X, y) <= model.gap_ <= 1e-6
