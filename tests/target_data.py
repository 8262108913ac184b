"""Counts, probabilities and multilabel targets, and their equivalents with one label per row."""

import numpy as np
from scipy.special import expit, softmax


def make_targets(target_type, rows=200, columns=4, classes=2, seed=0, density=1.0):
    """Return Gaussian X, and a y with a column per class or label. Some counts are all 0."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, columns))
    X *= random.random(X.shape) < density
    scores = X @ random.normal(size=(columns, classes)) / np.sqrt(columns * density)
    if target_type == "multilabel":
        return X, (random.random(scores.shape) < expit(scores - 1)).astype(int)
    if target_type == "counts":
        return X, random.multinomial(random.integers(6, size=rows), softmax(scores, axis=1))
    return X, softmax(scores + random.normal(size=scores.shape), axis=1)


def expand_rows(X, y, sample_weight=None, offset=None):
    """Return the arguments of a fit on labels, with a weighted row for each positive entry of y."""
    rows, labels = np.nonzero(y)
    weights = y[rows, labels] * (1.0 if sample_weight is None else sample_weight[rows])
    return X[rows], labels, weights, None if offset is None else offset[rows]
