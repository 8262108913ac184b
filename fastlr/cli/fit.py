"""``fastlr fit``."""

import argparse
import math
import sys
import time
from typing import Any

import fastlr
from fastlr.atomic import find_descriptor
from fastlr.cli import inputs
from fastlr.cli.fit_options import ESTIMATOR_OPTIONS, SEARCH_OPTIONS, add_options, format_option
from fastlr.cli.report import format_report
from fastlr.errors import Parameter, escape_unprintable


def add_command(commands: Any) -> None:
    """Add the subcommand to `commands`."""
    parser = commands.add_parser(
        "fit",
        help="fit a model to files of any size",
        usage="%(prog)s DATA [DATA ...] [--target COLUMN] [--output MODEL] [options]",
        description="Fit logistic regression to the optimum, and print a short report. The files "
        "need not fit in memory. Text columns are categories.",
        epilog="example: fastlr fit 'flights/*.parquet' --target late --output late.fastlr",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add_options(parser)
    inputs.add_data_arguments(parser)
    parser.set_defaults(
        run=run, parser=parser, sgd=False, summary=False, quiet=False, target=None, output=None
    )


def run(arguments: argparse.Namespace) -> None:
    """Fit and summarise, and save last, so that a failure leaves the output file unchanged."""
    start_time = time.perf_counter()
    show_progress = sys.stderr.isatty() and not arguments.quiet
    target_type = getattr(arguments, "target_type", "classes")
    arguments.target = inputs.parse_target(arguments.target, target_type)
    model = _build_estimator(arguments).set_params(verbose=int(show_progress))
    if "groups" in arguments:
        arguments.exclude = [*getattr(arguments, "exclude", ()), *arguments.groups]
        arguments.groups = arguments.groups[0] if len(arguments.groups) == 1 else arguments.groups
    sections = []
    with inputs.open_data(arguments, show_progress) as (data, progress):
        if arguments.target is None and not data.has_labels:
            arguments.parser.error("name the column to predict with --target")
        if arguments.output is not None:
            inputs.check_output(arguments.output, [file.path for file in data.files])
        model.fit(data, arguments.target, **inputs.select_arguments(model.fit, arguments))
        seconds = time.perf_counter() - start_time
        if "reference_class" in arguments:
            arguments.reference_class = _match_class(arguments.reference_class, model)
        if not arguments.quiet:
            sections.append(format_report(model, progress.row_count, seconds, arguments))
        if arguments.summary:
            options = inputs.select_arguments(model.summary, arguments)
            sections.append(str(model.summary(data, arguments.target, **options)))
    if arguments.output is not None:
        model.set_params(verbose=0).save(arguments.output)
    if sections:
        is_stdout_used = arguments.output is not None and find_descriptor(arguments.output) == 1
        lines = map(escape_unprintable, "\n\n".join(sections).split("\n"))
        print(*lines, sep="\n", file=sys.stderr if is_stdout_used else sys.stdout)


def _build_estimator(arguments: argparse.Namespace) -> Any:
    estimator_class: Any = fastlr.LogisticRegression
    if arguments.sgd:
        estimator_class = fastlr.SGDLogisticRegression
    elif "cv" in arguments:
        estimator_class = fastlr.LogisticRegressionCV
        if "l1_ratio" in arguments:
            vars(arguments).setdefault("l1_ratios", []).append(vars(arguments).pop("l1_ratio"))
    parameters = inputs.select_arguments(estimator_class, arguments)
    _reject_unused_options(arguments, parameters)
    if arguments.summary or "firth" in parameters:
        parameters.setdefault("C", math.inf)
        parameters.setdefault("missing", "drop")
    parameters.setdefault("missing", "indicator")
    if isinstance(pairs := parameters.get("class_weight"), list):
        is_text = arguments.target in getattr(arguments, "categorical", ())
        if isinstance(arguments.target, list):  # several columns name their classes
            is_text = len(arguments.target) > 1 and arguments.target_type != "multilabel"
        parameters["class_weight"] = {
            label if is_text else _parse_label(label): weight for label, weight in pairs
        }
    for name in parameters.keys() & {"penalty_factor", "bounds"}:
        parameters[name] = dict(parameters[name])
    return estimator_class(**parameters)


def _reject_unused_options(arguments: argparse.Namespace, parameters: dict[str, Any]) -> None:
    """Exit with a usage error if an option would be ignored. The estimator gets `parameters`."""
    mode = "with --sgd" if arguments.sgd else "with --cv" if "cv" in arguments else None
    if arguments.summary and (mode or parameters.get("C", math.inf) < math.inf):
        arguments.parser.error(
            f"--summary needs an exact fit without a penalty, so not {mode or 'a finite --C'}"
        )
    if len(getattr(arguments, "groups", ())) > (2 if arguments.summary else 1):
        arguments.parser.error("--groups takes one column, or two with --summary")
    reasons = {
        name: mode or ("without --cv" if name in SEARCH_OPTIONS else "without --sgd")
        for name in ESTIMATOR_OPTIONS - parameters.keys()
    }
    if not arguments.summary:
        reasons |= dict.fromkeys(("cov", "alpha", "weight_type"), "without --summary")
        reasons |= {"reference_class": "with --quiet"} if arguments.quiet else {}
        reasons |= {} if "cv" in arguments else {"groups": "without --summary or --cv"}
    if arguments.summary or "firth" in parameters or parameters.get("C") == math.inf:
        reasons |= dict.fromkeys(("l1_ratio", "penalty_factor", "standardize"), "without a penalty")
    if parameters.get("multi_class") != "ovo":
        reasons["voting"] = "without --multi-class ovo"
    if name := min(reasons.keys() & vars(arguments).keys(), default=""):
        arguments.parser.error(f"{format_option(Parameter(name))} has no meaning {reasons[name]}")


def _match_class(text: str, model: Any) -> Any:
    """Return the class that `text` names, whether the classes are text or not."""
    labels = {str(label): label for label in model.classes_.tolist()}
    return labels.get(text, _parse_label(text))


def _parse_label(text: str) -> Any:
    """Convert a class label to the type that the file reader gives it."""
    try:
        return int(text)
    except ValueError:
        return {"true": True, "false": False}.get(text.lower(), text)
