"""What solvers, inference and estimators may ask of training data, wherever its rows are."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn, Protocol, Self

import numpy as np
from scipy.linalg.lapack import dpotrs

from fastlr.data import (
    HOST,
    MAX_RANGE,
    Device,
    Scaling,
    Schema,
    Table,
    raise_non_finite_error,
    require_moderate_range,
    to_host,
)
from fastlr.interfaces import (
    EpochResult,
    EpochSchedule,
    GramRequest,
    Problems,
    Reduction,
    ReductionResult,
)
from fastlr.kernels.csc import CscArrays


class BackendOptions(NamedTuple):
    """How to open training data."""

    class_weight: Any = None
    intercept: bool = True
    n_jobs: int | None = None
    is_scaled: bool = True
    classes: np.ndarray | None = (
        None  # if given, the data is one batch of a stream, and may lack some
    )
    schema: Schema | None = None  # if given, categorical columns take its levels
    adds_levels: bool = False  # whether levels that `schema` lacks are appended to it
    handle_unknown: str = "error"
    missing: str = "error"
    target_type: str = "classes"
    groups: Any = None  # a label per row, or the name of a column, which is then no feature
    # If given, the empty columns of a wide sparse X are left out, except those that it returns.
    list_required_columns: Callable[[Schema], np.ndarray] | None = None


class RowCosts(NamedTuple):
    """The cost model, for an average row. Units are roughly cycles; only ratios matter."""

    read: float  # its product with one row of coefficients
    gram: float  # its contribution to one Gram matrix
    has_fast_float32: bool  # whether float32 products make Gram matrices cheaper
    speedup: float = 1.0  # divides the costs of rows, beside those of the host's algebra
    can_subsample: bool = True  # whether Gram matrices may leave out rows


class Plan(Protocol):
    """One reduction over all rows, which can be run any number of times."""

    def run(
        self, coefficients: np.ndarray, grams: GramRequest, step: np.ndarray | None
    ) -> ReductionResult:
        """Take a pass. The Gram matrices that it returns may be overwritten by the next run."""


class MemoryPlan(Plan, Protocol):
    """The plan of a backend that `is_in_memory`."""

    def bind(self, coefficients: np.ndarray, grams: GramRequest) -> Any:
        """Return an argument for `run_bound_pass`."""


class EpochPlan(Protocol):
    """SGD epochs over all rows. A group is the problems that share their rows."""

    group_count: int

    def run(self, coefficients: np.ndarray, schedule: EpochSchedule) -> EpochResult:
        """Run one epoch, updating `coefficients` in place."""


class DualPlan(Protocol):
    """Dual coordinate ascent on one problem with a uniform ridge. It holds the iterate."""

    def run_epoch(self) -> float:
        """Update every row at least once, and return an estimate of the relative duality gap."""

    def write_coefficients(self, coefficients: np.ndarray) -> None:
        """Store the primal iterate in `coefficients`, of shape (output, column)."""


@dataclass(kw_only=True)
class Backend(ABC):
    """Rows that are seen only through reductions and samples.

    Columns are in internal order and units: the intercept's, the dense ones and the sparse ones,
    each under `scaling`. Leaving a ``with`` block releases temporary files and workers' memory.
    """

    is_in_memory: ClassVar[bool]

    schema: Schema
    scaling: Scaling
    intercept: bool
    classes: np.ndarray
    class_weights: np.ndarray  # (class,), or (label, 2) for multilabel targets
    class_counts: np.ndarray  # (class,): the rows with each of `EncodedRows.labels`
    class_totals: np.ndarray  # of sample weight times class weight; shaped like `class_weights`
    has_offset: bool
    n_jobs: int | None
    target_type: str = "classes"
    groups: np.ndarray | None = None  # as the user gave them, unchecked
    dropped_count: int = 0  # rows with missing values, which have weight 0
    missing_counts: dict[str, int] | None = None  # by column or argument
    sample_fraction: float = 1.0  # no row's weight exceeds its true weight divided by this

    @property
    @abstractmethod
    def n_rows(self) -> int:
        """The number of rows."""

    @property
    @abstractmethod
    def resident_table(self) -> Table:
        """The rows that this process holds: all of them, or a sample."""

    @property
    def total_weight(self) -> float:
        """The weight of all rows. For multilabel targets, it is the mean over the labels."""
        return float(self.class_totals.sum(axis=-1).mean())

    @property
    def device(self) -> Device:
        """Where X is."""
        return HOST

    @property
    def n_dense(self) -> int:
        """The number of dense columns, including the intercept's."""
        return self.resident_table.n_dense + 1

    @property
    @abstractmethod
    def row_costs(self) -> RowCosts:
        """The cost model."""

    @property
    def by_column(self) -> CscArrays:
        """A column-wise copy of X. Only a backend that `is_in_memory` has one."""
        raise NotImplementedError

    @abstractmethod
    def plan(self, problems: Problems, reduction: Reduction, grams: GramRequest) -> Plan:
        """Prepare a `reduction`, with Gram matrices of the kind and precision of `grams`."""

    @abstractmethod
    def plan_epochs(self, problems: Problems, batch_size: int) -> EpochPlan:
        """Prepare minibatch SGD."""

    def plan_dual_ascent(self, problem: Problems, C: float, seed: int) -> DualPlan:
        """Prepare a batch of one `problem`. It needs `is_in_memory`, and only sparse columns."""
        raise NotImplementedError

    def with_reduced_precision(self) -> Backend | None:
        """Return the same rows with float32 passes, if those are much faster."""
        return None

    def make_cholesky_solver(self, factor: np.ndarray) -> Callable[[Any], Any]:
        """Return a function that multiplies rows on `device` by ``inverse(factor.T @ factor)``."""
        return functools.partial(_solve_rows, factor)

    @abstractmethod
    def sample_rows(self, size: int, min_class_rows: int, rng: np.random.Generator) -> Backend:
        """Draw about `size` rows into memory, reweighted to represent all rows.

        Classes that would get fewer than `min_class_rows` are kept whole, if they fit. So are the
        rare values of multilabel targets, in memory.
        """

    @abstractmethod
    def select_columns(self, columns: np.ndarray) -> Backend | None:
        """Return the ascending `columns` in memory, or None if they are too many to load."""

    @abstractmethod
    def with_centre(self, centre: np.ndarray) -> Self:
        """Return the same rows, with the columns centred at `centre`."""

    @abstractmethod
    def with_folds(self, folds: np.ndarray) -> Self:
        """Attach each row's count in each fold: uint8 of shape (fold, row)."""

    @abstractmethod
    def select_fold(self, fold: int) -> Self:
        """Return the same rows, with their weights multiplied by their counts in `fold`."""

    @abstractmethod
    def map[T](self, function: Callable[[Any], T]) -> Iterable[T]:
        """Yield a picklable `function` of each in-memory partition, in order, computed in place.

        The reductions of this package are built on it. Other packages call those.
        """

    def sum(self, function: Callable[[Any], tuple[Any, ...]], size: int) -> tuple[Any, ...]:
        """Add up what `map` would yield: tuples of arrays, with `size` values in all."""
        return sum_tuples(self.map(function))

    def require_finite(self) -> None:
        """Raise for the first NaN or infinity in X. This takes a slow pass."""
        list(self.map(lambda partition: partition.resident_table.require_finite()))

    def require_moderate_range(self, max_range: float = MAX_RANGE) -> None:
        """Raise for a cell over `max_range` times its column's typical one, in a slow pass."""
        list(
            self.map(lambda partition: require_moderate_range(partition.resident_table, max_range))
        )

    def raise_non_finite_error(self) -> NoReturn:
        """Explain why a reduction gave a non-finite sum."""
        if not self.is_in_memory:  # the sample may lack the row, and numbers it differently
            self.require_finite()
            self.require_moderate_range()
        raise_non_finite_error(self.resident_table)

    def to_internal(self, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
        """Convert coefficients from the user's order and units."""
        return self.scaling.to_internal(self.schema.to_internal(coef), intercept)

    def to_user(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return ``coef`` and ``intercept`` in the user's order and units."""
        coef, intercept = self.scaling.to_user(coefficients)
        return self.schema.to_user(coef), intercept

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:  # noqa: B027
        """Release nothing, unless a subclass holds resources."""


def _solve_rows(factor: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return dpotrs(factor, rows.T)[0].T


def sum_tuples(results: Iterable[tuple[Any, ...]]) -> tuple[Any, ...]:
    """Add tuples of arrays entry by entry, in order, into copies of the first."""
    results = iter(results)
    totals = tuple(np.array(to_host(values), np.float64) for values in next(results))
    for result in results:
        for total, values in zip(totals, result, strict=True):
            total += values
    return totals
