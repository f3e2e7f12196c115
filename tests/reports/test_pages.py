"""What a report shows, what it costs, and what it may touch."""

import base64
import html
import json
import os
import re
import shutil
import subprocess
import sys
from io import BytesIO
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import confusion_matrix, precision_recall_curve
from typer.testing import CliRunner

from featcache import FeatcacheError, load_model, open_run, report, train_heads
from featcache.cli import app
from featcache.heads.reports.evidence import Evidence
from featcache.heads.reports.figures import precision_curve
from featcache.heads.reports.mistakes import confusions, worst
from featcache.heads.reports.spaces import representations

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PROBE = """<script>
const column = (table, n) => [...table.tBodies[0].rows].map((row) => row.cells[n].textContent);
const click = (table, n) => (table.querySelectorAll("th button")[n].click(), column(table, 0));
const scores = document.querySelector("table"), classes = document.querySelector("#per-class table");
document.body.textContent = JSON.stringify({
  title: document.title, scripts: document.scripts.length, down: click(scores, 3), up: click(scores, 3),
  names: click(scores, 0), classes: click(classes, 2),
});
</script>"""


def page(run):
    return (run.path / "report.html").read_text("utf-8")


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_in_a_browser_the_table_sorts_and_a_class_called_script_is_text(run, script, tmp_path):
    (copy := tmp_path / "copy.html").write_text(page(run).replace("</body>", PROBE + "</body>"), "utf-8")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-sync"]
    flags += ["disable-component-update", f"user-data-dir={tmp_path / 'profile'}", "dump-dom"]
    flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [CHROMIUM, *(f"--{flag}" for flag in flags), copy.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))

    scores = run.results["all"].round(1)
    assert scores[seen["down"]].tolist() == sorted(scores, reverse=True)
    assert scores[seen["up"]].tolist() == sorted(scores) != sorted(scores, reverse=True)
    assert seen["names"] == ["auto", "cmltnet", "linear"]
    assert seen["classes"] == ["ant", script, r"$\cat$", "dog", "eel", "狐"]
    assert (seen["title"] != "ran", seen["scripts"]) == (True, 2)


def test_a_run_comes_with_a_page_that_needs_nothing_else_and_names_no_folder(run, cache):
    assert not re.search(r"https?:|href=|src=|url\(|@import", page(run))
    assert str(cache.path.parent) not in page(run)
    assert page(run).count("<script>") == 1
    assert f"{run.results['all'].max():.1f}" in page(run)


