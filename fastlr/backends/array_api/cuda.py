"""Faster passes for torch tensors on CUDA, with kernels in Triton."""

from typing import Any

from fastlr.backends.array_api.cuda_products import (
    TILE_VALUE_COUNT,
    RowMajorProducts,
    SplitProducts,
    VectorProducts,
    can_run_kernels,
    launch_kernel,
)
from fastlr.backends.array_api.design import DeviceDesign
from fastlr.backends.array_api.plan import DevicePlan
from fastlr.backends.array_api.rows import DeviceRows, RowBlock
from fastlr.interfaces import Problems, Reduction

_MIN_OUTPUT_COUNT = 16  # for tensor cores
_MIN_PRODUCT_SIZE = 1 << 27  # rows x coefficients; a smaller pass would not repay the compilation
_MAX_CLASS_COUNT = 1 << 14  # a row's margins must fit the registers of one thread block


class CudaPlan(DevicePlan):
    """A plan with a fused softmax, and with the products of `cuda_products`."""

    def __init__(
        self, rows: DeviceRows, problems: Problems, reduction: Reduction, dtype: Any
    ) -> None:
        super().__init__(rows, problems, reduction, dtype)
        output_count = problems.classes.size
        if dtype == self.xp.float32 and output_count >= _MIN_OUTPUT_COUNT:
            self.products = SplitProducts(rows.design, dtype)
        elif self.shape[1] > 1:
            self.products = RowMajorProducts(rows.design, dtype)
        elif (
            dtype == self.xp.float64 and output_count == 1 and VectorProducts.supports(rows.design)
        ):
            self.products = VectorProducts(rows.design, dtype)

    @staticmethod
    def supports(design: DeviceDesign, problems: Problems, row_count: int) -> bool:
        """Tell whether the kernels run on the device, and are worth it for these `problems`."""
        handle = design.device.handle
        return (
            getattr(handle, "type", None) == "cuda"
            and row_count * problems.classes.size * design.column_count >= _MIN_PRODUCT_SIZE
            and can_run_kernels(handle)
        )

    def _is_fused(self, block: RowBlock) -> bool:
        return 1 < self.shape[1] <= _MAX_CLASS_COUNT and block.matrix is None

    def evaluate_loss(self, margins: Any, block: RowBlock) -> tuple[Any, Any, Any]:
        if not self._is_fused(block):
            return super().evaluate_loss(margins, block)
        return self._apply_softmax(margins, block, has_residuals=False)

    def compute_residuals(self, margins: Any, block: RowBlock) -> tuple[Any, Any]:
        if not self._is_fused(block):
            return super().compute_residuals(margins, block)
        return self._apply_softmax(margins, block, has_residuals=True)[:2]

    def _apply_softmax(self, margins: Any, block: RowBlock, has_residuals: bool) -> Any:
        problem_count, class_count, row_count = margins.shape
        losses = margins.new_empty((problem_count, row_count))
        values = margins.new_empty((row_count, *self.shape)).permute(1, 2, 0)
        complements = values if has_residuals else self.xp.empty_like(values)
        weights = block.weights.contiguous().expand(problem_count, 1, row_count)
        tile_classes = 1 << (class_count - 1).bit_length()
        tile_rows = max(TILE_VALUE_COUNT // 2 // tile_classes, 1)
        launch_kernel(
            "apply_softmax",
            (-(-row_count // tile_rows), problem_count),
            *(margins, block.classes, block.labels, weights),
            *(losses, values, complements),
            *(row_count, class_count, *margins.stride(), weights.stride(0)),
            *(has_residuals, tile_rows, tile_classes),
            num_warps=min(max(tile_classes // 512, 4), 32),
        )
        return losses, values, complements
