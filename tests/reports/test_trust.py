"""The report's calibration, coverage and error rates agree with what `predict` gives for the same rows."""

from pathlib import Path

import numpy as np
import pytest

from featcache import load_model, open_run, train_heads
from featcache.heads.reports import trust
from featcache.heads.reports.evidence import Evidence


def predicted(run, cache, **options):
    """The test rows, with their `label`, `top` probability and whether the guess is `right`."""
    frame = load_model(run).predict(cache=cache, split="test", scores=True, **options)
    frame["label"] = cache.table["label"][cache.table["split"] == "test"].to_numpy()
    scores = frame.filter(like="score:")
    return frame.assign(top=scores.max(axis=1), right=scores.idxmax(axis=1) == "score:" + frame["label"])


@pytest.mark.parametrize("metric", ["balanced-accuracy", "accuracy"])
def test_calibration_weighs_the_classes_as_the_probabilities_assume(cache, tmp_path, metric):
    run = train_heads(cache, "auto", metric=metric, out=tmp_path / "run")
    rows = predicted(run, cache).sort_values("top")
    weights = (1 / rows.groupby("label")["top"].transform("size")) ** (metric != "accuracy")
    halves = rows.assign(weight=weights).groupby(weights.cumsum() - weights / 2 >= weights.sum() / 2)
    expected = [[100 * np.average(half[key], weights=half["weight"]) for _, half in halves] for key in ("top", "right")]
    dots = trust.calibration(Evidence(run)).charts[0].series[-1]
    assert np.array([dots.x, dots.y]) == pytest.approx(np.array(expected), abs=0.01)


def test_coverage_is_the_accuracy_of_the_surest_rows(trained, cache):
    right = predicted(trained, cache).sort_values("top", ascending=False)["right"].to_numpy()
    [line] = trust.coverage(Evidence(trained)).charts[0].series
    assert line.x[-1] == 100
    assert line.y == pytest.approx([100 * right[: round(x * len(right) / 100)].mean() for x in line.x])


def test_the_error_rates_are_those_that_predict_gives(trained, cache, monkeypatch):
    monkeypatch.setattr(trust, "RATES", (0.01, 0.3))
    rows = predicted(trained, cache, max_error=0.3)
    answered = rows["status"] == "answered"
    shown = [f"{100 * answered.mean():.1f}", f"{100 * (~rows['right'][answered]).mean():.1f}"]
    assert trust.error_rates(Evidence(trained)).rows == [["0.01", "cannot be promised", "n/a"], ["0.3", *shown]]
    page = (trained.path / "report.html").read_text("utf-8")
    assert all(text in page for text in ("Calibration", "Accuracy against coverage", "cannot be promised"))


def test_too_few_rows_get_no_figure():
    evidence = Evidence(open_run(Path(__file__).parents[1] / "heads/format-2/subjects"))
    assert (trust.calibration(evidence), trust.coverage(evidence), trust.error_rates(evidence)) == (None, None, None)
