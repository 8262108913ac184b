"""The record of a fitted model, which prediction, summaries, export and model files all read."""

from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from fastlr.backends import (
    Backend,
    EncodedRows,
    Predictor,
    RawRows,
    predict_partitions,
    predict_small,
)
from fastlr.data import (
    HOST,
    CompactArray,
    Device,
    Schema,
    convert_for_dispatch,
    encode_labels,
    get_output_device,
    read_small_input,
    take_labels,
    to_host,
)
from fastlr.errors import Argument, InputError, Parameter
from fastlr.estimators.attributes import densify_coef, get_unexpanded_attribute, set_wide_attribute
from fastlr.estimators.references import apply_reference_levels, mark_unknown_levels
from fastlr.estimators.strategies import Strategy, list_problems
from fastlr.interfaces import CERTAIN_MARGIN, Prediction
from fastlr.penalty import Penalty
from fastlr.solvers import Moments


class PartialFitState(NamedTuple):
    """What `partial_fit` carries from call to call."""

    class_totals: Any  # the weight of each class so far
    moments: Moments | None
    step_count: float
    rng: np.random.Generator
    used_columns: np.ndarray | None = None  # of the moments, which are 0 in the other columns

    def select_moments(self, schema: Schema) -> Moments | None:
        """Return the moments of the columns of `schema`."""
        if self.moments is None or self.used_columns is schema.used_columns:
            return self.moments
        weight, *arrays = self.moments
        compact = CompactArray(np.array(arrays), self.used_columns, schema.n_declared_columns)
        return Moments(weight, *compact.select_columns(schema.used_columns))


