"""`plot.path` ranks columns by standardised effect, for paths and for cross-validations."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import fastlr
from fastlr import LogisticRegressionCV, logistic_path, plot
from tests.support import draw_labels, make_data

pytestmark = pytest.mark.filterwarnings("ignore:The best C")


def get_labelled_lines(ax):
    """Return the y values of the lines in the legend, by label and in its order."""
    ax.figure.draw_without_rendering()
    lines, labels = ax.get_legend_handles_labels()
    return {label.strip(): line.get_ydata() for line, label in zip(lines, labels, strict=True)}


@pytest.fixture
def data(random):
    """Return columns whose effects fall as their coefficients rise, and labels."""
    X = random.normal(size=(2000, 3))
    y = draw_labels(np.c_[np.zeros(2000), X @ [2, 1, 0.3]], random)
    frame = pd.DataFrame(X * [100, 1, 0.01], columns=["strong", "medium", "weak"])
    frame.insert(0, "town", pd.Categorical(["a"] * 2000))
    return frame, y


@pytest.mark.parametrize("standardize", [False, True])
def test_columns_are_ranked_by_standardised_effect(data, standardize):
    path = logistic_path(*data, Cs=[0.1, 1e4], l1_ratio=0)
    lines = get_labelled_lines(plot.path(path, standardize=standardize, ax=Figure().subplots()))
    assert list(lines) == ["strong", "medium", "weak", "town[a]"]
    scale = data[0]["strong"].std(ddof=0) if standardize else 1
    assert_allclose(lines["strong"], path.coefs[:, 0, 1] * scale)


@pytest.mark.parametrize("cv", [3, "loo"])
def test_cross_validation_gets_its_paths_above_its_scores(data, cv, tmp_path):
    model = LogisticRegressionCV(Cs=[1e4, 0.1], l1_ratios=[1, 0], cv=cv).fit(*data)
    model.save(tmp_path / "model")
    expected = model.coefs_paths_[:, model.l1_ratios.index(model.l1_ratio_), ::-1, 0].mean(axis=0)
    for ax in (Figure().subplots(), Figure().add_axes((0.1, 0.1, 0.8, 0.8))):
        assert plot.path(fastlr.load(tmp_path / "model"), ax=ax) is ax
        _, upper_ax = ax.figure.axes
        lines = get_labelled_lines(upper_ax)
        assert list(lines)[:3] == ["strong", "medium", "weak"]
        assert_allclose(lines["medium"], expected[:, 2])
        assert upper_ax.get_position().y0 >= ax.get_position().y1 - 1e-12
        assert_allclose(get_labelled_lines(ax)["l1_ratio = 0"], model.scores_.mean(axis=0)[1, ::-1])


def test_wide_attributes_are_not_expanded():
    X, y = make_data(columns=2)
    wide = scipy.sparse.lil_array((300, 5000))
    wide[:, [7, 4000]] = X
    model = LogisticRegressionCV(Cs=3).fit(wide, y)
    for result in (logistic_path(wide, y, Cs=3), model):
        ax = plot.path(result, ax=Figure().subplots())
        assert set(get_labelled_lines(ax.figure.axes[-1])) == {"x7", "x4000"}
        assert not {"coefs", "coefs_paths_", "column_deviations_"} & vars(result).keys()
    assert_allclose(model.column_deviations_, wide.toarray().std(axis=0))


@pytest.mark.parametrize(
    ("multi_class", "outputs"),
    [("multinomial", ["a", "b", "c"]), ("ovo", ["b vs a", "c vs a", "c vs b"])],
)
def test_labels_name_the_class_of_each_row(multi_class, outputs):
    X, y = fastlr.datasets.three_blobs(30, random_state=0)
    labels = np.array(["a", "b", "c"])[y]
    path = fastlr.logistic_path(X, labels, Cs=[0.1, 1], l1_ratio=0, multi_class=multi_class)
    lines = plot.path(path, ax=Figure().subplots()).lines
    curves = {line.get_label().strip(): line.get_ydata() for line in lines}
    for row, output in enumerate(outputs):
        np.testing.assert_array_equal(curves[f"{output}: x1"], path.coefs[:, row, 1])
