"""The structure of a formulaic model matrix. formulaic is imported only by its users."""

from typing import Any, NamedTuple, Self

import narwhals.stable.v2 as nw
import numpy as np

from fastlr.data import Schema
from fastlr.data.columns import is_model_matrix
from fastlr.errors import Column, InputError, Row, format_list


class Formula(NamedTuple):
    """A formulaic ``ModelSpec``, and the `context` in which its functions are looked up."""

    spec: Any
    context: dict[str, Any] | None = None

    @classmethod
    def from_matrix(cls, X: Any) -> Self | None:
        """Return the formula of X, or None if X is not a model matrix."""
        spec = X.model_spec if is_model_matrix(X) else None
        # Columns that were added or removed in place are not in the spec.
        return cls(spec) if spec and len(spec.column_names) == X.shape[1] else None

    @property
    def column_names(self) -> list[str]:
        return list(self.spec.column_names)

    @property
    def term_columns(self) -> dict[str, Any]:
        """The columns of each term, by the term's text."""
        return {str(term): columns for term, columns in self.spec.term_indices.items()}

    @property
    def constant_columns(self) -> np.ndarray:
        return np.array(self.term_columns.get("1", []), np.int64)

    @property
    def variables(self) -> list[str]:
        """The columns of the raw frame, in the order of their first terms."""
        by_term = (
            sorted(str(each.root) for each in variables if each.source == "data")
            for variables in self.spec.term_variables.values()
        )
        return list(dict.fromkeys(name for names in by_term for name in names))

    def list_levels(self, variable: str) -> list[Any] | None:
        """Return the levels, the reference first, if `variable` or ``C(variable)`` is a factor."""
        for factor, state in self.spec.factor_contrasts.items():
            text = factor.expr.replace("`", "")
            if text == variable or text.startswith((f"C({variable})", f"C({variable},")):
                base = getattr(state.contrasts, "base", None)
                return sorted(state.levels, key=lambda level: level != base)
        return None

    def make_schema(self) -> Schema:
        """Return the schema by which files and Dask frames supply the raw columns."""
        levels = {
            index: np.array(values, object)
            for index, values in enumerate(map(self.list_levels, self.variables))
            if values and all(isinstance(value, str) for value in values)
        }
        return Schema(len(self.variables), np.array(self.variables, object), levels)

    def with_context(self, namespace: dict[str, Any]) -> Self:
        """Look up in `namespace` the functions and constants that the formula took from its own."""
        names = {each.root for each in self.spec.variables_by_source.get("context", ())}
        return self._replace(context={name: namespace[name] for name in names & namespace.keys()})

    def is_raw_frame(self, X: Any) -> bool:
        """Tell whether an X in memory is a frame, with other columns than the model matrix."""
        return nw.dependencies.is_into_dataframe(X) and (
            nw.from_native(X, eager_only=True).columns != self.column_names
        )

    def read_frame(self, X: Any) -> Any:
        """Return the `variables` of a raw frame X as a narwhals frame, and check their levels."""
        is_frame = nw.dependencies.is_into_dataframe(X)
        columns = nw.from_native(X, eager_only=True).columns if is_frame else []
        if missing := [name for name in self.variables if name not in columns]:
            raise InputError(
                f"The model was fitted on a model matrix, so X must be the raw data frame, with "
                f"the columns {format_list(missing)}."
            )
        frame = nw.from_native(X, eager_only=True).select(self.variables)
        for name in self.variables:
            if (levels := self.list_levels(name)) is not None:
                _require_levels(frame[name], levels)
                if frame[name].dtype == nw.String:  # formulaic takes Dask's text for numbers
                    frame = frame.with_columns(nw.col(name).cast(nw.Categorical))
        if self.spec.materializer == "pandas":
            return nw.from_native(frame.to_pandas().reset_index(drop=True))
        return frame

    def build_matrix(self, frame: Any, dropped_rows: set[int] | None = None) -> Any:
        """Return the model matrix of a narwhals `frame`. Incomplete rows join `dropped_rows`."""
        from formulaic.errors import FormulaicError

        try:
            return self.spec.get_model_matrix(frame.to_native(), self.context, dropped_rows)
        except FormulaicError as error:
            raise InputError(f"The formula cannot be evaluated on X: {error}") from error


def _require_levels(column: Any, levels: list[Any]) -> None:
    """Reject unknown levels, which formulaic would encode like the reference."""
    if unknown := set(column.drop_nulls().unique().to_list()) - set(levels):
        row, value = next(item for item in enumerate(column.to_list()) if item[1] in unknown)
        raise InputError(
            t"Column {Column(column.name)} holds the category {value!r}, first at row "
            t"{Row(row)}, which the model matrix did not have."
        )
