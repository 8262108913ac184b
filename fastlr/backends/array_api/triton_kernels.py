"""Fused kernels for CUDA tensors, in Triton, which torch installs on Linux."""

# mypy: ignore-errors
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def split_rows(
    source,
    target,
    row_count,
    column_count,
    row_stride,
    column_stride,
    width,
    LOW_PART: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    """Write a float32 `source`, padded by a 1 and zeros, to a bfloat16 `target` (row, 3, width).

    The part `LOW_PART` holds the rounding error of the two others.
    """
    rows = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)).to(tl.int64)[None, :]
    is_stored = (rows < row_count) & (columns < column_count)
    values = tl.load(source + rows * row_stride + columns * column_stride, is_stored, 0.0)
    values = tl.where(columns == column_count, 1.0, values)
    high = values.to(tl.bfloat16)
    low = (values - high.to(tl.float32)).to(tl.bfloat16)
    for part in tl.static_range(3):
        addresses = target + (3 * rows + part) * width + columns
        tl.store(
            addresses, low if part == LOW_PART else high, (rows < row_count) & (columns < width)
        )


@triton.jit
def apply_softmax(
    margins,
    classes,
    labels,
    weights,
    losses,
    values,
    complements,
    row_count,
    class_count,
    problem_stride,
    class_stride,
    row_stride,
    weight_stride,
    HAS_RESIDUALS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CLASSES: tl.constexpr,
):
    """Set `losses` (problem, row), and `values` and `complements` (row, problem, class).

    They are p and ``1 - p``; with `HAS_RESIDUALS`, `values` is ``s (p - y)`` and there are no
    complements. `classes` holds each output's class, with shape (problem, class).
    """
    problem = tl.program_id(1).to(tl.int64)
    rows = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    outputs = tl.arange(0, TILE_CLASSES)[None, :]
    is_row = rows < row_count
    is_output = outputs < class_count
    addresses = margins + problem * problem_stride + outputs * class_stride + rows * row_stride
    z = tl.where(is_output, tl.load(addresses, is_row & is_output, 0.0), -float("inf"))
    output_classes = tl.load(classes + problem * class_count + outputs, is_output, -1)
    is_target = output_classes == tl.load(labels + rows, is_row, -2)
    shifted = z - tl.max(z, axis=1, keep_dims=True)
    terms = libdevice.exp(shifted)
    ones = tl.where(terms == 1, terms, 0.0)
    tails = tl.sum(terms - ones, 1, keep_dims=True) + (tl.sum(ones, 1, keep_dims=True) - 1)
    row_losses = libdevice.log1p(tails) - tl.sum(
        tl.where(is_target, shifted, 0.0), 1, keep_dims=True
    )
    tl.store(losses + problem * row_count + rows, row_losses, is_row)
    factors = 1 / (1 + tails)
    others = tails + (1 - terms)
    indices = (rows * tl.num_programs(1) + problem) * class_count + outputs
    if HAS_RESIDUALS:
        factors *= tl.load(weights + problem * weight_stride + rows, is_row, 0.0)
        terms = tl.where(is_target, -others, terms)
    else:
        tl.store(complements + indices, others * factors, is_row & is_output)
    tl.store(values + indices, terms * factors, is_row & is_output)


@triton.jit
def _load_centred(X, centre, rows, columns, row_count, column_count, row_stride, column_stride):
    """Return a float64 tile of ``X - centre``, with zeros outside X."""
    is_stored = (rows < row_count) & (columns < column_count)
    values = tl.load(X + rows * row_stride + columns * column_stride, is_stored, 0.0)
    centred = values.to(tl.float64) - tl.load(centre + columns, columns < column_count, 0.0)
    return tl.where(is_stored, centred, 0.0)


@triton.jit
def multiply_rows(
    X,
    centre,
    slopes,
    margins,
    row_count,
    column_count,
    row_stride,
    column_stride,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    """``margins = (X - centre) @ slopes``."""
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    sums = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float64)
    for start in range(0, column_count, TILE_COLUMNS):
        columns = (start + tl.arange(0, TILE_COLUMNS)).to(tl.int64)[None, :]
        tile = _load_centred(
            X, centre, rows[:, None], columns, row_count, column_count, row_stride, column_stride
        )
        sums += tile * tl.load(slopes + columns, columns < column_count, 0.0)
    tl.store(margins + rows, tl.sum(sums, axis=1), rows < row_count)


@triton.jit
def multiply_columns(
    X,
    centre,
    values,
    products,
    row_count,
    column_count,
    row_stride,
    column_stride,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    """Set `products`, of shape (program, column), whose sum is ``values @ (X - centre)``."""
    program = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1).to(tl.int64) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    sums = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float64)
    for start in range(tl.program_id(0) * TILE_ROWS, row_count, tl.num_programs(0) * TILE_ROWS):
        rows = (start + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
        tile = _load_centred(
            X, centre, rows, columns[None, :], row_count, column_count, row_stride, column_stride
        )
        sums += tile * tl.load(values + rows, rows < row_count, 0.0)
    tl.store(products + program * column_count + columns, tl.sum(sums, 0), columns < column_count)
