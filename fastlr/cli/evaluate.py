"""``fastlr evaluate``."""

import argparse
import contextlib
import functools
import re
import sys
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from fastlr.backends import EncodedRows, map_partitions
from fastlr.cli import inputs
from fastlr.cli.predict import add_model_arguments, load_model
from fastlr.errors import Argument, InputError, Message, Parameter, Row, format_list
from fastlr.estimators.model import FittedModel
from fastlr.interfaces import Prediction

_EPSILON = np.finfo(np.float64).eps  # scikit-learn's log loss clips probabilities by this much
_MAX_BATCH_PROBABILITIES = 1 << 22
_NUMBER_OR_BOOLEAN = re.compile(r"[-+]?[\d.]+|True|False")


class ChunkMetrics(NamedTuple):
    """The contribution of one chunk to the metrics."""

    row_count: int
    sums: np.ndarray  # (4,): the weight; weighted correct predictions, log loss and squared error
    ranked_rows: list[np.ndarray]  # for each of two classes, (2, row): probabilities and weights


def add_command(commands: Any) -> None:
    """Add the subcommand to `commands`."""
    parser = commands.add_parser(
        "evaluate",
        help="score a model on labelled data",
        description="Print the accuracy, log loss, Brier score and, for two classes, ROC AUC.",
        epilog="example: fastlr evaluate late.fastlr last_week.csv --target late",
        argument_default=argparse.SUPPRESS,
    )
    add_model_arguments(parser)
    add = parser.add_argument
    add(
        "-t",
        "--target",
        metavar="COLUMN",
        help="the true labels, of the fit's --target-type; LIBSVM files need none",
    )
    inputs.add_weights_argument(add)
    inputs.add_data_arguments(parser)
    parser.set_defaults(run=run, parser=parser, target=None, sample_weight=None)


def run(arguments: argparse.Namespace) -> None:
    """Print the metrics, from one pass over the data."""
    model, has_probabilities = load_model(arguments)
    arguments.target = inputs.parse_target(arguments.target, model.target_type)
    if model.target_type == "classes" and any(
        isinstance(k, str) and _NUMBER_OR_BOOLEAN.fullmatch(k) for k in model.classes
    ):
        arguments.categorical = [arguments.target] if arguments.target else []  # read it as text
    with inputs.open_data(arguments, sys.stderr.isatty() and not arguments.quiet) as (data, _):
        if arguments.target is None and not data.has_labels:
            arguments.parser.error("name the column of true labels with --target")
        evaluate = functools.partial(_evaluate_chunk, model, has_probabilities)
        columns = arguments.target, arguments.sample_weight, arguments.offset
        with contextlib.closing(map_partitions(evaluate, model.schema, data, *columns)) as results:
            chunks = list(results)
    metrics = _compute_metrics(chunks, model, has_probabilities)
    print(f"{'rows':<13}{sum(chunk.row_count for chunk in chunks):,}")
    for name, value in metrics.items():
        print(f"{name:<13}{value:.8g}")


