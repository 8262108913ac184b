"""Find a problem's optimum, and each peer's loosest tolerance that reaches `TARGET_GAP`."""

import sys
from contextlib import suppress

import numpy as np

from bench.measurement import TARGET_GAP, has_stalled
from bench.peers import PEERS
from bench.session import REPEAT_BUDGET_SECONDS, TIMEOUT_SECONDS, SolverError

TOLERANCES = [float(f"{digit}e{power}") for power in range(4, -17, -1) for digit in (3, 1)]
REFERENCE_TOLERANCE = 1e-9
COARSE_SEARCH_GAP = 1e-4  # Above this gap, the search skips every other tolerance.
TIMEOUT_FACTOR = 1.5  # A peer is killed at this multiple of the best time so far.
MAX_CHOLESKY_COLUMNS = 200


def compute_relative_gap(objective, optimum):
    """Return ``(f - f*) / f*``; for a path, the largest."""
    return float(np.max(np.subtract(objective, optimum) / optimum))


def calibrate_peers(session):
    """Search for the tolerance of every installed peer that supports the session's problem.

    Returns
    -------
    dict
        ``"optimum"``: the lowest objective seen. ``"converged"``: the ``"tol"``, ``"seconds"`` and
        ``"objective"`` of each peer that reached `TARGET_GAP`. ``"failed"``: the error of each
        other peer.
    """
    calibration = {"optimum": find_optimum(session), "converged": {}, "failed": {}}
    for name in session.list_eligible_peers():
        if name in session.installations:
            calibrate_peer(session, name, calibration)
    return calibration


def calibrate_peer(session, name, calibration):
    """Search for one peer's tolerance, and record the outcome in `calibration`."""
    converged = calibration["converged"]
    timeouts = [TIMEOUT_FACTOR * peer["seconds"] for peer in converged.values()]
    search = ToleranceSearch(calibration["optimum"], min([TIMEOUT_SECONDS, *timeouts]))
    initial_tol = session.problem.initial_tolerances.get(name, PEERS[name].initial_tol)
    try:
        with session.start_worker(name) as worker:
            converged[name] = search.find_tolerance(worker, initial_tol)
    except SolverError as error:
        calibration["failed"][name] = str(error)
    calibration["optimum"] = search.optimum
    print(f"  {name}: {converged.get(name) or calibration['failed'][name]}", file=sys.stderr)


def find_optimum(session):
    """Return the objective that a reference solver reaches in float64 at a tight tolerance."""
    if session.problem.l1_ratio:
        candidates = [*session.problem.initial_tolerances, "saga"]
        name = next(name for name in candidates if name in session.installations)
    else:
        name = "newton-cholesky" if session.X.shape[1] <= MAX_CHOLESKY_COLUMNS else "newton-cg"
    with session.start_worker(name, dtype="float64") as worker:
        fit = worker.run_fit(REFERENCE_TOLERANCE)
    print(f"  optimum {fit.objective!r}, by {name} in {fit.seconds:.2g} s", file=sys.stderr)
    return fit.objective


class ToleranceSearch:
    """A linear search of `TOLERANCES` for one peer.

    It tightens the tolerance until the gap is at most `TARGET_GAP`, then loosens it while that
    holds. `optimum` is the lowest objective so far, and `timeout` applies to each fit.
    """

    def __init__(self, optimum, timeout):
        self.optimum = optimum
        self._timeout = timeout
        self._fits = {}

    def find_tolerance(self, worker, initial_tol):
        """Return the ``"tol"``, ``"seconds"`` and ``"objective"`` of the loosest converged fit."""
        index = TOLERANCES.index(initial_tol)
        gaps = []
        while not (gap := self._measure_gap(worker, index)) <= TARGET_GAP:  # NaN fails too
            seconds = self._fits[index].seconds
            index += 2 if gap > COARSE_SEARCH_GAP else 1
            gaps.append(gap)
            if index >= len(TOLERANCES) or seconds > self._timeout or has_stalled(gaps):
                raise SolverError(f"gap {gap:.1e} after {seconds:.2g} s")
        with suppress(SolverError):
            while index > 0 and self._measure_gap(worker, index - 1) <= TARGET_GAP:
                index -= 1
            if self._fits[index].seconds < REPEAT_BUDGET_SECONDS:  # one short timing is too noisy
                repeat = worker.run_fit(TOLERANCES[index], self._timeout)
                self._fits[index] = min(self._fits[index], repeat)
        return {"tol": TOLERANCES[index], **self._fits[index]._asdict()}

    def _measure_gap(self, worker, index):
        if index not in self._fits:
            self._fits[index] = worker.run_fit(TOLERANCES[index], self._timeout)
        self.optimum = np.fmin(self.optimum, self._fits[index].objective).tolist()
        return compute_relative_gap(self._fits[index].objective, self.optimum)
