"""The coefficient table, and the analyses that start from it."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlr.errors import Argument, InputError
from fastlr.inference.effects import MarginalEffects, compute_marginal_effects
from fastlr.inference.estimates import Estimates
from fastlr.inference.hypotheses import (
    Fit,
    HypothesisTest,
    build_contrast_matrix,
    run_likelihood_ratio_test,
    run_wald_test,
)
from fastlr.inference.intervals import ProbabilityInterval, compute_intervals
from fastlr.inference.tables import EstimateTable


@dataclass(frozen=True, repr=False, eq=False)
class Summary(EstimateTable):
    """The result of ``model.summary``. It prints as a table.

    Arrays have an entry per coefficient, the intercept first. Softmax lists each class in turn,
    against the reference class. A coefficient that is not identified has NaN as its statistics.

    Attributes
    ----------
    names : ndarray of str
        For softmax, ``class: column``.
    coef, std_err, z, p_value, odds_ratio : ndarray
    conf_int : ndarray of shape (coefficients, 2)
        The confidence intervals of `coef` at level ``1 - alpha``.
    covariance : ndarray of shape (coefficients, coefficients)
    degrees_of_freedom : float
        Of the t distribution of `z`. Without clusters it is infinite: the normal distribution.
    is_intercept : ndarray of bool
    not_identified : list of str
    reference_class : label
    weight_type : {"frequency", "sampling"} or None
        As given or inferred; None without weights.
    log_likelihood, deviance, null_deviance, aic, bic : float
        NaN under sampling weights.
    n_obs : float
        The sum of the frequencies, or else the number of rows that have weight. Each of a
        row's counts is a row.
    n_parameters : int
        The rank of the information matrix.
    """

    is_intercept: np.ndarray
    coef: np.ndarray
    covariance: np.ndarray
    reference_class: Any
    weight_type: str | None
    log_likelihood: float
    null_deviance: float
    n_obs: float
    n_parameters: int
    _estimates: Estimates

    @property
    def std_err(self) -> np.ndarray:
        return np.sqrt(self.covariance.diagonal())

    @property
    @np.errstate(divide="ignore", invalid="ignore")
    def z(self) -> np.ndarray:
        return self.coef / self.std_err

    @property
    @np.errstate(over="ignore")
    def odds_ratio(self) -> np.ndarray:
        return np.where(np.isnan(self.std_err), np.nan, np.exp(self.coef))

    @property
    def not_identified(self) -> list[str]:
        return self.names[np.isnan(self.std_err)].tolist()

    @property
    def deviance(self) -> float:
        return -2 * self.log_likelihood

    @property
    def aic(self) -> float:
        return self.deviance + 2 * self.n_parameters

    @property
    def bic(self) -> float:
        return self.deviance + float(np.log(self.n_obs)) * self.n_parameters

    def wald_test(self, terms: Any) -> HypothesisTest:
        """Test that several coefficients, or combinations of them, are all zero.

        Parameters
        ----------
        terms : str, list of str, or array of shape (restriction, coefficient)
            Names of coefficients, categorical columns or a formula's terms; without a class, a
            name stands for all classes. Or a contrast matrix L, to test ``L @ coef = 0``.
            A frame's columns are matched by name.
        """
        matrix = build_contrast_matrix(self._estimates, terms, ~np.isnan(self.std_err))
        return run_wald_test(self._estimates, self.coef, matrix)

    def lr_test(self, reduced_table: Summary) -> HypothesisTest:
        """Test a nested model, fitted on the same rows, by the ratio of the likelihoods."""
        if not isinstance(reduced_table, Summary):
            raise InputError(
                t"{Argument('reduced_table')} must be the result of model.summary, not "
                t"{type(reduced_table).__name__}."
            )
        fits = (
            Fit(table._estimates, table.deviance, table.null_deviance, table.n_parameters)
            for table in (self, reduced_table)
        )
        return run_likelihood_ratio_test(*fits)

    def marginal_effects(
        self, X: Any, sample_weight: Any = None, offset: Any = None
    ) -> MarginalEffects:
        """Return the effect of each column on the probabilities, averaged over the rows of X.

        Numbers have slopes. Levels and booleans have differences from the reference.

        Parameters
        ----------
        X
            Any rows that the model can predict; if it was fitted on a model matrix, a raw frame.
        sample_weight : array or column name, optional
            The weights of the average.
        offset : array or column name, optional
            Required if the fit had one.
        """
        estimates = self._bind_caller_context()
        return compute_marginal_effects(estimates, X, sample_weight, offset, self.alpha)

    def predict_interval(self, X: Any, offset: Any = None) -> ProbabilityInterval:
        """Return `lower` and `upper`: confidence limits for each entry of ``predict_proba(X)``.

        They are Wald limits of each class's log-odds, at level ``1 - alpha``. If the model was
        fitted on a model matrix, X may also be a raw frame.
        """
        return compute_intervals(self._bind_caller_context(), X, offset, self.alpha)

    def _bind_caller_context(self) -> Estimates:
        """Let a formula use the names of the public method's caller, as formulaic itself does."""
        if (formula := self._estimates.formula) is None:
            return self._estimates
        caller = sys._getframe(2)
        namespace = caller.f_globals | dict(caller.f_locals)
        return self._estimates._replace(formula=formula.with_context(namespace))

    def to_frame(self, backend: str = "pandas", *, exponentiate: bool = False) -> Any:
        """Return a frame of "pandas", indexed by name, or of "polars", with a column of names.

        With `exponentiate`, the estimate is `odds_ratio`, and `lower` and `upper` are its limits.
        """
        columns = self._get_odds_columns() if exponentiate else self._get_columns()
        return self._make_frame(columns, backend)

    def _get_columns(self) -> dict[str, np.ndarray]:
        estimates = {"coef": self.coef, "std_err": self.std_err}
        return estimates | self._get_test_columns(self.z) | {"odds_ratio": self.odds_ratio}

    @np.errstate(over="ignore")
    def _get_odds_columns(self) -> dict[str, np.ndarray]:
        lower, upper = np.exp(self.conf_int.T)
        limits = {"lower": lower, "upper": upper}
        return {"odds_ratio": self.odds_ratio} | self._get_test_columns(self.z) | limits

    def _list_printed_columns(self) -> list[tuple[str, np.ndarray]]:
        odds = self._get_odds_columns()
        return [*self._get_columns().items(), ("lower", odds["lower"]), ("upper", odds["upper"])]

    def _list_footer_lines(self) -> list[str]:
        sizes = f"Observations {self.n_obs:,.10g}, parameters {self.n_parameters:,}"
        if np.isnan(self.log_likelihood):
            return [sizes, *self.notes]
        return [
            f"{sizes}, log-likelihood {self.log_likelihood:.2f}",
            f"Deviance {self.deviance:.2f}, null deviance {self.null_deviance:.2f}, "
            f"AIC {self.aic:.2f}, BIC {self.bic:.2f}",
            *self.notes,
        ]
