import bz2
import copy
import dataclasses
import datetime
import decimal
import gzip
import io
import json
import lzma
import os
import pickle
import re
import runpy
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn import model_selection
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import fastreg as fr
from fastreg._serialization import migrations
from fastreg._serialization.fields import Field
from fastreg._serialization.labels import LABELS
from fastreg._serialization.layouts import ESTIMATORS
from fastreg._serialization.parameters import SPLITTERS
from fastreg._serialization.records import RECORDS

SAVED = Path(__file__).parent / "saved"
SCRIPT = runpy.run_path(str(SAVED / "models.py"))
create_rows, compute_answers = SCRIPT["create_rows"], SCRIPT["compute_answers"]
read_answers = SCRIPT["read_answers"]


@pytest.fixture(scope="module")
def models():
    return SCRIPT["fit_sample_models"]()


@pytest.fixture
def data(rng):
    X = rng.normal(size=(150, 3))
    return X, X @ [1, 2, 0] + rng.normal(size=150)


def save_to_bytes(model):
    file = io.BytesIO()
    fr.save(model, file)
    return file.getvalue()


def save_and_load(model):
    return fr.load(io.BytesIO(save_to_bytes(model)))


def get_state(value):
    """Everything but parameters and caches."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    skipped = {*value.get_params(deep=False), "_private_state", "_fit_parameters"}
    return {name: item for name, item in vars(value).items() if name not in skipped}


def assert_same(actual, expected, path="model"):
    if dataclasses.is_dataclass(expected) or isinstance(expected, BaseEstimator):
        assert type(actual) is type(expected), path
        assert_same(get_state(actual), get_state(expected), path)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected), path
        assert_same(dict(enumerate(actual)), dict(enumerate(expected)), path)
    else:
        assert_array_equal(actual, expected, err_msg=path, strict=isinstance(expected, np.ndarray))


def read_header(model):
    with np.load(io.BytesIO(save_to_bytes(model)), allow_pickle=False) as archive:
        return json.loads(archive["header"].tobytes())


def save_modified(model, change):
    with np.load(io.BytesIO(save_to_bytes(model))) as archive:
        arrays = dict(archive)
    header = read_header(model)
    change(header, arrays)
    file = io.BytesIO()
    np.savez(file, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    file.seek(0)
    return file


def test_every_public_estimator_has_a_layout_and_a_sample(models):
    public = (getattr(fr, name) for name in fr.__all__)
    kinds = {kind for kind in public if isinstance(kind, type) and issubclass(kind, BaseEstimator)}
    assert kinds == {layout.python_class for layout in ESTIMATORS.values()}
    assert kinds | {fr.Moments} == set(map(type, models.values()))


def test_no_state_is_lost(models):
    for name, model in models.items():
        loaded = save_and_load(model)
        assert_same(loaded, model, name)
        assert_same(compute_answers(loaded), compute_answers(copy.deepcopy(model)), name)
        assert not re.search(r'["./]_[a-z]', json.dumps(read_header(model))), "a private name"


def test_loaded_model_has_same_summary(models):
    reporting = [copy.deepcopy(model) for model in models.values() if hasattr(model, "summary")]
    reporting = [model for model in reporting if getattr(model, "solver", "") != "gd"]
    assert len(reporting) >= 7
    for model in reporting:
        text = str(model.summary())  # which fills caches that are not to be saved
        assert str(save_and_load(model).summary()) == text


def iter_other_fits(rng):
    X, w = rng.normal(size=(80, 3)), rng.uniform(1, 2, 80)
    y = X @ [1, 2, 0] + rng.normal(size=80)
    Y, wide, twice = np.c_[y, y**2], rng.normal(size=(80, 300)), X[:, [0, 0, 1]]
    many = sparse.random_array((80, 5000), density=0.002, rng=rng)
    gaps = np.where(rng.random(X.shape) < 0.05, np.nan, X)
    yield fr.LinearRegression(cov_type="cluster").fit(X, Y, w, clusters=np.arange(80) % 9)
    yield fr.LinearRegression(fit_intercept=False, solver="qr").fit(twice, y)
    yield fr.LinearRegression(missing="drop", solver="newton").fit(gaps, y)
    yield fr.LinearRegression().fit(np.ones((80, 1)), y)
    yield fr.LinearRegression(positive=True).fit(X.astype(np.float32), y)
    for kind in (fr.LinearRegression, fr.Ridge, fr.Lasso, fr.ElasticNet):
        yield from (kind().fit(*pair) for pair in ((wide, y), (many, y), (X, Y)))
        yield kind().partial_fit(X[:1], y[:1])
    yield fr.RidgeCV(5, alpha_per_target=True).fit(X, Y)
    yield fr.RidgeCV(5).fit(wide, y, w)
    yield fr.LassoCV(alphas=5).fit_batches([(X, y)])
    yield fr.SGDRegressor(early_stopping=True).fit(X, y, w)
    yield fr.GLM("poisson", alpha=0.1, l1_ratio=0.5).fit(X, y**2, offset=w)
    yield fr.GLM("gaussian", cov_type="HC0").fit(X, y, w)
    yield fr.GLM("binomial").fit(X, X[:, 0] > 0)
    yield fr.LogisticRegression().fit(X, pd.Series(np.where(y > 0, "up", "down"), dtype=object))
    yield fr.PolynomialRegression(2, alpha=0.1, interactions="only").fit(X, Y)
    yield fr.PolynomialRegression(2, alpha=0.1).fit(wide[:, :30], y)
    yield fr.RBFRegression(5, alpha=0).fit(X, Y, w)
    yield fr.Loess(kernel="gaussian", bandwidth=0.5, missing="drop").fit(gaps[:, :1], y, w)
    yield fr.FilterSelector(1, method="mutual_info").fit(X, y)
    yield fr.SubsetSelector("exhaustive").fit(X, y)
    yield fr.Moments.from_data(X)
    yield fr.Moments.from_data(X[:0], y[:0])


@pytest.mark.filterwarnings("ignore")
def test_no_state_is_lost_on_other_paths_through_fit(rng):
    for model in iter_other_fits(rng):
        assert_same(save_and_load(model), model, repr(model))


def test_load_rebuilds_loess_mesh(rng):
    X = rng.random((9000, 2))
    model = fr.Loess(0.9, 1).fit(X, np.sin(3 * X[:, 0]) + rng.normal(size=9000))
    assert model.approximation_error_ > 0
    assert_array_equal(save_and_load(model).predict(X[:50] + 0.01), model.predict(X[:50] + 0.01))


@pytest.mark.parametrize("file", sorted(SAVED.glob("v*/*.npz")), ids=lambda file: file.stem)
def test_saved_sample_gives_recorded_answers(file):
    expected = read_answers(file)
    answers = compute_answers(fr.load(file))
    assert expected
    for question, values in expected.items():
        # A fit that continues is as accurate as its solver's tolerance.
        assert_allclose(answers[question], values, 1e-5 if question == "continued" else 1e-9, 1e-12)


def test_the_current_version_has_a_file_for_every_sample(models):
    version = read_header(models["ridge"])["version"]
    assert {file.stem for file in SAVED.glob(f"v{version}/*.npz")} == set(models)


def test_the_format_is_documented():
    page = (Path(__file__).parents[1] / "docs" / "saving.md").read_text()
    for name, layout in RECORDS.items():
        section = page.partition(f"#### `{name}`")[2].partition("\n#")[0]
        assert not [field for field in layout.fields if f"`{field}`" not in section], name
    state = page.partition("### An estimator's state")[2].partition("\n### ")[0]
    for name, layout in ESTIMATORS.items():
        assert not [word for word in (name, *layout.fields) if f"`{word}`" not in state]
    assert not [tag for tag in LABELS if f"`{tag}`" not in page]


@pytest.mark.parametrize("average", ["auto", False])
def test_online_learning_continues_exactly(data, average):
    X, y = data
    model = fr.SGDRegressor(penalty="l1", average=average, random_state=np.random.RandomState(1))
    loaded = save_and_load(model.partial_fit(X[:70], y[:70]))
    assert_same(loaded.partial_fit(X[70:], y[70:]), model.partial_fit(X[70:], y[70:]))


def test_size_does_not_grow_with_the_rows(rng):
    def iter_file_sizes(n):
        X, y, labels = rng.normal(size=(n, 2)), rng.normal(size=n), np.arange(n) % 3
        pairs = [(np.flatnonzero(labels), np.flatnonzero(labels == 0))]
        for model in (
            fr.LinearRegression(cov_type="HC3"),
            fr.RidgeCV(3),
            fr.LassoCV(alphas=3, cv="loo" if n < 1000 else 150),
            fr.LassoCV(alphas=3, cv=labels.tolist()),
            fr.RidgeCV(3, cv=pairs),
            fr.RidgeCV(3, cv=model_selection.PredefinedSplit(labels)),
            fr.SearchCV(fr.Ridge(), {"alpha": [1, 2]}, cv=labels),
            fr.SGDRegressor(max_iter=2, tol=None, average=True),
        ):
            yield len(save_to_bytes(model.fit(X, y + X[:, 0])))

    assert_allclose(list(iter_file_sizes(3000)), list(iter_file_sizes(120)), atol=200)


def test_parameters_that_were_left_out_must_be_set_again(data):
    loaded = save_and_load(save_and_load(fr.LassoCV(alphas=3, cv=np.arange(150) % 3).fit(*data)))
    with pytest.raises(ValueError, match=r"cv must be.*folds that save left out"):
        loaded.fit(*data)
    loaded.set_params(cv=3).fit(*data)
    search = fr.SearchCV(fr.Ridge(), {"alpha": [1, 2]}, complexity=lambda params: params["alpha"])
    with pytest.raises(ValueError, match=r"complexity.*a function that save left out"):
        save_and_load(search.fit(*data)).fit(*data)


def test_a_grid_of_folds(data):
    search = fr.SearchCV(fr.RidgeCV(3), [{"cv": [3, model_selection.KFold(4)]}], cv=2).fit(*data)
    search.grid[0]["cv"].append(np.arange(150) % 2)
    search.best_params_ = {"cv": np.arange(150) % 2}
    loaded = save_and_load(search)
    assert loaded.grid[0]["cv"][0] == 3
    assert loaded.grid[0]["cv"][1].n_splits == 4
    assert "left out" in repr(loaded.grid[0]["cv"][2])
    assert "left out" in repr(loaded.best_params_["cv"])


@pytest.mark.parametrize("splitter", SPLITTERS.values())
def test_splitters(data, splitter):
    model = fr.RidgeCV(3).fit(*data)
    model.cv = (
        splitter()
        if splitter.__name__.startswith("LeaveOne")
        else splitter(
            **{
                {"LeavePOut": "p", "LeavePGroupsOut": "n_groups"}.get(
                    splitter.__name__, "n_splits"
                ): 3
            }
        )
    )
    assert repr(save_and_load(model).cv) == repr(model.cv)


@pytest.mark.parametrize("create_generator", [np.random.RandomState, np.random.default_rng])
def test_clone_of_loaded_model_gives_same_fit(data, create_generator):
    grid = {"alpha": np.geomspace(0.1, 10, 3), "penalty_factor": [None, (1, 2, 3)]}
    search = fr.SearchCV(
        fr.Ridge(standardize=np.True_), grid, random_state=create_generator(5)
    ).fit(*data)
    assert_same(clone(save_and_load(search)).fit(*data), clone(search).fit(*data))


def test_parameters_from_pandas():
    X, y = create_rows()
    centers = X[["c", "b", "a"]][:4]
    model = fr.RBFRegression(centers, pd.Series([1.0, 2, 1, 2]), normalize=False).fit(X, y)
    more = create_rows(60, 70)
    assert_same(save_and_load(model).partial_fit(*more), model.partial_fit(*more))


def test_set_output_is_kept(data):
    model = fr.PolynomialBasis().set_output(transform="pandas").fit(*data)
    pd.testing.assert_frame_equal(save_and_load(model).transform(data[0]), model.transform(data[0]))


@pytest.mark.parametrize(
    "levels",
    [
        ["naïve", '"<b>', "a\0"],
        [True, False],
        [2**62, -1],
        [0.1, np.inf],
        [1, "1"],
        [b"\xff", b"a"],
        [decimal.Decimal("1.10"), decimal.Decimal(2)],
        [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)],
        [datetime.time(1), datetime.time(2)],
        pd.Index([datetime.datetime(2020, 1, 1), datetime.timedelta(3, 4, 5)], dtype=object),
        pd.date_range("2020", periods=2, tz="Europe/Paris"),
        pd.to_timedelta([1, 2], "h"),
        pd.period_range("2020-01", periods=2, freq="Q"),
        pd.interval_range(0.0, 1.0, 3),
    ],
    ids=lambda levels: type(levels[0]).__name__,
)
def test_levels_of_any_type(levels):
    codes = np.arange(30) % len(levels)
    X = pd.DataFrame({"kind": pd.Categorical.from_codes(codes, levels)})
    model = fr.Ridge().fit(X, codes)
    loaded = save_and_load(model)
    assert_array_equal(loaded.predict(X), model.predict(X))
    assert_array_equal(loaded.coef_names_, model.coef_names_)


def test_save_invalid_model_or_path_raises(data, tmp_path):
    class CustomRidge(fr.Ridge):
        pass

    path, pipeline = tmp_path / "model.npz", make_pipeline(fr.Ridge())
    with pytest.raises(NotFittedError):
        fr.save(fr.Ridge(), path)
    for model, name in (
        (CustomRidge().fit(*data), "CustomRidge"),
        (pipeline.fit(*data), "Pipeline"),
        (fr.SearchCV(pipeline, {"ridge__alpha": [1]}).fit(*data), "estimator is a Pipeline"),
    ):
        with pytest.raises(TypeError, match=name):
            fr.save(model, path)
    with pytest.raises(ValueError, match="not a regular file"):
        fr.save(pipeline[0], tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        fr.save(pipeline[0], tmp_path / "absent" / "model.npz")
    assert not list(tmp_path.iterdir())


def test_save_replaces_file_atomically(models, tmp_path, monkeypatch):
    path, link = tmp_path / "model", tmp_path / "latest"
    fr.save(models["ridge"], str(path))
    path.chmod(0o600)
    link.symlink_to(path)
    fr.save(models["lasso"], link)

    def raise_interrupt(file, **_):
        file.write(b"PK")
        raise KeyboardInterrupt

    monkeypatch.setattr(np, "savez", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fr.save(models["linear"], path)
    assert type(fr.load(path)) is fr.Lasso
    assert path.stat().st_mode & 0o777 == 0o600
    assert set(tmp_path.iterdir()) == {path, link}


def test_truncated_and_corrupted_files(models):
    model = models["ridge"]
    content = save_to_bytes(model)
    for length in range(0, len(content), 97):
        with pytest.raises(ValueError, match="truncated or damaged"):
            fr.load(io.BytesIO(content[:length]))
    messages = []
    for position in range(0, len(content), 11):
        flipped = bytearray(content)
        flipped[position] ^= 0x41
        try:
            assert_same(fr.load(io.BytesIO(flipped)), model)  # some bytes of a zip mean nothing
        except ValueError as error:
            messages.append(str(error))
    assert all(re.search("damaged|not a file that", message) for message in messages)


def test_load_other_file_formats_raises(models, tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps(models["ridge"]))
    np.save(tmp_path / "array", np.ones(3))
    np.savez(tmp_path / "arrays", coef=np.ones(3))
    np.savez(tmp_path / "other_header", header=np.ones(3))
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.writestr("notes.txt", "text")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"{path.name}' is not a file that fastreg.save wrote"):
            fr.load(path)
    with pytest.raises(FileNotFoundError):
        fr.load(tmp_path / "absent")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h, _: h.update(version=99, written_by="9.0"), "newer format.*fastreg 9.0.*Upgrade"),
        (lambda h, _: h["model"].update(estimator="Forest"), "estimator 'Forest'.*Upgrade"),
        (lambda h, _: h["model"]["parameters"].update(link=1), "parameter 'link'.*Upgrade"),
        (lambda h, _: h["model"]["state"].update(predict=1), "field 'predict'.*Upgrade"),
        (lambda h, _: h["model"]["state"].pop("coef"), "damaged: Ridge lacks its coef"),
        (lambda h, _: h["model"].pop("state"), "no fitted model"),
        (lambda _, a: a.pop("model.coef"), "damaged: 'model.coef' is missing"),
        (lambda _, a: a.update({"model.moments.mean": np.ones(2)}), "damaged: moments's"),
        (lambda _, a: a.update({"model.coef": np.array([None])}), "damaged.*pickle"),
    ],
)
def test_newer_and_malformed_files(models, change, message):
    with pytest.raises(ValueError, match=message):
        fr.load(save_modified(models["ridge"], change))


@pytest.mark.parametrize(("default", "expected"), [(7, 7), (lambda fields: len(fields["coef"]), 6)])
def test_load_missing_field_uses_default(models, monkeypatch, default, expected):
    monkeypatch.setitem(ESTIMATORS["Ridge"].fields, "n_iter", Field("int", default=default))
    file = save_modified(models["ridge"], lambda header, _: header["model"]["state"].pop("n_iter"))
    assert fr.load(file).n_iter_ == expected
    assert save_and_load(models["ridge"]).n_iter_ == models["ridge"].n_iter_


def test_load_applies_migrations_after_file_version_in_order(models, monkeypatch):
    model, steps = models["ridge"], []
    monkeypatch.setattr(migrations, "MIGRATIONS", steps)
    files = [save_to_bytes(model)]
    steps.append({"Ridge": lambda fields: fields | {"coef": fields["coef"] + 1}})
    files.append(save_to_bytes(model))
    steps.append(
        {
            "Ridge": lambda fields: fields | {"coef": fields["coef"] * 2},
            "Ridge.parameters": lambda parameters: parameters | {"alpha": 9.0},
            "moments": lambda fields: fields | {"n_dropped": 5},
        }
    )
    first, second = (fr.load(io.BytesIO(content)) for content in files)
    assert_array_equal(first.coef_, (model.coef_ + 1) * 2)
    assert_array_equal(second.coef_, model.coef_ * 2)
    assert (first.alpha, first.moments_.n_dropped) == (9.0, 5)
    assert read_header(model)["version"] == 3
    assert_same(save_and_load(model), model)


@pytest.mark.parametrize(("family", "expected_df"), [("gaussian", 3), ("poisson", np.inf)])
def test_load_without_cluster_df_keeps_original_tests(data, family, expected_df):
    def remove_fields(header, _):
        fields = header["model"]["state"]["inference"]["fields"]
        del fields["cluster_df"], fields["unidentified_directions"]

    X, y = data
    model = fr.GLM(family, cov_type="cluster").fit(X, abs(y), clusters=np.arange(150) % 4)
    loaded = fr.load(save_modified(model, remove_fields))
    assert_allclose(loaded.pvalues_, 2 * stats.t.sf(abs(model.tvalues_), expected_df))


def test_load_returns_intercept_as_numpy_scalar():
    assert type(fr.load(SAVED / "v1" / "ridge.npz").intercept_) is np.float64


def test_add_samples_keeps_existing_samples(models, tmp_path):
    directory = shutil.copytree(SAVED / "v1", tmp_path / "v1")
    before = {path: path.read_bytes() for path in directory.glob("*.npz")}
    new_models = dict.fromkeys(["ridge", "added"], copy.deepcopy(models["lasso"]))
    SCRIPT["add_samples"](directory, new_models)
    assert {path: path.read_bytes() for path in before} == before
    added = directory / "added.npz"
    assert read_answers(added) == compute_answers(fr.load(added))


@pytest.mark.parametrize("mode", ["wb", "ab"])
@pytest.mark.parametrize("open_file", [open, gzip.open, bz2.open])
def test_save_to_appending_or_compressed_file(models, tmp_path, open_file, mode):
    with open_file(tmp_path / "model", mode) as file:
        fr.save(models["linear"], file)
    with open_file(tmp_path / "model", "rb") as file:
        assert_same(fr.load(file), models["linear"])


@pytest.mark.parametrize("open_file", [open, gzip.open, bz2.open, lzma.open])
def test_save_after_existing_content_raises_before_writing(models, tmp_path, open_file):
    path = tmp_path / "model"
    with open_file(path, "wb") as file:
        file.write(b"log")
    message = f"already holds {path.stat().st_size} bytes"
    with open_file(path, "ab") as file, pytest.raises(ValueError, match=message):
        fr.save(models["ridge"], file)
    with open_file(path, "rb") as file:
        assert file.read() == b"log"


def test_save_and_load_through_pipe(models):
    read_descriptor, write_descriptor = os.pipe()

    def write_model():
        with os.fdopen(write_descriptor, "wb") as file:
            fr.save(models["linear"], file)

    with ThreadPoolExecutor(1) as pool, os.fdopen(read_descriptor, "rb") as file:
        pool.submit(write_model)
        assert_same(fr.load(file), models["linear"])


def test_load_swapped_byte_order(models):
    def swap(_, arrays):
        arrays.update({key: a.astype(a.dtype.newbyteorder()) for key, a in arrays.items()})

    assert_same(fr.load(save_modified(models["linear"], swap)), models["linear"])
