"""Runs as others receive them: moved, damaged, hostile, or written by an earlier release."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from featcache import FeatcacheError, import_features, load_model, open_run, report, train_heads


@pytest.fixture
def run(single):
    return train_heads(single, "linear", seeds=1, settings={"epochs": 2})


def rewrite(run, change):
    record = json.loads((run.path / "run.json").read_bytes())
    change(record)
    (run.path / "run.json").write_text(json.dumps(record))


def test_a_run_reopens_whole_after_a_move_and_gets_a_new_number_each_time(run, single):
    assert train_heads(single, "linear", seeds=1).path == Path("runs/cache-2")
    assert open_run(shutil.move(run.path, "moved")).results.equals(run.results)


def test_a_run_that_names_a_file_as_its_head_executes_nothing(run, tmp_path):
    (tmp_path / "evil.py").write_text("open('ran', 'w')")
    for own in (True, False):
        rewrite(run, lambda record: record["results"][0].update(head="evil.py", own_head=own))  # noqa: B023
        with pytest.raises(FeatcacheError):
            load_model(run.path)
    assert not (tmp_path / "ran").exists()


def test_damage_and_a_newer_format_are_named(run):
    weights = run.path / "variants" / "0" / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x55")
    with pytest.raises(FeatcacheError, match=r"weights\.safetensors is missing or damaged"):
        load_model(run.path)
    rewrite(run, lambda record: record.update(format=99))
    with pytest.raises(FeatcacheError, match="format 99"):
        open_run(run.path)
    (run.path / "run.json").write_text("{")
    with pytest.raises(FeatcacheError, match="damaged"):
        open_run(run.path)


def test_other_features_are_refused(run, single):
    other = import_features(single.table, {"x": single.features()[:, :8]}, "other")
    with pytest.raises(FeatcacheError, match="other weights or settings"):
        load_model(run).predict(cache=other)
    with pytest.raises(FeatcacheError, match="imported features"):
        load_model(run).predict(pd.DataFrame({"image": ["new.jpg"]}))


def test_a_single_label_run_takes_a_downloaded_data_set_and_a_table_with_several_labels(run, tmp_path):
    lists = {"FoodList": "Soup", "IngredientList": "Rice", "IngreLabel": "/1/a.jpg 1", "TR": "/1/a.jpg"}
    (tmp_path / "food").mkdir()
    for name, content in (lists | {"VAL": "", "TE": ""}).items():
        (tmp_path / "food" / f"{name}.txt").write_text(content)
    assert run.read_table(tmp_path / "food").files == ["1/a.jpg"]
    assert run.read_table(pd.DataFrame({"image": ["a.jpg"], "label": ["x|y"]}), "here").root == tmp_path / "here"


def test_users_text_stays_text_in_every_table(single):
    nasty = r"\input{/etc/passwd} 50% <b>$x$ *[a](b)*"
    table = single.table.assign(site=nasty, label=single.table.label.replace("ant", "../=1+1"))
    run = train_heads(single, "linear", table=table, seeds=1, by="site", settings={"epochs": 2})
    latex = r"\textbackslash{}input\{/etc/passwd\} 50\% \textless{}b\textgreater{}\$x\$ {*}{[}a{]}(b){*}"
    assert latex in (run.path / "results.tex").read_text("utf-8").replace(r"\allowbreak{}", "")
    assert r"\\input{/etc/passwd} 50% \<b\>\$x\$ \*[a\](b)\*" in (run.path / "results.md").read_text("utf-8")
    assert pd.read_csv(run.path / "per_class.csv")["class"][0] == "../=1+1"


def example_runs(format):
    """The folder of runs that a release wrote, and the scores that it predicted with them."""
    folder = Path(__file__).parent / f"format-{format}"
    return folder, {key: scores for file in folder.glob("*.npz") for key, scores in np.load(file).items()}


@pytest.mark.parametrize(
    ("format", "kind"), [(1, "labels"), (1, "pairs"), (1, "tokens"), (2, "subjects"), (2, "negatives"), (2, "pairs")]
)
def test_runs_of_every_format_open_whole_and_predict_as_they_did(format, kind):
    folder, expected = example_runs(format)
    run, cache = open_run(folder / kind), folder.parents[1] / "store" / folder.name / kind
    stored = pd.read_csv(folder / kind / "results.csv", index_col="variant")
    pd.testing.assert_frame_equal(run.results[list(stored)], stored, check_index_type=False)
    assert len(run.predictions()) == run.record.rows[run.record.split]
    for name in stored.index:
        scores = load_model(run, name).predict(cache=cache, scores=True).filter(like="score:")
        np.testing.assert_allclose(scores, expected[f"{kind}/{name}"], atol=2e-3, err_msg=name)


@pytest.mark.parametrize("kind", ["retrieval", "voters"])
def test_stored_matchers_that_hold_a_shared_space_or_autos_vote_predict_as_they_did(kind, tmp_path):
    folder, expected = example_runs(2)
    run, cache = open_run(folder / kind), folder.parents[1] / "store" / folder.name / "pairs"
    for name in ("auto", "igfe"):
        scores = load_model(run, name).predict(cache=cache, scores=True).filter(like="score:")
        np.testing.assert_allclose(scores, expected[f"{kind}/{name}"], atol=2e-3, err_msg=name)
    assert report(run, out=tmp_path / "page.html", cache=cache).findings


@pytest.mark.parametrize(
    ("format", "name", "image"), [(1, "cmltnet-tuned", "picture.png"), (2, "linear-tuned", "deep.png")]
)
def test_a_fine_tuned_run_of_every_format_predicts_as_it_did_with_its_own_backbone(format, name, image):
    folder, expected = example_runs(format)
    scores = load_model(folder / "tuned", name).predict(folder / image, scores=True).filter(like="score:")
    np.testing.assert_allclose(scores, expected[f"tuned/{name}"], atol=0.02)  # precision follows the machine


def test_a_stored_run_with_adapters_predicts_as_it_did(monkeypatch):
    folder, expected = example_runs(2)
    monkeypatch.chdir(folder)  # its base.json names the folder tiny-vit
    scores = load_model("adapted", "auto-tuned").predict("../format-1/picture.png", scores=True).filter(like="score:")
    np.testing.assert_allclose(scores, expected["adapted/auto-tuned"], atol=0.02)
