"""Bounds on levels, and declared levels without rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastlr
from fastlr import LogisticRegression, LogisticRegressionCV, SGDLogisticRegression, logistic_path


def make_ranks(class_count=2, categories=(1, 2, 3)):
    """Return a frame whose higher ranks favour the earlier classes, and its labels."""
    random = np.random.default_rng(0)
    ranks = random.integers(1, 4, 600)
    y = np.digitize(random.logistic(size=600) - ranks + 2, np.linspace(0, 1, class_count - 1))
    return pd.DataFrame(
        {"x": random.normal(size=600), "rank": pd.Categorical(ranks, categories)}
    ), y


@pytest.mark.parametrize("categories", [(1, 2, 3), (0, 1, 2, 3)], ids=str)
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(("C", "l1_ratio"), [(np.inf, 0), (1.0, 0), (0.3, 1)])
def test_bound_on_a_level_constrains_its_contrast(categories, class_count, C, l1_ratio):
    frame, y = make_ranks(class_count, categories)
    dummies = np.c_[frame["x"], frame["rank"] == 2, frame["rank"] == 3]
    expected = LogisticRegression(C=C, l1_ratio=l1_ratio, bounds={"x2": (-0.1, 0.1)}).fit(
        dummies, y
    )
    options = {"l1_ratio": l1_ratio, "bounds": {"rank[3]": (-0.1, 0.1)}}
    model = LogisticRegression(C=C, **options).fit(frame, y)
    assert_array_equal(model.coef_[:, 1:-2], 0)
    assert_allclose(model.predict_proba(frame), expected.predict_proba(dummies), atol=1e-7)
    assert_allclose(logistic_path(frame, y, Cs=[C], **options).coefs[0], model.coef_, atol=1e-6)


def test_bound_on_a_column_applies_to_all_levels_but_the_first():
    model = LogisticRegression(bounds={"rank": (0.5, None)}).fit(*make_ranks())
    assert_array_equal(model.coef_[0, 1:], [0, 0.5, 0.5])
    with pytest.raises(ValueError, match=r"'rank\[1\]', but that is the first level"):
        model.set_params(bounds={"rank[1]": (0.5, None)}).fit(*make_ranks())


def test_inactive_bound_on_a_level_leaves_the_summary_unchanged():
    frame, y = make_ranks(categories=(0, 1, 2, 3))
    expected = LogisticRegression(C=np.inf).fit(frame, y).summary(frame, y)
    summary = (
        LogisticRegression(C=np.inf, bounds={"rank": (None, 0)}).fit(frame, y).summary(frame, y)
    )
    assert_array_equal(summary.names, expected.names)
    assert_allclose(summary.std_err, expected.std_err)


@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(C=np.inf),
        LogisticRegression(C=np.inf, fit_intercept=False),
        LogisticRegression(C=np.inf, firth=True),
        LogisticRegression(C=np.inf, bounds={"rank[3]": (None, 0)}),
        LogisticRegression(penalty_factor={"rank": 0}),
        LogisticRegressionCV(Cs=[np.inf], scoring="accuracy"),
        SGDLogisticRegression(C=np.inf, random_state=0),
    ],
    ids=str,
)
def test_declared_level_without_rows_is_unknown_without_a_penalty(model, tmp_path):
    frame, y = make_ranks(categories=(1, 2, 3, 4))
    model.fit(frame, y).save(tmp_path / "model")
    loaded = fastlr.load(tmp_path / "model")
    assert_array_equal(loaded.predict(frame), model.predict(frame))
    for rows in (frame[:1], frame):
        unknown = rows.assign(rank=pd.Categorical([4] * len(rows), [1, 2, 3, 4]))
        for each in (model, loaded):
            with pytest.raises(ValueError, match="'rank' holds the category 4"):
                each.predict(unknown)
    margins = loaded.set_params(handle_unknown="ignore").decision_function(unknown)
    assert_allclose(margins, model.intercept_ + model.coef_[0, 0] * frame["x"])


def test_level_is_unknown_in_dropped_rows_but_not_in_rows_without_weight():
    frame, y = make_ranks()
    is_kept = (frame["rank"] != 3).to_numpy()
    model = LogisticRegression(C=np.inf, missing="drop").fit(frame, y, 1.0 * is_kept)
    assert model.score(frame, y, 1.0 * is_kept) == model.score(frame[is_kept], y[is_kept])
    with pytest.raises(ValueError, match="'rank' holds the category 3"):
        model.fit(frame.assign(x=frame["x"].where(is_kept)), y).predict(frame)


def test_partial_fit_learns_an_unknown_level():
    frame, y = make_ranks()
    is_early = (frame["rank"] != 3).to_numpy()
    model = SGDLogisticRegression(C=np.inf, random_state=0).fit(frame[is_early], y[is_early])
    assert model.partial_fit(frame, y).coef_.shape == (1, 4)
    assert model.predict_proba(frame[~is_early])[:, 1].mean() < 0.5
