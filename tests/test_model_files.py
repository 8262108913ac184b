"""Saving and loading models."""

import io
import json
import os
import pickle
import zipfile
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import KFold

import fastlr
from fastlr import LogisticRegression, LogisticRegressionCV, SGDLogisticRegression
from fastlr.atomic import write_atomically
from fastlr.estimators.model import FittedModel, get_fitted_model
from fastlr.io import archive
from tests.support import LAYOUTS, ROOT, make_data

FIXTURE = ROOT / "tests" / "version1.fastlr"
X, y = make_data(120, 3, 3)
FRAME = pd.DataFrame(X, columns=["$a", "b", "größe"]).assign(
    text=["x", "", None] * 40,
    number=pd.Categorical([2**70, -1, 0.5, None, -1] * 24),
    flag=pd.Categorical([True, False] * 60),
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.fastlr"


def save_and_load(model, path):
    model.save(path)
    return fastlr.load(path)


@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(C=np.inf, multi_class="ovr", class_weight={0: 2, np.int64(1): 0.5}),
        LogisticRegression(l1_ratio=0.5, bounds={"$a": (0, np.inf)}, penalty_factor={"b": 0}),
        LogisticRegression(multi_class="ovo", voting="soft", handle_unknown="ignore"),
        SGDLogisticRegression(max_iter=3, tol=None),
        LogisticRegressionCV(Cs=[0.1], l1_ratios=(0.0, 1.0), cv=2, scoring="accuracy"),
        LogisticRegressionCV(Cs=[0.1], cv=2, refit=False),
    ],
    ids=["unpenalised", "options", "ovo", "sgd", "cross-validated", "averaged"],
)
@pytest.mark.parametrize("serialisation", ["file", "pickle"])
def test_round_trip_preserves_attributes_and_predictions(path, model, serialisation):
    model = clone(model).fit(FRAME, y, offset=X)
    restored = (
        save_and_load(model, path) if serialisation == "file" else pickle.loads(pickle.dumps(model))
    )
    assert type(restored) is type(model)
    assert vars(restored).keys() == vars(model).keys()
    for name in vars(model).keys() - {"_model"}:
        assert_equal(getattr(restored, name), getattr(model, name), name)
    for name in set(FittedModel._fields) - {"schema", "partial_fit_state"}:
        assert_equal(*(getattr(get_fitted_model(each), name) for each in (restored, model)), name)
    assert_array_equal(restored.coef_names_, model.coef_names_)
    assert_array_equal(restored.predict_proba(FRAME, X), model.predict_proba(FRAME, X))
    assert clone(restored).get_params() == model.get_params()


