"""The coefficients as a table with a row per name."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from fastlr.estimators.export.common import explain_missing_library, get_intercepts
from fastlr.estimators.model import FittedModel
from fastlr.estimators.strategies import name_outputs


def tabulate_coefficients(model: FittedModel) -> tuple[list[str], list[str], np.ndarray]:
    """Return the names of the rows and of the columns, and values of shape (row, output)."""
    model.require_shapes()
    values = np.vstack([get_intercepts(model), model.coef.T])
    return ["intercept", *model.schema.coef_names], _list_output_names(model), values


def _list_output_names(model: FittedModel) -> list[str]:
    if len(model.coef) == 1 and not model.is_multilabel:
        return ["coef"]
    return [f"coef_{name}" for name in name_outputs(model.multi_class, model.classes, "_vs_")]


def convert_to_frame(model: FittedModel, backend: Any) -> Any:
    """Return the table in the library `backend`. Only pandas has an index for the names."""
    names, output_names, values = tabulate_coefficients(model)
    columns = {"name": names} | dict(zip(output_names, values.T, strict=True))
    with explain_missing_library():
        frame = nw.from_dict(columns, backend=backend)
    return nw.maybe_set_index(frame, "name").to_native()
