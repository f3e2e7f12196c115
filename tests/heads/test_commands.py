"""The commands, end to end on images."""

import io
import json
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

from featcache import FeatcacheError, import_features, load_model, train_heads
from featcache.cli import app

ROOT = Path(__file__).parents[2]
COLOURS = {"007": (220, 30, 30), "NA": (30, 220, 30), "[bold]blue": (30, 30, 220)}


def featcache(*arguments):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def read(printed):
    return pd.read_csv(io.StringIO(printed), dtype={"prediction": str}, keep_default_na=False)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random, rows = np.random.default_rng(0), []
    Path("data").mkdir()
    for number in range(48):
        label = list(COLOURS)[number % 3]
        pixels = np.uint8(COLOURS[label] + random.integers(-30, 30, (40, 40, 3)))
        Image.fromarray(pixels).save(f"data/{number}.png")
        rows.append(
            (f"{number}.png", label, f"shade{number % 3}|square", ("train", "train", "val", "test")[number % 4])
        )
    frame = pd.DataFrame(rows, columns=["image", "label", "words", "split"])
    frame.to_csv("data/table.csv", index=False)
    return frame


def test_a_run_alone_predicts_new_images_as_it_does_cached_rows(table, tiny_hf_clip):
    featcache("extract", "data/table.csv", "--cache", "c", "--backbone", tiny_hf_clip, "--grid", "--views", 2)
    heads = ("--head", "cmrr", "--head", "cmltnet", "--head", "auto", "--head", "zero-shot")
    printed = json.loads(
        featcache(
            "train-heads",
            "c",
            *heads,
            "--set",
            "epochs=25",
            "--set",
            "width=32",
            "--seeds",
            1,
            "--out",
            "run",
            "--json",
        )
    )
    assert [result["scores"]["all"]["mean"] for result in printed["results"][:3]] == [1, 1, 1]
    cached = {
        v: read(featcache("predict", "run", "--cache", "c", "--split", "test", "--scores", "--variant", v))
        for v in ("cmrr", "auto")
    }
    test = table[table.split == "test"].reset_index(drop=True)
    assert cached["auto"].prediction.tolist() == test.label.tolist()
    assert list(cached["auto"]) == ["image", "prediction", *(f"score:{name}" for name in COLOURS)]

    shutil.rmtree("c")
    test[["image"]].to_csv("data/new.csv", index=False)
    for variant, expected in cached.items():
        pd.testing.assert_frame_equal(
            read(featcache("predict", "run", "data/new.csv", "--scores", "--variant", variant)), expected, atol=0.02
        )

    Path("data/7.png").write_bytes(b"")
    featcache("predict", "run", "data/new.csv", "--out", "out.xlsx")
    saved = pd.read_excel("out.xlsx", engine="openpyxl", dtype=str, keep_default_na=False)
    assert saved.prediction.tolist() == test.label.where(test.image != "7.png", "").tolist()
    assert read(featcache("predict", "run", "data/3.png")).prediction.tolist() == ["007"]
    assert load_model("run").predict(pd.DataFrame({"image": ["3.png"]}), root="data").prediction.tolist() == ["007"]


def test_predict_overwrites_only_its_own_output_and_checks_the_name_first(single):
    featcache("train-heads", single.path, "--head", "linear", "--set", "epochs=1", "--seeds", 1, "--out", "run")
    for out in ("new.csv", "new.xlsx", "new.parquet") * 2:
        featcache("predict", "run", "--cache", single.path, "--scores", "--out", out)
    pd.read_csv("new.csv").assign(label="corrected").to_csv("labels.csv", index=False)
    for out in map(Path, ("labels.csv", "run/predictions.csv", "run/results.csv", "run/run.json")):
        before = out.read_bytes()
        with pytest.raises(FeatcacheError, match="not an earlier output"):
            featcache("predict", "run", "--cache", single.path, "--out", out)
        assert out.read_bytes() == before
    with pytest.raises(FeatcacheError, match="end the name in"):
        featcache("predict", "run", "absent.png", "--out", "new.txt")


def test_predict_takes_paths_and_pil_images_as_it_takes_their_files(table, tiny_timm):
    featcache("extract", "data/table.csv", "--cache", "cache", "--backbone", tiny_timm, "--text", "none")
    model, upright = load_model(train_heads("cache", "auto")), Image.Exif()
    upright[0x0112] = 6
    Image.linear_gradient("L").resize((60, 40)).save("turned.jpg", exif=upright)
    Image.open("data/1.png").convert("CMYK").save("print.tif")
    files = ["data/0.png", Path("turned.jpg"), "print.tif", "data/0.png"]
    expected = pd.concat([model.predict(file, scores=True) for file in files]).filter(like="score:")
    for images in (files, [Image.open(file) for file in files]):
        predicted = model.predict(images, scores=True)
        assert predicted["image"].map(lambda name: Path(name).name).tolist() == [Path(file).name for file in files]
        np.testing.assert_allclose(predicted.filter(like="score:"), expected, atol=0.02)
    assert model.predict(Image.new("RGB", (40, 40), COLOURS["NA"])).to_numpy().tolist() == [["image 0", "NA"]]
    with pytest.raises(FeatcacheError, match="give paths or PIL images"):
        model.predict(np.zeros((2, 40, 40, 3)))


