"""The command line, and the numbers that the demo prints."""

import functools
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from matplotlib import pyplot
from sklearn import linear_model
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from fastlr import demo
from fastlr.cli import main
from tests.support import run_python


@pytest.fixture
def small_demo(monkeypatch, tmp_path):
    pyplot.switch_backend("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "run", functools.partial(demo.run, n_rows=2000))


@pytest.mark.usefixtures("small_demo")
def test_the_demo_prints_a_table_and_saves_its_figures(capsys):
    assert main(["demo", "--out", "new/directory"]) == 0
    out, err = capsys.readouterr()
    assert not err
    assert "first run compiles" in out
    assert "2,000 rows x 25 columns" in out
    assert max(map(len, out.splitlines())) <= 100
    files = list(Path("new/directory").iterdir())
    assert f"Saved {len(files)} figures" in out
    assert all(pyplot.imread(file).std() > 0.05 for file in files)
    assert not pyplot.get_fignums()


@pytest.mark.usefixtures("small_demo")
def test_without_matplotlib_the_table_is_printed(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["demo"]) == 1
    out, err = capsys.readouterr()
    assert "newton-cholesky" in out
    (line,) = err.splitlines()
    assert 'pip install ".[plot]"' in line
    assert Path("fastlr-demo").is_dir()


@pytest.mark.parametrize("tutorial", [demo.run_two_blobs, demo.run_three_blobs])
def test_every_tutorial_fit_separates_the_blobs(tutorial):
    assert min(float(row.test.rstrip("%")) for row in tutorial().rows) > 99


def test_ten_steps_get_the_tutorials_115_of_140_rows():
    assert demo.run_ten_steps().rows[0].train == f"{115 / 140:.2%}"


def test_objectives_and_gaps_are_measured_from_the_true_optimum():
    X, _, y, _ = train_test_split(
        *load_breast_cancer(return_X_y=True), test_size=0.3, random_state=42
    )
    model = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y)
    optimum = log_loss(y, model.predict_proba(X)) + np.sum(model.coef_**2) / (2 * len(y))
    actual, baseline = demo.run_breast_cancer().rows
    assert float(actual.objective) == pytest.approx(optimum, abs=1e-8)
    assert float(baseline.gap) == pytest.approx(float(baseline.objective) / optimum - 1, rel=0.06)
    assert (actual.fit, baseline.fit) == ("fastlr", "scikit-learn (did not converge)")


def test_output_directory_that_is_a_file_is_rejected_before_fitting(tmp_path, capsys):
    (path := tmp_path / "file").touch()
    assert main(["demo", "--out", str(path)]) == 1
    out, err = capsys.readouterr()
    (line,) = err.splitlines()
    assert line.startswith(f"fastlr: error: {path}: ")
    assert not out


@pytest.mark.parametrize("argv", [[], ["dance"], ["demo", "--out"], ["demo", "--fast"]])
def test_usage_error_is_one_line(argv, capsys):
    assert main(argv) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "--help" in line


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (ValueError("two\nlines"), 1, "fastlr: error: two lines\n"),
        (MemoryError(), 1, "fastlr: error: MemoryError\n"),
        (KeyboardInterrupt(), 130, "fastlr: interrupted\n"),
    ],
)
def test_a_failure_is_one_line(error, status, line, monkeypatch, capsys):
    monkeypatch.setattr(demo, "run", Mock(side_effect=error))
    assert main(["demo"]) == status
    assert capsys.readouterr().err == line


def test_help_lists_the_commands(capsys):
    assert main(["--help"]) == 0
    assert "demo" in capsys.readouterr().out


def test_the_package_runs_as_a_module_and_returns_the_exit_status():
    result = subprocess.run([sys.executable, "-m", "fastlr"], capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("fastlr: error:")


def test_import_skips_slow_modules():
    modules = {"cupy", "pandas", "scipy.stats", "sklearn.metrics", "torch", "triton"}
    script = f"import sys, fastlr.cli; print({modules} & sys.modules.keys())"
    assert run_python("-c", script) == "set()"
