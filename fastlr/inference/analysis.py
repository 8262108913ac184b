"""Computing the coefficient table of a fit: estimates, Wald or profile tests, and deviances."""

from dataclasses import replace

import numpy as np

from fastlr.backends import Backend, InternalModel
from fastlr.data.groups import encode_clusterings
from fastlr.errors import InputError, Parameter, format_list
from fastlr.inference.covariance import Covariance, compute_covariance
from fastlr.inference.estimates import Estimates, NullSpace, RowEncoder
from fastlr.inference.firth import FirthLikelihood
from fastlr.inference.formulas import Formula
from fastlr.inference.information import Information, compute_information, require_max_size
from fastlr.inference.likelihood import Likelihood
from fastlr.inference.nesting import ColumnSketch
from fastlr.inference.null_model import NullModel
from fastlr.inference.options import SummaryOptions
from fastlr.inference.profile import MAX_PROFILED_COEFFICIENTS, profile_coefficients
from fastlr.inference.summary import Summary
from fastlr.inference.terms import Terms
from fastlr.inference.weights import Weighting
from fastlr.objective import Objective, Point

DATA_MISMATCH_PREFIX = (
    "summary needs the X, y, sample_weight and offset that the model was fitted on, and the "
    "parameters that it was fitted with, but "
)

_MAX_REFINED_GAP = 1e-12  # on nearly collinear columns, rounding errors prevent a smaller gap


def compute_summary(
    objective: Objective,
    coefficients: np.ndarray,
    is_reference: np.ndarray,
    gap: float,
    options: SummaryOptions,
    encoder: RowEncoder,
    formula: Formula | None,
) -> Summary:
    """Refine an unpenalised fit to full precision, and compute its coefficient table.

    Parameters
    ----------
    coefficients : ndarray of shape (1, output, column)
        In internal units. They must be within the relative `gap` of the optimum.
    is_reference : ndarray of bool, of shape (column - 1,)
        The reference levels, in the order of ``coef_``.
    encoder : RowEncoder
        The fitted model, which the table keeps for reading new rows.
    """
    backend = objective.backend
    terms = Terms(backend, is_reference, options.reference_class, formula)
    weighting = Weighting.from_backend(backend, options.weight_type)
    _require_support(terms, weighting, options)
    clusterings = encode_clusterings(backend.groups, backend.n_rows)

    likelihood = (FirthLikelihood if options.firth else Likelihood)(objective, terms.is_free)
    optimum = _refine_optimum(likelihood, objective.loss.to_contrasts(coefficients[0]), gap)
    contrasts = optimum.coefficients[0]
    information = likelihood.information
    design = _compute_design_information(objective, terms, information)
    covariance = compute_covariance(
        objective, contrasts, information, terms, weighting, clusterings, options
    )
    null_model = NullModel.from_fit(objective, terms, information)
    problem = _find_likelihood_problem(backend, weighting, covariance, options)
    estimates = Estimates(
        model=InternalModel.from_backend(backend, objective.loss, objective.problems, contrasts),
        encoder=encoder,
        terms=terms,
        covariance=covariance,
        null_space=NullSpace.from_information(backend, design),
        is_varying=design.column_norms[: contrasts.shape[1]] > 0,
        class_totals=backend.class_totals,
        has_constant=null_model.has_constant,
        is_intercept=null_model.is_intercept,
        formula=formula,
        likelihood_problem=problem,
        sketch=None if problem else ColumnSketch.from_information(backend, information),
    )
    is_identified = terms.find_identified(design)
    coef = np.where(  # the others keep the fit's minimum-norm values
        is_identified,
        terms.convert_contrasts(contrasts.ravel()),
        terms.convert_contrasts(objective.loss.to_contrasts(coefficients[0]).ravel()),
    )
    losses = information.loss, null_model.loss
    summary = _make_wald_table(estimates, coef, is_identified, weighting, losses, options)
    if isinstance(likelihood, FirthLikelihood):
        return _add_profile_tests(summary, likelihood, optimum, terms, covariance)
    return summary


def _require_support(terms: Terms, weighting: Weighting, options: SummaryOptions) -> None:
    require_max_size("summary", len(terms.names))
    if options.firth:
        require_max_size(
            "A summary with profile intervals", len(terms.names), MAX_PROFILED_COEFFICIENTS
        )
        weighting.require_likelihood(Parameter("firth", True))
    if options.cov == "nonrobust":
        weighting.require_likelihood(Parameter("cov", "nonrobust"))


def _refine_optimum(likelihood: Likelihood, contrasts: np.ndarray, gap: float) -> Point:
    """Minimise from `contrasts`. A larger decrease than `gap` allows means that the data differ."""
    start = likelihood.evaluate(contrasts[None])
    decrement = np.sum((start.gradient.ravel() @ likelihood.information.inverse_factor) ** 2)
    max_decrease = 2 * max(gap, _MAX_REFINED_GAP) * start.value[0]
    if decrement / 2 <= max_decrease < np.inf:
        solution = likelihood.minimise(contrasts)
        optimum = likelihood.evaluate(solution.coefficients)
        if (
            start.value[0] - optimum.value[0] <= max_decrease
            and solution.gaps[0] <= _MAX_REFINED_GAP
        ):
            return optimum
    raise InputError(DATA_MISMATCH_PREFIX + "its coefficients are not the optimum for these.")


