"""Random combinations of options, dtype and input type satisfy the KKT conditions."""

import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from fastlr import LogisticRegression
from tests import optimality
from tests.sources import KINDS, NAMED_COLUMN_KINDS, limit_memory, make_table

OPTIONS = {
    "C": st.sampled_from([1e-3, 0.1, 1.0, 100.0]),
    "l1_ratio": st.sampled_from([0.0, 0.5, 1.0]),
    "multi_class": st.sampled_from(["multinomial", "ovr", "ovo"]),
    "fit_intercept": st.booleans(),
    "class_weight": st.sampled_from([None, "balanced", {0: 3.0, 1: 0.5}]),
}
BOUNDS = [(-np.inf, np.inf), (0.0, np.inf), (-np.inf, 0.0), (-0.1, 0.2), (0.001, 0.001)]


def draw_data(draw, kind):
    """Draw data that the input type `kind` can represent."""
    class_count = draw(st.integers(2, 4), label="classes")
    has_category = kind in NAMED_COLUMN_KINDS and draw(st.booleans(), label="category")
    data = make_table(2000, class_count, has_category, extras=True)
    for name in ("sample_weight", "offset"):
        if kind == "libsvm" or not draw(st.booleans(), label=name):
            data = data._replace(**{name: None})
    if kind not in ("csv", "libsvm") and draw(st.booleans(), label="float32"):
        data = data._replace(X=data.X.astype(dict.fromkeys("abcd", np.float32)))
    return data


def draw_options(draw, columns):
    options = draw(st.fixed_dictionaries(OPTIONS), label="options")

    def make_column_strategy(values):
        return st.none() | st.lists(st.sampled_from(values), min_size=columns, max_size=columns)

    # A column without a penalty could separate the rare class, which leaves no optimum.
    factors = draw(make_column_strategy([1.0, 0.1, 5.0]), label="penalty_factor")
    if factors and draw(st.booleans(), label="first column unpenalised"):
        factors[0] = 0.0
    bounds = draw(make_column_strategy(BOUNDS), label="bounds")
    return options | {"penalty_factor": factors, "bounds": bounds and tuple(np.transpose(bounds))}


def encode_one_hot(X):
    return pd.get_dummies(X).rename(columns=lambda name: re.sub("_(.+)", r"[\1]", name))


def compute_row_weights(class_weight, y, sample_weight):
    weights = np.ones(len(y)) if sample_weight is None else sample_weight
    totals = np.bincount(y, weights)
    if class_weight == "balanced":
        return weights * (totals.mean() / totals)[y]
    return weights * np.array([(class_weight or {}).get(label, 1.0) for label in y])


def fix_first_level(model):
    """Write out in `bounds` that a bound on any level fixes the first level at 0."""
    levels = np.flatnonzero([name.startswith("kind[") for name in model.coef_names_])
    if model.bounds is not None and np.isfinite(np.array(model.bounds)[:, levels]).any():
        for limits in model.bounds:
            limits[levels[0]] = 0


@settings(max_examples=80)
@given(st.sampled_from(list(KINDS)), st.data())
def test_fit_satisfies_kkt_conditions(kind, choices):
    data = draw_data(choices.draw, kind)
    options = draw_options(choices.draw, encode_one_hot(data.X).shape[1])
    with tempfile.TemporaryDirectory() as directory, limit_memory():
        model = LogisticRegression(tol=1e-10, **options).fit(*KINDS[kind](data, Path(directory)))
    design = encode_one_hot(data.X)[model.coef_names_] if kind in NAMED_COLUMN_KINDS else data.X
    weights = compute_row_weights(model.class_weight, data.y, data.sample_weight)
    fix_first_level(model)
    assert model.converged_
    assert (
        optimality.compute_kkt_violation(
            model, design.to_numpy(float), data.y, weights, data.offset
        )
        < 1e-5
    )
