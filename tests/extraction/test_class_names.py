"""Classes that are codes: their names and prompts, the table that gives them, and the note that asks for them."""

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import featcache
from featcache import FeatcacheError, encoders
from featcache.cli import app
from featcache.encoders.runtime.text_engine import TextEngine
from featcache.extraction.class_table import read_class_names
from featcache.heads.data.study import Study
from featcache.heads.sweep.telling_names import on_class_names
from featcache.progress import Progress
from featcache.store.exporting import export
from featcache.store.reclaiming import reclaim

TOWER, CODES = "tiny_hf_clip", ["sp_1", "sp_2"]
NAMES = {"sp_1": "barn owl", "sp_2": "blue tit"}


@pytest.fixture
def coded(album, tiny_hf_clip):
    album.table["label"] = CODES * 6
    album.extract(tiny_hf_clip, precision="fp32", layers="none")
    return album


def test_class_vectors_always_follow_the_latest_names_and_prompts(coded, tiny_hf_clip, tmp_path):
    engine = TextEngine(encoders.load_text_encoder(tiny_hf_clip), torch.device("cpu"), exact=True)

    def check(cache, names, prompts=("a photo of a %s.", "an image of the %s.", "an image of %s.", "%s")):
        expected = [engine.vectors([prompt % name for prompt in prompts]).mean(0) for name in names]
        assert_allclose(cache.class_vectors(TOWER, CODES)[0], expected, atol=3e-3)
        return cache

    def extract(**options):
        return coded.extract(precision="fp32", **options)

    first = check(extract(class_names=NAMES), ["barn owl", "blue tit"])
    swapped = check(extract(class_names={"sp_1": "blue tit", "sp_2": "barn owl"}), ["blue tit", "barn owl"])
    assert coded.said("Nothing to compute")
    assert swapped.fingerprint() != first.fingerprint()
    check(extract(class_names={"sp_1": "sp_2", "sp_2": "{x}"}), ["sp 2", "{x}"])
    own = ["{0} %s, a {bird}", "%s"]
    check(extract(prompts=["{0} {}, a {bird}", "{}"]), ["sp 2", "{x}"], own)
    reclaim(coded.cache)
    check(extract(), ["sp 2", "{x}"], own)
    assert coded.said("Nothing to compute")
    cache = check(featcache.import_features(coded.table, {"x": np.eye(12)}, coded.cache), ["sp 2", "{x}"], own)
    export(cache, tmp_path / "all.h5")
    with h5py.File(tmp_path / "all.h5") as file:
        group = file[f"text_encoders/{TOWER}/classes"]
        assert (list(group["strings"].asstr()), list(group["names"].asstr())) == (CODES, ["sp_2", "{x}"])
        assert_allclose(group["vectors"], cache.class_vectors(TOWER, CODES)[0])
    check(extract(class_names={"sp_1": "barn owl"}, prompts="default"), ["barn owl", "sp 2"])
    assert coded.said("The class names lack sp_2")
    check(extract(class_names="none"), ["sp 1", "sp 2"])


def test_the_command_takes_names_and_predictions_keep_the_codes(coded, monkeypatch):
    monkeypatch.chdir(coded.folder)
    coded.table.to_csv("table.csv", index=False)
    pd.Series(NAMES, name="name").rename_axis("label").to_csv("names.csv")
    command = ["extract", "table.csv", "--cache", "cache", "--class-names", "names.csv", "--prompt", "a [red] {}"]
    assert CliRunner().invoke(app, command).exit_code == 0
    shown = CliRunner().invoke(app, ["inspect", "cache"]).output
    assert ("barn owl" in shown, "a [red] {}" in shown) == (True, True)
    run = featcache.train_heads("cache", "zero-shot")
    assert set(featcache.load_model(run).predict(coded.table)["prediction"]) <= set(CODES)
    with pytest.raises(FeatcacheError, match="no place for the class"):
        coded.extract(prompts="a bird")


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("a.csv", "label,name\nsp_1,barn owl\nsp_2,blue tit\nsp_1,barn owl\nsp_3,\n"),
        ("a.csv", "Birds, 2024\n\nNumber;Common name;Code\n1;barn owl; sp_1\n2;blue tit;sp_2\n"),
        ("a.csv", "sp_1,barn owl\nsp_2,blue tit\n"),
        ("a.csv", "name,description,source\nsp_1,barn owl,book\nsp_2,blue tit,web\n"),
        ("a.tsv", "sp_1\tbarn owl\nsp_2\tblue tit\n"),
        ("a.txt", "sp_1 barn owl\nsp_2 blue tit\n"),
        ("a.json", '{"sp_1": "barn owl", "sp_2": "blue tit"}'),
        ("a.json", '{"0": ["sp_1", "barn owl"], "1": ["sp_2", "blue tit"]}'),
        ("a.jsonl", '{"id": "sp_1", "name": "barn owl"}\n{"id": "sp_2", "name": "blue tit"}'),
    ],
)
def test_the_table_is_read_as_people_write_it(tmp_path, file, content):
    (tmp_path / file).write_text(content)
    assert read_class_names(tmp_path / file, CODES, None, Progress()) == NAMES


def test_a_name_and_a_description_are_read_together_and_codes_may_be_numbers():
    frame = pd.DataFrame({"label": [0, 1], "description": ["a thin tool", None], "name": ["file", "photo"]})
    assert read_class_names(frame, ["0", "1"], None, Progress()) == {"0": "file, a thin tool", "1": "photo"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label,name\nSP1,barn owl\n", "none of the classes of this data, such as sp_1"),
        ("", "none of the classes"),
        ("label,name\nsp_1,barn owl\nsp_1,tawny owl\n", "row 3 gives the class 'sp_1' a second name"),
        ("label,latin,english\nsp_1,Tyto alba,barn owl\n", "several columns that could hold the names"),
        ("old,new,name\nsp_1,sp_2,owl\nsp_2,sp_1,tit\n", "several columns that could hold the codes"),
        ("label,count\nsp_1,3\n", "no column of names"),
        ("label,name\nsp_1,\n", "only empty names"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, content, message):
    (tmp_path / "names.csv").write_text(content)
    with pytest.raises(FeatcacheError, match=message):
        read_class_names(tmp_path / "names.csv", CODES, None, Progress())


@pytest.mark.parametrize("task", ["single", "multi"])
def test_the_note_comes_only_when_training_rows_are_at_chance(coded, monkeypatch, task):
    coded.table["split"] = ["train"] * 8 + ["val"] * 2 + ["test"] * 2
    cache = coded.extract(task=task)
    study = Study(cache, cache.table, cache.task, None, torch.device("cpu"))
    names = cache.class_vectors(TOWER, CODES)[0]

    def notes(shown):
        """When each image's vector is that of the name with this number."""
        monkeypatch.setattr(cache, "features", lambda name, rows: names[shown][rows])
        return list(on_class_names(study))

    assert notes([0, 1] * 4 + [1, 0] * 2) == []
    [note] = notes([0, 0, 1, 1] * 2 + [0, 1] * 2)
    assert ("50.0 on training rows" in note, "--class-names" in note) == (True, True)
