"""The demo: tutorials on synthetic data, a real data set, and a timing against scikit-learn."""

__lazy_modules__ = ["matplotlib"]

import dataclasses
import timeit
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import pyplot
from sklearn import linear_model
from sklearn.datasets import load_breast_cancer, make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

from fastlr import LogisticRegression, SGDLogisticRegression, datasets, plot
from fastlr.functions import loss_and_gradient, sigmoid

_SEED = 42
_POINTS_PER_CLASS = 1000
_TIMED_COLUMNS = 25  # a million rows take 200 MB, and one of scikit-learn's solvers copies them
_INFERENCE_COLUMNS = (  # in the order of the data set
    "mean radius",
    "mean texture",
    "mean smoothness",
    "mean concavity",
    "mean symmetry",
    "mean fractal dimension",
)
_NOTES = """\
train, test: accuracy. objective: the penalised mean loss, which both libraries minimise.
gap: (objective - best) / best, where best is the lowest of these fits and one at tight tolerance.
seconds: the second of two fits, so compilation is excluded."""

# The tutorials' optimiser: a constant learning rate, no penalty and no early stopping.
_make_sgd = partial(SGDLogisticRegression, C=np.inf, tol=None, random_state=_SEED)


class ResultRow(NamedTuple):
    """The table row of one fit."""

    fit: str
    train: str = ""
    test: str = ""
    objective: str = ""
    gap: str = ""
    seconds: str = ""

    def __str__(self) -> str:
        return "  {:<42}{:>9}{:>9}{:>13}{:>9}{:>9}".format(*self).rstrip()


class FigureSpec(NamedTuple):
    """A deferred plot: `draw` returns its axes, and `name` gives its file name."""

    name: str
    title: str
    draw: partial[Any]


class Section(NamedTuple):
    """The results on one data set."""

    title: str
    rows: list[ResultRow]
    figures: list[FigureSpec]


class Split(NamedTuple):
    """Training and test data, in the order that ``train_test_split`` returns."""

    X: np.ndarray
    X_test: np.ndarray
    y: np.ndarray
    y_test: np.ndarray


def run(output_directory: str | Path, n_rows: int = 1_000_000) -> None:
    """Print each section of the results table when it is ready, then save the figures.

    Parameters
    ----------
    output_directory : str or Path
        Receives the figures as PNG files. It is created if it does not exist.
    n_rows : int, default=1_000_000
        The number of rows in the timed fit.
    """
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    print("The first run compiles the kernels, which takes a while. Later runs reuse them.\n")
    print(ResultRow("", *ResultRow._fields[1:]), flush=True)
    figures = []
    for run_section in (
        run_two_blobs,
        run_three_blobs,
        run_ten_steps,
        run_breast_cancer,
        run_inference,
        partial(time_large_fit, n_rows),
    ):
        section = run_section()
        print(section.title, *section.rows, sep="\n", flush=True)
        figures += section.figures
    print(f"\n{_NOTES}\n", flush=True)
    for figure in figures:  # last, so that the table is printed even without matplotlib
        _save_figure(figure, output_directory)
    print(f"Saved {len(figures)} figures in {output_directory}")


def run_two_blobs() -> Section:
    """Run the binary tutorial: gradient descent, noisy SGD and the exact fit."""
    make_sgd = partial(_make_sgd, init="normal")
    models = {
        "gradient descent": make_sgd(learning_rate=1.0, batch_size=None, max_iter=300),
        "noisy minibatch SGD": make_sgd(learning_rate=0.1, batch_size=32, noise=0.1, max_iter=30),
        "exact fit": LogisticRegression(),
    }
    return _run_tutorial("Two blobs", *datasets.two_blobs(_POINTS_PER_CLASS, _SEED), models)


def run_three_blobs() -> Section:
    """Run the multiclass tutorial with each strategy."""
    models = {
        "softmax": LogisticRegression(multi_class="multinomial"),
        "one-vs-rest": LogisticRegression(multi_class="ovr"),
        "one-vs-one": LogisticRegression(multi_class="ovo"),
    }
    return _run_tutorial("Three blobs", *datasets.three_blobs(_POINTS_PER_CLASS, _SEED), models)


def run_ten_steps() -> Section:
    """Run the multiclass tutorial's ten steps of softmax gradient descent."""
    X, y = make_classification(
        n_samples=200,
        n_features=20,
        n_redundant=0,
        n_classes=3,
        n_informative=4,
        n_clusters_per_class=1,
        random_state=_SEED,
    )
    model = _make_sgd(learning_rate=0.001, batch_size=None, max_iter=10)
    row = _fit_and_score("softmax gradient descent, 10 steps", model, _split_data(X, y))
    figure = FigureSpec(
        "ten-steps-history", "Softmax gradient descent", partial(plot.history, model)
    )
    return Section(f"make_classification, {_format_shape(X)}", [row], [figure])


def run_breast_cancer() -> Section:
    """Fit real data with very different column scales, with both libraries at their defaults."""
    X, y = load_breast_cancer(return_X_y=True)
    split = _split_data(X, y)
    models = {"fastlr": LogisticRegression(), "scikit-learn": linear_model.LogisticRegression()}
    rows = [_fit_and_score(name, model, split) for name, model in models.items()]
    rows = _add_objectives(rows, list(models.values()), split.X, split.y)
    return Section(f"Breast cancer, unscaled, {_format_shape(X)}", rows, [])


