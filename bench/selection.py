"""Approximate leave-one-out against five folds and against exact leave-one-out.

python -m bench.selection --data DIRECTORY
"""

import argparse
import itertools
import warnings
from pathlib import Path

import numpy as np
from sklearn.model_selection import LeaveOneOut

from bench.measurement import print_header, print_row
from bench.problems import load_dataset, load_standardised
from bench.strategies import time_after_warmup
from fastlr import LogisticRegressionCV

PENALTIES = {"L2": 0.0, "L1": 1.0}
WIDE_SHAPES = [(100, 30), (100, 100), (100, 300), (60, 500), (80, 1000)]
RATIO_EDGES = [0, 0.25, 0.5, 1, np.inf]


def compare_times(name, X, y, **options):
    """Print a row with the time and the chosen C of five folds and of leave-one-out."""
    models = [LogisticRegressionCV(cv=cv, **options) for cv in (5, "loo")]
    fold_seconds, loo_seconds = (time_after_warmup(model.fit, X, y) for model in models)
    ratio = f"{fold_seconds / loo_seconds:.1f}x"
    chosen = (f"{model.C_:.3g}" for model in models)
    print_row(name, f"{fold_seconds:.3g}", f"{loo_seconds:.3g}", ratio, *chosen)


def compare_losses(class_count, penalty):
    """Print a row with the relative errors of the approximate log loss, on 200 x 20."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 20))
    margins = X @ rng.normal(size=(20, class_count)) / np.sqrt(20)
    y = (margins + rng.gumbel(size=margins.shape)).argmax(axis=1)
    model = LogisticRegressionCV(cv="loo", l1_ratios=[PENALTIES[penalty]]).fit(X, y)
    scores = model.scores_.ravel()
    exact_scores = model.set_params(cv=LeaveOneOut()).fit(X, y).scores_.mean(axis=0).ravel()
    errors = np.abs(scores / exact_scores - 1)
    print_row(
        f"{class_count} classes, {penalty}", f"{errors[scores.argmax()]:.2%}", f"{errors.max():.2%}"
    )


def compare_wide_losses():
    """Print the relative errors under L1, by non-zero coefficients per row of the smaller class."""
    ratios = []
    errors = []
    for (row_count, column_count), seed in itertools.product(WIDE_SHAPES, range(5)):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(row_count, column_count))
        y = X[:, :5].sum(axis=1) + rng.logistic(size=row_count) > 0
        model = LogisticRegressionCV(cv="loo", l1_ratios=[1.0]).fit(X, y)
        scores = model.scores_.ravel()
        counts = np.count_nonzero(model.coefs_paths_[0, 0, :, 0, :-1], axis=1)
        ratios.extend(counts / np.bincount(y).min())
        exact_scores = model.set_params(cv=LeaveOneOut()).fit(X, y).scores_.mean(axis=0).ravel()
        errors.extend(np.abs(scores / exact_scores - 1))
    print_header("L1, non-zero coefficients per row", "Candidates", "Median error", "Largest error")
    bins = np.digitize(ratios, RATIO_EDGES)
    for index, (lower, upper) in enumerate(itertools.pairwise(RATIO_EDGES), 1):
        values = np.array(errors)[bins == index]
        cells = (f"{error:.1%}" for error in (np.median(values), values.max()))
        print_row(f"{lower} to {upper}", str(len(values)), *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="holds flights.npz")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print_header("10 values of C", "5 folds, s", "loo, s", "Ratio", "C of 5 folds", "C of loo")
    X, y = load_dataset(options.data, "flights")
    for penalty, l1_ratio in PENALTIES.items():
        compare_times(f"flights, {penalty}", X, y, l1_ratios=[l1_ratio])
    X, y = load_standardised(options.data, "flights")
    compare_times("scaled flights, scikit-learn's grid", X, y, Cs=np.logspace(-4, 4, 10))
    print_header("200 x 20", "Error at the chosen C", "Largest error on the grid")
    for class_count in (2, 3):
        for penalty in PENALTIES:
            compare_losses(class_count, penalty)
    compare_wide_losses()


if __name__ == "__main__":
    main()
