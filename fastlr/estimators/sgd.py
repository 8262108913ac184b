"""Logistic regression by gradient descent, whole-batch or stochastic."""

import functools
import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastlr.backends import Backend
from fastlr.data import NoWeightError
from fastlr.errors import Argument, InputError, Message, Parameter
from fastlr.estimators.base import LinearClassifier, open_training_data, show_progress
from fastlr.estimators.callbacks import FitTask, open_fit_task
from fastlr.estimators.diagnostics import SeparationWarning
from fastlr.estimators.dispatch import move_coefficients
from fastlr.estimators.model import (
    FittedModel,
    PartialFitState,
    get_compact_model,
    set_fitted_model,
)
from fastlr.estimators.parameters import (
    SGD_RULES,
    check_parameters,
    draw_seed,
    resolve_C,
    uses_alpha,
)
from fastlr.estimators.partial_fit import (
    adopt_schema,
    check_classes,
    copy_generator,
    list_trained_columns,
    require_continuable_model,
)
from fastlr.estimators.standardization import compute_exact_moments, compute_penalty_scales
from fastlr.estimators.strategies import Strategy
from fastlr.estimators.warm_start import find_start, get_previous_model
from fastlr.inference import Separation, find_separation
from fastlr.objective import Objective
from fastlr.penalty import Penalty
from fastlr.solvers import Moments, SgdOptions, SgdSolver

_FULL_RATE_STEP_COUNT = 300  # after it, the rates of `partial_fit` fall as 1 / sqrt(steps)
_MIN_EFFECTIVE_BATCH_SIZE = 32  # a shorter call of `partial_fit` has too few steps to average