def _compute_design_information(
    objective: Objective, terms: Terms, information: Information
) -> Information:
    """Return an information with the design's null space. Raise if `information` has a larger one.

    At zero coefficients all rows have curvature, so the information has the rank of the design.
    """
    if information.rank == len(terms.names):
        return information
    at_zero = compute_information(objective, np.zeros_like(information.gradient), terms.is_free)
    if information.rank < at_zero.rank:
        is_singular = terms.find_identified(at_zero) & ~terms.find_identified(information)
        is_singular &= terms.columns > 0
        hint = f"See {format_list(terms.names[is_singular])}. " if is_singular.any() else ""
        raise InputError(
            t"The information matrix is singular at the fit, as when the classes are separated. "
            t"{hint}Drop or merge columns, or for two classes use {Parameter('firth', True)}."
        )
    return at_zero


def _find_likelihood_problem(
    backend: Backend, weighting: Weighting, covariance: Covariance, options: SummaryOptions
) -> str | None:
    """Return what invalidates the likelihood-ratio test, if anything does."""
    if weighting.has_sampling_weights:
        return "under sampling weights"
    if backend.target_type == "probabilities":
        return "for probabilities as targets, whose cross-entropy is only a quasi-likelihood"
    if covariance.meat is not None:
        return "under a robust or clustered covariance, which distrusts the likelihood"
    return "between Firth's fits, whose penalties differ" if options.firth else None


def _make_wald_table(
    estimates: Estimates,
    coef: np.ndarray,
    is_identified: np.ndarray,
    weighting: Weighting,
    losses: tuple[float, float],
    options: SummaryOptions,
) -> Summary:
    """Test by ``z = coef / std_err``. `losses` are those of the fit and of the null model."""
    terms = estimates.terms
    covariance = estimates.covariance
    whitened = terms.convert_contrasts(covariance.factor)
    matrix = covariance.apply_meat(whitened) @ whitened.T
    np.fill_diagonal(matrix, np.maximum(matrix.diagonal(), 0))
    matrix[~is_identified] = matrix[:, ~is_identified] = np.nan
    std_err = np.sqrt(matrix.diagonal())
    half_widths = covariance.compute_quantile(options.alpha) * std_err
    with np.errstate(divide="ignore", invalid="ignore"):
        p_value = covariance.compute_p_values(coef / std_err)
    notes = [*weighting.list_notes(), *covariance.notes]
    if not is_identified.all():
        notes.append(
            f"Not identified: {format_list(terms.names[~is_identified], 30)}. Their columns are "
            "constant, or combinations of one another."
        )
    loss, null_loss = (np.nan, np.nan) if weighting.has_sampling_weights else losses
    return Summary(
        title=_format_title(terms, options.firth),
        names=terms.names,
        is_intercept=estimates.is_intercept[terms.columns],
        coef=coef,
        covariance=matrix,
        p_value=p_value,
        conf_int=coef[:, None] + half_widths[:, None] * [-1, 1],
        alpha=float(options.alpha),
        degrees_of_freedom=covariance.degrees_of_freedom,
        reference_class=terms.reference_class,
        weight_type=weighting.weight_type,
        log_likelihood=-float(loss),
        null_deviance=2 * null_loss,
        n_obs=weighting.observation_count,
        n_parameters=covariance.factor.shape[1],
        notes=tuple(notes),
        _estimates=estimates,
    )


def _add_profile_tests(
    summary: Summary,
    likelihood: FirthLikelihood,
    optimum: Point,
    terms: Terms,
    covariance: Covariance,
) -> Summary:
    """Replace the Wald tests and intervals by those of the profile penalised likelihood."""
    is_identified = ~np.isnan(summary.std_err)
    combinations = terms.convert_contrasts(np.eye(optimum.coefficients.size))[is_identified]
    results = np.full((len(is_identified), 3), np.nan)
    results[is_identified], has_lower_point = profile_coefficients(
        likelihood, optimum, combinations, covariance.compute_quantile(summary.alpha)
    )
    notes = ["Intervals and p-values are from the profile penalised likelihood."]
    if (has_failed := is_identified & np.isnan(results).any(axis=1)).any():
        notes.append(f"The profile did not converge for {format_list(terms.names[has_failed])}.")
    if has_lower_point:
        notes.append(
            "The estimates are a local maximum of that likelihood, and a higher one exists, as "
            "when some rows have extreme leverage. The intervals are then too wide."
        )
    return replace(
        summary,
        p_value=covariance.compute_p_values(results[:, 0]),
        conf_int=results[:, 1:],
        notes=(*notes, *summary.notes),
    )


def _format_title(terms: Terms, is_firth: bool) -> str:
    if terms.has_class_prefix:
        return f"Multinomial logistic regression: each class against {terms.reference_class!r}"
    method = "Firth's logistic regression" if is_firth else "Logistic regression"
    return f"{method}: class {terms.modelled_classes[0]!r} against {terms.reference_class!r}"
