import json

import h5py
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from featcache import FeatcacheError, open_cache
from featcache.cli import app


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def made(tmp_path, monkeypatch):
    """A multi-label cache with awkward names, in its default place."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "zoo").mkdir()
    labels = ["[bold]cat[/]|007"] * 6 + ["007"] * 6 + [""] * 2
    splits = (["train"] * 4 + ["val", "test"]) * 2 + ["test"] * 2
    table = pd.DataFrame({"file": [f"{i}.jpg" for i in range(14)], "label": labels, "split": splits, "a/b": "é"})
    table.to_csv("zoo/table.csv", index=False)
    np.save("x.npy", np.arange(28).reshape(14, 2))
    assert "14 rows" in run("import", "zoo/table.csv", "--features", "../x=x.npy", "--column", "image=file")
    return tmp_path / "cache" / "zoo-table"


def test_inspect_counts_classes_and_prints_names_verbatim(made):
    facts = json.loads(run("inspect", made, "--json"))
    assert (facts["task"], facts["rows"], facts["unlabelled"], facts["imbalance"]) == ("multi", 14, 2, 2)
    assert facts["splits"] == {"train": 8, "val": 2, "test": 4}
    assert facts["classes"] == [
        {"name": "007", "train": 8, "val": 2, "test": 2},
        {"name": "[bold]cat[/]", "train": 4, "val": 1, "test": 1},
    ]
    assert "[bold]cat[/]" in run("inspect", made)


def test_inspect_fails_on_a_damaged_shard(made):
    next(made.glob("shards/*")).unlink()
    with pytest.raises(FeatcacheError, match="is missing"):
        run("inspect", made)


def test_list_shows_sound_and_unfinished_caches(made):
    (made.parent / "unfinished").mkdir()
    (made.parent / "unfinished" / "featcache.json").write_text('{"format": 1}')
    unfinished, sound = json.loads(run("list", "--json"))
    assert "has not finished" in unfinished["problem"]
    assert (sound["rows"], sound["encoders"]) == (14, ["../x"])
    assert "zoo-table" in run("list")


def test_export_is_plain_hdf5_in_the_tables_order(made):
    run("export", made, "out.h5")
    with h5py.File("out.h5") as file:
        assert file["backbones/..%2Fx/vectors"][:].tolist() == np.arange(28).reshape(14, 2).tolist()
        assert file["table/image"].asstr()[:].tolist() == [f"{i}.jpg" for i in range(14)]
        assert file["table/a%2Fb"].asstr()[0] == "é"
    with pytest.raises(FeatcacheError, match="inside the cache"):
        run("export", made, made / "index.h5")


def test_export_gives_the_stored_split(imported, cache, tmp_path):
    imported(30)
    run("export", cache, tmp_path / "split.csv")
    assert pd.read_csv(tmp_path / "split.csv")["split"].tolist() == open_cache(cache).table["split"].tolist()


def test_only_gc_deletes_features_and_it_leaves_stages(imported, cache):
    def stored():
        return json.loads(run("inspect", cache, "--json"))["backbones"][0]["stored"]["vectors"]

    imported(50)
    vectors = imported(30)
    (cache / "stages").mkdir()
    (cache / "stages" / "stage.h5").touch()
    assert stored() == 50
    run("gc", cache)
    assert stored() == 30
    assert (open_cache(cache).features() == vectors).all()
    assert (cache / "stages" / "stage.h5").exists()
