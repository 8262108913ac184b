"""Faster versions of `ArrayProducts` for CUDA tensors. Margins are stored by row."""

import functools
import importlib
import sys
from typing import Any

import numpy as np

from fastlr.backends.array_api.design import ArrayProducts, DeviceCoefficients, DeviceDesign

TILE_VALUE_COUNT = 2048
"""The values that a thread block holds in its registers."""

_ALIGNMENT = 16  # tensor cores need the dimensions of a product to be multiples of this
_MAX_TILE_COLUMNS = 128
_PARTIAL_SUM_COUNT = 2048  # of a product with X.T: enough thread blocks to fill a GPU


def launch_kernel(name: str, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Run a function of `triton_kernels`, on the device of its first argument."""
    kernels = importlib.import_module("fastlr.backends.array_api.triton_kernels")
    with sys.modules["torch"].cuda.device(arguments[0].device):
        getattr(kernels, name)[grid](*arguments, **options)


@functools.cache
def can_run_kernels(handle: Any) -> bool:
    """Try a small product. It needs Triton, a C compiler, and a GPU with bfloat16 tensor cores."""
    torch = sys.modules["torch"]
    try:
        parts = _split_matrix(torch.ones((16, 16), dtype=torch.float32, device=handle), 0)
        _multiply_parts(parts.flatten(1), parts.flatten(1).T)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # each missing requirement has its own type of error
        return False
    return torch.cuda.get_device_capability(handle) >= (8, 0)


def _round_up(size: int) -> int:
    return size + -size % _ALIGNMENT


def _split_matrix(matrix: Any, low_part: int) -> Any:
    """Return the result of `triton_kernels.split_rows`."""
    width = _round_up(matrix.shape[1] + 1)
    parts = matrix.new_empty((len(matrix), 3, width), dtype=sys.modules["torch"].bfloat16)
    tile_rows = TILE_VALUE_COUNT // _MAX_TILE_COLUMNS
    grid = -(-len(matrix) // tile_rows), -(-width // _MAX_TILE_COLUMNS)
    sizes = *matrix.shape, *matrix.stride(), width
    launch_kernel("split_rows", grid, matrix, parts, *sizes, low_part, tile_rows, _MAX_TILE_COLUMNS)
    return parts


def _multiply_parts(left: Any, right: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.mm(left, right, out_dtype=torch.float32)


class RowMajorProducts(ArrayProducts):
    """Adds the intercepts within the matrix product."""

    def multiply(self, coefficients: DeviceCoefficients, rows: Any) -> Any:
        slopes, intercepts = coefficients
        if slopes is None:
            return super().multiply(coefficients, rows)
        return intercepts[:, 0].addmm(rows, slopes.T).T


class SplitProducts(ArrayProducts):
    """float32 products on tensor cores, to about 16 bits.

    With each factor split into two bfloat16 terms, ``a b = a_hi b_lo + a_hi b_hi + a_lo b_hi``. One
    matrix product of three times the length computes that sum. The intercept's column is the last.
    """

    def __init__(self, design: DeviceDesign, dtype: Any) -> None:
        super().__init__(design, dtype)
        self.is_in_place = False

    def upload_coefficients(self, coefficients: np.ndarray) -> Any:
        count = self.design.column_count
        flat = self.design.device.upload(coefficients.reshape(-1, count)) * self.design.factors
        padded = flat.new_zeros((_round_up(len(flat)), _round_up(count)), dtype=self.dtype)
        padded[: len(flat), :count] = flat.roll(-1, 1)
        return _split_matrix(padded, low_part=2)[..., : _round_up(count)].flatten(1), len(flat)

    def read_operand(self, index: Any) -> Any:
        return _split_matrix(super().read_operand(index), low_part=0)

    def multiply(self, coefficients: Any, rows: Any) -> Any:
        parts, output_count = coefficients
        return _multiply_parts(rows.flatten(1), parts.T)[:, :output_count].T

    def multiply_transposed(self, values: Any, rows: Any) -> Any:
        left = _split_matrix(values.T, low_part=2).flatten(0, 1).T
        sums = _multiply_parts(left, rows.flatten(0, 1))[: len(values), : self.design.column_count]
        return sums.roll(1, 1) * self.design.factors


class VectorProducts(ArrayProducts):
    """The float64 products of one output, which convert and centre X as they read it in place."""

    def __init__(self, design: DeviceDesign, dtype: Any) -> None:
        super().__init__(design, dtype)
        self.is_in_place = True
        column_count = design.X.shape[1]
        self._centre = design.device.zeros(column_count) if design.centre is None else design.centre
        tile_columns = min(1 << (column_count - 1).bit_length(), _MAX_TILE_COLUMNS)
        self._tile = TILE_VALUE_COUNT // tile_columns, tile_columns

    @staticmethod
    def supports(design: DeviceDesign) -> bool:
        """Tell whether X holds floats, with no missing value to impute."""
        X = design.X
        is_float = X.dtype.is_floating_point and X.dtype.itemsize > 1
        return bool(is_float and X.shape[1] and design.fills is None and design.indicators is None)

    def read_operand(self, index: Any) -> Any:
        return self.design.device.take(self.design.X, index)

    def _launch(self, name: str, grid: tuple[int, ...], rows: Any, vector: Any, out: Any) -> Any:
        sizes = *rows.shape, *rows.stride(), *self._tile
        launch_kernel(name, grid, rows, self._centre, vector.contiguous(), out, *sizes)
        return out

    def multiply(self, coefficients: DeviceCoefficients, rows: Any) -> Any:
        slopes, intercepts = coefficients
        if slopes is None:
            return super().multiply(coefficients, rows)
        grid = (-(-len(rows) // self._tile[0]),)
        margins = self._launch(
            "multiply_rows", grid, rows, slopes, slopes.new_empty((1, len(rows)))
        )
        return margins.add_(intercepts)

    def multiply_transposed(self, values: Any, rows: Any) -> Any:
        column_count = rows.shape[1]
        tile_count = -(-column_count // self._tile[1])
        grid = max(_PARTIAL_SUM_COUNT // tile_count, 1), tile_count
        products = values.new_empty((grid[0], column_count))
        self._launch("multiply_columns", grid, rows, values, products)
        return self.complete_sums(values, products.sum(0, keepdim=True))
