"""One pass over the rows on a device. Values by row have shape (problem, output, row)."""

from typing import Any

import numpy as np

from fastlr.backends.array_api.design import ArrayProducts
from fastlr.backends.array_api.rows import DeviceProblems, DeviceRows, RowBlock
from fastlr.backends.array_api.sums import CompensatedSums, sum_grams
from fastlr.data import to_host
from fastlr.interfaces import (
    MAX_SHRINKAGE,
    GramKind,
    GramRequest,
    Problems,
    Reduction,
    ReductionResult,
)
from fastlr.losses import make_loss, subtract_targets

_VALUES_PER_OUTPUT = 2  # the loss takes more temporary arrays than reading X does
_MIN_ROW_WIDTH = 8


class DevicePlan:
    """A `Reduction` in the precision `dtype`. Gram matrices are never subsampled."""

    def __init__(
        self, rows: DeviceRows, problems: Problems, reduction: Reduction, dtype: Any
    ) -> None:
        self.rows = rows
        self.device = rows.device
        self.xp = rows.device.xp
        self.products = ArrayProducts(rows.design, dtype)
        self.problems = DeviceProblems.from_problems(problems, rows.device)
        self.shape = problems.classes.shape
        self.loss = make_loss(self.shape[1])
        self.reduction = reduction
        self.dtype = dtype

    def run(
        self, coefficients: np.ndarray, grams: GramRequest, step: np.ndarray | None
    ) -> ReductionResult:
        """Make one pass. Nothing waits for the device until the sums are copied to the host."""
        point = self.products.upload_coefficients(coefficients)
        direction = None if step is None else self.products.upload_coefficients(step)
        compensated = CompensatedSums(self.rows.design)
        totals: dict[str, Any] = {}
        for block in self.rows.iter_blocks(self.problems, self._get_row_width(grams), self.dtype):
            for name, sums in self._sum_block(block, point, direction, grams, compensated).items():
                totals[name] = totals[name] + sums if name in totals else sums
        if self.reduction == Reduction.COMPENSATED_GRADIENT:
            totals["vectors"] = compensated.stack()
        sums = {name: np.ascontiguousarray(to_host(total)) for name, total in totals.items()}
        return ReductionResult(
            sums["losses"],
            sums.get("vectors", np.empty(0)).reshape(self.shape[0], -1, coefficients.shape[2]),
            sums.get("grams", np.empty((self.shape[0], 0, 0, 0))),
            sums.get("scalars", np.zeros((self.shape[0], grams.rates.shape[1]))),
        )

    def _get_row_width(self, grams: GramRequest) -> float:
        """Return the values per row of the largest temporary array."""
        problem_count, output_count = self.shape
        column_count = self.rows.design.column_count
        width = _VALUES_PER_OUTPUT * problem_count * max(output_count, grams.rates.shape[1])
        if self.reduction == Reduction.COMPENSATED_GRADIENT:
            chunk_sums = problem_count * output_count * column_count
            return max(width, column_count, chunk_sums / CompensatedSums.CHUNK_ROW_COUNT)
        reads_matrix = grams.kind or self.reduction == Reduction.HESSIAN_DIAGONAL
        is_in_place = self.products.is_in_place and not reads_matrix
        return max(width, _MIN_ROW_WIDTH if is_in_place else column_count)

    def _sum_block(
        self,
        block: RowBlock,
        point: Any,
        direction: Any,
        grams: GramRequest,
        compensated: CompensatedSums,
    ) -> dict[str, Any]:
        """Return the block's terms of the fields of `ReductionResult`, as float64."""
        xp = self.xp
        operand = self.products.read_operand(block.rows)
        margins = self._multiply(point, operand)
        if block.offsets is not None:
            margins = margins + block.offsets
        sums: dict[str, Any] = {}
        if self.reduction == Reduction.GRADIENT and not grams.kind:
            losses, values = self.compute_residuals(margins, block)
        else:
            losses, probabilities, complements = self.evaluate_loss(margins, block)
            if grams.kind:
                sums["grams"] = self._sum_grams(block, probabilities, complements, grams)
            values = self._compute_values(block, probabilities, complements)
        sums["losses"] = xp.sum(block.weights[:, 0, :] * losses, axis=1, dtype=xp.float64)
        if direction is not None:
            changes = self._multiply(direction, operand)
            products, sums["scalars"] = self._linearise(changes, block, probabilities, complements)
            values = products if values is None else values + products
        if values is None:
            return sums
        values = xp.reshape(values, (-1, values.shape[2]))
        if self.reduction == Reduction.COMPENSATED_GRADIENT:
            curvatures = xp.reshape(block.weights * probabilities * complements, values.shape)
            compensated.add(values, curvatures, block.rows)
        elif self.reduction == Reduction.HESSIAN_DIAGONAL:
            squares = self.rows.design.read_matrix(block.rows, self.dtype) ** 2
            sums["vectors"] = xp.astype(values @ squares, xp.float64)
        else:
            sums["vectors"] = self.products.multiply_transposed(values, operand)
        return sums

    def _multiply(self, coefficients: Any, operand: Any) -> Any:
        margins = self.products.multiply(coefficients, operand)
        return self.xp.reshape(margins, (*self.shape, margins.shape[1]))

    def evaluate_loss(self, margins: Any, block: RowBlock) -> tuple[Any, Any, Any]:
        """Return the result of `Loss.evaluate`."""
        losses, *results = self.loss.evaluate(*self._swap_axes(margins, block.targets))
        return losses, *self._swap_axes(*results)

    def _swap_axes(self, *arrays: Any) -> list[Any]:
        """Exchange the axes of problems and outputs, as a `Loss` takes the outputs first."""
        return [self.xp.permute_dims(array, (1, 0, 2)) for array in arrays]

    def compute_residuals(self, margins: Any, block: RowBlock) -> tuple[Any, Any]:
        """Return the unweighted losses, of shape (problem, row), and ``s (p - y)``."""
        losses, probabilities, complements = self.evaluate_loss(margins, block)
        return losses, self._compute_values(block, probabilities, complements)

    def _compute_values(self, block: RowBlock, probabilities: Any, complements: Any) -> Any:
        """Return what the reduction multiplies by ``X.T``, without any step's term; or None."""
        if self.reduction in (Reduction.LOSS, Reduction.HESSIAN_PRODUCT):
            return None
        if self.reduction in (Reduction.INTERCEPT_COLUMN, Reduction.HESSIAN_DIAGONAL):
            return block.weights * probabilities * complements
        return block.weights * subtract_targets(probabilities, complements, block.targets)

    def _linearise(
        self, changes: Any, block: RowBlock, probabilities: Any, complements: Any
    ) -> tuple[Any, Any]:
        """Return ``s (q - p)`` for the margins' `changes`, and `ReductionResult.scalars`."""
        xp = self.xp
        swapped = self._swap_axes(probabilities, complements, changes)
        curvatures, values = self.loss.factor_probabilities(
            swapped[0], swapped[1], swapped[2][..., None]
        )
        curvatures, values = self._swap_axes(curvatures, values[..., 0])
        masses = curvatures * block.weights
        if self.loss.is_shift_invariant:
            is_infeasible = values < -MAX_SHRINKAGE
        else:
            decreases = xp.where(values > 0, probabilities, -complements) * values
            is_infeasible = decreases > MAX_SHRINKAGE
        products = masses * values
        divergences = xp.astype(xp.sum(products * values, axis=(1, 2)), xp.float64)
        has_infeasible = xp.any(is_infeasible & (masses > 0), axis=(1, 2))
        return products, xp.stack([divergences, xp.astype(has_infeasible, xp.float64)], axis=1)

    def _sum_grams(
        self, block: RowBlock, probabilities: Any, complements: Any, grams: GramRequest
    ) -> Any:
        """Return matrices of shape (problem, matrix, column, column)."""
        xp = self.xp
        masses = probabilities * block.weights
        if grams.kind == GramKind.INTERCEPTS:
            return xp.astype(masses @ probabilities.mT, xp.float64)[:, None, :, :]
        if grams.kind == GramKind.PER_PAIR:
            first, second = np.triu_indices(self.shape[1], 1)
            weights = self.device.take(masses, first, axis=1)
            weights *= self.device.take(probabilities, second, axis=1)
        else:
            weights = masses * complements
        if grams.kind == GramKind.POOLED:
            weights = xp.sum(weights, axis=1, keepdims=True)
        dtype = self.dtype if grams.allows_float32 else xp.float64
        X = self.rows.design.read_matrix(block.rows, dtype)
        matrices = sum_grams(xp.astype(xp.reshape(weights, (-1, X.shape[0])), dtype, copy=False), X)
        return xp.reshape(matrices, (self.shape[0], -1, *matrices.shape[1:]))
