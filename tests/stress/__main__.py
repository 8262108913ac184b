"""Check many generated problems, and count the outcomes by kind."""

import argparse
import sys

import joblib
import pandas as pd

from tests.stress.check import CONVERGED, EXCEPTION, FALSE_CLAIM, OUTCOMES, SEPARATED, check_seed

SLOW_SECONDS = 6


def print_counts(results):
    """Print a row for each kind on each axis, with a column for each outcome."""
    kinds = pd.DataFrame([result.kinds for result in results]).assign(all="all").astype(str)
    outcomes = pd.Categorical([result.outcome for result in results], OUTCOMES)
    counts = pd.get_dummies(outcomes).set_axis(OUTCOMES, axis=1)
    counts[f"over {SLOW_SECONDS} s"] = [result.seconds > SLOW_SECONDS for result in results]
    print(pd.concat({axis: counts.groupby(kinds[axis]).sum() for axis in kinds}).to_string())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress", description=__doc__)
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=-1, help="processes; the default is all cores")
    parser.add_argument("--soft-targets", action="store_true", help="use counts and probabilities")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.count)
    run = joblib.Parallel(arguments.jobs, return_as="generator_unordered", batch_size=1)
    results = []
    for result in run(joblib.delayed(check_seed)(seed, arguments.soft_targets) for seed in seeds):
        results.append(result)
        if result.outcome not in (CONVERGED, SEPARATED) or result.seconds > SLOW_SECONDS:
            kinds = ", ".join(map(str, result.kinds.values()))
            summary = f"seed {result.seed} ({kinds}): {result.outcome} in {result.seconds:.1f} s"
            print(summary, result.detail, flush=True)
    print_counts(results)
    return any(result.outcome in (FALSE_CLAIM, EXCEPTION) for result in results)


if __name__ == "__main__":
    sys.exit(main())