def _evaluate_chunk(
    model: FittedModel, has_probabilities: bool, X: Any, y: Any, sample_weight: Any, offset: Any
) -> ChunkMetrics:
    encoded = model.encode_rows(X, y, sample_weight, offset, may_drop=True)
    kept = (
        np.arange(X.shape[0]) if encoded.is_dropped is None else np.flatnonzero(~encoded.is_dropped)
    )
    if not (row_count := len(kept)):
        return ChunkMetrics(0, np.zeros(4), [np.empty((2, 0))] * 2)
    weights = encoded.weights[kept] if len(encoded.weights) else np.ones(row_count)
    if model.is_multilabel:
        return ChunkMetrics(row_count, _sum_multilabel_metrics(model, encoded, kept, weights), [])
    if encoded.matrix is None:
        labels = _find_known_labels(model, y, kept, encoded)
    else:
        positions, labels, weights = encoded.expand_targets(kept)
        kept = kept[positions]
    predicted = model.predict_encoded(Prediction.LABELS, encoded)[kept]
    sums = np.array([weights.sum(), weights @ (predicted == labels), 0, 0])
    if not has_probabilities:
        return ChunkMetrics(row_count, sums, [])
    # For each row: the probability of its label, of class 1, and the sum of squared errors.
    true, positive, squared_errors = np.empty((3, len(kept)))
    batch_size = max(_MAX_BATCH_PROBABILITIES // len(model.classes), 1)
    for start in range(0, len(kept), batch_size):
        rows = slice(start, start + batch_size)
        errors = model.make_predictor().predict(
            Prediction.PROBABILITIES, encoded, model.n_jobs, kept[rows]
        )
        label_entries = np.arange(len(errors)), labels[rows]
        true[rows] = errors[label_entries]
        positive[rows] = errors[:, 1]
        errors[label_entries] -= 1
        squared_errors[rows] = np.vecdot(errors, errors)
    sums[2:] = weights @ -np.log(true.clip(_EPSILON, 1 - _EPSILON)), weights @ squared_errors
    if len(model.classes) > 2:
        return ChunkMetrics(row_count, sums, [])
    ranked = np.array([positive, weights])
    return ChunkMetrics(row_count, sums, [ranked[:, labels == 0], ranked[:, labels == 1]])


def _sum_multilabel_metrics(
    model: FittedModel, rows: EncodedRows, kept: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return `ChunkMetrics.sums`. The log loss and the squared error are means over the labels."""
    assert rows.matrix is not None
    matrix = rows.matrix.take(kept)
    margins = model.predict_encoded(Prediction.SCORES, rows)[kept]
    true = expit(np.where(matrix.values, margins, -margins))
    losses = -np.log(true.clip(_EPSILON, 1 - _EPSILON)).mean(axis=1)
    accuracies = matrix.compute_accuracies(margins > 0)
    return (
        np.array([np.ones(len(kept)), accuracies, losses, np.mean((1 - true) ** 2, axis=1)])
        @ weights
    )


def _find_known_labels(
    model: FittedModel, y: np.ndarray, kept: np.ndarray, rows: EncodedRows
) -> np.ndarray:
    """Return each label's index among the model's classes. An unknown one has no probability."""
    labels = model.find_class_indices(y, len(y), rows.is_dropped)[kept]
    if labels.min() < 0:
        row = kept[labels.argmin()]
        raise InputError(
            t"{Argument('y')} has the label {y.item(row)!r} at row {Row(row)}, which the model "
            t"does not know. Its classes are {format_list(model.classes.tolist())}."
        )
    return labels


def _compute_metrics(
    chunks: list[ChunkMetrics], model: FittedModel, has_probabilities: bool
) -> dict[str, float]:
    total_weight, *sums = sum((chunk.sums for chunk in chunks), np.zeros(4))
    model.require_scored_weight(total_weight)
    accuracy, log_loss, squared_error = np.divide(sums, total_weight)
    if not has_probabilities:
        message = Message(
            t"Hard votes are not probabilities, so only the accuracy is defined. For the other "
            t"metrics, fit with {Parameter('voting', 'soft')}."
        )
        warnings.warn(UserWarning(message), stacklevel=1)
        return {"accuracy": accuracy}
    metrics = {"accuracy": accuracy, "log loss": log_loss, "Brier score": squared_error}
    if len(model.classes) == 2 and not model.is_multilabel:
        metrics["Brier score"] /= 2  # as in scikit-learn, only the positive class counts
        metrics["ROC AUC"] = _compute_roc_auc(*zip(*(c.ranked_rows for c in chunks), strict=True))
    return metrics


def _compute_roc_auc(negatives: Iterable[np.ndarray], positives: Iterable[np.ndarray]) -> float:
    """Return the weighted fraction of pairs that are ranked correctly; a tie counts as half.

    Each argument has an array of shape (2, row) per chunk: the probabilities and the weights.
    """
    scores, weights = np.hstack(list(negatives))
    order = scores.argsort()
    scores[:] = scores[order]
    weight_below = np.cumulative_sum(weights[order], include_initial=True)
    correct_weight = positive_weight = 0.0
    for chunk_scores, chunk_weights in positives:
        below = weight_below[scores.searchsorted(chunk_scores, "left")]
        below_or_tied = weight_below[scores.searchsorted(chunk_scores, "right")]
        correct_weight += chunk_weights @ (below + below_or_tied) / 2
        positive_weight += chunk_weights.sum()
    if not (pair_weight := positive_weight * weight_below[-1]):
        warnings.warn("ROC AUC is undefined, since the data has only one class.", stacklevel=1)
        return np.nan
    return correct_weight / pair_weight