@dataclass(kw_only=True, repr=False, eq=False)
class SGDLogisticRegression(LinearClassifier):
    """Logistic regression by minibatch gradient descent.

    With a numeric `learning_rate`, each step is the textbook's, on the raw columns::

        w -= learning_rate * (gradient of the objective on the batch + noise)

    followed by a proximal step for L1. The objective is that of `LogisticRegression`, a mean over
    rows, so a rate meant for a summed loss must be multiplied by the number of rows.

    Parameters
    ----------
    alpha, C, l1_ratio, target_type, multi_class, voting, fit_intercept, class_weight, standardize
        As in `LogisticRegression`.
    missing, handle_unknown, warm_start, n_jobs, verbose
        As in `LogisticRegression`.
    learning_rate : float or "auto", default="auto"
        "auto" centres and scales the columns, adapts the rate between epochs and averages the last.
    batch_size : int or None, default=32
        Rows per step; None is all of them, which is plain gradient descent.
    noise : float, default=0.0
        Standard deviation of the Gaussian added to each entry of the gradient at each step. It is
        no privacy guarantee.
    init : {"zeros", "normal"}, default="zeros"
        Under "auto", this and `noise` refer to the standardised columns.
    shuffle : bool, default=True
    max_iter : int, default=1000
        The most epochs.
    tol : float or None, default=1e-3
        Stop when about the last 40% of the epochs changed the objective by less than this fraction.
        None runs them all.
    random_state : int, generator or None, default=None
        One seed gives one model, at any `n_jobs`.

    Attributes
    ----------
    classes_, coef_, intercept_, n_features_in_, feature_names_in_
        As in `LogisticRegression`.
    n_iter_ : int
        The epochs of the last call.
    converged_ : bool
        Whether the loss stopped falling. Unlike in `LogisticRegression`, that bounds no gap.
    history_ : dict
        ``"loss"`` and ``"accuracy"`` per epoch: means over its batches, each before its step.
    """

    alpha: float = 1.0
    C: float = 1.0
    l1_ratio: float = 0.0
    learning_rate: float | str = "auto"
    batch_size: int | None = 32
    noise: float = 0.0
    init: str = "zeros"
    shuffle: bool = True
    max_iter: int = 1000
    tol: float | None = 1e-3
    warm_start: bool = False

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, offset: Any = None, **metadata: Any
    ) -> Self:
        """Fit the model. If that fails or is interrupted, the estimator stays as it was.

        `metadata` is routed to the callbacks, if scikit-learn's metadata routing is enabled.
        """
        check_parameters(self, SGD_RULES)
        previous = get_previous_model(self) if self.warm_start else None
        with (
            open_fit_task(self, X, y, sample_weight, metadata) as task,
            self._open_rows(previous, X, y, sample_weight, offset) as backend,
        ):
            state = self._make_initial_state()
            separation = self._run_epochs(backend, previous, state, task, is_partial=False)
        move_coefficients(self, X)
        if task and task.is_stopped:
            return self
        if separation is not None:
            self.converged_ = False
            warnings.warn(SeparationWarning(separation.explain(allows_firth=False)), stacklevel=2)
        elif self.tol is not None and not self.converged_:
            message = Message(
                t"The loss had not settled after {Parameter('max_iter', self.max_iter)} epochs. "
                t"Raise {Argument('max_iter')}, lower a fixed {Parameter('learning_rate')} or the "
                t"{Parameter('noise')}, or use LogisticRegression."
            )
            warnings.warn(ConvergenceWarning(message), stacklevel=2)
        return self

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        classes: Any = None,
        sample_weight: Any = None,
        offset: Any = None,
        **metadata: Any,
    ) -> Self:
        """Run one epoch on these rows. The penalty is relative to all the weight seen so far.

        The first call needs `classes`: all that will ever appear, unless `target_type` makes them
        the columns of `y`. Later calls add new levels, and change nothing if their rows have no
        weight.
        """
        check_parameters(self, SGD_RULES)
        if isinstance(self.class_weight, str):
            raise InputError(
                t"{Parameter('class_weight', 'balanced')} needs all rows; give partial_fit a dict."
            )
        model = get_compact_model(self) if hasattr(self, "classes_") else None
        if model:
            require_continuable_model(model, self.multi_class, self.target_type, offset)
        classes = check_classes(classes, model, self.target_type)
        with open_fit_task(self, X, y, sample_weight, metadata, "partial_fit") as task:
            try:
                self._fit_batch(model, (X, y, sample_weight, offset), classes, task)
            except NoWeightError as error:
                if model is None:
                    raise
                self.n_dropped_ = getattr(self, "n_dropped_", 0) + error.dropped_count
        move_coefficients(self, X)
        return self

    def _fit_batch(
        self,
        model: FittedModel | None,
        data: tuple[Any, Any, Any, Any],
        classes: np.ndarray | None,
        task: FitTask | None,
    ) -> None:
        """Continue `model` on `data`: X, y, the sample weights and the offset."""
        state = (model and model.partial_fit_state) or self._make_initial_state()
        state = state._replace(rng=copy_generator(state.rng))
        if model and model.schema.is_unknown is not None:  # these rows may have such levels
            model = model._replace(schema=replace(model.schema, is_unknown=None))
        history = getattr(self, "history_", {})
        schema = model and model.schema.with_columns(None)
        adds_levels = bool(schema and schema.levels)
        with self._open_rows(
            model, *data, classes=classes, schema=schema, adds_levels=adds_levels
        ) as backend:
            if model:
                state = adopt_schema(backend, model, state)
            if not backend.class_totals.any():
                error = NoWeightError(t"{Parameter('class_weight')} leaves these rows no weight.")
                error.dropped_count = backend.dropped_count
                raise error
            self._run_epochs(backend, model, state, task, is_partial=True)
        self.history_ |= {
            name: np.concatenate([history[name], self.history_[name]]) for name in history
        }

    def _open_rows(
        self, previous: FittedModel | None, *data: Any, **fields: Any
    ) -> AbstractContextManager[Backend]:
        """Call `open_training_data`, and leave out the empty columns that would stay at 0."""
        is_automatic = self.learning_rate == "auto"
        if is_automatic or (self.init == "zeros" and not self.noise):
            fields["list_required_columns"] = functools.partial(list_trained_columns, previous)
        return open_training_data(self, *data, is_scaled=is_automatic, **fields)

    def _make_initial_state(self) -> PartialFitState:
        return PartialFitState(0.0, None, 0, np.random.default_rng(draw_seed(self.random_state)))

    def _run_epochs(
        self,
        backend: Backend,
        previous: FittedModel | None,
        state: PartialFitState,
        task: FitTask | None,
        is_partial: bool,
    ) -> Separation | None:
        """Become the fitted model. If it was to converge without a penalty, test for separation."""
        strategy = Strategy(
            self.multi_class,
            np.ones_like(backend.class_totals) if is_partial else backend.class_totals,
        )
        moments = None
        multiplier = 1.0
        is_automatic = self.learning_rate == "auto"
        if is_automatic or self.standardize:
            compute_moments = compute_exact_moments if self.standardize else Moments.from_backend
            moments = compute_moments(backend)
            if earlier_moments := state.select_moments(backend.schema):
                moments = earlier_moments.merge(moments)
        if moments and is_automatic:
            centre = moments.choose_centres() * self.fit_intercept
            if not np.array_equal(centre, backend.scaling.centre):
                backend = backend.with_centre(centre)
            multiplier = (1 + state.step_count / _FULL_RATE_STEP_COUNT) ** -0.5
        penalty = Penalty(resolve_C(self), self.l1_ratio, uses_alpha=uses_alpha(self))
        if moments and self.standardize:
            penalty = penalty._replace(scales=compute_penalty_scales(moments, backend.schema))
        objective = Objective.from_penalty(backend, strategy.problems, penalty)
        totals = state.class_totals + backend.class_totals
        row_count = backend.n_rows - backend.dropped_count
        if task:
            task.bind_objective(objective, strategy, is_partial)
        epochs = 1 if is_partial else self.max_iter
        with show_progress(self.verbose, "epoch", "loss", epochs) as report:
            options = self._make_options(row_count, is_partial, epochs, report, task)
            rate_moments = moments if is_automatic else None
            solver = SgdSolver(objective, options, rate_moments, objective.sum_weights(totals))
            start = None
            if is_partial or self.warm_start:
                start = find_start(self, previous, backend, strategy)
            if start is None:
                start = (
                    solver.draw_normal_start(state.rng)
                    if self.init == "normal"
                    else np.zeros(objective.shape)
                )
            result = solver.run(start, state.rng, multiplier)
            separation = None
            if not is_partial and self.tol is not None and math.isinf(penalty.C) and len(start):
                is_diverging = np.zeros(objective.shape[0], bool)
                separation = find_separation(objective, result.coefficients, is_diverging)
            model = FittedModel.from_coefficients(
                backend, strategy, result.coefficients, penalty, is_partial
            )
        step_count = (
            state.step_count + len(result.losses) * row_count / options.effective_batch_size
        )
        state = PartialFitState(totals, moments, step_count, state.rng, backend.schema.used_columns)
        set_fitted_model(self, model._replace(partial_fit_state=state))
        self.history_ = {"loss": np.array(result.losses), "accuracy": np.array(result.accuracies)}
        self.n_dropped_ = backend.dropped_count + (
            getattr(self, "n_dropped_", 0) if is_partial else 0
        )
        self.n_iter_ = len(result.losses)
        self.converged_ = result.has_converged
        self.solver_ = "sgd"
        return separation

    def _make_options(
        self,
        row_count: int,
        is_partial: bool,
        epoch_count: int,
        report: Callable[[float], None] | None,
        task: FitTask | None,
    ) -> SgdOptions:
        batch_size = int(min(self.batch_size or np.inf, row_count))
        is_short = is_partial and row_count < _MIN_EFFECTIVE_BATCH_SIZE
        return SgdOptions(
            None if isinstance(self.learning_rate, str) else float(self.learning_rate),
            batch_size,
            _MIN_EFFECTIVE_BATCH_SIZE if is_short else batch_size,
            float(self.noise),
            bool(self.shuffle),
            epoch_count,
            self.tol,
            report,
            task,
        )
