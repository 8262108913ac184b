"""``fastlr fit`` and ``fastlr predict``, against the same calls on frames."""

import io
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import dump_svmlight_file

import fastlr
from fastlr import LogisticRegression, SGDLogisticRegression
from fastlr.cli import main, predict
from fastlr.io import chunks
from tests.support import run_python

FEATURES = ["a", "b", "city"]


@pytest.fixture(autouse=True)
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(200, 2)), columns=["a", "b"])
    frame["city"] = random.choice(["Bonn", "Jena", "Ulm"], 200)
    frame["y"] = (frame.a - frame.b + random.logistic(size=200) > 0).astype(int)
    frame.to_csv("a.csv", index=False)
    return frame


@pytest.fixture
def run_command(capsys):
    def run_command(command, status=0):
        assert main(command.split()) == status
        out, err = capsys.readouterr()
        assert len(err.splitlines()) == bool(status), err
        return err if status else out

    return run_command


@pytest.mark.filterwarnings("ignore:The best C")
@pytest.mark.parametrize(
    ("options", "class_name", "parameters"),
    [
        ("", "LogisticRegression", {}),
        ("--C 0.1 --l1-ratio 1", "LogisticRegression", {"C": 0.1, "l1_ratio": 1}),
        ("--class-weight 1=3", "LogisticRegression", {"class_weight": {1: 3}}),
        ("--no-intercept", "LogisticRegression", {"fit_intercept": False}),
        ("--bounds b=0:", "LogisticRegression", {"bounds": {"b": (0, np.inf)}}),
        ("--penalty-factor a=9,b=0", "LogisticRegression", {"penalty_factor": {"a": 9, "b": 0}}),
        ("--firth", "LogisticRegression", {"firth": True, "C": np.inf}),
        (
            "--cv 3 --Cs 4 --l1-ratio 1",
            "LogisticRegressionCV",
            {"cv": 3, "Cs": 4, "l1_ratios": [1]},
        ),
    ],
)
def test_fit_gives_the_model_of_the_frame(options, class_name, parameters, frame, run_command):
    assert "200 rows, 3 features (city: 3 levels)" in run_command(f"fit a.csv -t y -o m {options}")
    expected = getattr(fastlr, class_name)(**parameters).fit(frame[FEATURES], frame.y)
    assert_allclose(fastlr.load("m").coef_, expected.coef_, atol=1e-7)


@pytest.mark.filterwarnings("ignore:The best C")
def test_cross_validation_with_groups_and_a_scorer(frame, run_command):
    firms = np.arange(200) // 5
    frame.assign(firm=firms).to_csv("b.csv", index=False)
    out = run_command("fit b.csv -t y -o m --cv 3 --Cs 1e-3,1,inf --groups firm --scoring roc_auc")
    assert "chosen by 3-fold cross-validation" in out
    expected = fastlr.LogisticRegressionCV(cv=3, Cs=[1e-3, 1, np.inf], scoring="roc_auc")
    expected.fit(frame[FEATURES], frame.y, groups=firms)
    assert_allclose(fastlr.load("m").scores_, expected.scores_)
    assert run_command("predict m b.csv").split()[1:] == list(
        map(str, expected.predict(frame[FEATURES]))
    )


def test_gradient_descent(frame, run_command):
    assert "epochs" in run_command("fit a.csv -t y -o m --sgd --batch-size all --learning-rate 0.5")
    expected = SGDLogisticRegression(batch_size=None, learning_rate=0.5)
    assert_allclose(fastlr.load("m").coef_, expected.fit(frame[FEATURES], frame.y).coef_)


