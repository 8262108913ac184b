"""Plots show the input data and the model's predictions."""

import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from matplotlib import pyplot
from matplotlib.colors import to_hex
from sklearn.exceptions import NotFittedError

from fastlr import LogisticRegression, SGDLogisticRegression, plot
from fastlr.datasets import three_blobs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, y = three_blobs(40, random_state=0)
NAMES = ["width", "height"]


@pytest.fixture(autouse=True)
def _use_agg_backend():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def get_region_colours(ax, point):
    """List the colours of the regions that cover a point."""
    regions = [region for region in ax.collections if region.filled]
    covering = [region for region in regions if region.get_paths()[0].contains_point(point)]
    return [to_hex(region.get_facecolor()[0]) for region in covering]


def get_legend_colours(ax):
    handles = ax.get_legend().legend_handles
    return dict(
        zip(get_legend_labels(ax), (to_hex(handle.get_color()) for handle in handles), strict=True)
    )


@pytest.mark.parametrize(
    ("convert", "names"),
    [
        (np.asarray, ["x0", "x1"]),
        (np.ndarray.tolist, ["x0", "x1"]),
        (scipy.sparse.csr_array, ["x0", "x1"]),
        (pd.DataFrame, ["x0", "x1"]),
        (lambda X: pd.DataFrame(X, columns=NAMES), NAMES),
        (lambda X: pl.DataFrame(X, schema=NAMES), NAMES),
    ],
    ids=["array", "list", "sparse", "unnamed", "pandas", "polars"],
)
def test_every_container_gives_the_same_points(convert, names):
    model = LogisticRegression().fit(convert(X), y)
    for ax in plot.data(convert(X), y), plot.decision_boundary(model, convert(X), y):
        assert [ax.get_xlabel(), ax.get_ylabel()] == names
        assert len(ax.lines) == 3
        for label, line in enumerate(ax.lines):
            np.testing.assert_array_equal(line.get_xydata(), X[y == label])


@pytest.mark.parametrize(
    "estimator",
    [LogisticRegression, partial(SGDLogisticRegression, max_iter=20, tol=None)],
    ids=["exact", "sgd"],
)
@pytest.mark.parametrize("multi_class", ["multinomial", "ovr", "ovo"])
def test_regions_have_the_colour_of_the_predicted_class(estimator, multi_class):
    labels = np.array(["pear", "apple", "fig"])[y]
    model = estimator(multi_class=multi_class, random_state=0).fit(X, labels)
    ax = plot.decision_boundary(model, X, labels)
    colours = get_legend_colours(ax)
    probes = np.random.default_rng(0).uniform(X.min(axis=0), X.max(axis=0), (200, 2))
    matches = [
        get_region_colours(ax, probe) == [colours[f"class {label}"]]
        for probe, label in zip(probes, model.predict(probes), strict=True)
    ]
    assert np.mean(matches) >= 0.99  # a probe may be within one grid cell of a boundary


def test_held_out_points_are_outlined_visible_and_scored():
    X_test = np.array([[5, 5], [50, 50], [0, -2], [-4, 4]])
    y_test = [0, 0, 1, 1]
    ax = plot.decision_boundary(LogisticRegression().fit(X, y), X, y, X_test, y_test)
    outlined = [line.get_xydata() for line in ax.lines if line.get_markeredgewidth()]
    np.testing.assert_array_equal(np.vstack(outlined), X_test)
    assert ax.get_xlim()[1] > 50
    assert ax.get_title() == "Test accuracy 75.00%"
    assert get_legend_labels(ax) == ["class 0", "class 1", "class 2", "training", "test"]


def test_points_match_their_region_when_classes_are_missing_or_new():
    points = [[-4, 4], [0, -2]]
    ax = plot.decision_boundary(LogisticRegression().fit(X, y), points, [2, 7])
    assert get_region_colours(ax, points[0]) == [to_hex(ax.lines[0].get_color())]
    assert get_legend_labels(ax) == ["class 0", "class 1", "class 2", "class 7"]