def test_predicts_csv_survives_a_carriage_return_in_a_cell(single):
    cache = import_features(single.table.assign(image="a\r" + single.table["image"]), {"x": single.features()}, "odd")
    result = CliRunner().invoke(app, ["predict", str(train_heads(cache, "auto").path), "--cache", "odd"])
    assert pd.read_csv(io.BytesIO(result.stdout_bytes))["image"].tolist() == cache.table["image"].tolist()


@pytest.mark.parametrize("twice", ["--table a --table b", "--seeds=1 --head mlp --head auto --seeds 2"])
def test_an_option_that_takes_one_value_is_refused_twice(single, twice):
    with pytest.raises(FeatcacheError, match=f"{twice[:7]} is given 2 times"):
        featcache("train-heads", "cache", *twice.split())


def test_a_head_that_is_not_the_variants_is_not_ignored(single):
    heads = ("--head", "linear", "--head", "auto", "--set", "epochs=1", "--seeds", 1)
    featcache("train-heads", single.path, *heads, "--out", "run")
    with pytest.raises(FeatcacheError, match="--variant"):
        load_model("run", head="linear")
    assert load_model("run", "linear", head="linear").variant.name == "linear"


def test_a_head_never_takes_the_grid_of_another_backbone_than_its_first(table, tiny_hf_clip, tiny_hf_vit):
    featcache("extract", "data/table.csv", "--cache", "c", "--backbone", tiny_hf_vit, "--text", "none")
    featcache("extract", "data/table.csv", "--cache", "c", "--backbone", tiny_hf_clip, "--grid")
    with pytest.raises(FeatcacheError, match="--grid"):  # new images would get the first one's
        featcache("train-heads", "c", "--head", "cmrr")


def test_a_preset_skips_zero_shot_for_classes_whose_names_were_never_encoded(table, tiny_hf_clip):
    featcache("extract", "data/table.csv", "--cache", "c", "--backbone", tiny_hf_clip)
    table.assign(label=table.label.replace("NA", "green")).to_csv("edited.csv", index=False)
    options = ("--preset", "cmltnet-comparison", "--set", "epochs=1", "--set", "width=8", "--seeds", 1, "--json")
    results = json.loads(featcache("train-heads", "c", "--table", "edited.csv", *options))["results"]
    assert [result["name"] for result in results[-2:]] == ["cmltnet", "auto"]


def test_training_imports_no_model_library_and_a_mistake_is_one_line(single):
    script = """
import sys, featcache.cli
assert not {"torch", "pandas"} & set(sys.modules)
featcache.train_heads("cache", seeds=1, settings={"epochs": 1})
assert not {"open_clip", "timm", "transformers", "sklearn", "vl_convert", "torch._dynamo"} & set(sys.modules)
sys.argv = ["featcache", "train-heads", "cache", "--set", "lrr=1"]
featcache.cli.main()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1] == "Error: There is no setting of these heads called 'lrr'; did you mean 'lr'?"


def test_the_demo_prints_its_table_and_the_commands_that_it_ran(tmp_path, tiny_hf_clip, monkeypatch):
    monkeypatch.setattr("featcache.heads.training.loop.epochs", lambda *arguments: 1)
    *output, extract, train = featcache("demo", "--folder", tmp_path, "--backbone", tiny_hf_clip).splitlines()
    assert [line.split()[0] for line in output if "[+" in line or "[-" in line] == ["cmltnet", "auto"]
    assert extract.startswith(f"  featcache extract {tmp_path / 'emoji' / 'table.csv'} --cache")
    assert train == f"  featcache train-heads {tmp_path / 'cache'} --out {tmp_path / 'run-1'}"
    assert (tmp_path / "emoji" / "NOTICE.txt").exists()


@pytest.mark.download
def test_real_weights_tell_real_images_apart(tmp_path):
    with zipfile.ZipFile(ROOT / "featcache" / "emoji.zip") as archive:
        archive.extractall(tmp_path)
    emoji = pd.read_csv(tmp_path / "table.csv")
    emoji[emoji.label.isin(["animal-bird", "food-fruit", "face-smiling", "clothing"])].to_csv(
        tmp_path / "few.csv", index=False
    )
    featcache("extract", tmp_path / "few.csv", "--cache", tmp_path / "c")
    printed = featcache("train-heads", tmp_path / "c", "--seeds", 1, "--json", "--out", tmp_path / "run")
    scores = {result["name"]: result["scores"]["all"]["mean"] for result in json.loads(printed)["results"]}
    assert list(scores) == ["linear", "cmltnet", "auto"]
    assert min(scores.values()) > 0.85


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [
        path.parent.relative_to(ROOT)
        for top in ("featcache", "heads", "cli")
        for path in (ROOT / top).rglob("__init__.py")
    ]
    assert sorted(listed) == sorted(
        "featcache" + ".".join(["", *path.parts]).removeprefix(".featcache") for path in found
    )
