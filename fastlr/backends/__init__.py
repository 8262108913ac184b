"""Training data behind an interface of named reductions.

Other packages import only these names, and so do not know where the rows are stored.
"""

from fastlr.backends.cpu.bound_pass import run_bound_pass
from fastlr.backends.cpu.predict_small import predict_small
from fastlr.backends.dual_gradients import can_multiply_residuals, compute_dual_gradients
from fastlr.backends.effects import (
    FACTUAL,
    Counterfactual,
    EffectSums,
    InternalModel,
    sum_probabilities,
    sum_slopes,
)
from fastlr.backends.encoding import RawRows
from fastlr.backends.hessians import (
    Selection,
    multiply_directions,
    sum_hessian_submatrix,
    sum_leverage_gradient,
)
from fastlr.backends.influence_sampling import (
    InfluenceRequest,
    InfluenceSample,
    sample_by_influence,
)
from fastlr.backends.inputs import (
    is_partitioned,
    map_partitions,
    open_backend,
    predict_partitions,
)
from fastlr.backends.interface import Backend, DualPlan, MemoryPlan, Plan
from fastlr.backends.large_data_kernels import compile_large_data_kernels
from fastlr.backends.leave_one_out import (
    LeaveOneOutStep,
    LeftOutRows,
    compute_left_out_rows,
    find_weighted_rows,
)
from fastlr.backends.levels import find_observed_columns
from fastlr.backends.line_margins import LineMargins
from fastlr.backends.observations import count_sample_weights
from fastlr.backends.outliers import mark_outliers
from fastlr.backends.prediction import Predictor, predict_rows, sum_log_likelihoods
from fastlr.backends.projections import project_rows
from fastlr.backends.row_space import RowSpace
from fastlr.backends.rows import EncodedRows, take_rows
from fastlr.backends.scores import (
    ScoreRequest,
    find_max_variance,
    sum_score_products,
)
from fastlr.backends.separation import find_extremes, find_violations
from fastlr.backends.statistics import (
    count_class_rows,
    count_weighted_rows,
    find_fold_classes,
    read_dropped,
    read_labels,
    read_target_matrix,
    read_targets,
    sum_moments,
)

__all__ = [
    "FACTUAL",
    "Backend",
    "Counterfactual",
    "DualPlan",
    "EffectSums",
    "EncodedRows",
    "InfluenceRequest",
    "InfluenceSample",
    "InternalModel",
    "LeaveOneOutStep",
    "LeftOutRows",
    "LineMargins",
    "MemoryPlan",
    "Plan",
    "Predictor",
    "RawRows",
    "RowSpace",
    "ScoreRequest",
    "Selection",
    "can_multiply_residuals",
    "compile_large_data_kernels",
    "compute_dual_gradients",
    "compute_left_out_rows",
    "count_class_rows",
    "count_sample_weights",
    "count_weighted_rows",
    "find_extremes",
    "find_fold_classes",
    "find_max_variance",
    "find_observed_columns",
    "find_violations",
    "find_weighted_rows",
    "is_partitioned",
    "map_partitions",
    "mark_outliers",
    "multiply_directions",
    "open_backend",
    "predict_partitions",
    "predict_rows",
    "predict_small",
    "project_rows",
    "read_dropped",
    "read_labels",
    "read_target_matrix",
    "read_targets",
    "run_bound_pass",
    "sample_by_influence",
    "sum_hessian_submatrix",
    "sum_leverage_gradient",
    "sum_log_likelihoods",
    "sum_moments",
    "sum_probabilities",
    "sum_score_products",
    "sum_slopes",
    "take_rows",
]
