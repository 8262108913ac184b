"""A fitted model in other formats: a table, scikit-learn's classes, ONNX and SQL."""

# They are slow to import, or import optional libraries.
__lazy_modules__ = [
    "fastlr.estimators.export.onnx_model",
    "fastlr.estimators.export.scikit_learn",
    "fastlr.estimators.export.sql_query",
]

from collections.abc import Sequence
from typing import Any

from fastlr.estimators.export.onnx_model import convert_to_onnx
from fastlr.estimators.export.scikit_learn import convert_to_sklearn
from fastlr.estimators.export.sql_query import convert_to_sql
from fastlr.estimators.export.table import convert_to_frame
from fastlr.estimators.model import get_fitted_model


class ExportMixin:
    """The export methods of every estimator. docs/deployment.md describes the formats.

    Each raises ValueError, with the reason, for a model that its format cannot express.
    """

    def to_frame(self, backend: str = "pandas") -> Any:
        """Return the intercept and the coefficients by name, with a column per row of ``coef_``.

        A frame of "pandas" is indexed by name, and one of "polars" has a column of names.
        """
        return convert_to_frame(get_fitted_model(self), backend)

    def to_sklearn(self) -> Any:
        """Return a fitted estimator of scikit-learn's own classes that predicts the same.

        With categories, list columns or imputation it is a ``Pipeline``, whose first step produces
        the columns of ``coef_``.
        """
        return convert_to_sklearn(self)

    def to_onnx(self) -> Any:
        """Return an ``onnx.ModelProto`` with the outputs ``label`` and ``probabilities``.

        Its input is ``X`` for a model fitted on an array, and otherwise one per column. A row that
        `predict` would reject gets NaN probabilities.
        """
        return convert_to_onnx(get_fitted_model(self))

    def to_sql(
        self, table: str | Sequence[str], dialect: str = "duckdb", *, keep: Sequence[str] = ()
    ) -> str:
        """Return a query for ``prediction`` and ``p_<class>`` of each row.

        Both are NULL for a row that `predict` would reject.

        Parameters
        ----------
        table : str or sequence of str
            The unquoted name of a table or view, as ``"sales.orders"`` or ``["sales", "orders"]``.
        dialect : str
            One of sqlglot's dialects.
        keep : sequence of str
            Columns of `table` to select in front of the predictions, such as its key.
        """
        return convert_to_sql(get_fitted_model(self), table, dialect, keep)
