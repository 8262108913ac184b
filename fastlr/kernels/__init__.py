"""Compiled code. Nothing outside this package imports Numba."""
