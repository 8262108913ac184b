"""Statistical inference: standard errors, separation detection and Firth's bias-reduced fit."""

from fastlr.inference.analysis import DATA_MISMATCH_PREFIX, compute_summary
from fastlr.inference.firth import solve_firth
from fastlr.inference.formulas import Formula
from fastlr.inference.options import SummaryOptions, find_reference_class
from fastlr.inference.separation import (
    Separation,
    detect_separation,
    detect_univariate_separation,
    find_separated_folds,
    find_separation,
)
from fastlr.inference.summary import Summary

__all__ = [
    "DATA_MISMATCH_PREFIX",
    "Formula",
    "Separation",
    "Summary",
    "SummaryOptions",
    "compute_summary",
    "detect_separation",
    "detect_univariate_separation",
    "find_reference_class",
    "find_separated_folds",
    "find_separation",
    "solve_firth",
]
