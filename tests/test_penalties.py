"""L1, the elastic net, penalty factors, bounds and offsets."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logit
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning

from fastlr import LogisticRegression
from tests import optimality
from tests.support import LAYOUTS, assert_same_model, make_data


@settings(max_examples=120)
@given(
    seed=st.integers(0, 2**31),
    class_count=st.integers(2, 4),
    multi_class=st.sampled_from(["multinomial", "ovr", "ovo"]),
    l1_ratio=st.sampled_from([0.0, 0.3, 1.0]),
    C=st.sampled_from([0.02, 1.0, 100.0, np.inf]),
    layout=st.sampled_from(list(LAYOUTS)),
    extras=st.sets(st.sampled_from(["weights", "offset", "factors", "bounds", "no intercept"])),
)
def test_optimality_conditions(seed, class_count, multi_class, l1_ratio, C, layout, extras):
    random = np.random.default_rng(seed)
    X, y = make_data(200, 5, class_count, seed, density=0.7)
    X = X * 10 ** random.uniform(-2, 2, 5) + [0, 0, 0, 0, 3]
    weights = random.integers(0, 4, 200) if "weights" in extras else None
    offset = (
        random.normal(size=(200, class_count if class_count > 2 else 1))
        if "offset" in extras
        else None
    )
    lower = random.choice([-np.inf, -0.1, 0, 0.01], 5)
    upper = random.choice([0.01, 0.2, np.inf], 5)
    model = LogisticRegression(
        C=C,
        l1_ratio=l1_ratio,
        multi_class=multi_class,
        fit_intercept="no intercept" not in extras,
        penalty_factor=random.choice([0, 0.5, 1, 8], 5) if "factors" in extras else None,
        bounds=(lower, upper) if "bounds" in extras else None,
    ).fit(LAYOUTS[layout](X), y, weights, offset)
    assert model.converged_
    assert optimality.compute_kkt_violation(model, X, y, weights, offset) < 1e-7
    if multi_class == "multinomial" and class_count > 2:
        assert abs(model.intercept_.sum()) < 1e-9


SHAPES = {
    "tall, subsampled Hessian": (60_000, 12, 2, 1.0, 0.001),
    "wide": (60, 1500, 2, 1.0, 1.0),
    "wide softmax": (90, 600, 4, 1.0, 1.0),
    "sparse, with a large working set": (1500, 4000, 2, 0.01, 30.0),
    "sparse softmax": (600, 1500, 3, 0.02, 10.0),
    "many classes": (1500, 60, 25, 1.0, 0.3),
}


@pytest.mark.parametrize("l1_ratio", [0.5, 1.0])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=list(SHAPES))
def test_gap_against_an_independent_solver(shape, l1_ratio):
    row_count, column_count, class_count, density, C = shape
    X, y = make_data(row_count, column_count, class_count, strength=2, density=density)
    X_input = X if density == 1 else scipy.sparse.csr_array(X)
    model = LogisticRegression(C=C, l1_ratio=l1_ratio).fit(X_input, y)
    assert model.converged_
    assert 0 < np.count_nonzero(model.coef_) < model.coef_.size
    assert optimality.compute_relative_gap(model, X, y) <= model.gap_ + 1e-12


@settings(max_examples=8)
@given(
    seed=st.integers(0, 2**31),
    density=st.sampled_from([1.0, 0.02]),
    class_count=st.integers(2, 3),
    l1_ratio=st.sampled_from([0.5, 1.0]),
    C=st.sampled_from([3.0, 100.0]),
    extras=st.sets(st.sampled_from(["weights", "offset", "bounds", "no intercept", "duplicates"])),
)
def test_coordinate_descent_reaches_the_optimum(seed, density, class_count, l1_ratio, C, extras):
    random = np.random.default_rng(seed)
    X, y = make_data(700, 2500, class_count, seed, strength=3, density=density)
    X = X * 10 ** random.uniform(-0.5, 0.5, 2500) + (density == 1)
    if "duplicates" in extras:
        X[:, 1::5] = X[:, ::5]
    weights = random.integers(0, 4, 700) if "weights" in extras else None
    offset = random.normal(size=(700, 3 if class_count > 2 else 1)) if "offset" in extras else None
    options = {"fit_intercept": "no intercept" not in extras, "multi_class": "ovr"}
    options |= {
        "C": C,
        "l1_ratio": l1_ratio,
        "bounds": (-0.1, np.inf) if "bounds" in extras else None,
    }
    X_input = X if density == 1 else scipy.sparse.csr_array(X)
    model, precise_model = (
        LogisticRegression(tol=tol, **options).fit(X_input, y, weights, offset)
        for tol in (1e-6, 1e-11)
    )
    assert optimality.compute_kkt_violation(precise_model, X, y, weights, offset) < 1e-5
    for (problem, coefficients), (_, optimum) in zip(
        *(
            optimality.iterate_problems(fitted, X, y, weights, offset)
            for fitted in (model, precise_model)
        ),
        strict=True,
    ):
        assert (
            problem.compute_value(coefficients) / problem.compute_value(optimum) - 1
            <= model.gap_ + 1e-12
        )


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0.4, 1.0])
def test_same_model_and_zeros_as_saga(class_count, l1_ratio):
    X, y = make_data(200, 12, class_count)
    options = {"alpha": 10, "l1_ratio": l1_ratio}
    sklearn_model = linear_model.LogisticRegression(
        solver="saga", tol=1e-11, max_iter=10**5, **options
    )
    model = LogisticRegression(**options).fit(X, y)
    assert_same_model(model, sklearn_model.fit(X, y))
    assert_array_equal(model.coef_ == 0, sklearn_model.coef_ == 0)


@pytest.mark.parametrize("options", [{"l1_ratio": 1.0}, {"bounds": (0, None)}], ids=str)
def test_screening_with_factors_bounds_and_offsets(options, random):
    X, y = make_data(80, 700, 3, strength=3)
    factors = np.r_[0, 0, random.uniform(0.5, 2, 698)]
    offset = random.normal(size=(80, 3))
    model = LogisticRegression(multi_class="ovo", penalty_factor=factors, tol=1e-12, **options)
    model.fit(X, y, offset=offset).bounds = (0, np.inf) if "bounds" in options else None
    assert optimality.compute_kkt_violation(model, X, y, None, offset) < 1e-6


def test_strong_l1_gives_the_intercept_only_model():
    X, y = make_data(300, 400)
    model = LogisticRegression(C=1e-4, l1_ratio=1).fit(X + 7, y)
    assert not model.coef_.any()
    assert_allclose(model.intercept_, logit(y.mean()), atol=1e-6)


def test_l1_on_timestamps_and_extreme_scales():
    X, y = make_data(2000, 4)
    scales = np.array([1e-8, 1, 1e8, 10])
    unscaled = LogisticRegression(C=0.01, l1_ratio=1, penalty_factor=scales)
    unscaled.fit(X * scales + [0, 0, 0, 1.7e9], y)
    baseline = LogisticRegression(C=0.01, l1_ratio=1).fit(X, y)
    assert_allclose(unscaled.coef_ * scales, baseline.coef_, atol=1e-6)


def test_offset_equals_a_column_with_coefficient_fixed_at_one():
    X, y = make_data()
    constrained = LogisticRegression(l1_ratio=0.5, bounds={"x0": (1, 1)}).fit(X, y)
    model = LogisticRegression(l1_ratio=0.5).fit(X[:, 1:], y, offset=X[:, 0])
    assert_allclose(
        model.predict_proba(X[:, 1:], offset=X[:, 0]), constrained.predict_proba(X), atol=1e-8
    )


def test_options_keyed_by_name_apply_to_columns_and_levels(random):
    X, y = make_data(300, 2)
    town = random.choice(["a", "b", "c"], 300)
    frame = pd.DataFrame({"u": X[:, 0], "town": town, "v": X[:, 1]})
    dummies = np.column_stack([X[:, 0], town[:, None] == ["a", "b", "c"], X[:, 1]])
    lower = [-np.inf, 0, -np.inf, -np.inf, -np.inf]  # a bound on a level fixes the first at 0
    upper = [np.inf, 0, -0.3, np.inf, 0.01]
    expected = LogisticRegression(penalty_factor=[0, 9, 9, 9, 1], bounds=(lower, upper))
    for factors in ({"u": 0, "town": 9}, [0, 9, 1], pd.Series({"town": 9, "u": 0})):
        bounds = {"town[b]": (None, -0.3), "v": (-np.inf, 0.01)}
        model = LogisticRegression(penalty_factor=factors, bounds=bounds).fit(frame, y)
        assert_same_model(model, expected.fit(dummies, y))


@pytest.mark.parametrize("shape", [(300, 5), (50, 600)])
def test_reaching_max_iter_warns(shape):
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        model = LogisticRegression(l1_ratio=1, max_iter=1).fit(*make_data(*shape, strength=3))
    assert not model.converged_
    assert model.n_iter_ == len(model.history_["loss"]) == 1


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("bounds", (1, 0), "no value for 'x0'"),
        ("bounds", (np.nan, 1), "no value"),
        ("bounds", (np.inf, np.inf), "no value"),
        ("bounds", ([0, 0], 1), "one number or 4"),
        ("bounds", 3, "lower, upper"),
        ("bounds", {"x1": 0}, "lower, upper"),
        ("bounds", {"age": (0, 1)}, "'age', which is no column"),
        ("bounds", ("low", "high"), "numbers"),
        ("penalty_factor", [1, 1, -1, 1], "for 'x2' it is -1"),
        ("penalty_factor", [1, 1, np.nan, 1], "finite"),
        ("penalty_factor", np.ones((2, 4)), "shape"),
        ("penalty_factor", {"age": 0}, "'age'"),
        ("l1_ratio", 1.5, "from 0 to 1"),
    ],
)
def test_invalid_option_error_names_the_parameter(option, value, message):
    with pytest.raises(ValueError, match=f"{option}.*{message}"):
        LogisticRegression(**{option: value}).fit(*make_data())


@pytest.mark.parametrize("shape", [(2000, 5000, 2, 0.004), (2500, 200, 40, 1.0)])
@pytest.mark.parametrize("l1_ratio", [0.0, 0.1])
def test_approximate_hessians_without_an_intercept(shape, l1_ratio):
    *sizes, density = shape
    X, y = make_data(*sizes, density=density)
    X = np.abs(X)
    model = LogisticRegression(C=0.1, l1_ratio=l1_ratio, fit_intercept=False)
    model.fit(X if density == 1 else scipy.sparse.csr_array(X), y)
    assert not model.intercept_.any()
    assert optimality.compute_kkt_violation(model, X, y) < 1e-3
