"""The peers of `bench.grid`: equivalent scikit-learn, pandas, joblib and statsmodels code.

Peers keep their default tolerances, so they stop short of the optimum that fastlr reaches. Run as
a module, this is the script that is timed against the ``fastlr`` command.
"""

import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import pandas as pd
from sklearn import impute, linear_model, multiclass, pipeline, preprocessing

from bench.measurement import time_fastest_call

PENALTIES = {"none": (np.inf, 0.0), "l2": (1.0, 0.0), "l1": (0.05, 1.0), "elastic": (0.05, 0.5)}
CS = [1e-3, 1e-2, 0.1, 1.0, 10.0]
EPOCHS = 5
TRANSFORMERS = {
    "standardize": preprocessing.StandardScaler,
    "indicator": lambda: impute.SimpleImputer(add_indicator=True),
}


class Configuration(NamedTuple):
    """One value for each benchmark parameter."""

    input_type: str
    strategy: str
    penalty: str
    estimator: str
    weights: str
    size: str
    feature: str = "plain"

    @property
    def has_summary(self):
        has_single_likelihood = self.strategy in ("binary", "multinomial")
        return has_single_likelihood and (self.estimator, self.penalty) == ("exact", "none")


def list_solvers(config):
    """List the solvers that might be the fastest."""
    if config.estimator == "sgd":
        return [None]
    if not PENALTIES[config.penalty][1]:
        return ["lbfgs", "newton-cholesky"]
    return ["saga", "newton-cd-gram"]


def fit_model(config, solver, X, y, weights):
    C, l1_ratio = PENALTIES[config.penalty]
    if config.estimator == "sgd":
        penalty = None if np.inf == C else "elasticnet" if l1_ratio else "l2"
        options = {"penalty": penalty, "l1_ratio": l1_ratio, "alpha": 1 / (min(C, 1) * len(y))}
        model = linear_model.SGDClassifier(loss="log_loss", max_iter=EPOCHS, tol=None, **options)
    elif config.estimator == "cv":
        options = {"l1_ratios": [l1_ratio], "scoring": "neg_log_loss", "solver": solver}
        model = linear_model.LogisticRegressionCV(alphas=1 / np.array(CS), **options)
    else:
        model = linear_model.LogisticRegression(alpha=1 / C, l1_ratio=l1_ratio, solver=solver)
    if config.feature in ("counts", "probabilities"):  # a weighted copy of each row per class
        labels = np.arange(y.shape[1]).repeat(len(y))
        return model.fit(np.tile(X, (y.shape[1], 1)), labels, sample_weight=y.T.ravel())
    if config.feature in TRANSFORMERS:
        return pipeline.make_pipeline(TRANSFORMERS[config.feature](), model).fit(X, y)
    if config.feature == "multilabel":
        return multiclass.OneVsRestClassifier(model).fit(X, y)
    wrappers = {"ovr": multiclass.OneVsRestClassifier, "ovo": multiclass.OneVsOneClassifier}
    if config.strategy in wrappers:  # fitted without weights, which favours the peer
        return wrappers[config.strategy](model).fit(X, y)
    return model.fit(X, y, sample_weight=weights)


def load_data(config, X, y, weights):
    """Return ``X, y, weights`` in memory, with categories one-hot encoded."""
    if isinstance(X, Path):
        frame = pd.read_parquet(X)
        y = frame.pop("y")
        weights = frame.pop("w") if "w" in frame else None
        return frame, y, weights
    if config.input_type == "frame":
        return pd.get_dummies(X, drop_first=True, dtype=float), y, weights
    return X.compute() if config.input_type == "dask" else X, y, weights


def compute_summary(config, X, y, _weights):
    import statsmodels.api as sm

    X = sm.add_constant(X.toarray() if config.input_type == "sparse" else X)
    model = (sm.Logit if config.strategy == "binary" else sm.MNLogit)(y, X)
    return str(model.fit(disp=0).summary())


def make_library_actions(config, solver, directory, data):
    fitted = {}
    path = directory / "peer"
    return {
        "fit": lambda: fitted.update(model=fit_model(config, solver, *load_data(config, *data))),
        "predict": lambda: fitted["model"].predict(load_data(config, *data)[0]),
        "save, load": lambda: joblib.dump(fitted["model"], path) and joblib.load(path),
        "summary": lambda: compute_summary(config, *load_data(config, *data)),
    }


def make_actions(config, directory, *data):
    """Return each action as a function, with the solver that is fastest on 5% of the rows."""
    X, y, _ = load_data(config, *data)
    n_rows = max(len(y) // 20, 700)
    solver = min(
        list_solvers(config),
        key=lambda name: time_fastest_call(
            lambda: fit_model(config, name, X[:n_rows], y[:n_rows], None), 0.1
        )[0],
    )
    if config.input_type != "command":
        return make_library_actions(config, solver, directory, data)
    script = [sys.executable, "-m", "bench.grid_peers", *config, str(solver), str(data[0])]
    return {
        action: lambda action=action: subprocess.run([*script, action], check=True)
        for action in ("fit", "predict", "summary")
    }


def main(*arguments):
    *values, solver, filename, action = arguments
    config = Configuration(*values)
    path = Path(filename)
    X, y, weights = load_data(config, path, None, None)
    if action == "fit":
        joblib.dump(fit_model(config, solver, X, y, weights), path.with_name("peer"))
    elif action == "predict":
        labels = joblib.load(path.with_name("peer")).predict(X)
        pd.DataFrame({"prediction": labels}).to_csv(path.with_name("out.csv"), index=False)
    else:
        compute_summary(config, X, y, weights)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
