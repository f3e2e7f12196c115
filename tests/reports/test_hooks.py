"""What a head shows of itself: a user's head in one file, and the heads in runs of format 1."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from featcache import explain, load_model, open_run, report, train_heads

TESTS = Path(__file__).parents[1]
HEAD = """
from featcache.heads import Chart, Figure, Series, TrainedHead

class Halves(TrainedHead):
    def __init__(self, config, problem):
        super().__init__(config, problem)
        self.left, self.right = self.classifier(problem.width), self.classifier(problem.width)

    def forward(self, batch):
        return self.left(batch.image) + self.right(batch.image)

    def explain_branches(self, batch):
        return {"left": self.left(batch.image), "constant": 0 * self.right(batch.image)}

    def explain_words(self, batch):
        return {"confidence": self(batch).softmax(1).max().item()}

    def report_spaces(self):
        return {"Left logits": lambda batch: self.left(batch.image)}

    def report_figures(self):
        biases = Series("bars", range(4), [*self.left.bias.tolist(), float("nan")], "<b>狐\\a</b>")
        return [Figure([Chart("Left biases", [biases], "class", "bias")], "Stored with the run.")]
"""


def texts(file):
    return {element.text for element in ElementTree.parse(file).findall(".//{*}text")}


def train(image_run, folder, source):
    (file := folder / "halves.py").write_text(source, "utf-8")
    return file, train_heads(image_run.record.cache, file, seeds=1, settings={"epochs": 2}, out=folder / "run")


def test_a_users_head_brings_its_own_explanation_spaces_and_figures(image_run, pictures, tmp_path):
    file, run = train(image_run, tmp_path, HEAD)
    assert "Left biases" in (run.path / "report.html").read_text("utf-8")
    [figure] = open_run(run.path).variant().figures
    biases = load_model(run, head=file).head.left.bias.tolist()
    np.testing.assert_array_equal(figure.charts[0].series[0].y, [*biases, np.nan])

    [one] = explain(run, pictures / "0.png", head=file)
    assert {name: np.nanmax(values) for name, values in one.maps.items()} == {"left": 1, "constant": 0}
    assert one.words == {"confidence": pytest.approx(one.probability)}

    assert "file with --head" in report(run.path).path.read_text("utf-8")
    assert {"Left biases", "<b>狐 </b>"} <= texts(run.path / "figures" / "variant-0-1.svg")
    report(run.path, head=file)
    assert "Left logits" in texts(run.path / "figures" / "spaces.svg")


def test_auto_shows_the_weights_of_its_base_learners(trained):
    [chart], fitted = trained.variant("auto").figures[0].charts, load_model(trained, "auto").head.fitted
    weights = {key.removeprefix("weight/0/"): bool(value) for key, value in fitted.items() if "weight/" in key}
    assert dict(zip(chart.categories, np.array(chart.series[0].y) > 0, strict=True)) == weights
    assert "Inside auto" in (trained.path / "report.html").read_text("utf-8")


def test_a_faulty_figure_does_not_cost_the_run(image_run, tmp_path, caplog):
    _, run = train(image_run, tmp_path, HEAD.replace("range(4)", "range(5)"))
    assert "one y for each x" in caplog.text
    assert (run.variant().figures, (run.path / "report.html").exists()) == ([], True)


@pytest.mark.parametrize("kind", ["labels", "tokens"])
def test_format_1_is_read_as_if_it_had_recorded_the_hooks(kind):
    run = open_run(TESTS / "heads" / "format-1" / kind)
    for result in run.record.results:
        assert result.spaces == list(load_model(run, result.name).head.report_spaces())
        assert result.explains == (result.head in ("cmltnet", "igfe"))


def test_a_run_of_format_1_is_reported_and_explained(tmp_path):
    examples = TESTS / "heads" / "format-1"
    run = shutil.copytree(examples / "labels", tmp_path / "run")
    report(run, cache=TESTS / "store" / "format-1" / "labels")
    assert {"Visual", "Aligned", "Fused"} <= texts(run / "figures" / "spaces.svg")
    [one] = explain(examples / "tuned", examples / "picture.png", variant="cmltnet-tuned")
    assert list(one.maps) == ["visual", "cross-modal", "fused"]