def test_that_page_loads_no_heavy_library(trained):
    code = f"""
import sys, featcache
from featcache.heads.reports.run_page import Evidence, RunPage
RunPage(Evidence(featcache.open_run({str(trained.path)!r}))).render()
sys.exit(" ".join({{"vl_convert", "torch", "sklearn"}} & set(sys.modules)) or 0)"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=False).stderr == b""


def test_confusions_and_mistakes_are_those_of_the_predictions(trained, cache):
    winner, classes = Evidence(trained).winner, trained.record.classes
    rows = trained.predictions()
    matrix = confusion_matrix(rows["label"], rows[f"prediction:{winner.name}"], labels=classes)
    np.fill_diagonal(matrix, 0)
    found = confusions(winner)
    assert found["rows"].tolist() == matrix[found["true"], found["given"]].tolist()
    assert found["rows"].tolist() == sorted(matrix[matrix > 0], reverse=True)

    chances = load_model(trained, winner.name).predict(cache=cache, split="test", scores=True)
    right = np.array([chances[f"score:{label}"][row] for row, label in enumerate(rows["label"])])
    odds = chances.filter(like="score:").max(axis=1) / right
    [gallery] = worst(winner).values()
    assert [mistake.image for mistake in gallery] == rows["image"][odds[odds > 1].nlargest(12).index].tolist()


def test_the_precision_curve_is_scikit_learns():
    random = np.random.default_rng(0)
    truth = random.random(300) < 0.3
    scores = (truth + random.normal(size=300)).round(1)
    precision, recall, _ = precision_recall_curve(truth, scores)
    best = pd.Series(100 * precision[:-1], 100 * recall[:-1]).groupby(level=0).max().drop(0, errors="ignore")
    np.testing.assert_allclose(np.array(precision_curve(truth, scores))[:, 1:], [best.index, best])


def test_the_command_draws_five_spaces_and_saves_figures_with_names_as_text(run, script, tmp_path):
    (private := tmp_path / "private.txt").write_text("mine")
    if os.name == "posix":
        (run.path / "report.html").unlink()
        (run.path / "report.html").symlink_to(private)
    result = CliRunner().invoke(app, ["report", "run", "--class", script, "--class", r"$\cat$"])
    assert result.exit_code == 0, result.exception
    assert private.read_text() == "mine"
    assert page(run).count("<script>") == 1
    figures = "classes", "breakdown", "calibration", "coverage", "training", "spaces", "variant-2-1"
    names = {f"{name}.{kind}" for name in figures for kind in ("svg", "pdf")}
    assert {file.name for file in (run.path / "figures").iterdir()} == names
    texts = [element.text for element in ElementTree.parse(run.path / "figures" / "spaces.svg").findall(".//{*}text")]
    assert texts[:5] == ["Visual", "Semantic", "Aligned", "Inferred", "Fused"]
    assert f"{script} (head, 24 training rows)" in " ".join(texts)  # it takes two lines of a paper's column
    assert r"$\cat$ (medium, 16 training rows)" in texts
    pdf = (run.path / "figures" / "classes.pdf").read_bytes()
    assert (b"/FontFile" in pdf, b"/Type3" in pdf) == (True, False)  # as publishers require


def test_the_spaces_are_those_that_the_classifiers_read(trained, cache):
    model, frame = load_model(trained, "cmltnet"), cache.table.head(20)
    found = representations(model, cache, frame.assign(words=frame["words"].mask(frame.index < 5, "")))
    assert found["Semantic"][0].index.tolist() == list(range(5, 20))
    aligned, fused = (torch.from_numpy(found[name][1]).to(model.device) for name in ("Aligned", "Fused"))
    logits = model.head.classify_aligned(aligned) + model.head.classify_fused(fused)
    expected = model.predict(cache=cache, scores=True).filter(like="score:").head(20)
    np.testing.assert_allclose(logits.softmax(1).detach().cpu(), expected, atol=1e-5)


@pytest.mark.skipif(os.name != "posix", reason="makes a link")
def test_mistaken_requests_are_refused_before_anything_is_written(run, tmp_path):
    before = page(run)
    for options, message in (({"classes": "dgo"}, "did you mean 'dog'"), ({"out": "run/run.json"}, r"\.html")):
        with pytest.raises(FeatcacheError, match=message):
            report(run, **options)
    (tmp_path / "index.html").write_text("<p>My page")
    with pytest.raises(FeatcacheError, match="did not draw it"):
        report(run, out="index.html")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (run.path / "figures").symlink_to(elsewhere)
    with pytest.raises(FeatcacheError, match="is a link"):
        report(run)
    assert (page(run), list(elsewhere.iterdir())) == (before, [])
    (run.path / "variants" / "0" / "margins.safetensors").write_bytes(b"cut")
    with pytest.raises(FeatcacheError, match="damaged"):
        report(run, out="other.html")


def test_pairs_show_controls_languages_and_only_the_images_that_were_extracted(pair_run, pictures, tmp_path):
    def thumbnails(**options):
        text = report(pair_run, out=tmp_path / "page.html", **options).path.read_text("utf-8")
        return text, [Image.open(BytesIO(base64.b64decode(data))) for data in re.findall(r'base64,([^"]*)', text)]

    text, shown = thumbnails()
    images = [mistake.image for gallery in worst(Evidence(pair_run).winner).values() for mistake in gallery]
    assert all(part in text for part in ("Precision against recall", "Scores by language", "<h2>Controls"))
    for image, thumbnail in zip(images, shown, strict=True):
        assert np.abs(np.float32(thumbnail) - np.float32(Image.open(pictures / image))).mean() < 12

    moved = shutil.copytree(pictures, tmp_path / "moved", ignore=shutil.ignore_patterns("*run", "pairs", "cache"))
    Image.new("RGB", (8, 8)).save(moved / images[0])
    assert len(thumbnails(root=moved)[1]) == len(images) - images.count(images[0])


def test_a_run_without_its_cache_still_gets_a_report(run):
    record = json.loads((run.path / "run.json").read_bytes())
    (run.path / "run.json").write_text(json.dumps(record | {"cache": "gone"}))
    report("run")
    assert "say where it is with --cache" in page(run)


@pytest.mark.parametrize("case", ["multi", "no test rows", "untrained class", "diverged", "folds"])
def test_unusual_runs_get_a_whole_page(cache, tmp_path, case):
    table = cache.table
    options = {
        "multi": {"table": table.assign(label=table["label"].mask(table.index % 3 == 0, table["label"] + "|bug"))},
        "no test rows": {"table": table[table["split"] != "test"]},
        "untrained class": {"table": table.assign(label=table["label"].mask(table.index == 3, "new"))},
        "diverged": {"settings": {"epochs": 3, "lr": [1e30, 1e-2]}},
        "folds": {"folds": 2},
    }[case]
    run = train_heads(cache, ["linear", "auto"], seeds=1, out=tmp_path / "run", **{"settings": {"epochs": 1}} | options)
    assert "The worst mistakes of" in page(run)
    assert not re.search(r"\b(nan|inf|None)\b", page(run))


def test_runs_and_caches_show_as_escaped_tables_in_a_notebook(trained, cache, script, tmp_path):
    shown = open_run(trained.path)._repr_html_()
    assert re.findall(r"<tr><td>(\w+)</td>", shown)[:3] == ["linear", "cmltnet", "auto"]
    assert "104 train" in cache._repr_html_()
    named = train_heads(cache, "auto", table=cache.table.assign(site=script), by="site", out=tmp_path / "run")
    assert "&lt;script&gt;" in named._repr_html_()
