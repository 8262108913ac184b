"""Timing and table output that the benchmarks share."""

import subprocess
import time

TARGET_GAP = 1e-6  # the relative gap (f - f*) / f* at which a fit counts as converged
MAX_STALLED_GAP = 1e-3  # A larger one may only mean that the tolerance is still too loose.
COOLDOWN_SECONDS = 0.2  # BLAS threads spin after a call, and would compete for the cores


def time_call(function, *arguments):
    """Call `function` once, and return the elapsed seconds and its result."""
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def time_fastest_call(function, min_total_seconds):
    """Call `function` at least once, and repeat until the calls total `min_total_seconds`.

    Returns the shortest time and the last result.
    """
    times = []
    while not times or sum(times) < min_total_seconds:
        seconds, result = time_call(function)
        times.append(seconds)
    return min(times), result


def time_command(command, repeats=1, env=None):
    """Return the shortest time of `repeats` runs of `command` in a subprocess."""

    def run_command():
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL, env=env)

    return min(time_call(run_command)[0] for _ in range(repeats))


def print_row(*cells):
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles):
    """Print the header of a Markdown table."""
    print_row(*titles)
    print_row(*["---"] * len(titles))


def has_stalled(gaps):
    """Tell whether three tighter tolerances have not halved a gap that is already small."""
    return len(gaps) > 3 and gaps[-4] / 2 < gaps[-1] < MAX_STALLED_GAP
