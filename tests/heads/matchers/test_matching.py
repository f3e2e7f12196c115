"""Every matcher from a cache to a run and its predictions, as a user goes."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from typer.testing import CliRunner

import featcache
from featcache.cli import app
from featcache.data.readers.reading import read_table
from featcache.emoji import constructed_pairs, unpacked
from featcache.errors import FeatcacheError
from featcache.heads.data.inputs import read_rows
from featcache.heads.registry import MATCHERS

QUICK = {"epochs": 2, "keep": "last", "precision": "fp32", "width": 32}


@pytest.fixture(scope="module")
def run(extracted, tmp_path_factory):
    """Of every matcher, with one of BERT's layers still to run. Its cache is gone."""
    folder = tmp_path_factory.mktemp("matchers")
    cache = shutil.copytree(extracted(1), folder / "cache")
    trained = featcache.train_heads(cache, list(MATCHERS), settings=QUICK, seeds=1, out=folder / "run")
    shutil.rmtree(cache)
    return trained


def scores(run, name, cache, split="test"):
    return featcache.load_model(run, name).predict(cache=cache, split=split, scores=True)


@pytest.mark.parametrize("name", MATCHERS)
def test_padding_and_batch_neighbours_change_no_score(run, extracted, name):
    cache, head = featcache.open_cache(extracted(1)), featcache.load_model(run, name, device="cpu").head
    rows = read_rows(cache, cache.table, head.problem.backbones, head.problem.sizes, torch.device("cpu"))
    order = torch.randperm(len(rows))
    with torch.no_grad():
        alone = torch.cat([head.scores(rows.take(index)) for index in order.split(1)])
        torch.testing.assert_close(head.scores(rows.take(order)), alone, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("name", ["auto", "igfe", "cross-encoder", "image-only"])
def test_new_pairs_score_as_cached_ones_do(run, extracted, pair_table, name):
    new = pd.read_csv(pair_table).query("split == 'test'")[["image", "text"]]
    new["image"] = [str(pair_table.parent / image) for image in new["image"]]
    predicted = featcache.load_model(run, name).predict(new, scores=True)
    assert list(predicted) == ["image", "text", "prediction", "score:NO", "score:YES"]
    np.testing.assert_allclose(predicted["score:YES"], scores(run, name, extracted(1))["score:YES"], atol=0.1)


def test_the_table_holds_scikit_learns_scores_pooled_and_by_language(run, extracted, pair_table):
    test = pd.read_csv(pair_table).query("split == 'test'").reset_index()
    for result in run.record.results:
        both = test.join(scores(run, result.name, extracted(1))[["prediction", "score:YES"]])
        for language, rows in [(None, both), *both.groupby("language")]:
            truth, said, score = rows["label"] == "YES", rows["prediction"] == "YES", rows["score:YES"]
            found = result.by_group[language] if language else result.scores
            expected = {
                "accuracy": metrics.accuracy_score(truth, said),
                "macro-f1": metrics.f1_score(truth, said, average="macro"),
            }
            if truth.nunique() == 2:
                expected |= {"f1-yes": metrics.f1_score(truth, said), "f1-no": metrics.f1_score(~truth, ~said)}
                expected |= {
                    "map": metrics.average_precision_score(truth, score),
                    "roc-auc": metrics.roc_auc_score(truth, score),
                }
            assert {key: found[key].mean for key in expected} == pytest.approx(expected), (result.name, language)
    assert set(scores(run, "always-no", extracted(1))["prediction"]) == {"NO"}


@pytest.mark.parametrize("window", ["mean", "best"])
def test_cosine_ranks_as_the_towers_cosine(pair_cache, window):
    cache = pair_cache()
    run = featcache.train_heads(cache, "cosine", settings={"window": window})
    vectors, offsets = cache.text_windows("tiny_hf_clip", cache.table["text"].tolist())
    texts = np.split(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), offsets[1:-1])
    texts = texts if window == "best" else [text.mean(0, keepdims=True) for text in texts]
    pictures = cache.features("tiny_hf_clip")
    expected = [metrics.pairwise.cosine_similarity(t, p[None]).max() for t, p in zip(texts, pictures, strict=True)]
    logits = torch.tensor(scores(run, "cosine", cache, None)["score:YES"].to_numpy()).logit()
    assert np.corrcoef(logits, expected)[0, 1] > 0.9999


