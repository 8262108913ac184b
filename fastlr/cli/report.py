"""The report that ``fastlr fit`` prints."""

import argparse
from typing import Any

import numpy as np

from fastlr.errors import InputError, Parameter, format_list
from fastlr.estimators.model import get_fitted_model
from fastlr.estimators.parameters import get_penalty_parameters
from fastlr.estimators.strategies import ABSENT_INTERCEPT
from fastlr.inference import find_reference_class

_MAX_LISTED_COEFFICIENTS = 20
_BINARY_OUTCOMES = {
    "ovr": "each class against the rest",
    "ovo": "the later class of each pair against the earlier",
    "multilabel": "each label, 1 against 0",
}


def format_report(model: Any, n_rows: int, seconds: float, arguments: argparse.Namespace) -> str:
    """Describe the data, the penalty, the solver's convergence and the output file."""
    reference = _find_reference(model, getattr(arguments, "reference_class", None))
    fields = {
        "data": f"{n_rows:,} rows, {model.n_features_in_:,} features{_format_levels(model)}",
        "missing": _format_missing(model),
        "labels" if model.target_type == "multilabel" else "classes": format_list(
            model.classes_, 8, str
        ),
        "outcome": _format_outcome(model, reference),
        "penalty": _format_penalty(model),
        "solver": _format_convergence(model, seconds),
        "model": f"saved to {arguments.output}" if arguments.output else "not saved; see --output",
    }
    lines = [f"{name:<9}{text}" for name, text in fields.items() if text]
    if (
        reference is not None
        and model.coef_.size <= _MAX_LISTED_COEFFICIENTS
        and not arguments.summary
    ):
        lines += ["", *_format_coefficients(model, reference)]
    return "\n".join(lines)


def _find_reference(model: Any, reference_class: Any) -> int | None:
    """Return the index of the reference class, or None if there are several binary models."""
    fitted = get_fitted_model(model)
    if not fitted.is_multilabel and (fitted.multi_class == "multinomial" or len(fitted.coef) == 1):
        labels = _list_weighted_classes(model)
        return fitted.classes.tolist().index(labels[find_reference_class(labels, reference_class)])
    if reference_class is not None:
        raise InputError(
            t"{Parameter('reference_class')} needs two classes or softmax, and this fit has "
            t"several binary models."
        )
    return None


def _list_weighted_classes(model: Any) -> list[Any]:
    """Return the classes, without those that a softmax model leaves out for lack of weight."""
    has_weight = model.intercept_ != ABSENT_INTERCEPT
    return (model.classes_[has_weight] if len(has_weight) > 1 else model.classes_).tolist()


def _format_outcome(model: Any, reference: int | None) -> str:
    """Name the class whose log-odds the coefficients raise."""
    if reference is None:
        return _BINARY_OUTCOMES[get_fitted_model(model).multi_class]
    labels = model.classes_.tolist()
    subject = f"class {labels[1 - reference]!r}" if len(labels) == 2 else "each class"
    return f"{subject} against {labels[reference]!r}"


def _format_missing(model: Any) -> str:
    """Count the missing values by column, and say what was done about them."""
    if not (counts := get_fitted_model(model).missing_counts):
        return ""
    action = (
        f"{model.n_dropped_:,} rows dropped" if model.n_dropped_ else "imputed, with indicators"
    )
    return f"{', '.join(f'{name}: {count:,}' for name, count in counts.items())}; {action}"


def _format_levels(model: Any) -> str:
    """List the categorical features, so that a wrongly inferred type is noticed."""
    schema = get_fitted_model(model).schema
    features = [
        f"{np.asarray(schema.names)[j]}: {len(levels):,} levels"
        for j, levels in schema.levels.items()
    ]
    return f" ({format_list(features, 4, str)})" if features else ""


def _format_penalty(model: Any) -> str:
    C, ratio = get_penalty_parameters(model)
    if np.isinf(C):
        return "Firth's" if getattr(model, "firth", False) else "none"
    text = f"{ {0.0: 'L2', 1.0: 'L1'}.get(ratio, f'elastic net, L1 ratio {ratio:g}') }, C = {C:g}"
    if hasattr(model, "C_"):
        method = "approximate leave-one-out" if model.cv == "loo" else f"{model.cv}-fold"
        text += f", chosen by {method} cross-validation"
        if model.selection == "1se":
            text += " and the one-standard-error rule"
    if model.standardize:
        text += ", on standardised columns"
    if ratio:
        text += f"; {np.count_nonzero(model.coef_):,} of {model.coef_.size:,} coefficients not zero"
    return text


def _format_convergence(model: Any, seconds: float) -> str:
    is_exact = hasattr(model, "gap_")
    parts = [
        "converged" if model.converged_ else "NOT converged",
        f"{np.max(model.n_iter_):,} {'iterations' if is_exact else 'epochs'}",
        *(f"objective {loss:.6g}" for loss in model.history_["loss"][-1:]),
        *([f"relative gap {model.gap_:.1e}"] if is_exact else []),
        f"{seconds:.2f} s",
    ]
    return ", ".join(parts)


def _format_coefficients(model: Any, reference: int) -> list[str]:
    """List the log-odds coefficients of each class against the class at index `reference`."""
    labels = model.classes_.tolist()
    rows = np.column_stack([model.intercept_, model.coef_])
    rows = np.vstack([np.zeros_like(rows), rows]) if len(labels) == 2 else rows
    names = ["intercept", *model.coef_names_]
    weighted = _list_weighted_classes(model)
    terms = [
        (name if len(labels) == 2 else f"{label}: {name}", value)
        for label, row in zip(labels, rows - rows[reference], strict=True)
        for name, value in list(zip(names, row, strict=True))[not model.fit_intercept :]
        if label in weighted and label != labels[reference]
    ]
    width = max((len(name) for name, _ in terms), default=0)
    return [f"{name:<{width}}  {value: .6g}" for name, value in terms]
