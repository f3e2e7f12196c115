"""The words at the top of a report follow the intervals, and nothing else."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from featcache import report, train_heads
from featcache.heads.reports.answer import findings
from featcache.heads.reports.evidence import Evidence
from featcache.heads.runs import Run
from featcache.heads.runs.record import Spread
from featcache.tasks import TASKS

NOISE = np.random.default_rng(0).normal(0, 0.01 / 1000**0.5, (4, 1, 1000))


@pytest.fixture
def said(run):
    """The findings of a run whose variants are given as (name, val, test, words), with a standard error of 1 point."""

    def say(*variants, head="cmltnet", **changes):
        results, model = [], run.variant("cmltnet")
        description = (run.folder(model) / "head.json").read_bytes()
        for place, (name, val, test, words) in enumerate(variants):
            scores = {"val": Spread(val, None), "all": Spread(test, None)}
            config = {"words": words} if words else {}
            results.append(replace(model, name=name, head=head or name, config=config, scores=scores))
            (folder := run.path / "variants" / str(place)).mkdir(exist_ok=True)
            (folder / "head.json").write_bytes(description)
            estimate = {"scores": np.array([test]), "effects": NOISE[place], "shares": np.full(1000, 0.001)}
            (folder / "margins.safetensors").write_bytes(
                safetensors.numpy.save(estimate | {"units": np.arange(1000), "ways": np.zeros(1000, int)})
            )
        record = replace(run.record, results=results, baseline=variants[0][0], chosen=None, **changes)
        return findings(Evidence(Run(run.path, record)))

    return say


def test_any_two_variants_get_the_interval_that_the_sweep_gives_for_the_baseline(trained):
    contenders = {contender.name: contender for contender in Evidence(trained).ranked}
    assert contenders["auto"].over(contenders["linear"]) == trained.variant("auto").gain


@pytest.mark.parametrize(
    ("second", "claim", "verdict"),
    [
        ((0.7, 0.60), "b beats a by 10.0 points", "better"),
        ((0.7, 0.51), "b and a cannot be told apart", "open"),
        ((0.7, 0.40), "a beats b by 10.0 points", "worse"),
        ((0.4, 0.40), "a beats b by 10.0 points", "better"),
    ],
)
def test_the_winner_is_chosen_on_validation_and_judged_on_test(said, second, claim, verdict):
    [finding] = said(("a", 0.5, 0.5, None), ("b", *second, None))
    assert (finding.claim, finding.verdict) == (claim, verdict)


def test_a_lucky_test_score_does_not_win(said):
    [finding] = said(("a", 0.5, 0.5, None), ("b", 0.7, 0.6, None), ("c", 0.6, 0.5, None), ("lucky", 0.4, 0.7, None))
    assert finding.claim.startswith("b beats a")
    assert "10.0 points above the best of the rest on validation, c" in finding.grounds
    assert "lucky" not in finding.grounds


def test_a_sure_gain_is_told_even_if_validation_chose_another(said):
    [finding] = said(("a", 0.5, 0.5, None), ("b", 0.7, 0.5, None), ("c", 0.6, 0.6, None))
    assert "Though it was not chosen, c is 10.0 points above a" in finding.grounds


def test_a_lead_on_the_rows_that_chose_it_is_not_called_sure(said):
    [finding] = said(("a", 0.5, 0.5, None), ("b", 0.7, 0.7, None), split="val")
    assert finding.verdict == "open"
    assert "flatters" in finding.grounds


@pytest.mark.parametrize(
    ("shuffled", "none", "claim"),
    [
        (0.5, 0.5, "The words helped cmltnet"),
        (0.5, 0.59, "The words are not shown to help cmltnet"),
        (0.7, 0.7, "The words hurt cmltnet"),
    ],
)
def test_the_words_helped_only_if_they_beat_every_control(said, shuffled, none, claim):
    controls = ("s", 0.5, shuffled, "shuffled"), ("n", 0.5, none, "none")
    assert said(("plain", 0.1, 0.1, None), *controls, ("real", 0.6, 0.6, "real"))[1].claim == claim


def test_without_a_control_the_report_gives_a_command_that_settles_it(said, cache):
    advice = said(("plain", 0.1, 0.1, None), ("real", 0.9, 0.9, "real"), head="auto")[1]
    assert advice.claim == "This run cannot say whether the words helped auto"
    assert advice.command == "featcache train-heads CACHE --head auto --set words=shuffled,none,real"
    controlled = train_heads(cache, "auto", settings={"words": ["shuffled", "none", "real"]})
    assert "the same head with shuffled words" in findings(Evidence(controlled))[1].grounds
    wordless = train_heads(cache, "auto", table=cache.table.assign(words=""))
    assert len(findings(Evidence(wordless))) == 1


@pytest.mark.parametrize(("text", "claim"), [(0.5, "does better"), (0.79, "is not shown to do better")])
def test_a_matcher_must_beat_each_side_alone(said, text, claim):
    variants = ("auto", 0.8, 0.8, None), ("text-only", 0.5, text, None), ("image-only", 0.5, 0.5, None)
    assert said(*variants, head=None, task=TASKS["pairs"])[1].claim == f"auto {claim} than either side alone"
    assert "--head image-only" in said(*variants[:2], head=None, task=TASKS["pairs"])[1].command


def test_runs_are_compared_only_on_the_same_rows(run, cache):
    def other(name, **options):
        return train_heads(cache, "linear", seeds=1, settings={"epochs": 1, "lr": 1e-9}, out=name, **options)

    same = other("same")
    compared = report(run, same)
    lead = run.results["all"][run.variant().name] - same.results["all"]["linear"]
    assert f"{abs(lead):.1f} points" in compared.findings[0].grounds
    assert compared.path.name == "comparison-1.html"

    differences = {
        "were scored on different rows": other("fewer", table=cache.table[cache.table["label"] != "dog"]),
        "were scored by different metrics": other("plain", metric="accuracy"),
    }
    for reason, different in differences.items():
        made = report(run, different)
        assert [finding.claim for finding in made.findings] == ["These runs cannot be compared"]
        assert reason in made.path.read_text("utf-8")
