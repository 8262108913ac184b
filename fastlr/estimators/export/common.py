"""What the exporters share: checks, levels, and a model's margins as terms by feature."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from fastlr.data import Schema
from fastlr.data.schema import mark_column
from fastlr.errors import InputError, Parameter
from fastlr.estimators.model import FittedModel
from fastlr.estimators.strategies import list_problems
from fastlr.interfaces import CERTAIN_MARGIN

type Link = Literal["softmax", "ovr", "ovo", "multilabel"]

_INTEGER = re.compile("0|-?[1-9][0-9]{0,99}")
_MAX_EXACT_INTEGER = 2**53  # in float64
_ABSENT_DIAGONAL = 1e100  # in place of infinity, which SQL lacks


@contextlib.contextmanager
def explain_missing_library() -> Iterator[None]:
    """Name the extra that installs a library whose import fails."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"This export needs {error.name}. Install the export extra: run pip install "
            '".[export]" in the project directory.'
        ) from error


def get_link(model: FittedModel) -> Link:
    """Return how margins become probabilities. Two classes are a softmax of (0, margin)."""
    if model.is_multilabel:
        return "multilabel"
    if len(model.classes) == 2 or model.multi_class == "multinomial":
        return "softmax"
    return "ovr" if model.multi_class == "ovr" else "ovo"


def require_exportable(model: FittedModel, format_name: str) -> None:
    """Refuse a model whose coefficients are invalid, or whose margins need more than X."""
    model.require_shapes()
    if not (np.isfinite(model.coef).all() and np.isfinite(model.intercept).all()):
        raise InputError("coef_ or intercept_ contains NaN or infinity.")
    if model.has_offset:
        raise InputError(
            f"Cannot export to {format_name}: the model was fitted with an offset, and the "
            "exported model has no input for one."
        )


def require_probabilities(model: FittedModel, format_name: str) -> None:
    """Refuse a one-vs-one model that only counts votes."""
    if get_link(model) == "ovo" and model.voting == "hard":
        raise InputError(
            t"Cannot export to {format_name}: {Parameter('multi_class', 'ovo')} with hard voting "
            t"has no probabilities. The model needs {Parameter('voting', 'soft')}."
        )


def get_intercepts(model: FittedModel) -> np.ndarray:
    """Return a copy of the intercepts with shape (output,), also if a scalar was assigned."""
    return np.full(len(model.coef), model.intercept, np.float64)


def drop_unknown_levels(model: FittedModel) -> FittedModel:
    """Return `model` without the levels that have a column, but that no value matches."""
    schema = model.schema
    if schema.is_unknown is None:
        return model
    is_known = ~schema.is_unknown
    levels = {j: schema.levels[j][is_known[span]] for j, span in schema.level_spans.items()}
    schema = replace(schema, levels=levels, is_unknown=None)
    return model._replace(schema=schema, coef=model.coef[:, is_known])


def has_numeric_levels(levels: np.ndarray) -> bool:
    """Return whether float64 holds all `levels` exactly. Others are matched as text."""
    return all(
        not isinstance(level, str) and abs(level) < _MAX_EXACT_INTEGER
        for level in levels
        if level is not None
    ) and any(level is not None for level in levels)


def format_levels(schema: Schema, feature: int) -> list[str | None]:
    """Return the levels of `feature` as distinct texts, and None for the missing level."""
    texts = [None if level is None else str(level) for level in schema.levels[feature]]
    if len(set(texts)) < len(texts):
        raise InputError(
            t"Cannot export column {mark_column(schema.names, feature)}: it has levels that differ "
            t"only in type, such as 1 and '1'. Convert it to one type, and fit again."
        )
    return texts


def parse_integer_level(text: str | None) -> int | None:
    """Return the integer or boolean that `text` is the canonical form of, if there is one."""
    if text in ("False", "True"):
        return text == "True"
    return int(text) if text and _INTEGER.fullmatch(text) else None


def compute_diagonal_shifts(model: FittedModel) -> np.ndarray:
    """Return what pairwise coupling adds to its diagonal, so that absent classes get p = 0."""
    problems = list_problems("ovo", len(model.classes))
    intercepts = get_intercepts(model)
    shifts = np.zeros(len(model.classes))
    shifts[problems.classes[intercepts < -CERTAIN_MARGIN]] = _ABSENT_DIAGONAL
    shifts[problems.negative_classes[intercepts > CERTAIN_MARGIN]] = _ABSENT_DIAGONAL
    return shifts


class MarginTerms(NamedTuple):
    """The margins as a sum over features, without those that cannot change the result.

    A binary model has two outputs here, of which the first is 0.

    Attributes
    ----------
    intercepts : ndarray of shape (output,)
    numeric_features : ndarray of shape (numeric feature,)
    slopes : ndarray of shape (numeric feature, output)
    missing_terms : ndarray of shape (numeric feature, output), optional
        The term of a missing number: mean times slope, plus the indicator's coefficient.
        None if a missing number is an error.
    level_terms : dict
        By categorical feature, an array of shape (level, output).
    """

    intercepts: np.ndarray
    numeric_features: np.ndarray
    slopes: np.ndarray
    missing_terms: np.ndarray | None
    level_terms: dict[int, np.ndarray]

    @classmethod
    def from_model(cls, model: FittedModel) -> Self:
        schema = model.schema
        coef: Any = np.asarray(model.coef, np.float64).T
        intercepts = get_intercepts(model)
        if len(intercepts) == 1 and not model.is_multilabel:
            coef = np.insert(coef, 0, 0.0, axis=1)
            intercepts = np.insert(intercepts, 0, 0.0)
        is_used = coef.any(axis=1)
        is_used[0] |= not is_used.any()  # some input must give the number of rows
        level_terms = {
            feature: coef[span]
            for feature, span in schema.level_spans.items()
            if is_used[span].any() or model.handle_unknown == "error"
        }
        columns = schema.first_columns[schema.numeric_features]
        slopes = coef[columns]
        is_kept = is_used[columns]
        missing_terms = None
        if schema.imputation is not None:
            means, indicated = schema.imputation
            indicators = slice(len(coef) - len(indicated), None)
            is_kept[indicated] |= is_used[indicators]
            missing_terms = means[:, None] * slopes
            missing_terms[indicated] += coef[indicators]
            missing_terms = missing_terms[is_kept]
        features = schema.numeric_features[is_kept]
        return cls(intercepts, features, slopes[is_kept], missing_terms, level_terms)
