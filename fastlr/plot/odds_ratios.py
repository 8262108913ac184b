"""A forest plot of odds ratios and their confidence intervals."""

__lazy_modules__ = ["matplotlib", "matplotlib.axes"]

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from fastlr.inference import Summary
from fastlr.plot.style import COLOURS, escape_mathtext, resolve_axes

_MAX_ROWS = 60
_MAX_NAME_LENGTH = 40
_MAX_TICK_COUNT = 7
_MAX_LOG_ODDS = np.log(1e12)  # larger magnitudes are clipped, and drawn as arrowheads


def coefficients(summary: Summary, *, ax: Axes | None = None) -> Axes:
    """Draw each odds ratio and its confidence interval, on a logarithmic scale.

    Intercepts are omitted, since they are odds and not ratios. With more than 60 coefficients,
    the 60 with the largest ``abs(z)`` are drawn.

    Parameters
    ----------
    summary : Summary
        The result of ``model.summary``.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    if not isinstance(summary, Summary):
        raise TypeError(f"Pass the result of model.summary(X, y), not {type(summary).__name__}.")
    slopes = np.flatnonzero(~summary.is_intercept)
    selected = np.sort(slopes[np.argsort(-np.abs(summary.z[slopes]), kind="stable")[:_MAX_ROWS]])
    is_identified = ~np.isnan(summary.std_err[selected])
    log_odds = np.column_stack([summary.coef, summary.conf_int])[selected[is_identified]]
    ratios, lower, upper = np.exp(log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)).T
    rows = np.flatnonzero(is_identified)

    ax = resolve_axes(ax, height=1.4 + 0.25 * max(len(selected), 4))
    ax.axvline(1, color="0.4", linewidth=0.8, linestyle="--")
    ax.hlines(rows, lower, upper, color=COLOURS[0])
    for marker, mask in (
        ("o", np.abs(log_odds[:, 0]) < _MAX_LOG_ODDS),
        (">", log_odds[:, 0] >= _MAX_LOG_ODDS),
        ("<", log_odds[:, 0] <= -_MAX_LOG_ODDS),
    ):
        ax.plot(ratios[mask], rows[mask], marker, color=COLOURS[0], markersize=5)
    labels = map(_format_label, summary.names[selected], is_identified, strict=True)
    ax.set_yticks(np.arange(len(selected)), list(labels))
    _set_log_scale(ax)
    truncated_label = f"coefficient ({len(selected)} of {len(slopes):,}, by largest |z|)"
    ax.set(
        xlabel=f"odds ratio per unit, with {100 * (1 - summary.alpha):.10g}% interval",
        ylabel=truncated_label if len(selected) < len(slopes) else "coefficient",
        ylim=(max(len(selected), 1) - 0.5, -0.5),
    )
    ax.set_title(escape_mathtext(summary.title), fontsize="medium")
    return ax


def _format_label(name: str, is_identified: bool) -> str:
    half = _MAX_NAME_LENGTH // 2
    label = name if len(name) <= _MAX_NAME_LENGTH else f"{name[:half]}…{name[-half:]}"
    return escape_mathtext(label if is_identified else f"{label} (not identified)")


def _choose_ticks(low: float, high: float) -> np.ndarray:
    """Return round values for a logarithmic axis, which are counted from 1 and so include it."""
    decades = np.log10(high / low)
    if decades < 0.8:
        step = np.diff(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low, high))[0]
        return 1 + step * np.arange(np.ceil((low - 1) / step), (high - 1) / step)
    exponents = np.arange(np.floor(np.log10(low)), np.log10(high))
    if decades < 3:
        ticks = np.outer(10**exponents, [1, 2, 5]).ravel()
    else:
        ticks = 10 ** exponents[exponents % np.ceil(decades / _MAX_TICK_COUNT) == 0]
    return ticks[(low <= ticks) & (ticks <= high)]


def _set_log_scale(ax: Axes) -> None:
    """Make the x-axis logarithmic, with decimal tick labels even if it spans under a decade."""
    ax.set_xscale("log")
    decades = np.ptp(np.log10(ax.get_xlim()))
    ax.set_xticks(_choose_ticks(*ax.get_xlim()))
    ax.xaxis.set_major_formatter("{x:.9g}" if decades < 3 else "{x:g}")
    ax.xaxis.set_minor_locator(ticker.NullLocator())
    ax.grid(axis="x", alpha=0.25)
