"""The options of ``fastlr fit``. Each is named after the parameter that it sets."""

import argparse
from collections.abc import Callable
from typing import Any

from fastlr.cli.inputs import COLUMN_LIST, add_weights_argument, format_list_argument, parse_list
from fastlr.errors import Parameter

SEARCH_OPTIONS = {"Cs", "cv", "l1_ratios", "scoring", "selection"}
ESTIMATOR_OPTIONS = SEARCH_OPTIONS | {
    *("C", "bounds", "firth", "penalty_factor"),
    *("batch_size", "init", "learning_rate", "noise", "shuffle"),
}
"""The options that only some of the estimators take."""

_OPTION_NAMES = {
    "y": "target",
    "sample_weight": "weights",
    "fit_intercept": "no-intercept",
    "header": "no-header",
    "shuffle": "no-shuffle",
}


def format_option(parameter: Parameter) -> str:
    """Return the option that sets `parameter`, with its value unless that is a boolean."""
    option = "--" + _OPTION_NAMES.get(parameter.name, parameter.name.replace("_", "-"))
    if isinstance(parameter.value, list):
        value = format_list_argument(parameter.value)
        return f"{option}={value}" if value.lstrip("'").startswith("-") else f"{option} {value}"
    has_value = parameter.value is not ... and not isinstance(parameter.value, bool)
    return f"{option} {parameter.value}" if has_value else option


def _make_type(convert: Callable[[str], Any], expected: str) -> Callable[[str], Any]:
    """Wrap `convert`, so that a usage error names `expected` instead of the function."""

    def parse(text: str) -> Any:
        try:
            return convert(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}") from None

    return parse


def _parse_pairs(text: str, convert: Callable[[str], Any] = float) -> list[tuple[str, Any]]:
    pairs = [item.rsplit("=", 1) for item in parse_list(text)]
    return [(name, convert(value)) for name, value in pairs]


def _parse_bounds(text: str) -> tuple[float, float]:
    low, high = text.split(":")
    return float(low or "-inf"), float(high or "inf")


