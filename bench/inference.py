"""Agreement with published tables, and the times of fit plus summary and of marginal effects.

    python -m bench.inference --data DIRECTORY

The directory holds flights.npz and the five tables' CSV files, whose last column is the response.
"""

import argparse
import time
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm

from bench.measurement import print_header, print_row, time_call
from bench.problems import load_dataset
from fastlr import LogisticRegression

# As printed by Stata (spector), R's glm, and R's logistf (endometrial); the intercept comes first.
PUBLISHED = {
    "spector": {
        "coef": "-13.0213483201 2.82611297201 0.0951576702557 2.37868772835",
        "std_err": "4.93132462871 1.26294114526 0.141554207662 1.06456430165",
    },
    "saheart": {
        "coef": "-4.1295997 0.0057607 0.0795256 0.1847793 0.9391855 -0.0345434 0.0006065 0.0425412",
        "std_err": "0.9641558 0.0056326 0.0262150 0.0574115 0.2248691 0.0291053 0.0044550 "
        "0.0101749",
        "deviance": "483.17",
        "null_deviance": "596.11",
    },
    "islr_default": {
        "coef": "-10.87 5.737e-03 3.033e-06 -0.6468",
        "std_err": "0.4923 2.319e-04 8.203e-06 0.2363",
        "null_deviance": "2920.6",
    },
    "ucla_admissions": {
        "coef": "-3.989979 0.002264 0.804038 -0.675443 -1.340204 -1.551464",
        "std_err": "1.139951 0.001094 0.331819 0.316490 0.345306 0.417832",
        "null_deviance": "499.98",
    },
    "endometrial": {
        "coef": "3.77455951 2.92927330 -0.03475175 -2.60416387",
        "conf_int": "1.0825371 7.20928050 0.6097244 7.85463171 -0.1244587 0.04045547 "
        "-4.3651832 -1.23272106",
    },
}
COLUMNS = {
    "saheart": ["sbp", "tobacco", "ldl", "famhist", "obesity", "alcohol", "age"],
    "islr_default": ["balance", "income", "student"],
}


def compute_summary(directory, name):
    frame = pd.read_csv(directory / f"{name}.csv")
    X = frame[COLUMNS.get(name, frame.columns[:-1])]
    y = frame.iloc[:, -1]
    if name == "ucla_admissions":
        X = X.astype({"rank": "category"})
    return LogisticRegression(C=np.inf, firth=name == "endometrial").fit(X, y).summary(X, y)


def format_matching_digits(values, printed):
    """Return the smallest number of significant digits to which `values` match `printed`."""
    published = np.array(printed.split(), float)
    last_digit_units = 10.0 ** np.array(
        [Decimal(text).as_tuple().exponent for text in printed.split()]
    )
    errors = np.abs(np.ravel(values) - published)
    is_different = errors > 0.5000001 * last_digit_units
    if not is_different.any():
        return "all printed"
    return f"{-np.log10((errors / np.abs(published))[is_different].max()):.1f}"


def compare_tables(directory):
    print_header("Table", "Statistic", "Digits matched")
    for name, statistics in PUBLISHED.items():
        summary = compute_summary(directory, name)
        for statistic, printed in statistics.items():
            print_row(name, statistic, format_matching_digits(getattr(summary, statistic), printed))


def print_joint_test(directory):
    statistic, df, p_value = compute_summary(directory, "ucla_admissions").wald_test("rank")
    print(f"\nucla_admissions, Wald test of rank: {statistic:.1f} on {df} df, p = {p_value:.2g}")


def time_repeatedly(function, repeats):
    """Return the shortest time of `repeats` calls, and the last result."""
    times = []
    for _ in range(repeats):
        time.sleep(0.1)  # BLAS threads spin after a call
        seconds, result = time_call(function)
        times.append(seconds)
    return min(times), result


def summarise_with_fastlr(X, y, cov, options):
    """Return the standard errors, and the formatted summary."""
    summary = LogisticRegression(C=np.inf).fit(X, y).summary(X, y, cov=cov, **options)
    return summary.std_err, str(summary)


def summarise_with_statsmodels(X, y, cov, options):
    """Return the standard errors first. ``summary()`` is avoided, since it fits a null model."""
    keywords = {"cov_kwds": options} if options else {}
    result = sm.Logit(y, X).fit(disp=0, cov_type=cov, **keywords)
    return result.bse, result.pvalues, result.conf_int(), result.llf


def load_flights(directory, n_rows):
    X, y = load_dataset(directory, "flights")
    rows = np.sort(np.random.default_rng(0).permutation(len(y))[:n_rows])
    return X[rows], y[rows]


def compare_marginal_effects(X, y, repeats):
    """Time the average marginal effects with their standard errors, given each library's fit."""
    summary = LogisticRegression(C=np.inf).fit(X, y).summary(X, y)
    result = sm.Logit(y, sm.add_constant(X)).fit(disp=0)
    seconds, actual = time_repeatedly(partial(summary.marginal_effects, X), repeats)
    peer_seconds, expected = time_repeatedly(result.get_margeff, repeats)
    print(f"\nflights, {len(y):,} x {X.shape[1]}, average marginal effects\n")
    print_header("fastlr, s", "statsmodels, s", "Ratio", "Largest relative difference")
    ratios = np.r_[actual.effect / expected.margeff, actual.std_err / expected.margeff_se]
    print_row(
        f"{seconds:.3g}",
        f"{peer_seconds:.3g}",
        f"{peer_seconds / seconds:.1f}x",
        f"{np.abs(ratios - 1).max():.0e}",
    )


def compare_times(X, y, repeats):
    X_with_constant = sm.add_constant(X)
    days = (32 * X[:, 0] + X[:, 1]).astype(int)
    print(f"\nflights, {len(y):,} x {X.shape[1]}, fit plus summary\n")
    print_header(
        "Covariance", "fastlr, s", "statsmodels, s", "Ratio", "Largest relative difference"
    )
    for cov, options in (("nonrobust", {}), ("HC0", {}), ("cluster", {"groups": days})):
        run_fastlr = partial(summarise_with_fastlr, X, y, cov, options)
        run_peer = partial(summarise_with_statsmodels, X_with_constant, y, cov, options)
        run_fastlr()  # compiles
        seconds, actual = time_repeatedly(run_fastlr, repeats)
        peer_seconds, expected = time_repeatedly(run_peer, repeats)
        print_row(
            cov,
            f"{seconds:.3g}",
            f"{peer_seconds:.3g}",
            f"{peer_seconds / seconds:.1f}x",
            f"{np.abs(actual[0] / expected[0] - 1).max():.0e}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, help="time on this many rows of flights, not on all")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    compare_tables(options.data)
    print_joint_test(options.data)
    X, y = load_flights(options.data, options.rows)
    compare_times(X, y, options.repeats)
    compare_marginal_effects(X, y, options.repeats)


if __name__ == "__main__":
    main()
