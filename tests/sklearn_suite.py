"""Run scikit-learn's own tests of logistic regression on fastlr: python -m tests.sklearn_suite

Each failure must be one of the differences in docs/from-scikit-learn.md, or the exit status is 1.
Further arguments go to pytest.
"""

import collections
import inspect
import os
import re
import sys

import pytest
import sklearn.linear_model

import fastlr

# Keys are rows of the table in docs/from-scikit-learn.md.
# Patterns for "test name: error". The first match classifies the failure.
DIFFERENCES = {
    "deprecated in scikit-learn": r"WARN.*FutureWarning|^test_(tags|liblinear_(with|multi))",
    "old shapes of attributes": r"'use_legacy_attributes' parameter",
    "options of liblinear": r"(argument|parameter) '(dual|intercept_scaling)'",
    "fewer refusals": r"^test_(check_solver|large_sparse|\w+_support_warning).*DID NOT",
    "wording of messages": r"^test_(inconsistent_input|nan)\b.*Regex|^test_max_iter.*After max",
    "float64 coefficients": r"^test_dtype_match.*float64.*float32",
    "other iterations": r"^test_(zero_max_iter|newton_cholesky_fallback|\w+_callback_support\[0\])",
    "private functions": r"_log_reg_scoring_path|'_predict_proba_lr'|'_get_scorer'",
}


class OutcomeCounter:
    """A pytest plugin that counts outcomes, and failures by their kind."""

    def __init__(self):
        self.counts = collections.Counter()
        self.unexplained = []

    def pytest_collection_modifyitems(self, items):
        selected = [
            item for item in items if "LogisticRegression" in inspect.getsource(item.function)
        ]
        self.counts["deselected, since they use neither class"] = len(items) - len(selected)
        items[:] = selected

    def pytest_runtest_logreport(self, report):
        if report.failed:
            failure = f"{report.head_line}: {' '.join(report.longrepr.reprcrash.message.split())}"
            kinds = (kind for kind, pattern in DIFFERENCES.items() if re.search(pattern, failure))
            kind = next(kinds, None)
            self.counts[f"failed: {kind or 'UNEXPLAINED'}"] += 1
            if kind is None:
                self.unexplained.append(failure[:300])
        elif report.skipped or report.when == "call":
            self.counts[report.outcome] += 1


def main():
    # Patch before the tests are imported, since their decorators capture the classes.
    sklearn.linear_model.LogisticRegression = fastlr.LogisticRegression
    sklearn.linear_model.LogisticRegressionCV = fastlr.LogisticRegressionCV
    counter = OutcomeCounter()
    tests = ["--pyargs", "sklearn.linear_model.tests.test_logistic"]
    options = ["-q", "--tb=line", "--no-summary", "-p", "no:cacheprovider", "-c", os.devnull]
    status = pytest.main([*tests, *options, *sys.argv[1:]], [counter])
    print(*(f"{count:5} {outcome}" for outcome, count in sorted(counter.counts.items())), sep="\n")
    print(*counter.unexplained, sep="\n")
    return bool(counter.unexplained) or status > pytest.ExitCode.TESTS_FAILED


if __name__ == "__main__":
    sys.exit(main())
