"""The reductions for X on a device, through the array API, in blocks of rows.

Coefficients and sums cross to and from the host, where the solvers run. X does not.
"""
