"""Compiling the kernels that only very large inputs or many cores reach."""

import numpy as np

from fastlr.backends.cpu.column_blocks import store_sparse_margins
from fastlr.backends.cpu.influence import compute_influences
from fastlr.backends.cpu.layouts import erase_layout
from fastlr.backends.cpu.missing import list_entries
from fastlr.backends.cpu.sgd_epoch import apply_full_batch_step
from fastlr.backends.cpu.tiles import allocate_tile_buffers
from fastlr.backends.design import ALL_ROWS, make_block, make_design
from fastlr.backends.rows import NO_OFFSETS, NO_WEIGHTS, EncodedRows
from fastlr.data import Table
from fastlr.interfaces import EpochSchedule, Problems
from fastlr.kernels.sparse import CsrArrays


def compile_large_data_kernels() -> None:
    """Reach a step over partitions, 64-bit indicators, blocks of columns, and influences."""
    rates, coefficients, gradients = np.zeros((3, 1, 1, 1))
    zeros = np.zeros(1)
    schedule = EpochSchedule(rates, zeros, zeros, zeros, zeros, zeros, 1, False, 0)
    apply_full_batch_step(coefficients, gradients, np.arange(1), schedule, np.zeros(1))

    empty = np.empty(0, np.int64)
    matrix = CsrArrays(np.empty(0, np.float32), empty, empty)
    list_entries(1, np.empty((0, 0), np.int64), empty, empty, matrix)

    table = Table(np.zeros((1, 1)), None, 1, 1)
    rows = EncodedRows(table, np.zeros(1, np.int32), NO_WEIGHTS, NO_OFFSETS)
    block = make_block(make_design(table), rows, ALL_ROWS, label_weights=np.ones(1))
    buffers = allocate_tile_buffers(1, 1, 1, 1)
    store_sparse_margins(1, erase_layout(block), np.zeros((1, 1)), buffers, np.zeros((1, 1)))
    compute_influences(
        block, 1, Problems.from_classes([[1]]), np.zeros((1, 2)), np.zeros((1, 1, 2))
    )