def test_summary_drops_the_penalty_and_uses_weights_offset_and_groups(frame, run_command):
    frame = frame.assign(w=np.arange(200) % 3 + 1, firm=np.arange(200) // 5)
    frame.to_parquet("a.parquet")
    command = "fit a.parquet -t y --summary --weights w --offset b --groups firm"
    assert "--weight-type frequency" in run_command(command, 1)
    out = run_command(f"{command} --weight-type frequency")
    arguments = frame[["a", "city"]], frame.y, frame.w, frame.b
    model = LogisticRegression(C=np.inf).fit(*arguments)
    assert str(model.summary(*arguments, groups=frame.firm, weight_type="frequency")) in out


def test_summary_takes_two_groups_and_a_reference_class(frame, run_command):
    frame = frame.assign(firm=np.arange(200) // 5, year=np.arange(200) % 11)
    frame.to_csv("a.csv", index=False)
    out = run_command("fit a.csv -t y --summary --groups firm,year --reference-class 1")
    model = LogisticRegression(C=np.inf).fit(frame[FEATURES], frame.y)
    groups = frame[["firm", "year"]]
    assert str(model.summary(frame[FEATURES], frame.y, groups=groups, reference_class=1)) in out
    assert "outcome  class 0 against 1" in out


def test_reference_class_is_matched_as_printed_and_has_weight(frame, run_command):
    frame[FEATURES].assign(y=np.arange(len(frame)) % 3 * 1.0).to_csv("floats.csv", index=False)
    assert "each class against 2.0" in run_command("fit floats.csv -t y --reference-class 2.0")
    out = run_command("fit floats.csv -t y --class-weight 0=0")
    assert "each class against 1.0" in out
    assert "2.0: intercept" in out
    assert "0.0: intercept" not in out


def test_report_is_oriented_by_the_reference_class(frame, run_command):
    def read_last_coefficient(options):
        return float(run_command(f"fit a.csv --columns a,b {options}").split()[-1])

    assert "outcome  class 1 against 0" in run_command("fit a.csv -t y")
    assert read_last_coefficient("-t y --reference-class 1") == -read_last_coefficient("-t y")
    model = LogisticRegression().fit(frame[["a", "b"]], frame.city)
    actual = read_last_coefficient(f"-t city --reference-class {model.classes_[-1]}")
    assert_allclose(actual, model.coef_[-2, 1] - model.coef_[-1, 1], rtol=1e-5)
    assert "against the rest" in run_command("fit a.csv -t city --multi-class ovr")
    assert "--reference-class must be one of" in run_command(
        "fit a.csv -t y --reference-class 2", 1
    )


def test_predict_keeps_row_order_and_matches_columns_by_name(frame, run_command, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)
    model = LogisticRegression().fit(frame[["a", "city"]], frame.y, offset=frame.b)
    model.save("m")
    frame.iloc[:, ::-1].assign(note="x").to_parquet("new.parquet")
    out = run_command("predict m new.parquet --proba --offset b")
    result = pd.read_csv(io.StringIO(out))
    assert list(result) == ["prediction", "p_0", "p_1"]
    assert_array_equal(result.prediction, model.predict(frame[["a", "city"]], frame.b))
    assert_allclose(result.iloc[:, 1:], model.predict_proba(frame[["a", "city"]], frame.b), 1e-13)
    assert "needs --offset" in run_command("predict m new.parquet", 1)


def test_libsvm_needs_no_target_and_no_extra(frame, run_command, monkeypatch):
    X = frame[["a", "b"]].to_numpy()
    y = 2 * frame.y.to_numpy() - 1
    dump_svmlight_file(X, y, "a.svm", zero_based=False)
    expected = LogisticRegression().fit(X, y)
    run_command("fit a.svm -o m")
    Path("narrow.svm").write_text("0 1:3\n0\n")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pyarrow", None)
        out = run_command("predict m narrow.svm --proba")
    result = np.loadtxt(io.StringIO(out), delimiter=",", skiprows=1)
    new = [[3, 0], [0, 0]]
    assert_allclose(result, np.c_[expected.predict(new), expected.predict_proba(new)])


def test_labels_stay_text_in_a_spreadsheet(run_command):
    labels = ["=1+1", "@x", "-a", 'b,"c"', "-1", "+"]
    X = pd.DataFrame(np.eye(6), columns=list("abcdef"))
    LogisticRegression().fit(X, labels).save("m")
    X.to_csv("new.csv", index=False)
    run_command("predict m new.csv --proba -o out.csv")
    result = pd.read_csv("out.csv")
    assert result.prediction.tolist() == ["'=1+1", "'@x", "'-a", 'b,"c"', "-1", "+"]
    assert list(result)[1:] == [f"p_{label}" for label in sorted(labels)]


def test_standard_input(run_command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("a.csv").read_bytes())))
    assert "200 rows" in run_command("fit - -t y --summary")


