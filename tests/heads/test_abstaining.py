"""`predict` answers "unsure" and "none of these" as often as it promises, on rows that the run never had."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from featcache import import_features, load_model, open_run, train_heads
from featcache.cli import app
from featcache.errors import FeatcacheError

NAMES = np.array(["none of these", "unsure", "cat", "dog"])


def drawn(folder, rows, seed, multi=False, splits=("train", "val", "test"), **columns):
    """Four overlapping classes, in the first four of 16 dimensions. A multi-label row has any of the first two."""
    random = np.random.default_rng(seed)
    truth = np.eye(4)[random.integers(4, size=rows)] * ([2, 2, 0, 0] if multi else 1)
    features = 2.2 * truth @ np.eye(16)[:4] + random.normal(size=(rows, 16)) * np.repeat([1, 0.3], [4, 12]) + 1
    labels = ["|".join(NAMES[row > 0]) or "[]" for row in truth]
    table = {"image": [f"{seed}-{n}.jpg" for n in range(rows)], "label": labels, "split": np.resize(splits, rows)}
    options = {"task": "multi" if multi else "single"}
    cache = import_features(pd.DataFrame(table | columns), {"x": np.float32(features)}, folder / str(seed), **options)
    return cache, np.array(labels)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("abstaining")


@pytest.fixture(scope="module")
def cache(home):
    return drawn(home, 1500, 0)[0]


@pytest.fixture(scope="module")
def run(cache, home):
    return train_heads(cache, "auto", out=home / "run")


@pytest.fixture(scope="module")
def fresh(home):
    return drawn(home, 4000, 1)


@pytest.fixture(scope="module")
def junk(home):
    """Rows that look like a class, only much more so, and lie far out in directions in which no known row varies."""
    features = 9 * np.eye(16)[np.arange(40) % 4] - 9 * np.eye(16)[4 + np.arange(40) % 12] + 1
    table = pd.DataFrame({"image": [f"junk-{n}.jpg" for n in range(40)]})
    return import_features(table, {"x": np.float32(features)}, home / "junk")


@pytest.mark.parametrize("how", ["given", "hold-out", "folds", "final", "linear", "shots"])
def test_both_promises_hold_on_fresh_rows(how, cache, fresh, junk, tmp_path):
    table = cache.table[["image"]].assign(split="train")
    options = {"hold-out": {"table": table}, "folds": {"folds": 3}}
    options |= {"final": {"final": True}, "shots": {"shots": [8, 30], "draws": 2}, "linear": {"seeds": 2}}
    run = train_heads(cache, "linear" if how == "linear" else "auto", out=tmp_path / "run", **options.get(how, {}))
    model, (rows, labels) = load_model(run), fresh
    found = model.predict(cache=rows, max_error=0.1, none_of_these=True)
    answered = found["status"] == "answered"
    wrong = found["guess"] != labels
    assert wrong[answered].mean() <= 0.1 + 0.01 < wrong.mean()  # two standard errors of the fresh rows' own rate
    assert answered.mean() > 0.25
    assert (found["status"] != "none of these").mean() == pytest.approx(0.95, abs=0.04)
    assert set(model.predict(cache=junk, none_of_these=True)["status"]) == {"none of these"}


def test_the_share_of_known_images_can_be_named(run, fresh):
    found = load_model(run).predict(cache=fresh[0], keep_known=0.7, scores=True)
    kept = found["status"] == "answered"
    assert kept.mean() == pytest.approx(0.7, abs=0.05)
    assert found["novelty"][kept].max() < found["novelty"][~kept].min()


def test_the_answers_are_opt_in_and_never_look_like_classes_of_the_same_names(run, fresh):
    model = load_model(run)
    plain, found = (model.predict(cache=fresh[0], **asked) for asked in ({}, {"max_error": 0.1, "keep_known": 0.9}))
    assert (list(plain), list(found)) == (["image", "prediction"], ["image", "prediction", "status", "guess"])
    assert found["guess"].equals(plain["prediction"])
    assert found.groupby("status")["prediction"].agg(set).to_dict() == {
        "answered": set(NAMES),
        "unsure": {""},
        "none of these": {""},
    }


def test_a_row_without_labels_is_an_answer(junk, tmp_path):
    (cache, _), (rows, labels) = drawn(tmp_path, 1500, 2, multi=True), drawn(tmp_path, 3000, 3, multi=True)
    model = load_model(train_heads(cache, "auto", out=tmp_path / "run"))
    found = model.predict(cache=rows, max_error=0.025, none_of_these=True)
    answered = found["status"] == "answered"
    assert (found["prediction"].replace("", "[]") != labels)[answered].mean() <= 0.025
    assert answered[labels == "[]"].mean() > 0.5
    assert set(model.predict(cache=junk, none_of_these=True)["status"]) == {"none of these"}


def test_test_labels_set_no_threshold(cache, run, tmp_path):
    table = cache.table[["image", "label", "split"]]
    table = table.assign(label=table["label"].mask(table["split"] == "test", "cat"))
    other = train_heads(cache, "auto", table=table, out=tmp_path / "run")
    found = (load_model(each).predict(cache=cache, max_error=0.1, none_of_these=True) for each in (run, other))
    assert next(found).equals(next(found))


def test_dependent_rows_count_as_their_groups(tmp_path):
    cache = drawn(tmp_path, 600, 4, splits=np.repeat(["train", "val"], 300), group=np.arange(600) // 30)[0]
    model = load_model(train_heads(cache, "auto", out=tmp_path / "run"))
    with pytest.raises(FeatcacheError, match=r"takes 29 independent held-out rows, and it has 300 \(.* worth 10\)"):
        model.predict(cache=cache, max_error=0.1)
    with pytest.raises(FeatcacheError, match=r"takes 19 independent held-out rows.*lower --keep-known"):
        model.predict(cache=cache, none_of_these=True)


def test_rows_that_share_a_subject_with_a_training_row_set_no_threshold(tmp_path):
    subjects = np.r_[np.arange(100), np.arange(90), 100 + np.arange(10)]
    cache = drawn(tmp_path, 200, 5, splits=np.repeat(["train", "val"], 100), group=subjects)[0]
    with pytest.raises(FeatcacheError, match="and it has 10; "):
        load_model(train_heads(cache, "auto", out=tmp_path / "run")).predict(cache=cache, max_error=0.1)


def test_a_rate_that_cannot_be_promised_is_refused_with_one_that_can(run, cache):
    with pytest.raises(FeatcacheError, match=r"error rate of 1%, as even the surest") as refusal:
        load_model(run).predict(cache=cache, max_error=0.01)
    offered = float(str(refusal.value).partition("--max-error ")[2].partition(",")[0])
    assert (load_model(run).predict(cache=cache, max_error=offered)["status"] == "answered").any()


@pytest.mark.parametrize("asked", [{"max_error": 5}, {"max_error": 0}, {"keep_known": np.nan}, {"keep_known": "most"}])
def test_what_is_no_share_is_refused(run, cache, asked):
    with pytest.raises(FeatcacheError, match="not a share between 0 and 1"):
        load_model(run).predict(cache=cache, **asked)


def test_a_run_without_held_out_rows_says_so(cache, tmp_path):
    table = cache.table.drop_duplicates("label")[["image"]].assign(split="train")
    model = load_model(train_heads(cache, "auto", table=table, out=tmp_path / "run"))
    for asked in ({"max_error": 0.2}, {"none_of_these": True}):
        with pytest.raises(FeatcacheError, match="has no held-out row"):
            model.predict(cache=cache, **asked)


@pytest.mark.parametrize("old", ["format-1/labels", "format-2/subjects"])
def test_an_older_run_is_told_to_train_again(old):
    with pytest.raises(FeatcacheError, match=r"kept no held-out rows.*train it again"):
        load_model(Path(__file__).parent / old).predict("unread.jpg", none_of_these=True)


def test_damaged_thresholds_are_named_and_plain_predictions_go_on(run, cache, tmp_path):
    path = shutil.copytree(run.path, tmp_path / "run")
    (path / "thresholds" / f"{run.variant().abstention.gaussians}.safetensors").write_bytes(b"cut")
    with pytest.raises(FeatcacheError, match="missing or damaged"):
        load_model(path).predict(cache=cache, none_of_these=True)
    record = json.loads((path / "run.json").read_bytes())
    record["results"][0]["abstention"]["held_out"] = "../rows"
    (path / "run.json").write_text(json.dumps(record))
    with pytest.raises(FeatcacheError, match="thresholds is missing or damaged"):
        load_model(open_run(path)).predict(cache=cache, max_error=0.2)
    assert len(load_model(path).predict(cache=cache)) == 1500


def test_the_command_writes_the_status_and_may_overwrite_its_own_output(run, cache, tmp_path):
    command = ["predict", str(run.path), "--cache", str(cache.path), "--out", str(out := tmp_path / "out.csv")]
    for options in (["--none-of-these", "--scores"], ["--max-error", "0.1", "--keep-known", "0.9"]):
        assert CliRunner().invoke(app, command + options, catch_exceptions=False).exit_code == 0
    expected = load_model(run).predict(cache=cache, max_error=0.1, keep_known=0.9)
    assert pd.read_csv(out, keep_default_na=False).to_dict() == expected.to_dict()
