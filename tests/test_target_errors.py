"""Invalid target matrices get an error that names the argument and the first bad row."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from fastlr import LogisticRegression
from tests.target_data import make_targets


@pytest.mark.parametrize(
    ("target_type", "value", "message"),
    [
        ("counts", -1, "y contains -1.0, first at row 5.*whole numbers >= 0"),
        ("counts", 0.5, "y contains 0.5, first at row 5"),
        ("counts", np.inf, "y contains infinity, first at row 5"),
        ("counts", np.nan, "y contains (NaN|a null.*), first at row 5.*missing='drop'"),
        ("probabilities", 1.5, "y contains 1.5, first at row 5.*from 0 to 1"),
        ("probabilities", -0.5, "y contains -0.5, first at row 5"),
        ("probabilities", 1.0, r"y sums to 1\.\d+ in row 5"),
        ("probabilities", np.nan, "y contains (NaN|a null.*), first at row 5"),
        ("multilabel", 2, "y contains 2.0, first at row 5.*0 or 1"),
        ("multilabel", np.nan, "y contains (NaN|a null.*), first at row 5"),
    ],
)
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array, pd.DataFrame])
def test_an_invalid_target_names_its_row(target_type, value, message, convert):
    X, y = make_targets(target_type)
    y = y.astype(float)
    y[[5, 9], 1] = value
    original = y.copy()
    with pytest.raises(ValueError, match=message):
        LogisticRegression(target_type=target_type).fit(X, convert(y))
    assert_array_equal(y, original)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({"target_type": "counts"}, [1, 2, 3], r"y has the shape \(3,\)"),
        ({"target_type": "counts"}, [[1], [2], [3]], "at least 2 classes"),
        ({"target_type": "counts"}, [[1, 2]], "inconsistent numbers of samples"),
        ({"target_type": "counts"}, [[0, 0]] * 3, "y must contain a positive count"),
        ({"target_type": "counts"}, [["a", "b"]] * 3, "y contains 'a', first at row 0"),
        ({"target_type": "counts"}, [[1, 2], [1, None], [1, 2]], "None, first at row 1"),
        ({"target_type": "counts"}, None, "requires y"),
        ({"target_type": "probabilities"}, [0.5, 1.25, 0], "y contains 1.25, first at row 1"),
        ({"target_type": "multilabel"}, [0, 1, 1], r"needs \(rows, labels\)"),
        ({"target_type": "multilabel", "multi_class": "ovo"}, [[1]] * 3, "does not apply"),
        ({"target_type": "multilabel", "firth": True}, [[1]] * 3, "does not apply"),
        ({"target_type": "multilabel", "class_weight": {1: 0}}, [[1]] * 3, "no class"),
        ({"target_type": "soft"}, [0, 1, 1], "'target_type' parameter"),
        ({}, [[1, 2]] * 3, "set `target_type`"),
        ({}, [0.5, 1, 0], "target_type='probabilities'"),
    ],
)
def test_an_unusable_target_is_explained(options, y, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression(**options).fit(np.eye(3), y)