def run_inference() -> Section:
    """Fit six standardised columns without a penalty, and plot their odds ratios."""
    data = load_breast_cancer()
    X = scale(data.data[:, np.isin(data.feature_names, _INFERENCE_COLUMNS)])
    split = _split_data(X, data.target_names[data.target])
    model = LogisticRegression(C=np.inf)
    row = _fit_and_score("no penalty, with odds ratios", model, split)
    names = np.array(["intercept", *_INFERENCE_COLUMNS])  # arrays have none, and pandas is optional
    table = dataclasses.replace(model.summary(split.X, split.y), names=names)
    title = "Breast cancer, in standard deviations"
    figure = FigureSpec("odds-ratios", title, partial(plot.coefficients, table))
    return Section(f"Breast cancer, standardised, {_format_shape(X)}", [row], [figure])


def time_large_fit(n_rows: int) -> Section:
    """Time a large fit on standardised columns, which are the best case for scikit-learn."""
    X, y = _make_correlated_data(n_rows)
    models = {
        "fastlr": LogisticRegression(),
        "scikit-learn": linear_model.LogisticRegression(),
        "scikit-learn, newton-cholesky": linear_model.LogisticRegression(solver="newton-cholesky"),
    }
    rows = []
    for name, model in models.items():
        label = _fit_model(name, model, X, y)  # warms up kernels, thread pools and memory
        seconds = timeit.timeit(partial(_fit_model, name, model, X, y), number=1)
        rows.append(ResultRow(label, train=f"{model.score(X, y):.2%}", seconds=f"{seconds:.3f}"))
    rows = _add_objectives(rows, list(models.values()), X, y)
    return Section(f"Synthetic, standardised, {_format_shape(X)}", rows, [])


def _run_tutorial(title: str, X: np.ndarray, y: np.ndarray, models: dict[str, Any]) -> Section:
    """Fit each model, and specify plots of its decision regions and, for SGD, its history."""
    split = _split_data(X, y)
    rows = [_fit_and_score(name, model, split) for name, model in models.items()]
    figures = [FigureSpec(title, title, partial(plot.data, X, y))]
    for name, model in models.items():
        caption = f"{title}: {name}"
        draw = partial(plot.decision_boundary, model, **split._asdict())
        figures.append(FigureSpec(caption, caption, draw))
        if isinstance(model, SGDLogisticRegression):
            figures.append(FigureSpec(f"{caption} history", caption, partial(plot.history, model)))
    return Section(f"{title}, {_format_shape(X)}", rows, figures)


def _make_correlated_data(n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Sample standard normal columns with correlation 1/2, and labels from a logistic model."""
    rng = np.random.default_rng(_SEED)
    X = rng.standard_normal((n_rows, _TIMED_COLUMNS))
    X += rng.standard_normal((n_rows, 1))
    X /= np.sqrt(2)
    margins = X @ rng.normal(scale=0.5, size=_TIMED_COLUMNS)
    return X, rng.random(n_rows) < sigmoid(margins)


def _split_data(X: np.ndarray, y: np.ndarray) -> Split:
    return Split(*train_test_split(X, y, test_size=0.3, random_state=_SEED))


def _fit_model(name: str, model: Any, X: np.ndarray, y: np.ndarray) -> str:
    """Fit `model` and return `name`, with a suffix that replaces any ConvergenceWarning."""
    with warnings.catch_warnings(record=True, action="always", category=ConvergenceWarning) as log:
        model.fit(X, y)
    has_warned = any(issubclass(warning.category, ConvergenceWarning) for warning in log)
    return f"{name} (did not converge)" if has_warned else name


def _fit_and_score(name: str, model: Any, split: Split) -> ResultRow:
    """Fit `model` on the training data, and return its training and test accuracy."""
    return ResultRow(
        fit=_fit_model(name, model, split.X, split.y),
        train=f"{model.score(split.X, split.y):.2%}",
        test=f"{model.score(split.X_test, split.y_test):.2%}",
    )


def _add_objectives(
    rows: list[ResultRow], models: list[Any], X: np.ndarray, y: np.ndarray
) -> list[ResultRow]:
    """Add each model's objective, and its relative gap to a reference fit with ``tol=1e-12``."""
    objectives = [
        loss_and_gradient(X, y, model.coef_, model.intercept_, C=1.0)[0]  # every model's default
        for model in [*models, LogisticRegression(tol=1e-12).fit(X, y)]
    ]
    best = min(objectives)
    return [
        row._replace(objective=f"{objective:.8f}", gap=f"{(objective - best) / best:.1e}")
        for row, objective in zip(rows, objectives[:-1], strict=True)
    ]


def _format_shape(X: np.ndarray) -> str:
    return "{:,} rows x {} columns".format(*X.shape)


def _save_figure(figure: FigureSpec, directory: str | Path) -> None:
    ax = figure.draw()  # before any use of pyplot, so that its ImportError names the plot extra
    ax.set_title(f"{figure.title}\n{ax.get_title()}".strip())
    stem = figure.name.lower().replace(":", "").replace(" ", "-")
    ax.figure.savefig(Path(directory, f"{stem}.png"), dpi=110)
    pyplot.close(ax.figure)
