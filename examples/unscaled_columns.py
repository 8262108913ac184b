"""GridSearchCV with fastlr, on columns whose scales differ by a factor of a million."""

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV

from fastlr import LogisticRegression

X, y = load_breast_cancer(return_X_y=True)
grid = {"alpha": np.logspace(2, -4, 7)}
search = GridSearchCV(LogisticRegression(), grid, scoring="neg_log_loss")
model = search.fit(X, y).best_estimator_
print(f"alpha={model.alpha:g}: log loss {-search.best_score_:.4f}, relative gap {model.gap_:.0e}")
