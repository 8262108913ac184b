"""Validation and encoding of in-memory input: X, labels, sample weights and offsets."""

from fastlr.data.device_table import BLOCK_VALUE_COUNT, DeviceTable, iter_row_slices
from fastlr.data.devices import (
    HOST,
    Device,
    convert_for_dispatch,
    detach_array,
    get_device,
    get_output_device,
    is_dispatched,
    is_dispatched_float32,
    is_foreign_array,
    is_on_device,
    make_device_error,
    move_arguments_to_host,
    narrow_labels,
    take_labels,
    to_host,
)
from fastlr.data.nulls import find_missing, select_present, to_array
from fastlr.data.ranges import (
    MAX_RANGE,
    count_unresolved_columns,
    raise_non_finite_error,
    require_moderate_range,
)
from fastlr.data.read import encode_categories, read_columns, read_table, to_kernel_column
from fastlr.data.scaling import Scaling, choose_scaling, make_identity_scaling
from fastlr.data.schema import Imputation, Schema
from fastlr.data.schema_builder import SchemaBuilder
from fastlr.data.small_inputs import read_small_input
from fastlr.data.table import Table
from fastlr.data.target_matrices import ClassFractions, LabelIndicators, TargetMatrix
from fastlr.data.target_types import EncodedMatrix, encode_target_matrix
from fastlr.data.targets import (
    count_labels,
    encode_groups,
    encode_labels,
    find_missing_rows,
)
from fastlr.data.used_columns import NO_COLUMNS, ColumnUsage, CompactArray, unite_columns
from fastlr.data.weights import (
    NoWeightError,
    check_offsets,
    check_weights,
    compute_class_weights,
    require_positive_weight,
)

__all__ = [
    "BLOCK_VALUE_COUNT",
    "HOST",
    "MAX_RANGE",
    "NO_COLUMNS",
    "ClassFractions",
    "ColumnUsage",
    "CompactArray",
    "Device",
    "DeviceTable",
    "EncodedMatrix",
    "Imputation",
    "LabelIndicators",
    "NoWeightError",
    "Scaling",
    "Schema",
    "SchemaBuilder",
    "Table",
    "TargetMatrix",
    "check_offsets",
    "check_weights",
    "choose_scaling",
    "compute_class_weights",
    "convert_for_dispatch",
    "count_labels",
    "count_unresolved_columns",
    "detach_array",
    "encode_categories",
    "encode_groups",
    "encode_labels",
    "encode_target_matrix",
    "find_missing",
    "find_missing_rows",
    "get_device",
    "get_output_device",
    "is_dispatched",
    "is_dispatched_float32",
    "is_foreign_array",
    "is_on_device",
    "iter_row_slices",
    "make_device_error",
    "make_identity_scaling",
    "move_arguments_to_host",
    "narrow_labels",
    "raise_non_finite_error",
    "read_columns",
    "read_small_input",
    "read_table",
    "require_moderate_range",
    "require_positive_weight",
    "select_present",
    "take_labels",
    "to_array",
    "to_host",
    "to_kernel_column",
    "unite_columns",
]
