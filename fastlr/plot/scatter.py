"""Scatter plots of two-column data, and the decision regions of a model."""

__lazy_modules__ = ["matplotlib.axes", "matplotlib.lines"]

import math
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from sklearn.utils.validation import check_is_fitted

from fastlr.backends import RawRows, take_rows
from fastlr.data import encode_labels, raise_non_finite_error, read_table, select_present, to_array
from fastlr.errors import Column, InputError, Parameter, Row
from fastlr.plot.style import COLOURS, escape_mathtext, resolve_axes

_MARKERS = "os^DvPX<>*p"  # 11 markers and 8 colours are coprime, so 88 classes are distinct
_SUBSET_STYLES: dict[str, dict[str, Any]] = {
    "training": {"markersize": 4.5, "markeredgewidth": 0, "alpha": 0.6},
    "test": {"markersize": 5, "markeredgewidth": 0.7, "markeredgecolor": "black", "zorder": 2.1},
}
_GRID_SIZE = 600  # points per axis: about one per pixel
_MAX_LEGEND_ROWS_INSIDE = 6
_MAX_LEGEND_ROWS_OUTSIDE = 18


class _Points(NamedTuple):
    """Labelled points in the plane."""

    coordinates: np.ndarray  # shape (rows, 2)
    column_names: np.ndarray | None
    classes: list[Any]
    class_indices: np.ndarray  # shape (rows,), indices into `classes`


