"""The hard problems with counts or probabilities, and their equivalents with labels."""

from dataclasses import replace

import numpy as np

from tests.target_data import expand_rows

MODES = ("cold", "path", "dask")


def soften_targets(problem, seed):
    """Return `problem` with a target matrix, and the same problem on its expanded rows."""
    random = np.random.default_rng([seed, 1])
    one_hot = np.eye(problem.y.max() + 1)[problem.y]
    noise = random.choice([1e-12, 1e-3, 0.3]) * random.dirichlet(
        np.ones(len(one_hot.T)), len(one_hot)
    )
    noise *= random.random((len(one_hot), 1)) < random.choice([0.02, 1.0])
    y = noise + one_hot * (1 - noise.sum(axis=1, keepdims=True))
    target_type = random.choice(["counts", "probabilities"]).item()
    if target_type == "counts":
        y = random.multinomial(np.ceil(random.lognormal(1, 2, len(y))).astype(int), y)
    kinds = problem.kinds | {"target type": target_type, "mode": random.choice(MODES).item()}
    X, labels, weights, offset = expand_rows(problem.X, y, problem.weights, problem.offset)
    expanded = replace(problem, X=X, y=labels, weights=weights, offset=offset, kinds=kinds)
    parameters = problem.parameters | {"target_type": target_type}
    return replace(problem, y=y, parameters=parameters, kinds=kinds), expanded
