"""Time to the optimum on a GPU, beside scikit-learn's array API solvers on the same card.

    python -m bench.gpu [--problems tall probe] [--library cupy]

It needs torch with CUDA, and about 25 GB of device memory. The method is that of `bench.race`: the
finish line is a relative gap of 1e-6, and each peer gets the loosest tolerance that crosses it.
"""

import argparse
import math
import os
import statistics
import time
import warnings
from functools import partial

os.environ["SCIPY_ARRAY_API"] = "1"  # scikit-learn requires it before SciPy is imported

import sklearn
import torch
from sklearn.linear_model import LogisticRegression as PeerRegression

from bench.measurement import TARGET_GAP, has_stalled
from fastlr import LogisticRegression

TOLERANCE_EXPONENTS = range(3, 13)
PEER_SOLVERS = ("newton-cg", "lbfgs")  # the others do not support the array API
BLOCK_ROW_COUNT = 100_000
MAX_REPEATED_SECONDS = 3


def make_tall_problem(dtype, row_count=10_000_000, column_count=100, rho=0.9):
    """Return ``X, y, C`` as `bench.problems.make_correlated_data` does, on the GPU."""
    X = torch.randn(column_count, row_count, dtype=dtype, device="cuda")
    for column in range(1, column_count):
        X[column] = rho * X[column - 1] + math.sqrt(1 - rho**2) * X[column]
    X = X.T.contiguous()
    margins = X @ torch.randn(column_count, dtype=dtype, device="cuda")
    margins = 2 * (margins - margins.mean()) / margins.std() - 1
    return X, (torch.rand_like(margins) < margins.sigmoid()).long(), 1.0


def make_probe_problem(row_count=1_000_000, column_count=768, class_count=1000):
    """Return ``X, y, C`` as `bench.problems.make_embedding_data` does, on the GPU."""
    y = torch.randint(class_count, (row_count,), device="cuda")
    X = 0.3 * torch.randn(class_count, column_count, device="cuda")[y]
    X += torch.randn_like(X)
    X /= torch.arange(1, column_count + 1, device="cuda").sqrt()
    X = X @ torch.linalg.qr(torch.randn(column_count, column_count, device="cuda"))[0] + 0.05
    return X / X.norm(dim=1, keepdim=True), y, 10.0


PROBLEMS = {
    "tall": partial(make_tall_problem, torch.float64),
    "tall-float32": partial(make_tall_problem, torch.float32),
    "probe": make_probe_problem,
}


def compute_objective(model, X, y, C):
    """Return the penalised loss at the coefficients of `model`, in plain float64 torch."""
    coef, intercept = (
        torch.as_tensor(values, device="cuda").double()
        for values in (model.coef_, model.intercept_)
    )
    total = coef.square().sum() / (2 * C)
    for rows, labels in zip(X.split(BLOCK_ROW_COUNT), y.split(BLOCK_ROW_COUNT), strict=True):
        margins = rows.double() @ coef.T + intercept
        if len(coef) == 1:
            margins = torch.cat([torch.zeros_like(margins), margins], dim=1)
        total += torch.nn.functional.cross_entropy(margins, labels, reduction="sum")
    return float(total)


def time_call(function):
    """Return the seconds until the GPU has finished `function`."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def time_repeatedly(function, first_seconds):
    """Return the median of up to five more calls, or `first_seconds` if that was long."""
    count = min(int(MAX_REPEATED_SECONDS / first_seconds), 5)
    return statistics.median([time_call(function) for _ in range(count)] or [first_seconds])


def race_peer(solver, data, C, compute_gap, timeout):
    """Return the seconds at the loosest tolerance that crosses the line, or infinity."""

    def run_trial(exponent):
        model = PeerRegression(alpha=1 / C, solver=solver, tol=10.0**-exponent, max_iter=1000)
        seconds = time_call(partial(model.fit, *data))
        gap = compute_gap(model)
        print(f"  {solver}, tol {model.tol:.0e}: {seconds:.3f} s, gap {gap:.1e}", flush=True)
        return model, seconds, gap

    gaps = []
    for exponent in TOLERANCE_EXPONENTS:
        model, seconds, gap = run_trial(exponent)
        if gap <= TARGET_GAP:
            if (looser := run_trial(exponent - 0.5))[2] <= TARGET_GAP:
                model, seconds, _ = looser
            return time_repeatedly(partial(model.fit, *data), seconds)
        gaps.append(gap)
        if seconds > timeout or has_stalled(gaps):
            break
    return math.inf


def race_problem(name, library, solvers, timeout):
    """Print the times of fastlr and of each peer on one problem."""
    torch.manual_seed(0)
    X, y, C = PROBLEMS[name]()
    data = X, y
    if library == "cupy":
        import cupy

        data = cupy.asarray(X), cupy.asarray(y)
    optimum = compute_objective(LogisticRegression(C=C, tol=1e-9).fit(*data), X, y, C)

    def compute_gap(model):
        return compute_objective(model, X, y, C) / optimum - 1

    torch.cuda.reset_peak_memory_stats()
    model = LogisticRegression(C=C)
    fit = partial(model.fit, *data)
    seconds = time_repeatedly(fit, min(time_call(fit), MAX_REPEATED_SECONDS))
    extra_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    read_seconds = min(time_call(X.sum) for _ in range(10))
    print(
        f"{name}, {library}: fastlr {seconds:.3f} s, {model.n_iter_.max()} iterations, gap "
        f"{compute_gap(model):.1e} (proven {model.gap_:.1e}); {seconds / read_seconds:.0f} reads "
        f"of {read_seconds * 1e3:.2f} ms; torch allocated {extra_bytes / 1e9:.1f} GB more",
        flush=True,
    )
    times = {}
    with sklearn.config_context(array_api_dispatch=True), warnings.catch_warnings(action="ignore"):
        for solver in solvers:
            times[solver] = race_peer(solver, data, C, compute_gap, min([timeout, *times.values()]))
    if times:
        fastest = min(times, key=times.get)
        print(
            f"{name}, {library}: {fastest} {times[fastest]:.3f} s, "
            f"{times[fastest] / read_seconds:.0f} reads; ratio {times[fastest] / seconds:.1f}x"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--library", choices=["torch", "cupy"], default="torch")
    parser.add_argument("--solvers", nargs="*", default=PEER_SOLVERS, help="of scikit-learn")
    parser.add_argument("--timeout", type=float, default=30, help="for a peer's fit, in seconds")
    options = parser.parse_args()
    versions = f"torch {torch.__version__}, scikit-learn {sklearn.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}")
    for name in options.problems:
        race_problem(name, options.library, options.solvers, options.timeout)


if __name__ == "__main__":
    main()
