"""`plot.coefficients` shows a summary's odds ratios and confidence intervals."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

from fastlr import LogisticRegression, plot
from tests.support import make_data

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _use_agg_backend():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def plot_summary(X, y, **options):
    summary = LogisticRegression(C=np.inf).fit(X, y).summary(X, y, alpha=0.1)
    ax = plot.coefficients(summary, **options)
    ax.figure.canvas.draw()
    return summary, ax, [label.get_text() for label in ax.get_yticklabels()]


def test_odds_ratios_and_intervals_match_the_summary():
    X, y = make_data(columns=2)
    given_ax = pyplot.subplots()[1]
    summary, ax, labels = plot_summary(
        pd.DataFrame(X, columns=["$a_{$", "b"]).assign(c=1.0), y, ax=given_ax
    )
    assert ax is given_ax
    assert labels == [r"\$a_{\$", "b", "c (not identified)"]
    assert_allclose(ax.lines[1].get_xydata(), np.c_[summary.odds_ratio[1:3], [0, 1]])
    assert_allclose(
        np.array(ax.collections[0].get_segments())[..., 0], np.exp(summary.conf_int[1:3])
    )
    assert ax.get_xscale() == "log"
    assert "90%" in ax.get_xlabel()


def test_only_the_60_most_significant_coefficients_are_plotted():
    X, y = make_data(2000, 35, 3)
    summary, ax, labels = plot_summary(X * 1e-6, y)
    slopes = summary.to_frame()[~summary.is_intercept]
    assert set(labels) == set(slopes.z.abs().nlargest(60).index)
    assert "60 of 70" in ax.get_ylabel()


@pytest.mark.parametrize("scale", [1e-7, 0.07, 0.11, 0.5, 1.3, 3, 70, 1e4])
def test_axis_has_a_labelled_tick_at_one(scale):
    X, y = make_data(columns=3)
    ax = plot_summary(X * scale, y)[1]
    labels = [label.get_text() for label in ax.get_xticklabels()]
    assert "1" in labels
    assert 3 <= len(set(labels)) == len(labels) <= 10


def test_passing_a_model_raises_type_error():
    with pytest.raises(TypeError, match=r"model\.summary"):
        plot.coefficients(LogisticRegression())
