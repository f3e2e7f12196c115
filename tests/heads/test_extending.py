"""A loss, and a task, each come from one small file."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from featcache import FeatcacheError, HeadClassifier, import_features, load_model, open_cache, train_heads
from featcache.tasks import TASKS, SingleLabel

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "balanced_margin.py"
QUICK = {"epochs": 3, "width": 16}


def weights(run):
    return [file.read_bytes() for file in sorted(run.path.glob("variants/*/weights.safetensors"))]


@pytest.mark.parametrize("task", ["single", "multi"])
@pytest.mark.parametrize("head", ["mlp", "cmltnet", "arch-d", "atnet", "cmfl"])
def test_a_users_loss_goes_with_every_head_and_equals_ours_where_its_formula_does(make_cache, task, head):
    run = train_heads(make_cache(task), head, seeds=1, settings=QUICK | {"loss": ["ce", EXAMPLE], "margin": [0, 2]})
    ours, no_margin, margin = weights(run)
    assert ours == no_margin != margin
    assert run.results.index[0] == f"{head}:loss=ce"


def test_an_edited_loss_trains_again_and_a_run_never_executes_its_loss(single):
    file = Path(shutil.copy(EXAMPLE, "mine.py"))
    first = train_heads(single, "mlp", seeds=1, settings=QUICK | {"loss": "mine.py"})
    file.write_text(file.read_text().replace("logits - labels", "logits + labels"))
    assert weights(train_heads(single, "mlp", seeds=1, settings=QUICK | {"loss": "mine.py"})) != weights(first)
    file.write_text("raise SystemExit")
    assert first.variant().config["loss_settings"] == {"margin": 1.0}
    assert len(load_model(first.path).predict(cache=single)) == len(single.table)


def test_a_loss_is_named_from_its_config_file_and_works_in_scikit_learn(single):
    Path("study").mkdir()
    shutil.copy(EXAMPLE, "study/mine.py")
    Path("study/sweep.toml").write_text('seeds = 1\n[[variants]]\nhead = "linear"\nloss = "mine.py"\nmargin = 3\n')
    assert train_heads(single, config="study/sweep.toml").variant().config["loss_settings"] == {"margin": 3.0}
    estimator = HeadClassifier("linear", settings={"loss": EXAMPLE, "margin": 0.5})
    assert estimator.fit(single.features(), single.table["label"]).score(single.features(), single.table["label"]) > 0.9


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (("", ""), {"margin": "wide"}, "margin cannot be 'wide'"),
        (("", ""), {"gamma": 1}, "gamma would change nothing"),
        (("margin: float", "lr: float"), {}, "both have a setting lr"),
        (("margins, labels)", "margins, labels).mean()"), {}, "return a loss for each row"),
        (("margin: float = 1.0", "margin: float"), {}, "margin has no default"),
        (("Config(Config):", "Config:"), {}, "must be a subclass of featcache.heads.Config"),
        (("    def __call__", "    reads = ('gamma',)\n    def __call__"), {}, "declare those settings"),
        (("", ""), {"loss": "focall"}, "did you mean 'focal'"),
    ],
)
def test_a_mistake_in_a_loss_is_one_sentence(single, change, settings, message):
    Path("mine.py").write_text(EXAMPLE.read_text().replace(*change))
    with pytest.raises(FeatcacheError, match=message):
        train_heads(single, "mlp", seeds=1, settings={"loss": "mine.py"} | settings)


class Ordinal(SingleLabel):
    """Classes are grades in alphabetical order, and the answer is the median of the predicted distribution."""

    long_name, metrics, columns = "ordinal", ("accuracy", "macro-f1"), ("accuracy", "macro-f1")
    default_heads, default_loss = ("mlp", "auto"), "focal"

    def decide(self, margins):
        shares = np.stack(list(self.probabilities(margins, range(margins.shape[1])).values()), 1)
        return (shares.cumsum(1) >= 0.5).argmax(1)[:, None] == np.arange(margins.shape[1])


def test_a_new_task_needs_only_its_class_and_its_name(single, monkeypatch):
    monkeypatch.setitem(TASKS, "ordinal", Ordinal("ordinal"))
    import_features(single.table, {"x": single.features()}, "grades", task="ordinal")
    run = train_heads("grades", seeds=1, settings={"epochs": 1})
    assert (open_cache("grades").task, list(run.results.index)) == ("ordinal", ["mlp", "auto"])
    assert run.variant("mlp").config["loss"] == "focal"
    assert "| Accuracy | 95% interval | Macro-F1 |" in repr(run)
    assert "ordinal" in (run.path / "report.html").read_text("utf-8")

    predicted = load_model(run.path, "mlp").predict(cache="grades", split="test", scores=True)
    shares = predicted.filter(like="score:").to_numpy()
    medians = np.array(run.record.classes)[(shares.cumsum(1) >= 0.5).argmax(1)]
    assert (
        predicted["prediction"].tolist() == medians.tolist() != np.array(run.record.classes)[shares.argmax(1)].tolist()
    )
    right = medians == single.table["label"][single.table["split"] == "test"]
    assert run.results["accuracy"]["mlp"] == pytest.approx(100 * right.mean())


def test_a_task_cannot_name_a_metric_that_nothing_computes():
    with pytest.raises(FeatcacheError, match="metric 'mae'"):
        type("Graded", (SingleLabel,), {"metrics": ("mae",)})
