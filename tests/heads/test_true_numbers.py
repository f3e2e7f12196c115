"""Under default settings, a run's numbers are those that new data would give."""

import json
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from featcache import FeatcacheError, HeadClassifier, import_features, load_model, report, train_heads
from featcache.heads import ClosedFormHead
from featcache.heads.data.study import Study
from featcache.heads.models.classifiers.auto import Auto
from featcache.heads.training import fitting

QUICK = {"seeds": 1, "settings": {"epochs": 3}}


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(features, name="cache", columns=None, **table):
        frame = pd.DataFrame({"image": [f"{row}.jpg" for row in range(len(features))]} | table)
        return import_features(frame, {"x": features}, name, columns=columns)

    return make


def blobs(y, width=16, spread=1.0):
    random = np.random.default_rng(0)
    return spread * random.normal(size=(y.max() + 1, width))[y] + random.normal(size=(len(y), width))


def crossing(table, groups):
    return (table["split"].groupby(groups).nunique() > 1).sum()


def patients(count=200):
    """Three rows each. Only a patient's identity predicts the label."""
    random, patient = np.random.default_rng(0), np.arange(count).repeat(3)
    return patient, blobs(patient, 64, 2), random.choice(["ill", "well"], count)[patient]


def test_a_patients_rows_stay_together_in_the_split_in_folds_and_in_a_hold_out(imported):
    patient, x, label = patients()
    cache = imported(x, label=label, **{"Patient ID": patient})
    assert crossing(cache.table, patient) == 0
    for options in ({}, {"folds": 3}, {"table": cache.table.replace({"val": "train"})}):
        run = train_heads(cache, "auto", **options)
        assert run.results[["val", "all"]].max(axis=None) < 68
        assert run.record.rows["groups"] == run.record.rows["test"] / 3


def test_a_named_column_is_remembered_and_an_automatic_one_can_be_declined(imported):
    patient, x, label = patients()
    imported(x[:300], columns={"group": "herd"}, label=label[:300], herd=patient[:300])
    assert crossing(imported(x, label=label, herd=patient).table, patient) == 0
    with pytest.raises(FeatcacheError, match="'herd', which this table lacks"):
        imported(x, label=label)
    assert crossing(imported(x, "other", {"group": "none"}, label=label, patient_id=patient).table, patient) > 50


def test_a_users_split_is_kept_and_its_leak_is_counted_and_scored_apart(imported, caplog):
    patient, x, label = patients()
    split = np.where(patient < 60, np.tile(["train", "train", "test"], 200), np.where(patient < 130, "train", "test"))
    cache = imported(x, label=label, patient_id=patient, split=split)
    assert (cache.table["split"] == split).all()
    assert "60 test rows share" in caplog.text
    run = train_heads(cache, "auto")
    fresh = run.predictions()[60:]
    assert run.record.rows["seen"] == 60
    assert run.results["unseen"].iloc[0] == pytest.approx(
        100 * metrics.balanced_accuracy_score(fresh["label"], fresh["prediction:auto"])
    )


def test_equal_vectors_stay_together_unless_they_are_categories(imported):
    origin = np.arange(300) % 60
    assert crossing(imported(blobs(np.arange(60))[origin], label=list("abc") * 100).table, origin) == 0
    assert crossing(imported(np.eye(3)[origin % 3], "other", label=list("abc") * 100).table, origin % 3) == 3


