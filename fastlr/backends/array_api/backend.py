"""Training data whose X is on a device. The targets stay on the host too, for folds and samples."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
from scipy.linalg.lapack import dtrtri

from fastlr.backends.array_api.cuda import CudaPlan
from fastlr.backends.array_api.design import DeviceDesign
from fastlr.backends.array_api.plan import DevicePlan
from fastlr.backends.array_api.rows import DeviceProblems, DeviceRows
from fastlr.backends.interface import RowCosts
from fastlr.backends.memory import MemoryBackend
from fastlr.data import Device, DeviceTable, Table, make_device_error, to_host
from fastlr.interfaces import GramRequest, Problems, Reduction

_SPEEDUP = 100  # of a pass on a GPU over one on a core of the host
_MAX_FLOAT32_EXPONENT = 30  # of a column's scale, so that float32 products stay in range


@dataclass(kw_only=True)
class DeviceBackend(MemoryBackend):
    """The rows of a `DeviceTable`. Passes are in float64, unless it `is_reduced` to float32."""

    is_in_memory = False
    make_design = DeviceDesign  # type: ignore[assignment]

    design: DeviceDesign  # type: ignore[assignment]
    _contexts: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def device(self) -> Device:
        return self.design.device

    @property
    def block(self) -> NoReturn:
        raise make_device_error("This operation")

    @cached_property
    def _device_rows(self) -> DeviceRows:
        return DeviceRows(
            self.design, self.rows, self.order, self.label_weights, self.class_weights
        )

    @cached_property
    def row_costs(self) -> RowCosts:
        width = self.design.column_count
        return RowCosts(width, width * (2.5 + width / 100), self.is_reduced, _SPEEDUP, False)

    def plan(self, problems: Problems, reduction: Reduction, grams: GramRequest) -> Any:
        xp = self.device.xp
        dtype = xp.float32 if self.is_reduced else xp.float64
        is_cuda = CudaPlan.supports(self.design, problems, self.n_rows)
        return (CudaPlan if is_cuda else DevicePlan)(self._device_rows, problems, reduction, dtype)

    def plan_epochs(self, problems: Problems, batch_size: int) -> NoReturn:
        raise make_device_error("Fitting SGDLogisticRegression", "use LogisticRegression")

    def with_reduced_precision(self) -> Self | None:
        if np.abs(np.log2(self.scaling.scale)).max(initial=0) > _MAX_FLOAT32_EXPONENT:
            return None
        reduced = replace(self, is_reduced=True)
        vars(reduced)["_device_rows"] = self._device_rows
        return reduced

    def make_cholesky_solver(self, factor: np.ndarray) -> Callable[[Any], Any]:
        root = self.device.upload(dtrtri(factor)[0].T)  # the standard has no triangular solve
        return lambda rows: rows @ root.T @ root

    def sum_moments(self) -> np.ndarray:
        xp = self.device.xp
        problems = DeviceProblems.from_problems(Problems.from_classes([[0]]), self.device)
        rows = DeviceRows(
            self.design,
            replace(self.rows, matrix=None),
            self.order,
            self.label_weights,
            self.class_weights,
        )
        zeros = self.device.upload(
            np.r_[float(self.intercept), -self.scaling.centre * self.scaling.scale]
        )
        sums = self.device.zeros(3, self.design.column_count)
        for block in rows.iter_blocks(problems, self.design.column_count, xp.float64):
            X = self.design.read_matrix(block.rows, xp.float64)
            powers = xp.astype(zeros != X, xp.float64), X, X * X
            sums += xp.stack([block.weights[0, 0, :] @ values for values in powers])
        return to_host(sums)

    def __enter__(self) -> Self:
        self._contexts.enter_context(self.device.activate())
        return self

    def __exit__(self, *error: Any) -> None:
        self._contexts.__exit__(*error)


def choose_backend_type(table: Table) -> type[MemoryBackend]:
    """Return the class that reads `table`."""
    return DeviceBackend if isinstance(table, DeviceTable) else MemoryBackend
