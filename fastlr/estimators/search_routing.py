"""scikit-learn's metadata routing from a cross-validation to its splitter and its scorer."""

from typing import Any, NamedTuple

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import (
    UNUSED,
    MetadataRequest,
    MetadataRouter,
    MethodMapping,
    get_routing_for_object,
)

from fastlr.backends import take_rows
from fastlr.errors import InputError, Parameter, format_list
from fastlr.estimators.scorers import Scorer


class RoutedMetadata(NamedTuple):
    """The keyword arguments of the splitter and of the scorer, for all rows."""

    split_arguments: dict[str, Any]
    score_arguments: dict[str, Any]
    is_score_weighted: bool  # whether the scorer also gets the validated weights of the rows


def make_router(search: Any) -> MetadataRouter:
    """Return the router of the estimator `search`."""
    own_request = BaseEstimator.get_metadata_routing(search)
    # These are meant for the splitter and the scorer, whose requests decide unless one is set here.
    # Only False blocks an automatic request. Without those, a default request must be empty.
    alias = False if get_config()["enable_metadata_auto_requests"] else UNUSED
    for request, name in ((own_request.fit, "groups"), (own_request.score, "sample_weight")):
        if request.requests.get(name, False) is None:
            request.add_request(param=name, alias=alias)
    split_mapping = MethodMapping().add(caller="fit", callee="split")
    score_mapping = MethodMapping().add(caller="fit", callee="score")
    score_mapping.add(caller="score", callee="score")
    router = MetadataRouter(owner=search).add_self_request(own_request)
    search._add_callback_routing(router)
    router.add(splitter=search.cv, method_mapping=split_mapping)
    return router.add(scorer=_get_score_request(search.scoring), method_mapping=score_mapping)


def _get_score_request(scoring: Any) -> Any:
    """Return a scorer's request. A plain function requests the weights if it accepts them."""
    scorer = Scorer(scoring)
    if hasattr(scorer.function, "get_metadata_routing"):
        return get_routing_for_object(scorer.function)
    request = MetadataRequest(owner=scorer.function)
    request.score.add_request(param="sample_weight", alias=scorer.accepts_weights)
    return request


def route_metadata(
    search: Any, method: str, sample_weight: Any, groups: Any, params: dict[str, Any]
) -> RoutedMetadata:
    """Distribute the arguments of the `method` "fit" or "score" of the estimator `search`.

    Class weights count in the scores of a fit, unless the scorer takes no ``sample_weight``.
    """
    has_class_weights = method == "fit" and search.class_weight is not None
    has_fractions = search.target_type in ("counts", "probabilities")
    if has_fractions and not Scorer(search.scoring).accepts_weights:
        raise InputError(
            t"{Parameter('scoring')} has no parameter sample_weight, so it cannot score "
            t"{Parameter('target_type', search.target_type)}, whose rows it gets once per class "
            t"with weights. Add that parameter to the function."
        )
    if not get_config()["enable_metadata_routing"]:
        _require_unrouted_arguments(search, method, sample_weight, params)
        is_weighted = has_fractions or (
            has_class_weights and Scorer(search.scoring).accepts_weights
        )
        return RoutedMetadata({"groups": groups}, {}, is_weighted or sample_weight is not None)
    router = get_routing_for_object(search)
    params = params if sample_weight is None else params | {"sample_weight": sample_weight}
    grouping = {} if groups is None else {"groups": groups}
    has_split_request = hasattr(search.cv, "get_metadata_routing")
    router.validate_metadata(
        method=method, params=params | grouping if has_split_request else params
    )
    routed = router.route_params(caller=method, params=params | grouping)
    score_arguments = dict(routed.scorer.score)
    is_weighted = bool(_get_score_request(search.scoring).consumes("score", ["sample_weight"]))
    is_weighted &= "sample_weight" in params or has_class_weights
    if is_weighted and score_arguments.get("sample_weight") is not sample_weight:
        is_weighted = False  # the scorer has its own weights, under an alias
    split_arguments = routed.splitter.get("split", {}) if has_split_request else grouping
    return RoutedMetadata(
        {"groups": None, **split_arguments}, score_arguments, is_weighted or has_fractions
    )


def _require_unrouted_arguments(
    search: Any, method: str, sample_weight: Any, params: dict[str, Any]
) -> None:
    """Raise InputError for arguments that can reach the scorer or the splitter only by routing."""
    if params:
        raise InputError(
            f"Passing {format_list(list(params))} to {type(search).__name__}.{method} is only "
            "supported if enable_metadata_routing=True, which sklearn.set_config sets."
        )
    if sample_weight is not None and not Scorer(search.scoring).accepts_weights:
        raise InputError(
            t"{Parameter('scoring')} has no parameter sample_weight, so it cannot score rows with "
            t"{Parameter('sample_weight')}. Add that parameter to the function."
        )


def take_argument_rows(
    arguments: dict[str, Any], indices: np.ndarray, row_count: int
) -> dict[str, Any]:
    """Return `arguments`, with those that have `row_count` rows restricted to `indices`."""
    return {
        name: take_rows(value, indices) if _count_rows(value) == row_count else value
        for name, value in arguments.items()
    }


def _count_rows(value: Any) -> int | None:
    if isinstance(value, (list, tuple)):
        return len(value)
    return next(iter(getattr(value, "shape", ())), None)