def test_a_single_point_is_inside_a_single_region():
    ax = plot.decision_boundary(LogisticRegression().fit(X, y), [[5, 5]], [0])
    assert get_region_colours(ax, (5, 5)) == [get_legend_colours(ax)["class 0"]]


@pytest.mark.parametrize("label_pair", [(False, True), (-1.0, 1.0), ("$^$", "_b")])
def test_any_labels_can_be_rendered(label_pair):
    labels = pd.Series(np.where(y == 0, *label_pair))
    ax = plot.decision_boundary(LogisticRegression().fit(X, labels), X, labels)
    ax.figure.canvas.draw()
    assert [text.replace("\\", "") for text in get_legend_labels(ax)] == [
        f"class {name}" for name in label_pair
    ]


def test_many_classes_have_distinct_styles_and_legend_is_outside_the_axes():
    ax = plot.data(X, np.arange(len(X)) % 40)
    assert len({(line.get_color(), line.get_marker()) for line in ax.lines}) == 40
    ax.figure.canvas.draw()
    legend = ax.get_legend().get_window_extent()
    assert ax.bbox.x1 <= legend.x0 < legend.x1 <= ax.figure.bbox.x1
    assert legend.y0 >= 0


@pytest.mark.parametrize(
    ("model", "unit", "curves"),
    [
        (LogisticRegression(), "iteration", ["loss"]),
        (SGDLogisticRegression(max_iter=5, tol=None), "epoch", ["loss", "accuracy"]),
    ],
)
def test_history_draws_every_recorded_curve(model, unit, curves):
    ax = plot.history(model.fit(X, y))
    assert ax.get_xlabel() == unit
    assert get_legend_labels(ax.figure.axes[-1]) == curves
    for curve_ax, name in zip(ax.figure.axes, curves, strict=True):
        assert curve_ax.get_ylabel() == name
        np.testing.assert_array_equal(curve_ax.lines[0].get_ydata(), model.history_[name])


def test_given_axes_are_used_and_returned():
    model = LogisticRegression().fit(X, y)
    figure, (left, middle, right) = pyplot.subplots(ncols=3)
    assert plot.data(X, y, ax=left) is left
    assert plot.history(model, ax=middle) is middle
    assert plot.decision_boundary(model, X, y, ax=right) is right
    assert all(ax.lines for ax in figure.axes)
    assert pyplot.get_fignums() == [figure.number]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X[:, :1], y), "X must have exactly two columns.*has 1"),
        ((X, y, np.hstack([X, X]), y), "X_test must have exactly two columns.*has 4"),
        ((X, y, X), "both X_test and y_test"),
        ((X, y[1:]), "inconsistent numbers of samples"),
        ((X * [1, np.nan], y), "NaN in column 1"),
    ],
)
def test_invalid_input_raises_before_creating_a_figure(arguments, message):
    with pytest.raises(ValueError, match=message):
        plot.decision_boundary(LogisticRegression().fit(X, y), *arguments)
    assert not pyplot.get_fignums()


def test_unfitted_model_raises():
    with pytest.raises(NotFittedError):
        plot.history(LogisticRegression())
    with pytest.raises(NotFittedError):
        plot.decision_boundary(LogisticRegression(), X, y)


def test_matplotlib_is_imported_lazily_and_the_error_names_the_extra():
    script = (
        "import sys; sys.modules['matplotlib'] = None\n"
        "from fastlr import plot; print('imported'); plot.data([[0, 0]], [0])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "imported\n"
    assert 'pip install ".[plot]"' in result.stderr.splitlines()[-1]


def test_missing_value_error_names_no_parameter_of_the_estimators():
    with pytest.raises(ValueError, match=r"NaN in column 1, first at row 0, .* Remove the") as info:
        plot.data(X * [1, np.nan], y)
    assert "missing=" not in str(info.value)
    with pytest.raises(ValueError, match=r"y has a missing label, first at row 2, .* Remove the"):
        plot.data(X, np.where(np.arange(len(y)) == 2, np.nan, y))
