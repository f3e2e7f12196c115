"""The command, its table and its page."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

import featcache
from featcache import FeatcacheError
from featcache.cli import app
from featcache.heads.data.edited_table import edited_rows
from featcache.progress import Progress
from featcache.store.row_groups import row_groups

STORE = Path(__file__).parents[1] / "store"
SCRIPT = "<script>alert(1)</script>"


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("suffix", "task"), [(".csv", "single"), (".xlsx", "multi")])
def test_the_table_reads_back_as_the_cache_has_it(imported, blobs, suffix, task):
    features, _, labels = blobs(90)
    features[1], labels[80:] = features[0], ""
    if task == "multi":
        labels[2:8] = ["ant|bee", "[]"] * 3
    cache = imported(features, label=labels, words="a|b", patient_id=np.arange(90) // 2, site="x")
    found = featcache.audit(cache, out=f"audit{suffix}")
    frame, read_task = edited_rows(cache, found.path, Progress())
    assert read_task is cache.task
    pd.testing.assert_frame_equal(frame[cache.table.columns], cache.table, check_index_type=False)
    assert row_groups(cache.copies, frame, None).tolist() == cache.groups.tolist()
    pd.testing.assert_frame_equal(featcache.audit(cache, table=found.path).table, found.table, check_dtype=False)


def test_the_table_trains_the_same_unchanged_and_is_clean_once_corrected(imported, blobs):
    features, _, labels = blobs(120)
    cache = imported(features, label=labels, split=["train", "train", "val", "test"] * 30)
    found = featcache.audit(cache, out="audit.csv")
    plain, through = (featcache.train_heads(cache, "auto", table=table) for table in (None, "audit.csv"))
    assert through.record.results[0].scores == plain.record.results[0].scores
    assert (found.having("wrong label")["split"] != "test").sum() > 3
    again = featcache.audit(cache, table=found.table.assign(label=found.table["suggested_label"]))
    assert set(again.having("wrong label")["split"]) <= {"val", "test"}


def test_the_command_leaves_the_cache_and_the_users_files_alone(imported, blobs):
    features, _, labels = blobs(60)
    cache = imported(features, label=labels)
    before = contents(cache.path)
    assert re.search(r"\d+ of 60 labels are probably wrong", command("audit", cache.path))
    assert "only imported features" in Path("audit-1.html").read_text()
    Path("audit-1.xlsx").write_text("edited")
    assert "audit-2.xlsx" in command("audit", cache.path)
    Path("report.html").write_text("a report by featcache")
    for out, message in {
        "audit-1.xlsx": "may hold your edits",
        "report.csv": "report.html exists",
        "audit.html": "Cannot write a table",
        cache.path / "audit.csv": "inside the cache",
    }.items():
        with pytest.raises(FeatcacheError, match=message):
            featcache.audit(cache, out=out)
    assert (Path("audit-1.xlsx").read_text(), contents(cache.path)) == ("edited", before)
    assert featcache.audit(cache, out="audit-1.csv").page == Path("audit-1.html")  # its own page may be replaced


def test_users_text_stays_text(imported, blobs, caplog):
    features, _, labels = blobs(100)
    cache = imported(features, label=pd.Series(labels).replace({"ant": SCRIPT, "bee": "=1+1", "cat": "007"}))
    page = featcache.audit(cache, out="audit.xlsx").page.read_text()
    assert "&lt;script&gt;alert" in page
    assert SCRIPT not in page
    cells = [cell for row in openpyxl.load_workbook("audit.xlsx").active for cell in row]
    assert {cell.data_type for cell in cells if cell.value in ("=1+1", "007")} == {"s"}
    assert "formula" not in caplog.text
    featcache.audit(cache, out="audit.csv")
    assert "'=1+1' in audit.csv for a formula" in caplog.text


def test_the_page_shows_the_images_also_after_they_have_moved(tmp_path, tiny_timm, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    random, colours = np.random.default_rng(0), np.array(["red", "green", "blue"])
    Path("data").mkdir()
    for number in range(45):
        pixels = random.integers(0, 90, (8, 8, 3)) + 160 * np.eye(3)[number % 3]
        Image.fromarray(np.uint8(pixels)).resize((64, 64)).save(f"data/{number}.png")
    labels = ["blue", *colours[np.arange(1, 43) % 3], "", ""]
    table = pd.DataFrame({"image": [f"{number}.png" for number in range(45)], "label": labels, "split": "train"})
    cache = featcache.extract(table, "cache", root="data", backbones=tiny_timm, precision="fp32")
    found = featcache.audit(cache, out="first.csv")
    assert cache.encoder().extras["layers"]
    assert found.having("wrong label")[["image", "suggested_label"]].to_numpy().tolist() == [["0.png", "red"]]
    assert found.table["looks_like"][43:].tolist() == ["green", "blue"]
    assert (shown := found.page.read_text().count('<img alt="" src="data:')) >= 3
    Path("data").rename("moved")
    assert "<img" not in featcache.audit(cache, out="second.csv").page.read_text()
    assert "give --root" in caplog.text
    assert featcache.audit(cache, out="third.csv", root="moved").page.read_text().count("<img") == shown


def test_a_fine_tuned_backbone_judges_nothing(tmp_path, blobs):
    features, _, labels = blobs(80)
    table = pd.DataFrame({"image": [f"{row}.jpg" for row in range(80)], "label": labels})
    learned = 9 * pd.get_dummies(labels).to_numpy() + features[:, 5:10]
    cache = featcache.import_features(table, {"plain": features, "tuned": learned}, tmp_path / "cache")
    plain, tuned = cache.index.manifest.backbones
    tuned = replace(tuned, learned=tuple(cache.image_keys[:40]))
    both = cache.read_as([plain, tuned], [])
    pd.testing.assert_frame_equal(featcache.audit(both).table, featcache.audit(cache, backbones="plain").table)
    for view, asked in ((both, "tuned"), (cache.read_as([tuned], []), None)):
        with pytest.raises(FeatcacheError, match="'tuned' was fine-tuned on these labels"):
            featcache.audit(view, backbones=asked)


def test_a_cache_of_the_first_format_is_audited_with_a_warning_about_copies(caplog):
    found = featcache.audit(STORE / "format-1" / "labels")
    assert found.table["wrong_label"].notna().equals(found.table["label"] != "")
    assert "too old to know of near copies" in caplog.text


def test_bad_input_is_refused(imported, blobs):
    cache = imported(np.eye(4), label=["a", "b"] * 2)
    for options, message in [
        ({"backbones": "y"}, "no cached backbone 'y'"),
        ({"label_next": -1}, "0 or more"),
        ({"root": "nowhere"}, "no folder nowhere"),
    ]:
        with pytest.raises(FeatcacheError, match=message):
            featcache.audit(cache, **options)
    with pytest.raises(FeatcacheError, match="too large to compute with"):
        featcache.audit(imported(1e20 * blobs(40)[0], label=["a", "b"] * 20, split="train"))
    with pytest.raises(FeatcacheError, match="pairs images with texts"):
        featcache.audit(STORE / "format-2" / "pairs")
