"""The training history."""

__lazy_modules__ = ["matplotlib.axes", "matplotlib.lines"]

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from sklearn.utils.validation import check_is_fitted

from fastlr.plot.style import COLOURS, resolve_axes

_MAX_MARKERS = 30  # short curves get markers, since a line through one point is invisible


def history(model: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the loss during the fit and, for SGD, the accuracy on a secondary y-axis.

    Parameters
    ----------
    model : LogisticRegression or SGDLogisticRegression
        A fitted estimator.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the loss.
    """
    check_is_fitted(model, "history_")
    loss = model.history_["loss"]
    ax = legend_ax = resolve_axes(ax)
    lines = _draw_metric(ax, loss, "loss", COLOURS[0], "-")
    if len(loss) and 0 < 10 * loss.min() < loss.max():  # the loss spans more than a decade
        ax.set_yscale("log")
    ax.set_xlabel("epoch" if "accuracy" in model.history_ else "iteration")
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.grid(alpha=0.25)
    if "accuracy" in model.history_:
        legend_ax = ax.twinx()
        lines += _draw_metric(legend_ax, model.history_["accuracy"], "accuracy", COLOURS[5], "--")
    legend_ax.legend(handles=lines, loc="center right")
    return ax


def _draw_metric(
    ax: Axes, values: np.ndarray, name: str, colour: str, linestyle: str
) -> list[Line2D]:
    ax.set_ylabel(name, color=colour)
    steps = np.arange(1, len(values) + 1)
    marker = "o" if len(values) <= _MAX_MARKERS else ""
    return ax.plot(steps, values, linestyle, color=colour, marker=marker, markersize=4, label=name)
