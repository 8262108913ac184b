"""Start-up time of short scripts, with and without cached kernels: ``python -m bench.startup``.

Kernels that are cached beside the package count as compiled, so run it on a clean checkout.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from bench.measurement import print_header, print_row, time_call

WARM_RUN_COUNT = 3
DATA = """
import numpy as np
X = np.random.default_rng(0).normal(size=(1000, 11))
y = X[:, 0] + X[:, 1] > 0
X = X[:, 1:].astype("{dtype}")
"""
FIT = "from {module} import LogisticRegression; LogisticRegression().fit(X, y).predict(X)"
SAVE = "import fastlr; fastlr.LogisticRegression().fit(X, y).save({path!r})"
PREDICT = "import fastlr; fastlr.load({path!r}).predict_proba(X)"


def time_python(arguments, cache_directory):
    """Return the elapsed seconds and the CPU seconds of one run of the interpreter."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}
    command = [sys.executable, *arguments]
    start = os.times()
    seconds, _ = time_call(
        lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
    )
    stop = os.times()
    cpu_seconds = stop.children_user + stop.children_system
    return seconds, cpu_seconds - start.children_user - start.children_system


def time_script(statement, cache_directory, dtype="float64"):
    """Return (elapsed, CPU) seconds of a script's first run, and their medians over later runs."""
    arguments = ["-c", DATA.format(dtype=dtype) + statement]
    first, *later = (time_python(arguments, cache_directory) for _ in range(1 + WARM_RUN_COUNT))
    return first, tuple(map(median, zip(*later, strict=True)))


def print_script(name, times, peer_seconds):
    (first, first_cpu), (later, later_cpu) = times
    cells = (f"{seconds:.2f} ({seconds / peer_seconds:.1f}x)" for seconds in (first, later))
    print_row(name, *cells, f"{first_cpu - later_cpu:.2f}")


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        _, (peer_seconds, _) = time_script(FIT.format(module="sklearn.linear_model"), directory)
        print(f"Ratios are to the {peer_seconds:.2f} s of scikit-learn's script that fits.\n")
        print_header("Script", "First run, s", "Later runs, s", "Compiling, CPU s")
        fit = FIT.format(module="fastlr")
        print_script("fit and predict", time_script(fit, directory / "fit"), peer_seconds)
        times = time_script(fit, directory / "fit", "float32")
        print_script("then the same in float32", times, peer_seconds)

        path = str(directory / "model.fastlr")
        script = DATA.format(dtype="float64") + SAVE.format(path=path)
        time_python(["-c", script], directory / "fit")
        times = time_script(PREDICT.format(path=path), directory / "predict")
        print_script("load a model and predict", times, peer_seconds)
        times = time_script(
            f"X = X.repeat(100, 0); {PREDICT.format(path=path)}", directory / "many"
        )
        print_script("the same for 100,000 rows", times, peer_seconds)

        seconds, cpu_seconds = time_python(["-m", "fastlr", "compile"], directory / "all")
        print_row("`fastlr compile`", f"{seconds:.1f}", "", f"{cpu_seconds:.1f}")


if __name__ == "__main__":
    main()
