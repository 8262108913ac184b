"""The cost of each ``target_type``: ``python -m bench.targets --data DIRECTORY``.

Counts and probabilities are compared with labels from the same model on the same rows. Fifty labels
on news20 are compared with scikit-learn's ``OneVsRestClassifier``.
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse, special
from sklearn import linear_model
from sklearn.multiclass import OneVsRestClassifier
from threadpoolctl import threadpool_limits

from bench.measurement import print_header, print_row
from bench.problems import (
    compute_objective,
    load_dataset,
    load_news,
    make_correlated_data,
    make_embedding_data,
)
from fastlr import LogisticRegression

MAX_TRIALS = 10
LABEL_COUNT = 50
TEXT_C = 10.0
PEER_OPTIONS = {
    "lbfgs, the default": {},
    "liblinear": {"solver": "liblinear"},
}


def time_calls(functions, clock, round_count):
    """Return the shortest time of each of `functions`, which take turns."""
    times = np.empty((round_count, len(functions)))
    for index in np.ndindex(times.shape):
        start = clock()
        functions[index[1]]()
        times[index] = clock() - start
    return times.min(axis=0)


def compare_soft_targets(name, X, y, clock, n_jobs):
    """Draw counts and noisy probabilities from the model of the labels `y`, and time the fits."""
    rng = np.random.default_rng(0)
    log_probabilities = LogisticRegression().fit(X, y).predict_log_proba(X)
    noisy = special.softmax(log_probabilities + rng.normal(size=log_probabilities.shape), axis=1)
    trials = rng.integers(1, MAX_TRIALS + 1, size=len(y))
    targets = {
        "classes": y,
        "counts": rng.multinomial(trials, special.softmax(log_probabilities, axis=1)),
        "probabilities": noisy[:, 1].copy() if noisy.shape[1] == 2 else noisy,
    }
    models = [LogisticRegression(target_type=kind, n_jobs=n_jobs) for kind in targets]
    fits = [partial(model.fit, X, targets[model.target_type]) for model in models]
    times = time_calls(fits, clock, round_count=5)
    assert all(model.converged_ for model in models)
    ratios = (f"{seconds:.3f} ({seconds / times[0]:.2f}x)" for seconds in times[1:])
    print_row(name, f"{times[0]:.3f}", *ratios)


def make_topic_labels(groups):
    """Return sparse labels: the 20 newsgroups, and random unions of 2 to 5 of them."""
    rng = np.random.default_rng(0)
    members = np.eye(groups.max() + 1, LABEL_COUNT, dtype=np.int64)
    for label in range(len(members), LABEL_COUNT):
        members[rng.choice(len(members), rng.integers(2, 6), replace=False), label] = 1
    return sparse.csr_array(members[groups])


def compute_objectives(X, y, coef, intercept):
    """Return the objective of each label's binary model."""
    return np.array(
        [
            compute_objective(X, column, row[None], np.ravel(value), TEXT_C, 0.0)
            for column, row, value in zip(y.toarray().T, coef, intercept, strict=True)
        ]
    )


def compare_multilabel(X, y, clock, n_jobs):
    model = LogisticRegression(target_type="multilabel", C=TEXT_C, n_jobs=n_jobs)
    (seconds,) = time_calls([partial(model.fit, X, y)], clock, round_count=3)
    optima = compute_objectives(X, y, model.coef_, model.intercept_)
    print_header(f"{LABEL_COUNT} labels on news20", "Fit (s)", "Ratio", "Largest relative gap")
    print_row("fastlr", f"{seconds:.2f}", "1", f"{model.gap_:.0e}")
    for name, options in PEER_OPTIONS.items():
        binary = linear_model.LogisticRegression(alpha=1 / TEXT_C, **options)
        peer = OneVsRestClassifier(binary, n_jobs=n_jobs or -1)
        (peer_seconds,) = time_calls([partial(peer.fit, X, y)], clock, round_count=1)
        coef = [each.coef_[0] for each in peer.estimators_]
        values = compute_objectives(X, y, coef, [each.intercept_ for each in peer.estimators_])
        cells = f"{peer_seconds:.2f}", f"{peer_seconds / seconds:.1f}"
        print_row(f"OneVsRestClassifier, {name}", *cells, f"{(values / optima - 1).max():.0e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds the .npz data sets")
    parser.add_argument("--serial", action="store_true", help="measure CPU time on one thread")
    parser.add_argument("--only", choices=("soft", "multilabel"))
    arguments = parser.parse_args()
    timing = (time.process_time, 1) if arguments.serial else (time.perf_counter, None)
    threadpool_limits(timing[1])
    warnings.filterwarnings("ignore", "The solver 'liblinear' was deprecated")
    text, groups = load_news(arguments.data)
    if arguments.only != "multilabel":
        print_header("Data", "Labels (s)", "Counts (s)", "Probabilities (s)")
        compare_soft_targets("1M x 20", *make_correlated_data(1_000_000, 20, 0.5), *timing)
        compare_soft_targets("500k x 100", *make_correlated_data(500_000, 100, 0.5), *timing)
        compare_soft_targets("flights", *load_dataset(arguments.data, "flights"), *timing)
        compare_soft_targets("100k x 50, 5 classes", *make_embedding_data(100_000, 50, 5), *timing)
        compare_soft_targets("news20, 2 classes", text, (groups < 10) * 1, *timing)
        print()
    if arguments.only != "soft":
        compare_multilabel(text, make_topic_labels(groups), *timing)


if __name__ == "__main__":
    main()
