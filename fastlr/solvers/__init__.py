"""The solvers. They see data only through an `Objective` and its backend."""

from fastlr.solvers.exact import solve
from fastlr.solvers.grid import choose_Cs
from fastlr.solvers.leave_one_out import (
    compute_left_out_losses,
    find_free_coefficients,
    leave_rows_out,
)
from fastlr.solvers.observation import solve_with_observer
from fastlr.solvers.path import solve_path
from fastlr.solvers.rates import Moments
from fastlr.solvers.sgd import SgdOptions, SgdSolver
from fastlr.solvers.state import Solution, SolverOptions, Status

__all__ = [
    "Moments",
    "SgdOptions",
    "SgdSolver",
    "Solution",
    "SolverOptions",
    "Status",
    "choose_Cs",
    "compute_left_out_losses",
    "find_free_coefficients",
    "leave_rows_out",
    "solve",
    "solve_path",
    "solve_with_observer",
]