@pytest.mark.parametrize(
    "labels",
    [
        np.array([False, True]),
        np.array([-1, 1], ">i2"),
        np.array([2**63 + 1, 2**63 + 2], np.uint64),
        np.array([-3, 2], np.float32),
        np.array(["no", "sí"]),
        np.array([b"a", b"\xff"]),
        np.array(["1", "nan"], object),
        np.array([b"a", b"b"], object),
        np.array([1, 2**70], object),
        np.array(["a", "b"], np.dtypes.StringDType()),
        np.array(["2024-01-01", "2025-01-01"], "M8[D]"),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_round_trip_preserves_label_dtype(path, labels):
    classes = save_and_load(LogisticRegression().fit(X, labels[y % 2]), path).classes_
    assert (classes.dtype.kind, classes.tolist()) == (labels.dtype.kind, labels.tolist())


@pytest.mark.parametrize("learning_rate", ["auto", 0.1])
def test_partial_fit_resumes_after_loading(path, learning_rate):
    model = SGDLogisticRegression(
        learning_rate=learning_rate, random_state=np.random.RandomState(0)
    )
    restored = save_and_load(model.partial_fit(FRAME, y, [0, 1, 2]), path)
    assert_array_equal(
        *(estimator.partial_fit(FRAME[:50], y[:50]).coef_ for estimator in (restored, model))
    )
    assert_array_equal(
        *(
            estimator.set_params(max_iter=2, tol=None).fit(X, y).coef_
            for estimator in (restored, model)
        )
    )


def test_unserialisable_parameters_raise_on_use(path):
    model = LogisticRegressionCV(Cs=[1.0], cv=KFold(2), scoring=lambda *_: 1.0).fit(X, y)
    restored = save_and_load(model, path)
    assert_array_equal(restored.to_sklearn().predict(X), model.predict(X))
    with pytest.raises(ValueError, match="KFold, not saved"):
        restored.fit(X, y)
    with pytest.raises(ValueError, match="function, not saved"):
        restored.score(X, y)


def test_subclass_with_manually_set_attributes_round_trips(path):
    class Subclass(LogisticRegression):
        def __init__(self, extra=1):
            super().__init__()
            self.extra = extra

    model = Subclass()
    with pytest.raises(NotFittedError):
        model.save(path)
    model.classes_ = np.arange(2)
    model.coef_ = np.ones((1, 3))
    model.intercept_ = 0.5
    assert_allclose(save_and_load(model, path).decision_function(X), X.sum(axis=1) + 0.5)


def test_format_version_1_loads():
    model = fastlr.load(FIXTURE)
    frame = pd.DataFrame({"age": [2.0, 0.0], "colour": ["red", None]})
    assert list(model.coef_names_) == ["age", "colour[blue]", "colour[red]", "colour[<missing>]"]
    assert_allclose(model.decision_function(frame), [2 * 0.5 + 2 - 0.25, -3 - 0.25])
    assert list(model.predict(frame)) == ["yes", "no"]
    assert len(model.partial_fit(frame, ["yes", "no"]).history_["loss"]) == 2


def test_format_version_2_loads():
    model = fastlr.load(FIXTURE.with_stem("version2"))
    frame = pd.DataFrame({"age": [2.0, np.nan], "colour": ["red", "blue"]})
    assert list(model.coef_names_) == ["age", "colour[blue]", "colour[red]", "age[<missing>]"]
    mean_age = 3
    expected = [2 * 0.5 + 2 - 0.25, mean_age * 0.5 + 4 - 1 - 0.25]
    assert_allclose(model.decision_function(frame), expected)


@pytest.mark.parametrize("version", [3, 4])
def test_multilabel_model_of_later_formats_loads(version):
    model = fastlr.load(FIXTURE.with_stem(f"version{version}"))
    frame = pd.DataFrame({"age": [2.0, 1.0], "colour": ["red", "blue"]})
    expected = [[2 * 0.5 + 2 - 0.25, -2 + 0.25 + 1], [0.5 - 0.25, -1 + 1]]
    assert_allclose(model.decision_function(frame), expected)
    assert model.predict(frame).tolist() == [[1, 0], [1, 0]]
    assert model.coef_.shape == (2, 73)
    with pytest.raises(ValueError, match="unused0"):
        model.predict(frame.assign(colour="unused0"))


def test_corrupted_file_raises_or_loads_unchanged(path, random):
    content = FIXTURE.read_bytes()
    expected = fastlr.load(FIXTURE)
    for damaged in (b"", b"a,b\n", pickle.dumps(expected), content[:-30], content[:99]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged, or is no fastlr model"):
            fastlr.load(path)
    outcomes = set()
    for index in random.choice(len(content), 400, replace=False):
        path.write_bytes(content[:index] + bytes([content[index] ^ 65]) + content[index + 1 :])
        try:
            fastlr.load(path).save(path)
        except ValueError as error:
            outcomes.add("damaged" in str(error))
        else:
            outcomes.add(path.read_bytes())
    expected.save(path)
    assert outcomes == {True, path.read_bytes()}


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["version"], 5, "version 5.*Upgrade"),
        (["format"], "other", "another format"),
        (["estimator"], "Popen", "damaged"),
        (["parameters", "n_jobs"], "all", "n_jobs"),
        (["attributes", "predict"], 1, "attribute"),
        (["attributes", "n_features_in_"], 10**15, "shapes"),
        (["attributes", "coef_", "$array", "shape"], [10**9, 10**6], "damaged"),
        (["attributes", "coef_", "$array", "dtype"], "O", "dtype"),
        (["attributes", "coef_", "$array", "dtype"], "<U2", "damaged"),
        (["attributes", "coef_", "$array", "member"], {"$bytes": "00"}, "damaged"),
        (["attributes", "coef_", "$array", "member"], [1.0], "damaged"),
        (["attributes", "intercept_"], {"$float": "nan"}, "finite"),
        (["levels", 0, 0], 7, "levels"),
        (["levels", 0, 1], ["a", "a", "b"], "levels"),
        (["list_lengths"], {"absent": 2}, "damaged"),
        (["state", "multi_class"], "all", "multi_class"),
        (["descent", "moments", "mean"], 1, "damaged"),
    ],
    ids=str,
)
def test_invalid_header_raises(path, keys, value, message):
    with zipfile.ZipFile(FIXTURE) as original, zipfile.ZipFile(path, "w") as edited:
        node = header = json.loads(original.read("model.json"))
        for key in keys[:-1]:
            node = node[key]
        node[keys[-1]] = value
        for name in original.namelist():
            edited.writestr(
                name, json.dumps(header) if name == "model.json" else original.read(name)
            )
    with pytest.raises(ValueError, match=message):
        fastlr.load(path)