class FittedModel(NamedTuple):
    """A linear classifier. It is all that is sent to a partition to predict there.

    Attributes
    ----------
    coef, intercept : ndarray of shape (output, column) and (output,)
        In the user's order and units. The columns are those that `schema` uses.
    multi_class : str
        The strategy at the time of the fit, which is "multilabel" for that `target_type`.
    references : ndarray of bool, of shape (column,), optional
        The levels whose coefficients are held at 0.
    class_totals : ndarray of shape (class,), optional
        The weight of each class in the fit.
    missing_counts : dict, optional
        The missing values of the fit, by numeric column or as ``<argument>``.
    target_type : str
        What y held in the fit, and must hold in `score`.
    voting, missing, handle_unknown, n_jobs, name
        The estimator's present options for prediction, and its name for messages.
    """

    schema: Schema
    classes: np.ndarray
    coef: Any
    intercept: Any
    multi_class: str
    has_offset: bool = False
    references: np.ndarray | None = None
    class_totals: np.ndarray | None = None
    partial_fit_state: PartialFitState | None = None
    missing_counts: dict[str, int] | None = None
    target_type: str = "classes"
    voting: str = "hard"
    missing: str = "error"
    handle_unknown: str = "error"
    n_jobs: int | None = None
    name: str = "the model"

    @classmethod
    def from_coefficients(
        cls,
        backend: Backend,
        strategy: Strategy,
        coefficients: np.ndarray,
        penalty: Penalty,
        is_partial: bool = False,
    ) -> Self:
        """Convert a solver's `coefficients`. If `is_partial`, `backend` has only the last rows."""
        if not np.isfinite(coefficients).all():
            backend.raise_non_finite_error()
        is_free = penalty.find_free_columns(backend.schema.n_columns)
        coef, intercept, references = apply_reference_levels(
            backend, strategy.problems, coefficients, is_free, is_partial
        )
        if penalty.references is not None:
            references |= backend.schema.to_user(penalty.references)
        bounds = None if penalty.bounds is None else backend.schema.to_user(penalty.bounds)
        coef, intercept = strategy.scatter(coef, intercept, bounds)
        if backend.n_dense <= coef.shape[1]:  # sparse rows are scored from coef.T without a copy
            coef = np.asfortranarray(coef)
        schema = backend.schema
        if not is_partial:
            schema = mark_unknown_levels(backend, strategy.multi_class, penalty, references)
        return cls(
            schema,
            backend.classes,
            coef,
            intercept,
            strategy.multi_class,
            backend.has_offset,
            references if backend.schema.levels else None,
            backend.class_totals,
            missing_counts=backend.missing_counts,
            target_type=backend.target_type,
        )

    @property
    def is_multilabel(self) -> bool:
        """Whether each row of `coef` is an independent binary model, named by `classes`."""
        return self.target_type == "multilabel"

    def to_coefficients(self, backend: Backend, strategy: Strategy) -> np.ndarray | None:
        """Return a start for a solver, or None if the classes or the columns have changed."""
        if not (
            self.coef.shape == (strategy.all_problems.classes.size, self.schema.n_columns)
            and self.multi_class == strategy.multi_class
            and np.array_equal(self.classes, backend.classes)
            and self.schema.has_same_columns(backend.schema)
            and np.abs(strategy.gather(self.intercept)).max(initial=0) < CERTAIN_MARGIN
        ):
            return None
        intercept = strategy.gather(self.intercept) * backend.intercept
        coef = self.schema.make_compact_array(self.coef).select_columns(backend.schema.used_columns)
        return backend.to_internal(strategy.gather(coef), intercept)

    def require_shapes(self) -> None:
        """Refuse assigned coefficients that do not match the classes and the columns."""
        output_count = list_problems(self.multi_class, len(self.classes)).classes.size
        shape = output_count, self.schema.n_columns
        if self.coef.shape != shape:
            raise InputError(f"coef_ must have the shape {shape} for these classes and columns.")
        if np.shape(self.intercept) not in (shape[:1], (1,), ()):
            raise InputError(f"intercept_ must have the shape {shape[:1]} for these classes.")

    def make_predictor(self) -> Predictor:
        """Arrange the coefficients for the kernels, after checking their shape."""
        self.require_shapes()
        problems = list_problems(self.multi_class, len(self.classes))
        is_coupled = self.voting == "soft" and problems.is_pairwise
        return Predictor(
            self.schema.to_internal(self.coef),
            self.intercept,
            problems,
            len(self.classes),
            is_coupled,
            self.is_multilabel,
        )

    def require_offset(self, offset: Any) -> None:
        """Refuse to predict without an offset if the fit had one."""
        if offset is None and self.has_offset:
            raise InputError(
                t"This model was fitted with an offset, so it needs {Parameter('offset')} to "
                t"predict. Pass zeros to leave it out."
            )

    def require_scored_weight(self, total: float) -> None:
        """Refuse to score rows whose `total` weight is 0."""
        if total:
            return
        if self.missing == "drop":
            raise InputError(t"{Parameter('missing', 'drop')} leaves no row with weight to score.")
        if self.target_type == "counts":
            raise InputError(t"{Argument('y')} must contain a positive count in a row with weight.")
        raise InputError(t"{Argument('sample_weight')} must contain at least one non-zero weight.")

    def predict(self, kind: Prediction, X: Any, offset: Any) -> np.ndarray:
        """Return one kind of prediction for any kind of X, as the estimators' methods do."""
        self.require_offset(offset)
        if offset is None and (result := self._predict_small(kind, X)) is not None:
            return self.format_result(kind, result)

        def predict_partition(X: Any, _: Any, __: Any, offset: Any) -> np.ndarray:
            rows = self.encode_rows(X, offset=offset)
            result = self.predict_encoded(kind, rows, get_output_device(X))
            return self.format_result(kind, convert_for_dispatch(result, X))

        return predict_partitions(predict_partition, self.schema, X, offset)

    def _predict_small(self, kind: Prediction, X: Any) -> np.ndarray | None:
        """Predict a few valid rows with little overhead. Return None for any other X or model."""
        class_count = len(self.classes)
        output_count = 1 if class_count == 2 else class_count
        strategy = "multinomial" if class_count == 2 else self.multi_class
        if not (
            strategy != "ovo"
            and not self.is_multilabel
            and _is_float64_array(self.coef, (output_count, self.schema.n_columns))
            and _is_float64_array(self.intercept, (output_count,))
            and (rows := read_small_input(X, self.schema, self.handle_unknown))
        ):
            return None
        return predict_small(rows, self.coef, self.intercept, strategy == "ovr", kind)

    def encode_rows(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        offset: Any = None,
        may_drop: bool = False,
    ) -> EncodedRows:
        """Validate rows in memory. If they `may_drop`, `missing` can mark some as dropped."""
        missing = self.missing if may_drop else "error"
        data = X, y, sample_weight, offset
        raw = RawRows(data, self.schema, missing, self.n_jobs, self.target_type, self.classes)
        self.schema.require_features(raw.table.names, raw.table.n_features, self.name)
        return raw.encode_without_labels(self.schema, self.handle_unknown, len(self.classes))

    def predict_encoded(
        self, kind: Prediction, rows: EncodedRows, output: Device = HOST
    ) -> np.ndarray:
        """Return the result of `Predictor.predict`, which is arbitrary for dropped rows."""
        return self.make_predictor().predict(kind, rows, self.n_jobs, output=output)

    def format_result(self, kind: Prediction, result: np.ndarray) -> np.ndarray:
        """Turn class indices into labels, and the scores of two classes into a vector."""
        if self.is_multilabel:
            return result
        if kind == Prediction.LABELS:
            return take_labels(self.classes, result)
        return result[:, 0] if kind == Prediction.SCORES and len(self.classes) == 2 else result

    def count_correct(self, X: Any, y: Any, sample_weight: Any, offset: Any) -> tuple[float, float]:
        """Return the weight of the correctly predicted rows in memory, and that of all rows."""
        rows = self.encode_rows(X, y, sample_weight, offset, may_drop=True)
        predicted = self.predict_encoded(Prediction.LABELS, rows)
        if rows.matrix is None:
            accuracies = self.find_class_indices(y, len(predicted), rows.is_dropped) == predicted
        else:
            accuracies = rows.matrix.compute_accuracies(predicted)
        if not len(rows.weights):
            return accuracies.sum(), len(accuracies)
        return (accuracies * rows.weights).sum(), rows.weights.sum()

    def find_class_indices(
        self, y: Any, row_count: int, is_dropped: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each label's index among the classes, or -1. It is arbitrary if `is_dropped`."""
        present, labels, _ = encode_labels(y, row_count, None, is_dropped)
        if not len(present):
            return labels
        indices = {label: index for index, label in enumerate(self.classes.tolist())}
        if isinstance(present[0], str) != isinstance(next(iter(indices)), str):
            raise InputError(
                f"y holds {present.tolist()[0]!r}, but the classes are of another type: "
                f"{[*indices]}."
            )
        return np.array([indices.get(label, -1) for label in present.tolist()])[labels]


def _is_float64_array(value: Any, shape: tuple[int, ...]) -> bool:
    return type(value) is np.ndarray and value.shape == shape and value.dtype == np.float64


def set_fitted_model(estimator: Any, model: FittedModel) -> None:
    """Make `estimator` the fitted `model`. Its public attributes own the coefficients."""
    estimator._model = model._replace(
        schema=model.schema.with_columns(None), coef=None, intercept=None
    )
    estimator.classes_ = model.classes
    set_wide_attribute(estimator, "coef_", model.schema.make_compact_array(model.coef))
    estimator.intercept_ = model.intercept
    estimator.n_features_in_ = model.schema.n_features
    vars(estimator).pop("feature_names_in_", None)
    if model.schema.names is not None:
        estimator.feature_names_in_ = model.schema.names


def get_fitted_model(estimator: Any) -> FittedModel:
    """Return the model that `estimator` holds, with any attributes that were assigned by hand."""
    coef = vars(estimator).get("coef_")
    if type(coef) is not np.ndarray:
        check_is_fitted(estimator, "coef_")
        coef = densify_coef(estimator.coef_)
    return _build_model(estimator, coef, coef.shape[-1])


def get_compact_model(estimator: Any) -> FittedModel:
    """Return the model without most columns of zeros, and without expanding ``coef_``.

    It predicts only for rows that have the same `used_columns`.
    """
    if compact := get_unexpanded_attribute(estimator, "coef_"):
        model = _build_model(estimator, None, compact.width)
    else:
        model = get_fitted_model(estimator)
        if model.schema.levels or model.coef.shape[1:] != (model.schema.n_columns,):
            return model
        compact = CompactArray.from_array(model.coef)
    return model._replace(schema=model.schema.with_columns(compact.columns), coef=compact.values)


def _build_model(estimator: Any, coef: np.ndarray | None, width: int) -> FittedModel:
    attributes = vars(estimator)
    stored = attributes.get("_model")
    schema: Any = stored and stored.schema
    if not (
        schema
        and (schema.levels or schema.imputation or schema.is_zero_based or schema.list_lengths)
    ):
        schema = Schema(width, attributes.get("feature_names_in_"))
    # By position, since `_replace` would add a tenth to the prediction of one row.
    if stored is None:
        target_type = estimator.target_type
        strategy = target_type if target_type == "multilabel" else estimator.multi_class
        facts: Any = (strategy, False, None, None, None, None, target_type)
    else:
        facts = stored[4:11]
    options: Any = (
        estimator.voting,
        estimator.missing,
        estimator.handle_unknown,
        estimator.n_jobs,
        type(estimator).__name__,
    )
    intercept = to_host(estimator.intercept_)
    return FittedModel(schema, to_host(estimator.classes_), coef, intercept, *facts, *options)


def has_probabilities(estimator: Any) -> bool:
    """Tell whether `estimator`, fitted or not, predicts probabilities, which votes do not."""
    is_pairwise = vars(estimator).get("_model", estimator).multi_class == "ovo"
    is_voting = is_pairwise and estimator.voting == "hard"
    return not is_voting or len(getattr(estimator, "classes_", ())) == 2
