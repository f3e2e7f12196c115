"""Thinned draws, tuned rows, a run's own plan, and the bound on finished stages."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

import featcache
from featcache import FeatcacheError, load_model, train_heads
from featcache.cli import app
from featcache.heads.data.resplitting import resplit
from featcache.heads.data.thinning import Size
from featcache.heads.models.classifiers.cmltnet import CMLTNet
from featcache.heads.sweep.plan import Plan
from featcache.heads.sweep.recorder import Recorder
from featcache.heads.sweep.sweeping import open_study
from featcache.heads.training.fitting import start_stage
from featcache.progress import Progress
from featcache.store.reclaiming import reclaim
from featcache.store.stage_files import prune_stages

LABELS = pd.Series(np.repeat([f"class{number:03}" for number in range(100)], 500))
KEYS = np.arange(len(LABELS)).astype(str).astype(object)
QUICK = {"settings": {"epochs": 2}}


def test_the_profile_is_that_of_cifar_100_lt():
    counts = LABELS[Size("imbalance", 100).kept(LABELS, KEYS, 0)].value_counts().sort_index()
    assert (counts.sum(), counts.iloc[0], counts.iloc[1], counts.iloc[-1]) == (10_847, 500, 477, 5)


@pytest.mark.parametrize(
    ("small", "large"), [(Size("shots", 2), Size("shots", 5)), (Size("imbalance", 100), Size("imbalance", 10))]
)
def test_smaller_draws_nest_in_larger_ones_whatever_the_order_of_the_rows(small, large):
    few, many, order = (
        small.kept(LABELS, KEYS, 1),
        large.kept(LABELS, KEYS, 1),
        np.random.default_rng(0).permutation(50_000),
    )
    assert many[few].all()
    assert (small.kept(LABELS[order], KEYS[order], 1) == few[order]).all()
    other = small.kept(LABELS, KEYS, 2)
    assert other.sum() == few.sum() > (other & few).sum()


def test_with_several_labels_each_gets_its_shots():
    labels = pd.Series(["a|b"] * 3 + ["a"] * 20 + ["[]"] * 20 + ["c"])
    kept = labels[Size("shots", 2).kept(labels, KEYS[: len(labels)], 0)].str.split("|").explode().value_counts()
    assert (kept["[]"], kept["c"]) == (2, 1)
    assert 2 <= kept["b"] <= kept["a"] <= 4


def test_each_size_has_its_own_rows_and_baseline_and_the_report_has_the_curve(single):
    run = train_heads(single, ["linear", "auto"], shots=[5, 1], draws=3, baseline="auto", **QUICK)
    assert run.results.index.tolist() == [f"{head}/shots={k}" for k in (5, 1) for head in ("linear", "auto")]
    assert load_model(run, "auto/shots=1").head.problem.counts == (1,) * 6
    assert sorted(load_model(run).head.problem.counts) == [4, 5, 5, 5, 5, 5]  # the smallest class has only four
    for k in (1, 5):
        linear, auto = (run.results.loc[f"{head}/shots={k}"] for head in ("linear", "auto"))
        assert linear["gain"] == pytest.approx(linear["all"] - auto["all"])
    assert run.results["all std"]["auto/shots=1"] > 0  # a closed-form head varies with the draw
    assert (repr(run).count("baseline"), "over 3 draws" in repr(run)) == (2, True)
    assert "Scores by size" in (run.path / "report.html").read_text("utf-8")


def test_the_seeds_of_one_draw_are_not_counted_as_draws(single):
    runs = [train_heads(single, "auto", shots=2, draws=3, seeds=seeds) for seeds in (1, 4)]
    pd.testing.assert_frame_equal(*(run.results for run in runs))
    run = train_heads(single, "mlp", shots=2, draws=2, seeds=3, **QUICK)
    by_draw = np.reshape([repeat.val for repeat in run.variant().repeats], (2, 3)).mean(1)
    assert run.variant().scores["val"].std == pytest.approx(by_draw.std(ddof=1))


def test_without_validation_rows_the_final_head_has_the_whole_profile(single):
    table = single.table.replace({"split": {"val": "train"}})
    run = train_heads(single, "linear", table=table, imbalance=[45], seeds=1, **QUICK)
    assert load_model(run).head.problem.counts == (45, 21, 9, 4, 2, 1)
    assert run.record.validation == "hold-out"


@pytest.fixture
def unsplit(single):
    """The same rows, in pairs of one subject, and split by featcache."""
    table = single.table.drop(columns="split").assign(group=np.arange(len(single.table)) // 2)
    return featcache.import_features(table, {"x": single.features()}, "unsplit")


def test_draws_without_thinning_are_other_splits_that_keep_groups_whole(unsplit):
    run, alone = train_heads(unsplit, ["linear", "auto"], draws=4, **QUICK), []
    for draw in range(4):
        table = resplit(unsplit, unsplit.table, unsplit.task, draw)
        assert table["split"].equals(unsplit.table["split"]) == (draw == 0)
        assert table.groupby("group")["split"].nunique().max() == 1
        alone.append(train_heads(unsplit, "auto", table=table))
    scores = np.array([each.results["all"].item() for each in alone])
    ratio = np.mean([each.record.rows["test"] / each.record.rows["train"] for each in alone])
    low = scores.mean() - 3.182446 * scores.std(ddof=1) * (1 / 4 + ratio) ** 0.5
    found = run.results.loc["auto", ["all", "all std", "all low", "val"]].tolist()
    assert found == pytest.approx([scores.mean(), scores.std(ddof=1), low, alone[0].results["val"].item()], abs=1e-3)
    assert run.predictions()["prediction:auto"].equals(alone[0].predictions()["prediction:auto"])
    assert (run.path / "report.html").is_file()
    with pytest.raises(FeatcacheError, match="only if featcache made"):
        train_heads(unsplit, "auto", table=table, draws=2)


def test_each_split_is_tuned_on_its_own_validation_rows(unsplit, monkeypatch):
    rates, recorded, add = iter([1.0, 0.0, 0.0, 1.0]), [], Recorder.add
    monkeypatch.setattr("featcache.heads.sweep.fitter.validation_score", lambda *_: next(rates))
    monkeypatch.setattr(
        Recorder, "add", lambda self, fit, *rest: recorded.append(fit.head.config.lr) or add(self, fit, *rest)
    )
    run = train_heads(unsplit, "linear", draws=2, tune={"lr": [0.01, 0.02]}, **QUICK)
    assert (recorded, run.variant().tuned) == ([0.01, 0.02], "lr=0.01")


def test_a_split_that_was_once_the_users_is_not_taken_for_featcaches(single):
    table, features = single.table.drop(columns="split"), {"x": single.features()}
    assert not featcache.import_features(table, features, single.path).index.manifest.own_split
    assert featcache.import_features(table, features, single.path, replace=True).index.manifest.own_split


def test_runs_on_other_splits_are_not_compared(unsplit):
    runs = [train_heads(unsplit, "auto", draws=draws) for draws in (1, 3, 3)]
    assert "different splits" in featcache.report(*runs[:2]).findings[0].grounds
    assert "3 splits" in featcache.report(*runs[1:]).findings[0].grounds


def test_every_fold_has_the_same_tail_and_a_size_that_is_not_reached_is_named(single):
    table = single.table.groupby("label").head(8).assign(split="train")
    study = open_study(single, table, Plan(folds=3), "cpu", Progress()).drawn(Size("imbalance", 5))
    counts = [study.parts(fold)[0]["label"].value_counts().sort_index() for fold in (*study.folds, study.final)]
    assert all(each.is_monotonic_decreasing and each["ant"] > each["fox"] for each in counts)
    assert (
        "At shots=7, 2 of the 6 classes have fewer rows than that." in train_heads(single, "auto", shots=7).record.notes
    )
    assert any("all training rows are kept" in note for note in train_heads(single, "auto", shots=99).record.notes)


def test_a_plan_keeps_the_task_the_names_and_the_hold_out_and_gives_way_to_options(make_cache):
    cache, loss = make_cache("multi"), Path("loss.py")
    loss.write_text((Path(__file__).parents[2] / "docs/examples/balanced_margin.py").read_text())
    table = cache.table[~cache.table["label"].str.contains("|", regex=False)][["image"]]
    first = train_heads(cache, "auto", table=table.assign(table=cache.table["site"]), hold_out={"table": "a"})
    assert train_heads(cache, config=first.path / "plan.toml").results.equals(first.results)
    first = train_heads(
        cache := make_cache(name="other"), "linear", shots=2, settings={"loss": ["ce", loss], "epochs": 1}
    )
    again = train_heads(cache, config=shutil.copy(first.path / "plan.toml", "."), imbalance=4, draws=2)
    assert again.results.index.tolist() == [name.replace("shots=2", "imbalance=4") for name in first.results.index]
    assert len(again.variant().repeats) == 2
    with pytest.raises(FeatcacheError, match="learned from a draw"):
        featcache.finetune(cache, start=first)


def test_tune_shows_the_row_that_set_finds_best_on_validation(single):
    grid, options = {"lr": [1e-6, 0.03, 1e30]}, {"heads": ["mlp", "auto"], "seeds": 2}
    every = train_heads(single, settings=grid | {"width": [4, 8], "epochs": 3}, **options).results
    run = train_heads(single, tune=grid, settings={"width": [4, 8], "epochs": 3}, **options)
    assert run.results.index.tolist() == ["mlp:width=4", "mlp:width=8", "auto"]
    for width in (4, 8):
        best = every.filter(like=f"width={width}", axis=0)["val"].idxmax()
        assert run.variant(f"mlp:width={width}").tuned in best
        assert run.results["all"][f"mlp:width={width}"] == every["all"][best]
    assert "| Tuned |" in repr(run)


@pytest.mark.parametrize("task", ["single", "multi"])
def test_a_runs_plan_repeats_it_on_a_copy_of_the_cache(task, make_cache, tmp_path, monkeypatch):
    cache, head = make_cache(task), Path("head.py")
    head.write_text((Path(__file__).parents[2] / "docs/examples/gated_head.py").read_text())
    table = cache.table.iloc[3:].assign(split="", label=lambda rows: rows["label"].str.replace("ant", '=a,"nt"'))
    table.loc[table.index[::9], "label"] = "[]" if task == "multi" else ""
    options = {"settings": {"epochs": np.int64(2), "batch_size": None}, "tune": {"linear.lr": [0.001, 0.01]}}
    first = train_heads(cache, ["linear", head], table=table, shots=[2, 3], draws=2, bounds=(2, 2), **options)
    copy = make_cache(task, "copy")
    featcache.import_features(copy.table, {"later": np.eye(len(copy.table), 4)}, copy.path)
    monkeypatch.chdir(copy.path)
    with pytest.raises(FeatcacheError, match=r"would run .*head\.py"):
        train_heads(".", config=(plan := tmp_path / first.path / "plan.toml"))
    arguments = ["train-heads", ".", "--config", plan, "--head", "linear", "--head", tmp_path / head]
    arguments += ["--out", tmp_path / "again"]
    assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    for name in ("results.csv", "predictions.csv", "table.csv"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / first.path / name).read_bytes()


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("single", {"shots": 1, "imbalance": 10}, "give one of them"),
        ("single", {"draws": 2}, "only if featcache made the cache's"),
        ("single", {"shots": [0]}, "shots.0 cannot be 0"),
        ("single", {"imbalance": 0.1}, "imbalance.0 cannot be 0.1"),
        ("multi", {"imbalance": 10}, "needs one label a row"),
        ("single", {"tune": {"lr": [1, 2]}, "settings": {"lr": 1}}, "in both --set and --tune"),
        ("single", {"tune": {"rl": [1, 2]}}, "no setting of these heads called 'rl'"),
    ],
)
def test_a_mistake_gets_a_sentence(task, options, message, make_cache):
    with pytest.raises(FeatcacheError, match=message):
        train_heads(make_cache(task), "linear", **options)


def test_the_stages_that_were_used_last_are_kept_and_gc_clears_them(single):
    folder = single.path / "stages"

    def stages():
        return set(folder.glob("?" * 32))

    train_heads(single, "linear", seeds=1, **QUICK)
    [first] = stages()
    train_heads(single, "mlp", seeds=1, **QUICK)
    old, young, other = folder / f"checkpoint-{'0' * 32}", folder / f"checkpoint-{'1' * 32}", folder / "notes"
    for path in (old, young, other):
        path.mkdir()
    for path in (*stages(), old, other):
        os.utime(path, (1, 1))
    train_heads(single, "linear", seeds=1, **QUICK)
    assert prune_stages(folder, keep=(size := first.stat().st_size)) > 0
    assert (stages(), old.exists()) == ({first}, True)
    assert reclaim(single.path) == size
    assert {path for path in folder.iterdir() if path.suffix != ".lock"} == {young, other}


def test_a_large_run_stores_fewer_scores_and_has_the_same_report(single, monkeypatch):
    whole = train_heads(single, ["linear", "auto"], seeds=1, **QUICK)
    monkeypatch.setattr("featcache.heads.sweep.recorder.MOST_MARGINS", 10)
    lean = train_heads(single, ["linear", "auto"], seeds=1, **QUICK)
    stored = load_file(lean.path / "variants/1/margins.safetensors")
    assert "margins" not in stored
    assert lean.record.rows["test"] < len(stored["values"]) < 2 * lean.record.rows["test"]
    assert (lean.path / "report.html").read_text("utf-8") == (whole.path / "report.html").read_text("utf-8")


def test_the_ablations_fusions_act_and_rows_that_do_not_are_called_one_model(single):
    def twins(**settings):
        run = train_heads(single, preset="cmltnet-ablation", seeds=1, settings={"width": 16, "epochs": 8} | settings)
        return [note for note in run.record.notes if "one model" in note]

    assert twins() == []
    note = twins(residual=True)[0]
    assert note.startswith("align")
    assert "fuse-" in note


@pytest.mark.parametrize(
    ("rows", "recipe", "bias", "effort"), [(50, {}, 0, 1), (10**5, {}, 3, 1.7), (10**5, CMLTNet.paper, 0, 1.7)]
)
def test_with_many_rows_cmltnet_starts_linear(rows, recipe, bias, effort, example):
    head = CMLTNet(CMLTNet.Config(**recipe), replace(example("single")[0], rows=rows))
    start_stage(head.stages()[0], None)
    assert (head.align_image[0].bias.mean().item(), head.stages()[0].effort) == pytest.approx((bias, effort), abs=0.1)
