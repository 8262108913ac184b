"""Loading a model file as the estimator that saved it."""

from typing import Any

from fastlr.estimators.cross_validation import LogisticRegressionCV
from fastlr.estimators.exact import LogisticRegression
from fastlr.estimators.model_file import read_estimator
from fastlr.estimators.scoring import FoldModel
from fastlr.estimators.sgd import SGDLogisticRegression
from fastlr.io.archive import File


def load(path: File) -> Any:
    """Read a model that ``model.save`` wrote. Nothing in the file is unpickled or run.

    `path` may be a binary file object, which is read from its position to its end.

    Raises
    ------
    ValueError
        If the file is damaged, no model file, or of a later version of the format.
    """
    classes = LogisticRegression, LogisticRegressionCV, SGDLogisticRegression, FoldModel
    return read_estimator(path, classes)