def data(X: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the points, with a colour and a marker for each class.

    Parameters
    ----------
    X : array, sparse matrix or frame of shape (rows, 2)
        A frame's column names label the axes.
    y : array of shape (rows,)
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    try:
        points = _read_points(X, y, "X")
    except InputError as error:
        if Parameter("missing", "drop") not in error.args[0].parts:  # only estimators have it
            raise
        raise _make_missing_value_error(error) from None
    ax = resolve_axes(ax)
    _draw_scatter(ax, {"training": points}, points.classes)
    return ax


def decision_boundary(
    model: Any, X: Any, y: Any, X_test: Any = None, y_test: Any = None, *, ax: Axes | None = None
) -> Axes:
    """Shade the region in which each class is predicted, and draw the points on top.

    Parameters
    ----------
    model : classifier
        Fitted on two columns, with any strategy.
    X : array, sparse matrix or frame of shape (rows, 2)
        The training points. A frame's column names label the axes. Rows with missing values are
        not drawn, if the model's `missing` accepts them.
    y : array of shape (rows,)
    X_test, y_test : like X and y, optional
        Drawn with outlines. The title gives their accuracy, or without them the training accuracy.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    check_is_fitted(model)
    if (target_type := getattr(model, "target_type", "classes")) != "classes":
        raise InputError(
            t"decision_boundary draws each point in one class, so it does not apply to "
            t"{Parameter('target_type', target_type)}."
        )
    if (X_test is None) != (y_test is None):
        raise InputError("Pass both X_test and y_test, or neither.")
    missing = getattr(model, "missing", "error")
    subsets = {"training": _read_points(X, y, "X", missing)}
    if X_test is None:
        title = f"Training accuracy {model.score(X, y):.2%}"
    else:
        subsets["test"] = _read_points(X_test, y_test, "X_test", missing)
        title = f"Test accuracy {model.score(X_test, y_test):.2%}"
    # The model's classes come first, so that point and region colours agree if y lacks a class.
    observed = [label for points in subsets.values() for label in points.classes]
    classes = list(dict.fromkeys([*model.classes_.tolist(), *observed]))
    grid = _make_grid(np.vstack([points.coordinates for points in subsets.values()]))
    predictions = _predict_grid(model, grid, X, subsets["training"].column_names)

    ax = resolve_axes(ax)
    _draw_regions(ax, grid, predictions)
    _draw_scatter(ax, subsets, classes)
    ax.set_title(title)
    return ax


def _make_missing_value_error(error: InputError) -> InputError:
    cause = t"y has a missing label"
    if error.column is not None:
        cause = t"X contains NaN in column {Column(error.column)}"
    return InputError(
        t"{cause}, first at row {Row(error.row or 0)}, so that point cannot be drawn. Remove the "
        t"incomplete rows from X and y."
    )


def _read_points(X: Any, y: Any, parameter: str, missing: str = "error") -> _Points:
    if missing != "error":  # an incomplete row has no position or no class
        raw = RawRows((X, y, None, None), None, "drop", None)
        if raw.is_dropped is not None:
            X = take_rows(X, np.flatnonzero(~raw.is_dropped))
            y = select_present(to_array(y), raw.is_dropped)
    table = read_table(X)
    if table.n_columns != 2:
        raise InputError(
            t"Invalid {Parameter(parameter)}: {parameter} must have exactly two columns to be "
            t"drawn, but it has {table.n_columns}. Select two, or project onto two, for example "
            t"with sklearn.decomposition.PCA."
        )
    coordinates = (
        table.read_dense_rows(slice(None)) if table.sparse is None else table.sparse.toarray()
    )
    if not np.isfinite(coordinates).all():
        raise_non_finite_error(table)
    classes, class_indices, _ = encode_labels(y, table.n_rows)
    return _Points(coordinates.astype(np.float64), table.names, classes.tolist(), class_indices)


def _make_grid(coordinates: np.ndarray) -> np.ndarray:
    """Return x and y values that cover `coordinates` with a margin, of shape (2, _GRID_SIZE)."""
    low = coordinates.min(axis=0)
    high = coordinates.max(axis=0)
    margin = 0.06 * np.where(high > low, high - low, np.maximum(np.abs(low), 1))
    return np.linspace(low - margin, high + margin, _GRID_SIZE, axis=1)


def _predict_grid(
    model: Any, grid: np.ndarray, X: Any, column_names: np.ndarray | None
) -> np.ndarray:
    """Return each grid point's index into ``classes_``, of shape (_GRID_SIZE, _GRID_SIZE)."""
    X_grid: Any = np.column_stack([values.ravel() for values in np.meshgrid(*grid)])
    if column_names is not None:  # a model that was fitted on a frame expects one
        backend = nw.get_native_namespace(X)
        X_grid = nw.from_numpy(X_grid, list(column_names), backend=backend).to_native()
    return np.searchsorted(model.classes_, model.predict(X_grid)).reshape(_GRID_SIZE, _GRID_SIZE)


def _get_class_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def _draw_regions(ax: Axes, grid: np.ndarray, predictions: np.ndarray) -> None:
    # Contours of the class indices would interpolate a strip of class 1 between classes 0 and 2.
    for index in np.unique(predictions):
        mask = (predictions == index).astype(float)
        colour = _get_class_style(index)["color"]
        ax.contourf(*grid, mask, levels=[0.5, 1.5], colors=colour, alpha=0.16)
        if not mask.all():
            ax.contour(*grid, mask, levels=[0.5], colors="0.35", linewidths=0.7)


def _draw_scatter(ax: Axes, subsets: dict[str, _Points], classes: list[Any]) -> None:
    """Draw the points of each subset, the axis labels and the legend."""
    for subset, points in subsets.items():
        for index, label in enumerate(points.classes):
            style = _get_class_style(classes.index(label)) | _SUBSET_STYLES[subset]
            ax.plot(*points.coordinates[points.class_indices == index].T, linestyle="", **style)
    names = subsets["training"].column_names
    x_label, y_label = ("x0", "x1") if names is None else map(escape_mathtext, names)
    ax.set(xlabel=x_label, ylabel=y_label)
    _add_legend(ax, classes, has_test_points="test" in subsets)


def _add_legend(ax: Axes, classes: list[Any], has_test_points: bool) -> None:
    """Add a legend: inside the axes if it is short, and otherwise to their right."""
    opaque = _SUBSET_STYLES["training"] | {"alpha": 1}
    styles = [
        {"label": f"class {escape_mathtext(label)}", **_get_class_style(index), **opaque}
        for index, label in enumerate(classes)
    ]
    if has_test_points:
        styles += [
            {"label": subset, "color": "grey", "marker": "o", **style}
            for subset, style in _SUBSET_STYLES.items()
        ]
    layout: dict[str, Any] = {"loc": "best"}
    if len(styles) > _MAX_LEGEND_ROWS_INSIDE:
        column_count = math.ceil(len(styles) / _MAX_LEGEND_ROWS_OUTSIDE)
        layout = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": column_count}
    ax.legend(
        handles=[Line2D([], [], linestyle="", **style) for style in styles],
        fontsize="small",
        markerscale=1.4,
        handletextpad=0,
        columnspacing=0.5,
        **layout,
    )