def test_progress_is_shown_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["fit", "a.csv", "-t", "y"]) == 0
    assert "reading" in capsys.readouterr().err


def test_a_warning_is_one_line(capsys, recwarn):
    assert main(["fit", "a.csv", "-t", "y", "--max-iter", "1"]) == 0
    out, err = capsys.readouterr()
    assert "NOT converged" in out
    assert err.startswith("fastlr: warning: After --max-iter 1 ")
    assert len(err.splitlines()) == 1


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("fit a.csv", 2, "--target"),
        ("fit a.csv -t z", 1, "no column 'z'"),
        ("fit none.csv -t y", 1, "none.csv: No such file"),
        ("fit a.csv -t y --C -1", 1, "positive number"),
        ("fit a.csv -t y --noise 1", 2, "--noise has no meaning without --sgd"),
        ("fit a.csv -t y --sgd --cv 3", 2, "--cv has no meaning with --sgd"),
        ("fit a.csv -t y --summary --C 1", 2, "without a penalty"),
        ("fit a.csv -t y --cov HC1", 2, "without --summary"),
        ("fit a.csv -t y --cv 3 --groups city --alpha 0.1", 2, "--alpha has no meaning"),
        ("fit a.csv -t y --groups city", 2, "without --summary or --cv"),
        ("fit a.csv -t y --cv 3 --C 1", 2, "--C has no meaning with --cv"),
        ("fit a.csv -t y --cv 3 --scoring luck", 1, "'scoring'"),
        ("fit a.csv -t y --no-shuffle", 2, "--no-shuffle has no meaning without --sgd"),
        ("fit a.csv -t y --voting soft", 2, "without --multi-class ovo"),
        ("fit a.csv -t y --summary --l1-ratio 1", 2, "--l1-ratio has no meaning"),
        ("fit a.csv -t y --zero-based", 1, "--zero-based is for LIBSVM files"),
        ("fit a.csv -t y --bounds a", 2, "expected COLUMN=LOW:HIGH"),
        ("fit a.csv -t y -o ./a.csv", 1, "is an input"),
        ("fit a.csv -t y -o none/m", 1, "directory does not exist"),
        ("fit a.csv late.csv -t y -o m", 1, "late.csv, column 'a', row 1: 'oops'"),
        ("predict m a.csv -o m", 1, "is an input"),
        ("predict m a.csv late.csv -o old", 1, "'oops' is not a number"),
        ("predict m new.csv -o old", 1, "--handle-unknown ignore"),
        ("predict a.csv a.csv", 1, "a.csv"),
    ],
)
def test_a_failure_is_one_line_and_changes_no_file(command, status, message, frame, run_command):
    LogisticRegression().fit(frame[FEATURES], frame.y).save("m")
    Path("late.csv").write_text("a,b,city,y\noops,1,Ulm,0\n")
    Path("new.csv").write_text("a,b,city\n1,1,Rom\n")
    Path("old").write_text("previous output")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run_command(command, status)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_ctrl_c_leaves_no_output(run_command, monkeypatch):
    run_command("fit a.csv -t y -o m")
    monkeypatch.setattr(predict, "_format_lines", Mock(side_effect=KeyboardInterrupt))
    assert run_command("predict m a.csv -o out", 130) == "fastlr: interrupted\n"
    assert sorted(os.listdir()) == ["a.csv", "m"]


@pytest.mark.skipif(os.name != "posix", reason="other systems report a closed pipe otherwise")
def test_a_closed_pipe_exits_without_a_message(run_command):
    run_command("fit a.csv -t y -o m")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "fastlr", "predict", "m", "a.csv"]
    environment = os.environ | {"PYTHONPATH": str(Path(fastlr.__file__).parents[1])}
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_report_escapes_unencodable_characters(frame):
    frame.rename(columns={"a": "größe"}).to_csv("b.csv", index=False)
    arguments = "-m", "fastlr", "fit", Path("b.csv").absolute(), "-t", "y"
    assert r"gr\xf6\xdfe" in run_python(*arguments, PYTHONIOENCODING="ascii")


@pytest.mark.parametrize("command", ["fit", "predict"])
def test_help(command, run_command):
    assert "--skip-rows" in run_command(f"{command} --help")
