"""The coefficients along a regularisation path, and the validation curve of a cross-validation."""

__lazy_modules__ = ["matplotlib.axes"]

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from sklearn.utils.validation import check_is_fitted

from fastlr.data import to_host
from fastlr.estimators.attributes import get_compact_attribute, has_wide_attribute
from fastlr.estimators.model import get_compact_model
from fastlr.estimators.path import Path
from fastlr.estimators.strategies import name_outputs
from fastlr.plot.style import COLOURS, escape_mathtext, resolve_axes

_MAX_LABELLED_LINES = 6  # each has a distinct colour
_MAX_LINES = 300
_TWO_PANEL_HEIGHT = 6.4  # inches
_PAIR_SEPARATOR = " vs "
_PATH_PANEL_FRACTION = 0.6  # of the height


class _CoefficientPaths(NamedTuple):
    """What is drawn of a `Path` or of a cross-validation."""

    Cs: np.ndarray  # (C,), ascending
    coefs: np.ndarray  # (C, row, column)
    deviations: np.ndarray  # (column,)
    names: np.ndarray  # (column,)
    output_names: list[str]  # (row,)


def path(result: Any, *, standardize: bool = False, ax: Axes | None = None) -> Axes:
    """Draw the coefficients along a path, and for a cross-validation also its validation curve.

    Coefficients are ranked by their largest standardised effect: the coefficient times its
    column's standard deviation. The first 300 are drawn, and the first six are labelled.

    Parameters
    ----------
    result : Path or LogisticRegressionCV
        A fitted model gets two panels. The upper has the mean of the folds' paths at the chosen
        L1 ratio. The lower has the mean score, one standard deviation over the folds, and the
        chosen C.
    standardize : bool, default=False
        Draw the standardised effects, instead of the coefficients in the units of X.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
        Of two panels, the lower one.
    """
    if isinstance(result, Path):
        ax = resolve_axes(ax)
        paths = _CoefficientPaths(
            result.Cs,
            result.used_coefs,
            result.used_deviations,
            result.used_coef_names,
            name_outputs(result.multi_class, result.classes, _PAIR_SEPARATOR),
        )
        _draw_coefficient_paths(ax, paths, standardize)
    else:
        check_is_fitted(result, "scores_")
        ax = resolve_axes(ax, _TWO_PANEL_HEIGHT)
        upper_ax = _split_axes(ax)
        _draw_coefficient_paths(upper_ax, _average_fold_paths(result), standardize)
        upper_ax.axvline(result.C_, color=COLOURS[-1], linestyle="--")
        _draw_validation_curves(ax, result)
    ax.set(xscale="log", xlabel="C (larger is a weaker penalty)")
    return ax


def _split_axes(ax: Axes) -> Axes:
    """Shrink `ax` to the lower part of its area, and return new axes above it with the same x."""
    figure: Any = ax.figure
    if (cell := ax.get_subplotspec()) is None:
        left, bottom, width, height = ax.get_position().bounds
        lower_height = (1 - _PATH_PANEL_FRACTION) * height
        ax.set_position((left, bottom, width, lower_height))
        bounds = left, bottom + lower_height, width, height - lower_height
        upper_ax = figure.add_axes(bounds, sharex=ax)
    else:
        ratios = _PATH_PANEL_FRACTION, 1 - _PATH_PANEL_FRACTION
        grid = cell.subgridspec(2, 1, height_ratios=ratios)
        ax.set_subplotspec(grid[1])
        upper_ax = figure.add_subplot(grid[0], sharex=ax)
    upper_ax.tick_params(which="both", labelbottom=False)
    return upper_ax


def _average_fold_paths(model: Any) -> _CoefficientPaths:
    """Return the mean of ``coefs_paths_`` over the folds, at the ratio nearest to ``l1_ratio_``."""
    values, columns, _ = get_compact_attribute(model, "coefs_paths_")
    fitted = get_compact_model(model)
    schema = fitted.schema
    if columns is not None:
        columns = columns[columns < schema.n_declared_columns]  # without the intercept's
    schema = schema.with_columns(columns)
    deviations = np.ones(schema.n_columns)
    if has_wide_attribute(model, "column_deviations_"):  # older model files lack it
        deviations = get_compact_attribute(model, "column_deviations_").select_columns(columns)
    order = np.argsort(model.Cs_)
    ratio_index = np.abs(model.l1_ratios_ - model.l1_ratio_).argmin()
    coefs = values[:, ratio_index, :, :, : schema.n_columns].mean(axis=0)
    outputs = name_outputs(fitted.multi_class, fitted.classes, _PAIR_SEPARATOR)
    return _CoefficientPaths(model.Cs_[order], coefs[order], deviations, schema.coef_names, outputs)


def _draw_coefficient_paths(ax: Axes, paths: _CoefficientPaths, standardize: bool) -> None:
    Cs, coefs, deviations, names, output_names = paths
    max_effects = np.abs(coefs).max(axis=0) * deviations
    largest = np.argsort(-max_effects, axis=None, kind="stable")[:_MAX_LINES]
    rows, columns = np.unravel_index(largest, max_effects.shape)
    values = coefs[:, rows, columns] * (deviations[columns] if standardize else 1)
    ax.plot(Cs, values[:, _MAX_LABELLED_LINES:], color="0.75", linewidth=0.7)
    for rank, colour in zip(range(len(rows)), COLOURS[:_MAX_LABELLED_LINES], strict=False):
        name = names[columns[rank]]
        if len(output_names) > 1:
            name = f"{output_names[rows[rank]]}: {name}"
        # The leading space keeps the legend from omitting names that start with an underscore.
        ax.plot(Cs, values[:, rank], color=colour, label=f" {escape_mathtext(name)}")
    ax.set_ylabel("coefficient per standard deviation" if standardize else "coefficient")
    ax.grid(alpha=0.25)
    ax.legend(title="largest standardised effects", fontsize="small", title_fontsize="small")


def _draw_validation_curves(ax: Axes, model: Any) -> None:
    order = np.argsort(model.Cs_)
    Cs = model.Cs_[order]
    for index, l1_ratio in enumerate(model.l1_ratios_):
        colour = COLOURS[index % len(COLOURS)]
        scores = np.ma.masked_invalid(to_host(model.scores_)[:, index, order])
        mean = scores.mean(axis=0).filled(np.nan)
        std = scores.std(axis=0).filled(np.nan)
        ax.plot(Cs, mean, "o-", color=colour, markersize=4, label=f"l1_ratio = {l1_ratio:g}")
        ax.fill_between(Cs, mean - std, mean + std, color=colour, alpha=0.2, linewidth=0)
    ax.axvline(model.C_, color=COLOURS[-1], linestyle="--", label=f"chosen C = {model.C_:.3g}")
    name = escape_mathtext("score" if callable(model.scoring) else model.scoring or "accuracy")
    ax.set_ylabel(f"{name}\nmean ± SD over folds" if model.scores_.shape[0] > 1 else name)
    ax.grid(alpha=0.25)
    ax.legend(fontsize="small")
