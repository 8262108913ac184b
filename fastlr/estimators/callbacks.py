"""scikit-learn's callback protocol: a task for the fit, with a subtask for each iteration."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import sklearn
from sklearn.callback import CallbackContext, with_callbacks
from sklearn.utils.metadata_routing import process_routing

from fastlr.errors import InputError, format_list
from fastlr.estimators.model import FittedModel, set_fitted_model
from fastlr.estimators.strategies import Strategy
from fastlr.objective import Objective

_NO_TASK = contextlib.nullcontext()
_RESETS = {"feature_names_in_": None, "converged_": False, "gap_": np.inf}


class FitTask:
    """Calls the hooks of an estimator's callbacks. It is the solvers' `IterationObserver`.

    Attributes
    ----------
    is_stopped : bool
        Whether a callback has requested the end of the iterations.
    """

    def __init__(
        self, context: CallbackContext, arguments: dict[str, Any], metadata: Mapping[str, Any]
    ) -> None:
        self.context = context
        self.estimator = arguments["estimator"]
        self.begin_arguments = arguments | {"metadata": metadata["on_fit_task_begin"]}
        self.end_arguments = arguments | {"metadata": metadata["on_fit_task_end"]}
        self.iteration_context: Any = None
        self.is_stopped = False

    def bind_objective(
        self, objective: Objective, strategy: Strategy, is_partial: bool = False
    ) -> None:
        """Set what the coefficients of the iterations refer to."""
        self.build_model = functools.partial(
            FittedModel.from_coefficients,
            objective.backend,
            strategy,
            penalty=objective.penalty,
            is_partial=is_partial,
        )

    def begin_iteration(self, coefficients: np.ndarray) -> None:
        self.iteration_context = self.context.subcontext(task_name="iteration")
        self.iteration_context.call_on_fit_task_begin(
            **self.begin_arguments,
            reconstruction_attributes=functools.partial(self._build_attributes, coefficients),
        )

    def end_iteration(self, coefficients: np.ndarray) -> bool:
        self.is_stopped = self.iteration_context.call_on_fit_task_end(
            **self.end_arguments,
            reconstruction_attributes=functools.partial(self._build_attributes, coefficients),
        )
        return self.is_stopped

    def cancel_iteration(self) -> None:
        self.iteration_context.call_on_fit_task_end(estimator=self.estimator)

    def _build_attributes(self, coefficients: np.ndarray) -> dict[str, Any]:
        """Return the attributes that make a copy of the estimator predict with `coefficients`."""
        snapshot = copy.copy(self.estimator)
        # scikit-learn assigns to its own copy, so the attributes of an earlier fit need new values.
        resets = {name: value for name, value in _RESETS.items() if name in vars(snapshot)}
        vars(snapshot).update(resets)
        set_fitted_model(snapshot, self.build_model(coefficients))
        return resets | vars(snapshot) | {"coef_": snapshot.coef_}


def open_fit_task(
    estimator: Any,
    X: Any,
    y: Any,
    sample_weight: Any,
    metadata: dict[str, Any],
    method: str = "fit",
) -> contextlib.AbstractContextManager[FitTask | None]:
    """Return a context that calls the hooks around `method`. It yields None without callbacks.

    `metadata` holds the further keyword arguments of `method`.
    """
    # Meta-estimators and `clone` set this attribute without calling `set_callbacks`.
    has_callbacks = "_skl_callbacks" in vars(estimator)
    if not (has_callbacks or metadata):
        return _NO_TASK
    routed = _route_metadata(estimator, method, metadata | {"sample_weight": sample_weight})
    if not has_callbacks:
        return _NO_TASK
    return _run_fit_task({"estimator": estimator, "X": X, "y": y}, routed)


def _route_metadata(estimator: Any, method: str, metadata: dict[str, Any]) -> Mapping[str, Any]:
    """Return the metadata for each hook. Without routing, hooks can only get the sample weights."""
    if sklearn.get_config()["enable_metadata_routing"]:
        return process_routing(estimator, method, **metadata)["callback"]
    if names := sorted(metadata.keys() - {"sample_weight"}):
        raise InputError(
            f"{type(estimator).__name__}.{method} has no parameter {format_list(names)}. Passing "
            "extra keyword arguments is only supported if enable_metadata_routing=True, which "
            "sklearn.set_config sets."
        )
    weights = {} if metadata["sample_weight"] is None else metadata
    return {"on_fit_task_begin": weights, "on_fit_task_end": weights}


@contextlib.contextmanager
def _run_fit_task(arguments: dict[str, Any], metadata: Mapping[str, Any]) -> Iterator[FitTask]:
    estimator = arguments["estimator"]
    try:
        # The iteration that finds the fit to be complete is a subtask too.
        context = estimator._init_callback_context(max_subtasks=estimator.max_iter + 1)
        task = FitTask(context, arguments, metadata)
        context.call_on_fit_task_begin(**task.begin_arguments)
        yield task
        context.call_on_fit_task_end(**task.end_arguments, reconstruction_attributes={})
    finally:
        _tear_down_callbacks(estimator)


@with_callbacks
def _tear_down_callbacks(estimator: Any) -> None:
    """Call the `teardown` hooks, through the decorator. On `fit`, it would slow every call."""
