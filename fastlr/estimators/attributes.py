"""Fitted attributes with a value per column of X, which are stored without the empty columns."""

import sys
from types import FrameType
from typing import Any

import numpy as np
import scipy.sparse
import sklearn

from fastlr.data import CompactArray, to_host


class WideAttribute:
    """An array attribute that is expanded from a `CompactArray` when it is first read.

    From then on, or once it is assigned, it is an ordinary entry of the instance's ``__dict__``.
    `order` is the memory order of the expanded array.
    """

    def __init__(self, order: str = "C") -> None:
        self.order = order

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, estimator: Any, owner: Any = None) -> Any:
        if estimator is None:
            return self
        if (compact := get_unexpanded_attribute(estimator, self.name)) is None:
            raise AttributeError(
                f"{type(estimator).__name__!r} object has no attribute {self.name!r}"
            )
        return vars(estimator).setdefault(self.name, compact.select_columns(None, self.order))


class CoefAttribute(WideAttribute):
    """``coef_``, which is hidden from scikit-learn's selectors if levels or indicators widen it.

    They assume one column per feature, so they would select the wrong features. Without ``coef_``
    they read ``feature_importances_``. No estimator tag has that effect.
    """

    def __get__(self, estimator: Any, owner: Any = None) -> Any:
        if estimator is None:
            return self
        attributes = vars(estimator)
        coef = attributes[self.name] if self.name in attributes else super().__get__(estimator)
        if _is_selector_frame(sys._getframe(1)):
            width = np.shape(coef)[-1]
            if width != attributes.get("n_features_in_", width):
                raise AttributeError(
                    "coef_ has a column per level and indicator, and not per feature. Select by "
                    "feature_importances_ instead."
                )
        return coef

    def __set__(self, estimator: Any, value: Any) -> None:
        vars(estimator).pop(f"_compact_{self.name}", None)
        vars(estimator)[self.name] = value

    def __delete__(self, estimator: Any) -> None:
        self.__get__(estimator)  # raises AttributeError if it is absent
        vars(estimator).pop(f"_compact_{self.name}", None)
        del vars(estimator)[self.name]


def _is_selector_frame(frame: FrameType) -> bool:
    """Tell whether `frame` runs a feature selector, or a wrapper's delegation on its behalf."""
    while frame.f_code.co_name == "__getattr__" and frame.f_back:
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith("sklearn.feature_selection.")


def sparsify_coef(compact: CompactArray) -> Any:
    """Return a CSR matrix, or a CSR array if scikit-learn's ``sparse_interface`` asks for one."""
    matrix = scipy.sparse.csr_array(compact.values)
    indices = matrix.indices if compact.columns is None else compact.columns[matrix.indices]
    is_array = sklearn.get_config()["sparse_interface"] == "sparray"
    container = scipy.sparse.csr_array if is_array else scipy.sparse.csr_matrix
    return container((matrix.data, indices, matrix.indptr), (matrix.shape[0], compact.width))


def densify_coef(coef: Any) -> Any:
    """Convert a ``coef_`` that is sparse, of another library or a list to a NumPy array."""
    if scipy.sparse.issparse(coef):
        return coef.toarray(order="F")
    return np.asarray(to_host(coef), np.float64)


def set_wide_attribute(estimator: Any, name: str, compact: CompactArray) -> None:
    """Set the `WideAttribute` called `name`."""
    attributes = vars(estimator)
    attributes.pop(name, None)
    attributes.pop(f"_compact_{name}", None)
    if compact.columns is None:
        attributes[name] = compact.values
    else:
        attributes[f"_compact_{name}"] = compact


def get_unexpanded_attribute(estimator: Any, name: str) -> CompactArray | None:
    """Return the `WideAttribute` called `name`, unless it is absent or has been expanded."""
    attributes = vars(estimator)
    return None if name in attributes else attributes.get(f"_compact_{name}")


def has_wide_attribute(estimator: Any, name: str) -> bool:
    """Return whether the `WideAttribute` called `name` is set, without expanding it."""
    return name in vars(estimator) or get_unexpanded_attribute(estimator, name) is not None


def get_compact_attribute(estimator: Any, name: str) -> CompactArray:
    """Return the present value of the `WideAttribute` called `name`, without expanding it."""
    compact = get_unexpanded_attribute(estimator, name)
    return compact or CompactArray.from_array(to_host(getattr(estimator, name)))