def test_a_passage_stays_in_one_part_and_a_users_crossing_one_is_not_unseen(imported):
    rows = np.arange(400)
    columns = {"text": [f"passage {n}" for n in rows // 8], "label": np.where(rows % 3, "NO", "YES")}
    table = imported(blobs(rows), **columns).table
    assert (crossing(table, rows // 8), set(table["split"])) == (0, {"train", "val", "test"})
    cache = imported(blobs(rows), "other", split=np.where(rows < 300, "train", "test"), **columns)
    assert train_heads(cache, "image-only").record.rows["seen"] == 4


def test_rows_that_leave_and_come_back_get_their_old_split(imported):
    y = np.arange(400) % 4
    x = blobs(y)
    first = imported(x, label=y).table
    for kept in (first["split"] != "test", first.index % 3 > 0):
        import_features(first[kept].drop(columns="split"), {"x": x[kept]}, "cache")
    assert imported(x, label=y).table["split"].equals(first["split"])


@pytest.mark.parametrize("settings", [{}, {"loss": "cb-reweight"}, {"sampler": "cb-resample"}], ids=str)
def test_rows_without_any_label_train_and_are_scored(imported, settings):
    random = np.random.default_rng(0)
    y = random.random((900, 3)) < 0.1
    x = y @ random.normal(size=(3, 32)) * 0.5 + random.normal(size=(900, 32))
    labels = [[name for name, has in zip("abc", row, strict=True) if has] for row in y]
    cache = imported(x, label=labels, split=["train"] * 500 + ["val"] * 150 + ["test"] * 250)
    run = train_heads(cache, "linear", seeds=1, settings=settings)
    predicted, truth = load_model(run).predict(cache=cache, split="test", scores=True), y[650:]
    assert (run.record.classes, run.record.rows["train"]) == (list("abc"), 500)
    assert run.results["all"].iloc[0] == pytest.approx(
        100 * metrics.average_precision_score(truth, predicted.filter(like="score:"))
    )
    assert (predicted["prediction"][~truth.any(1)] != "").mean() < 0.25


@pytest.mark.parametrize("shots", [1, 2, 10])
def test_without_validation_rows_every_training_row_trains(imported, shots):
    y, rows = np.tile(np.arange(6), shots + 10), 6 * shots
    cache = imported(blobs(y, spread=2), label=y, words=y, split=["train"] * rows + ["test"] * 60)
    run = train_heads(cache, seeds=1, settings={"epochs": 20, "keep": "best", "width": 16})
    for name in ("linear", "cmltnet", "auto"):
        assert load_model(run, name).head.problem.counts == (shots,) * 6
    assert ("val" in run.results) == (shots > 1)
    assert run.results["all"]["auto"] > 85
    assert (run.path / "report.html").exists()


def test_a_head_with_nothing_to_be_scored_on_still_predicts(imported, caplog):
    y = np.tile(np.arange(3), 3)
    cache = imported(blobs(y, spread=3), label=[*"abc", *[""] * 6], split=["train"] * 3 + ["test"] * 6)
    run = train_heads(cache, **QUICK)
    assert load_model(run).predict(cache=cache, split="test")["prediction"].tolist() == list("abcabc")
    assert "not scored" in report(run).findings[0].claim
    assert not [record for record in caplog.records if record.levelno > logging.WARNING]


def test_the_final_fit_stops_at_the_epoch_that_the_hold_out_chose(imported):
    y = np.arange(300) % 3
    cache = imported(blobs(y), label=y, split=["train"] * 200 + ["test"] * 100)
    result = train_heads(cache, "mlp", seeds=1, settings={"epochs": 8, "keep": "best", "lr": 0.3}).variant()
    best = max(point.val for point in result.kept.curve)
    assert result.resolved["epochs"] == {"all": max(p.epoch for p in result.kept.curve if p.val == best)}


@pytest.mark.parametrize(("handicap", "size", "chosen"), [(0.02, 1, "auto"), (0.5, 1, "linear"), (0.5, 30, "linear")])
def test_predict_and_the_report_leave_auto_only_if_it_is_clearly_worse(imported, monkeypatch, handicap, size, chosen):
    def forward(self, batch, honest=Auto.forward):
        logits = honest(self, batch)
        return torch.where(torch.arange(len(logits))[:, None] < handicap * len(logits), -logits, logits)

    monkeypatch.setattr(Auto, "forward", forward)
    y = np.arange(600) % 3
    run = train_heads(imported(blobs(y, spread=2), label=y, group=np.arange(600) // size), ["linear", "auto"], seeds=1)
    assert run.results["val"].idxmax() == "linear"
    assert load_model(run).variant.name == chosen
    assert f"On 90 test rows it scores {run.results['all'][chosen]:.1f}%" in report(run).findings[0].grounds


def test_predict_takes_the_runs_own_split(imported):
    y = np.arange(200) % 4
    cache = imported(blobs(y), label=y)
    edited = cache.table.assign(split=np.random.default_rng(0).permutation(cache.table["split"].to_numpy()))[20:]
    model = load_model(train_heads(cache, "auto", table=edited))
    for split in ("train", "val", "test"):
        assert (
            model.predict(cache=cache, split=split)["image"].tolist() == edited["image"][edited.split == split].tolist()
        )
    new = imported(blobs(y), "new", image=[f"new{row}.jpg" for row in range(200)])
    assert len(model.predict(cache=new, split="test")) == 200


def test_other_features_under_the_old_name_are_refused_but_rounded_ones_are_not(imported):
    y = np.arange(200) % 4
    x = blobs(y)
    model = load_model(train_heads(imported(x, label=y), "auto"))
    assert len(model.predict(cache=imported(x[:50].astype(np.float16), "rounded"))) == 50
    for other in (x[:, ::-1], 3 * x, x[::-1]):
        with pytest.raises(FeatcacheError, match="not those that this head learned from"):
            model.predict(cache=imported(other, label=y))


def test_a_changed_head_json_is_detected(single):
    run = train_heads(single, "linear", **QUICK)
    file = run.path / "variants" / "0" / "head.json"
    file.write_text(file.read_text().replace('"rows":78', '"rows":79'))
    with pytest.raises(FeatcacheError, match=r"head\.json has changed"):
        load_model(run)


def test_a_run_records_what_it_resolved_and_shows_what_else_each_row_used(single):
    run = train_heads(single, preset="cmltnet-comparison", seeds=1, settings={"epochs": 1, "precision": "fp32"})
    stored = {result["name"]: result for result in json.loads((run.path / "run.json").read_bytes())["results"]}
    assert stored["mlp"]["resolved"].items() >= {"batch_size": 128, "precision": "fp32", "views": 0}.items()
    assert stored["mlp"]["resolved"]["threads"] >= 1
    assert stored[run.record.baseline]["config"]["loss"] == stored["cmltnet"]["config"]["loss"]
    assert "| cmltnet | logit-adjusted | words |" in repr(run)
    assert "| ce | ce |  |" in repr(run)


def weights(run):
    return [file.read_bytes() for file in sorted(run.path.glob("variants/*/weights.safetensors"))]


def test_calls_in_two_threads_give_what_each_gives_alone(make_cache):
    def train(name):
        return weights(train_heads(make_cache(name=name), "mlp", seeds=1, settings={"epochs": 30}, out=f"run-{name}"))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, "ab")) == [train("c")] * 2


def test_a_seed_gives_the_same_however_many_are_asked_for(make_cache):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    runs = [train_heads(make_cache(name=f"c{n}"), "mlp", seeds=n, settings={"epochs": 3}) for n in (1, 2)]
    torch.set_num_threads(threads)
    first, second = (run.variant() for run in runs)
    assert (first.repeats[0].curve, first.resolved) == (second.repeats[0].curve, second.resolved)


def test_the_gpu_that_trains_is_the_one_that_is_seeded(monkeypatch):
    current, seeded = [0], []

    class Selected:
        def __init__(self, device):
            self.index = device.index

        def __enter__(self):
            current.append(self.index)

        def __exit__(self, *error):
            current.pop()

    monkeypatch.setattr(torch.cuda, "device", Selected)
    monkeypatch.setattr(torch.cuda, "manual_seed", lambda seed: seeded.append(current[-1]))
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices, fork=torch.random.fork_rng: fork([]))
    with fitting.seeded(torch.device("cuda:1"), 0, "start"):
        assert seeded == [1]


def test_a_stages_key_covers_the_code_that_it_runs_and_no_captions(single, monkeypatch):
    run, package = set(), str(Path(fitting.__file__).parents[2])
    study = Study(single, single.table, single.task, None, torch.device("cpu"))
    from featcache.heads.registry import CLASSIFIERS

    for kind in (CLASSIFIERS["auto"], CLASSIFIERS["cmltnet"]):
        config = kind.Config(**{"epochs": 1} if kind is not Auto else {})
        data = study.data(kind, config, ("x",), 0, 0)[0]
        sys.setprofile(lambda frame, *_: run.add(frame.f_code.co_filename))
        try:
            fitting.fit_head(kind, config, data, 0)
        finally:
            sys.setprofile(None)
    ours = {Path(file) for file in run if file.startswith(package) and ".venv" not in file and "tests" not in file}
    assert Path(fitting.matmul.__file__) in ours <= set(fitting.training_files())
    assert not [file for file in fitting.training_files() if {"reports", "runs"} & set(file.parts[-2:])]


def test_a_variant_that_runs_out_of_memory_costs_only_itself(single):
    class Greedy(ClosedFormHead):
        def fit(self, data):
            return {"all": np.zeros(2**60, np.uint8)}

    run = train_heads(single, ["mlp", Greedy], seeds=1, settings={"width": [2**45, 16], "epochs": 1})
    assert [result.failure for result in run.record.results] == ["it ran out of memory", None, "it ran out of memory"]
    assert "Greedy failed: it ran out of memory." in run.record.notes


@pytest.mark.parametrize("factor", [1e3, 1e12])
def test_a_wildly_out_of_scale_row_is_named_and_does_no_harm(imported, factor):
    y = np.arange(300) % 3
    x = blobs(y)
    x[7] *= factor
    run = train_heads(imported(x, label=y, split=["train"] * 150 + ["val", "test"] * 75), ["linear", "auto"], seeds=1)
    assert run.results["all"].min() > 90
    assert any("such as 7.jpg" in note for note in run.record.notes)
    with pytest.warns(UserWarning, match="row 7"):
        assert HeadClassifier("linear").fit(x[:150], y[:150]).score(x[150:], y[150:]) > 0.9


def test_many_sentinel_rows_are_tamed_but_a_rare_class_that_lies_far_out_is_not(imported):
    y, split = np.arange(1200) % 40, ["train"] * 800 + ["val", "val", "test"] * 133 + ["test"]
    y = y * (y < 3)
    x = blobs(y, 4, 0)
    x[:, 0] += 50 * y
    run = train_heads(imported(x, label=y, split=split), "auto")
    assert (run.results["all"]["auto"], [note for note in run.record.notes if "scaled down" in note]) == (100, [])
    y = np.arange(1200) % 3
    x = blobs(y)
    x[:800:7] = -9999
    assert train_heads(imported(x, "other", label=y, split=split), "mlp", seeds=1).results["all"]["mlp"] > 90


def test_one_of_several_imported_sets_is_enough_to_show_copies(imported):
    origin, table = np.arange(300) % 60, pd.DataFrame({"image": range(300), "label": list("abc") * 100})
    features = {"x": blobs(np.arange(60))[origin], "meta": blobs(origin, 2), "site": np.eye(12)[np.arange(300) // 25]}
    assert import_features(table, features, "cache").groups.tolist() == origin.tolist()


@pytest.mark.parametrize("width", [1, 2, 8])
@pytest.mark.parametrize("counts", [[150, 150, 150], [600, 60, 30], [3000, 1500, 300, 100, 100]], ids=str)
def test_linear_matches_scikit_learn_on_narrow_features(width, counts):
    y = np.arange(len(counts)).repeat(counts)
    x = blobs(y, width, 0)
    x[:, 0] += 7 * y
    ours, theirs = HeadClassifier("linear"), LogisticRegression(class_weight="balanced", max_iter=1000)
    scores = [
        metrics.balanced_accuracy_score(y[1::2], each.fit(x[::2], y[::2]).predict(x[1::2])) for each in (ours, theirs)
    ]
    assert scores[0] > scores[1] - 0.02


def test_two_classes_get_roc_auc_and_can_be_chosen_by_it(imported):
    y = (np.arange(400) % 4 == 0).astype(int)
    cache = imported(blobs(y, spread=0.3), label=np.array(["well", "ill"])[y])
    run = train_heads(cache, "linear", **QUICK)
    scores = load_model(run).predict(cache=cache, split="test", scores=True)["score:ill"]
    expected = 100 * metrics.roc_auc_score(y[cache.table["split"] == "test"], scores)
    assert run.results["roc-auc low"].iloc[0] < run.results["roc-auc"].iloc[0] == pytest.approx(expected)
    assert "ROC AUC" in repr(run)
    assert train_heads(cache, "auto", metric="roc-auc").record.metric == "roc-auc"


def test_the_drafts_of_killed_runs_are_cleared_and_those_of_living_ones_are_not(single):
    code = (
        "from featcache.heads.sweep.run_folder import drafting\nwith drafting(None, 'x'):\n print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        train_heads(single, "auto")
        assert len(list(Path("runs").glob(".unfinished-*/"))) == 1
        process.kill()
    train_heads(single, "auto")
    assert sorted(path.name for path in Path("runs").iterdir()) == ["cache-1", "cache-2"]
