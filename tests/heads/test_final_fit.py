"""`--final` fits the chosen head on all labelled rows, and never passes the earlier scores off as that head's."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from featcache import import_features, load_model, open_run, train_heads
from featcache.cli import app
from featcache.errors import FeatcacheError
from featcache.heads.sweep.fitter import Fitter

QUICK = {"seeds": 1, "settings": {"epochs": 3}}


def scores(run, cache, **options):
    return load_model(run, **options).predict(cache=cache, scores=True).filter(like="score:").to_numpy()


@pytest.mark.parametrize(("task", "folds"), [("single", None), ("multi", 2)])
def test_the_final_head_is_that_of_all_rows_and_no_score_changes(make_cache, task, folds):
    cache = make_cache(task)
    plain, final = (train_heads(cache, "auto", folds=folds, final=final) for final in (False, True))
    whole = train_heads(cache, "auto", table=cache.table[["image"]].assign(split="train"))
    assert scores(final, cache) == pytest.approx(scores(whole, cache), abs=1e-4)
    assert (scores(final, cache, final=False) == scores(plain, cache)).all()
    assert final.results.drop(columns="before final fit").equals(plain.results)
    assert final.predictions().equals(plain.predictions())
    assert (plain.record.format, final.record.format) == (2, 3)


def test_it_follows_the_seed_the_epochs_and_the_setting_that_validation_chose(single):
    run = train_heads(
        single, "linear", seeds=2, settings={"epochs": 12, "keep": "best"}, tune={"lr": [1e-5, 0.3]}, final=True
    )
    result, head = run.variant(), load_model(run).head
    assert result.final.resolved["epochs"] == result.resolved["epochs"] != {"all": 12}
    assert (f"lr={head.config.lr:g}", head.problem.rows) == (result.tuned, len(single.table))


def test_only_the_chosen_variant_is_fitted_again_and_its_scores_are_marked_everywhere(single, caplog):
    command = ["train-heads", str(single.path), "--head", "linear", "--head", "auto", "--seeds", "1", "--final"]
    printed = CliRunner().invoke(app, [*command, "--out", "run"], catch_exceptions=False).stdout
    run, mark = open_run("run"), "from before its final fit"
    assert [result.name for result in run.record.results if result.final] == [run.variant().name]
    assert mark in printed
    for file in ("results.md", "results.tex", "report.html"):
        assert mark in (run.path / file).read_text("utf-8")
    assert pd.read_csv("run/results.csv", index_col=0)["before final fit"].idxmax() == run.variant().name
    with caplog.at_level("INFO", "featcache"):
        load_model(run).predict(cache=single)
    assert "all 156 labelled rows. Before that final fit it scored" in caplog.text
    assert "trained on 156 of these 156 rows, so its agreement with their labels is no test score" in caplog.text
    assert train_heads(single, config="run/plan.toml").variant().final.checksum == run.variant().final.checksum
    assert train_heads(single, config="run/plan.toml", final=False).variant().final is None


def test_rows_that_it_trained_on_are_no_longer_test_rows(single, caplog):
    with pytest.raises(FeatcacheError, match="trained on all 39 test rows; --no-final"):
        load_model(run := train_heads(single, "auto", final=True)).predict(cache=single, split="test")
    command = ["predict", str(run.path), "--cache", str(single.path), "--split", "test", "--no-final", "--out", "p.csv"]
    CliRunner().invoke(app, command, catch_exceptions=False)
    assert pd.read_csv("p.csv")["prediction"].tolist() == run.predictions()["prediction:auto"].tolist()

    table = single.table[["image", "label", "split"]]
    blank = (table["split"] == "test") & (single.table["site"] == "a")
    run = train_heads(single, "auto", table=table.assign(label=table["label"].mask(blank, "")), final=True)
    assert load_model(run).predict(cache=single, split="test")["image"].tolist() == table["image"][blank].tolist()
    assert f"{39 - blank.sum()} test rows are left out" in caplog.text


def test_a_class_that_only_test_has_is_learned_and_named(single):
    table = single.table[["image", "split"]]
    table = table.assign(split=table["split"].mask(single.table["label"] == "cat", "test"))
    run = train_heads(single, "auto", table=table, final=True)
    assert "only the final head learned, and no score covers: 1, such as 'cat'" in run.record.notes[-1]
    found = load_model(run).predict(cache=single, none_of_these=True)
    assert (found["prediction"][single.table["label"] == "cat"] == "cat").mean() > 0.8


def test_held_out_rows_stay_out(single):
    run = train_heads(single, "linear", hold_out={"site": "b"}, final=True, **QUICK)
    assert load_model(run).head.problem.rows == (single.table["site"] == "a").sum()
    assert "kept out of the final fit too" in run.record.notes[-1]


def test_with_other_splits_it_follows_the_first(single):
    cache = import_features(single.table[["image", "label"]], {"x": single.features()}, "unsplit")
    one, two = (train_heads(cache, "linear", draws=draws, final=True, **QUICK) for draws in (1, 2))
    assert one.variant().final == two.variant().final


def test_it_says_when_there_is_nothing_to_add_or_the_rows_are_thinned(single):
    run = train_heads(single, "auto", table=single.table[["image"]].assign(split="train"), final=True)
    assert (run.variant().final, run.record.format) == (None, 2)
    assert "nothing to add" in run.record.notes[-1]
    with pytest.raises(FeatcacheError, match="--final trains on all labelled rows, and --shots"):
        train_heads(single, "auto", shots=2, final=True)


def test_a_final_fit_that_runs_out_of_memory_does_not_lose_the_run(single, monkeypatch, caplog):
    def fail(*arguments):
        raise MemoryError

    monkeypatch.setattr(Fitter, "fit_on", fail)
    run = train_heads(single, "auto", final=True)
    assert "ran out of memory; predict uses the scored head" in caplog.text
    assert load_model(run).head.problem.rows == run.record.rows["train"]


def test_a_run_of_format_3_predicts_and_abstains_as_it_did():
    folder = Path(__file__).parent / "format-3"
    expected, model = np.load(folder / "expected.npz"), load_model(folder / "negatives")
    found = model.predict(cache=folder.parents[1] / "store/format-2/negatives", keep_known=0.7, scores=True)
    assert model.variant.final.rows == model.head.problem.rows
    assert found.select_dtypes(float).to_numpy() == pytest.approx(expected["scores"], abs=1e-3)
    assert (found["status"] == "answered").tolist() == expected["answered"].tolist()