def test_test_labels_and_a_held_out_language_teach_nothing(pair_cache):
    cache = pair_cache()
    hidden = (cache.table["split"] == "test") | (cache.table["language"] == "de")
    flipped = cache.table.assign(
        label=cache.table["label"].mask(hidden, cache.table["label"].map({"YES": "NO", "NO": "YES"}))
    )
    options = {"hold_out": {"language": "de"}, "settings": QUICK, "seeds": 1, "device": "cpu"}
    first = featcache.train_heads(cache, ["auto", "igfe"], **options)
    shutil.rmtree(cache.path / "stages")
    second = featcache.train_heads(cache, ["auto", "igfe"], table=flipped, **options)
    assert set(first.record.results[0].by_group) == {"de", "en", "fr"}
    for name in ("auto", "igfe"):
        pd.testing.assert_frame_equal(scores(first, name, cache), scores(second, name, cache), check_exact=True)


def test_the_ablation_changes_one_thing_a_row(pair_cache):
    run = featcache.train_heads(pair_cache(), preset="igfe-ablation", settings=QUICK, seeds=1)
    base, *others = ({**result.config, "backbones": result.backbones} for result in run.record.results)
    changes = [[key for key in base if base[key] != other[key]] for other in others]
    expected = ["instructor", "backbones", "backbones", "voting", "loss", "gamma", "gamma", "alpha", "alpha"]
    assert changes == [[key] for key in expected]
    assert len({result.repeats[0].curve[-1].loss for result in run.record.results}) == 10


def test_defaults_skip_the_cosine_where_no_backbone_has_a_tower(pair_cache):
    cache = pair_cache()
    run = featcache.train_heads(cache, backbones="tiny_hf_vit", settings=QUICK, seeds=1, folds=2)
    assert list(run.results.index) == ["igfe", "auto", "text-only", "image-only", "always-no"]
    with pytest.raises(FeatcacheError, match="cosine needs a backbone with its own text tower"):
        featcache.train_heads(cache, "cosine", backbones="tiny_hf_vit")


@pytest.mark.parametrize("column", ["text", "image"])
def test_one_text_or_one_image_for_all_pairs_is_no_fault(pair_cache, column):
    cache = pair_cache()
    table = cache.table.assign(**{column: cache.table[column][0]})
    run = featcache.train_heads(cache, table=table, settings=QUICK, seeds=1)
    assert [result.failure for result in run.record.results] == [None] * 6


def test_only_a_head_that_reads_token_states_minds_their_layer(run, extracted):
    pd.testing.assert_frame_equal(scores(run, "auto", extracted(2)), scores(run, "auto", extracted(1)))
    with pytest.raises(FeatcacheError, match="extract with --text-layer 1"):
        scores(run, "igfe", extracted(2))


def test_a_submission_is_the_musti_file_with_every_label_filled_in(run, extracted, pair_table, tmp_path):
    test = pd.read_csv(pair_table).query("split == 'test'")
    files = [*test["image"], "lost.png"]
    texts = [*test["text"], "Un parfum de rosé"]
    pairs = [
        {"id": n, "image": f" https://example.org/{file}", "language": "en", "text": text, "title": "=1+1"}
        for n, (file, text) in enumerate(zip(files, texts, strict=True))
    ]
    source, out = tmp_path / "musti.json", tmp_path / "answers.json"
    source.write_text(json.dumps({"pairs": pairs}))
    arguments = ["predict", run.path, source, "--root", pair_table.parent, "--out", out]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    written = json.loads(out.read_text(encoding="utf-8"))["pairs"]
    labels = [pair.pop("subtask1_label") for pair in written]
    model = featcache.load_model(run)
    assert labels == [*model.predict(read_table(source, root=pair_table.parent))["prediction"][:-1], "NO"]
    assert written == pairs
    with pytest.raises(FeatcacheError, match="not MUSTI's JSON"):
        model.submit(pair_table, out)
    with pytest.raises(FeatcacheError, match="overwrite its own source"):
        model.submit(source, source, root=pair_table.parent)


def test_the_demos_pairs_are_true_where_they_say_yes_and_stay_in_their_split(tmp_path):
    pairs = pd.read_csv(constructed_pairs(unpacked(tmp_path)), keep_default_na=False)
    names = pd.read_csv(tmp_path / "names.csv", keep_default_na=False)
    known = pairs.merge(names, "left", ["image", "language", "text"], indicator=True)["_merge"] == "both"
    assert known.tolist() == (pairs["label"] == "YES").tolist()
    assert known.mean() == pytest.approx(0.25, abs=0.001)
    assert pairs.groupby("image")["split"].nunique().max() == 1
    assert pairs["language"].nunique() == 8


def test_a_metric_that_the_test_rows_leave_undefined_has_no_gain(pair_cache):
    cache = pair_cache()
    table = cache.table.query("split != 'test' or label == 'NO'")
    run = featcache.train_heads(cache, ["cosine", "always-no"], table=table, metric="roc-auc")
    assert run.record.results[1].gain is None
    assert run.results["accuracy"]["always-no"] == 100