def test_compressed_archive_members_raise(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.json", " " * 10**6)
    with pytest.raises(ValueError, match="compressed"):
        fastlr.load(path)


def test_failed_write_preserves_the_existing_file(path, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        fastlr.load(FIXTURE).save(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
    with pytest.raises(FileNotFoundError, match=r"absent.model"):
        fastlr.load(FIXTURE).save(path.parent / "absent" / "model")


@pytest.mark.skipif(os.name != "posix", reason="needs symlinks and POSIX permissions")
def test_atomic_write_preserves_symlinks_and_permissions(path):
    path.touch(mode=0o600)
    (link := path.with_name("link")).symlink_to(path)
    with write_atomically(link) as stream:
        stream.write(b"new")
    assert (link.is_symlink(), path.read_bytes(), path.stat().st_mode & 0o777) == (
        True,
        b"new",
        0o600,
    )


def test_file_objects_round_trip_from_their_position(path):
    model = LogisticRegression().fit(FRAME, y)
    model.save(path)
    content = path.read_bytes()
    path.write_bytes(b"prefix")
    with path.open("ab") as stream:
        model.save(stream)
        assert not stream.closed
    assert path.read_bytes() == b"prefix" + content
    with path.open("rb") as stream:
        stream.seek(len(b"prefix"))
        assert_array_equal(fastlr.load(stream).coef_, model.coef_)
        assert not stream.closed
    unseekable = SimpleNamespace(read=lambda: content)
    assert_array_equal(fastlr.load(unseekable).coef_, model.coef_)


def test_invalid_file_objects_raise():
    with pytest.raises(TypeError, match="binary"):
        fastlr.load(io.StringIO())
    with pytest.raises(TypeError, match="binary"):
        fastlr.load(FIXTURE).save(io.StringIO())
    with pytest.raises(ValueError, match="file object is damaged"):
        fastlr.load(io.BytesIO(b"a,b"))


@pytest.mark.parametrize("layout", ["dense", "sparse"])
@pytest.mark.parametrize(
    ("model", "attribute"),
    [
        (LogisticRegression(C=0.1, l1_ratio=1, multi_class="ovr"), "coef_"),
        (LogisticRegressionCV(Cs=[0.01, 0.05, 0.1], l1_ratios=[1], cv=2), "coefs_paths_"),
    ],
)
def test_mostly_zero_model_saves_small(path, model, attribute, layout):
    features, labels = make_data(150, 900, 4)
    model = clone(model).fit(LAYOUTS[layout](features), labels)
    restored = save_and_load(model, path)
    expected = getattr(model, attribute)
    assert expected.any()
    assert_array_equal(getattr(restored, attribute), expected)
    assert restored.coef_.flags.f_contiguous == model.coef_.flags.f_contiguous
    assert path.stat().st_size < expected.nbytes / 5


def test_zero_coefficients_of_levels_take_a_bit_each(path):
    frame = pd.DataFrame({"code": pd.Categorical(y, categories=range(2000))})
    model = LogisticRegression().fit(frame, y)
    model.coef_[0, -1] = -0.0
    assert save_and_load(model, path).coef_.tobytes() == model.coef_.tobytes()
    assert path.stat().st_size < model.coef_.nbytes / 2  # most of it lists the levels


@pytest.mark.parametrize("change", [{"shape": [10**9, 10**6]}, {"shape": [8]}, {"dtype": "<U2"}])
def test_array_that_does_not_match_its_mask_raises(change):
    stream = io.BytesIO()
    archive.write_archive(stream, {"array": np.eye(20)})
    reader = archive.Reader(stream)
    assert_array_equal(reader.decode(reader.header)["array"], np.eye(20))
    reader = archive.Reader(stream)
    reader.header["array"]["$array"] |= change
    with pytest.raises(ValueError, match="mask"):
        reader.decode(reader.header)