def _parse_numbers(text: str) -> list[float]:
    return [float(item) for item in parse_list(text)]


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add all options except those of `add_data_arguments`."""
    add = parser.add_argument
    add("-t", "--target", metavar="COLUMN", help="the column to predict; LIBSVM files need none")
    add(
        "--target-type",
        choices=("classes", "probabilities", "counts", "multilabel"),
        help="what --target holds (default: classes); for the others it is a list of columns",
    )
    add("-o", "--output", metavar="MODEL", help="where to save the model (default: not saved)")
    add("-q", "--quiet", action="store_true", help="show no progress and no report")

    add = parser.add_argument_group("columns").add_argument
    add("--columns", **COLUMN_LIST, help="the features (default: all columns without another role)")
    add("--exclude", **COLUMN_LIST, help="columns that are not features")
    add("--categorical", **COLUMN_LIST, help="columns whose numbers are category codes")
    add_weights_argument(add)
    add(
        "--offset",
        **COLUMN_LIST,
        help="added to the margin; with 3 or more classes, a column for each",
    )
    add("--n-features", type=int, metavar="N", help="of LIBSVM files (default: the largest index)")

    add = parser.add_argument_group("model").add_argument
    add("--C", type=float, help="inverse strength of the penalty; inf is none (default: 1)")
    add(
        "--l1-ratio",
        type=float,
        metavar="R",
        help="0 is L2 (default), 1 is L1, between is elastic net",
    )
    add(
        "--multi-class",
        choices=("multinomial", "ovr", "ovo"),
        help="softmax (default), one-vs-rest or one-vs-one",
    )
    add("--voting", choices=("hard", "soft"), help="for ovo; only soft gives probabilities")
    add("--no-intercept", dest="fit_intercept", action="store_false", help="fit no intercept")
    add(
        "--class-weight",
        type=_make_type(
            lambda text: text if text == "balanced" else _parse_pairs(text), "CLASS=WEIGHT"
        ),
        metavar="CLASS=W,...",
        help='weights by class, or "balanced"',
    )
    add(
        "--standardize",
        action="store_true",
        help="penalise numeric columns as if they had a standard deviation of 1",
    )
    add(
        "--penalty-factor",
        type=_make_type(_parse_pairs, "COLUMN=FACTOR"),
        action="extend",
        metavar="COLUMN=F,...",
        help="multiplies a column's penalty; 0 is none",
    )
    add(
        "--bounds",
        type=_make_type(lambda text: _parse_pairs(text, _parse_bounds), "COLUMN=LOW:HIGH"),
        action="extend",
        metavar="COLUMN=LOW:HIGH,...",
        help="bounds on coefficients; age=0: makes that of age non-negative",
    )
    add(
        "--missing",
        choices=("indicator", "drop", "error"),
        help="impute missing numbers and add indicators (default), skip incomplete rows (default "
        "with --summary or --firth), or reject them",
    )
    add(
        "--handle-unknown",
        choices=("error", "ignore"),
        help="whether predictions reject an unknown category (default) or score it as 0",
    )

    add = parser.add_argument_group("solver").add_argument
    add("--tol", type=float, help="tolerance on the relative gap to the optimum (default: 1e-6)")
    add("--max-iter", type=int, metavar="N", help="maximum iterations or epochs (default: 1000)")
    add("--n-jobs", type=int, metavar="N", help="threads for the fit (default: all cores)")
    add("--random-state", type=int, metavar="SEED", help="for sampling and shuffling")

    add = parser.add_argument_group("choosing C by cross-validation").add_argument
    add(
        "--cv",
        type=_make_type(lambda text: text if text == "loo" else int(text), 'a number or "loo"'),
        metavar="N|loo",
        help="choose C with N stratified folds, or by approximate leave-one-out",
    )
    add(
        "--Cs",
        type=_make_type(
            lambda text: int(text) if text.isdecimal() else _parse_numbers(text), "numbers"
        ),
        metavar="N|C,C,...",
        help="how many values of C to try, or which",
    )
    add(
        "--l1-ratios",
        type=_make_type(_parse_numbers, "numbers"),
        metavar="R,R,...",
        help="ratios to try",
    )
    add("--scoring", metavar="NAME", help="such as accuracy (default: neg_log_loss)")
    add(
        "--selection",
        choices=("best", "1se"),
        help="the best score (default), or the strongest penalty within one standard error of it",
    )

    add = parser.add_argument_group("inference").add_argument
    add(
        "--summary", action="store_true", help="print standard errors and p-values; implies --C inf"
    )
    add(
        "--firth", action="store_true", help="Firth's fit, finite under separation; implies --C inf"
    )
    add("--cov", choices=("nonrobust", "HC0", "HC1", "cluster"), help="the covariance estimator")
    add(
        "--groups",
        **COLUMN_LIST,
        help="one or two columns of clusters for --summary; one is kept within a fold by --cv",
    )
    add(
        "--weight-type",
        choices=("frequency", "sampling"),
        help="what --weights mean to --summary (default: sampling, if any is fractional)",
    )
    add(
        "--reference-class",
        metavar="CLASS",
        help="the class that the others are reported against (default: the first)",
    )
    add("--alpha", type=float, help="significance level of the intervals (default: 0.05)")

    add = parser.add_argument_group("gradient descent").add_argument
    add("--sgd", action="store_true", help="use minibatch gradient descent, which is not exact")
    add(
        "--learning-rate",
        type=_make_type(lambda text: text if text == "auto" else float(text), 'a number or "auto"'),
        metavar="RATE",
        help='a constant rate on the raw columns, or "auto" (default)',
    )
    add(
        "--batch-size",
        type=_make_type(lambda text: None if text == "all" else int(text), 'a number or "all"'),
        metavar="N",
        help='rows per step, or "all" (default: 32)',
    )
    add("--noise", type=float, metavar="SD", help="Gaussian noise on the gradient (default: 0)")
    add("--init", choices=("zeros", "normal"), help="the initial coefficients (default: zeros)")
    add("--no-shuffle", dest="shuffle", action="store_false", help="take the rows in order")
