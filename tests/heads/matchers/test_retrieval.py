"""Retrieval: its tables, its recalls against a plain count, what its heads learn, and search."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.preprocessing import normalize
from typer.testing import CliRunner

import featcache
from featcache import FeatcacheError
from featcache.cli import app
from featcache.data.readers.reading import read_table
from featcache.heads.batch import Data, Problem, Rows
from featcache.heads.data.stored_columns import Packed, Padded
from featcache.heads.registry import RETRIEVERS, find_head
from featcache.heads.training import galleries
from featcache.heads.training.fitting import fit_head
from featcache.heads.training.validation import ranked_rows, score_rows, validation_score

SCORES = [f"to-{side}-{k}" for side in ("image", "text") for k in (1, 5, 10)]


def recalls(similarity, matches):
    """To image and then to text, at 1, 5 and 10, query by query. Both arguments are [images, texts]."""
    found = []
    for scores, right in ((similarity.T, matches.T), (similarity, matches)):
        ranks = [1 + (s[~r] >= s[r].max()).sum() for s, r in zip(scores, right, strict=True) if r.any()]
        found += [100 * np.mean(np.array(ranks) <= k) for k in (1, 5, 10)]
    return found


def table_of(**columns):
    return read_table(pd.DataFrame({"image": ["a.png", "b.png", "b.png"], **columns}), need_images=False)


@pytest.mark.parametrize(
    ("columns", "task", "labels"),
    [
        ({"text": ["a", "b", "c"]}, "retrieval", ["YES"] * 3),
        ({"text": ["a", "", "c"], "label": ""}, "retrieval", ["YES", "", "YES"]),
        ({"text": ["a", "b", "c"], "label": ["yes", "1", ""]}, "retrieval", ["YES", "YES", ""]),
        ({"text": ["a", "b", "c"], "label": ["yes", "no", ""]}, "pairs", ["YES", "NO", ""]),
        ({"text": ["a", "b", "c"], "label": "cat"}, "single", ["cat"] * 3),
    ],
)
def test_texts_without_a_no_make_retrieval(columns, task, labels):
    table = table_of(**columns)
    assert (table.task, table.frame["label"].tolist()) == (task, labels)


def test_asking_for_retrieval_keeps_only_the_matches():
    frame = pd.DataFrame({"image": ["a.png", "b.png"], "text": ["a", "b"], "label": ["NO", "YES"]})
    table = read_table(frame, task="retrieval", need_images=False)
    assert (table.frame["text"].tolist(), table.files) == (["b"], ["b.png"])
    with pytest.raises(FeatcacheError, match="no matching pair"):
        read_table(frame[:1], task="retrieval", need_images=False)


def captioned(*, known=1.0, tower=True, foreign=0.0):
    """Images with two captions each. The tower sees only the `known` share of their meaning alike on both sides."""
    random = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=random)

    turned, rotation, cut = torch.linalg.qr(normal(16, 16)).Q, normal(16, 20), round(16 * known)
    gibberish = 3 * normal(1, 16)

    def rows(count):
        meaning, image, text = normal(count, 16), torch.arange(count).repeat_interleave(2), torch.arange(2 * count)
        said = meaning[image] + 0.5 * normal(2 * count, 16)
        english = torch.rand(2 * count, generator=random) >= foreign
        clip = torch.cat([said[:, :cut], (said @ turned)[:, cut:]], 1).where(english[:, None], gibberish)
        offsets, sentence = np.arange(2 * count + 1), (said @ rotation).numpy()
        extra = {
            "text:clip": Padded.of((clip + 0.1 * normal(2 * count, 16)).numpy(), offsets, text),
            "text:sentence": Padded.of(sentence, offsets, text),
            "tokens": Packed.of(sentence.repeat(2, 0), 2 * offsets, text),
            "spans": Padded.of(np.full(2 * count, 2), offsets, text),
            "items": torch.stack([image, text], 1),
        }
        vectors = (meaning + 0.5 * normal(count, 16))[image]
        return Rows(vectors, image, torch.ones(2 * count, 1, dtype=bool), extra=extra, texts=text), english

    (train, english), (val, _) = rows(300), rows(100)
    sizes = {"text:clip": 16} if tower else {}
    sizes |= {"text:sentence": 20, "tokens:sentence": 20}
    problem = Problem("retrieval", "recall-at-1", ("YES",), (600,), 600, ("clip",), (16,), sizes=sizes)
    return Data(replace(problem, towers=("clip",) * tower), train, val, english=english)


def fitted(name, data, **settings):
    return fit_head(RETRIEVERS[name], RETRIEVERS[name].Config(**settings), data, 0).head


def recall(name, data, **settings):
    return validation_score(fitted(name, data, **settings), data.val)


def test_auto_gains_most_where_the_tower_knows_least_and_loses_nothing_where_it_knows_all():
    gains = [recall("auto", data) - recall("cosine", data) for data in (captioned(), captioned(known=0.4))]
    assert gains[0] > -0.03
    assert gains[1] > 0.4


def test_auto_needs_no_tower_and_reads_languages_that_the_tower_does_not():
    assert recall("auto", captioned(tower=False)) > 0.6
    mixed = captioned(foreign=0.5)
    assert recall("auto", mixed) > 0.85 > 0.65 > recall("cosine", mixed)


@pytest.mark.parametrize("instructor", [False, True])
def test_igfe_learns_from_captions_alone(instructor):
    settings = {"width": 32, "precision": "fp32", "lr": 1e-2, "epochs": 6, "aligned": False, "noise": 0, "keep": "last"}
    assert recall("igfe", captioned(tower=False), instructor=instructor, **settings) > 0.4  # chance is 0.01


@pytest.mark.parametrize("aligned", ["auto", True])
def test_igfe_starts_from_the_other_voters_ranking(aligned):
    data = captioned(known=0.6)
    fit = fit_head(RETRIEVERS["igfe"], RETRIEVERS["igfe"].Config(aligned=aligned, epochs=1), data, 0)
    assert fit.curve[0].val == pytest.approx(recall("auto" if aligned == "auto" else "cosine", data))
    sides = galleries.Side.images(fit.head, data.val), galleries.Side.texts(fit.head, data.val)
    own = sides[0].pair_scores(data.val.image_ids, sides[1], data.val.texts)
    assert_allclose(own, score_rows(fit.head, data.val)[:, 0], atol=1e-3)


def test_blocks_change_no_rank_and_ties_count_against_the_model(monkeypatch):
    data = captioned()
    head = fitted("cosine", data)
    whole = ranked_rows(head, data.val)
    monkeypatch.setattr(galleries, "CELLS_AT_ONCE", 700)
    assert (ranked_rows(head, data.val) == whole).all()
    alike = replace(data.val, image=data.val.image[:1].expand(200, -1))
    assert (ranked_rows(head, alike)[:, 0] == 11).all()


@pytest.fixture(scope="module")
def album(tmp_path_factory, tiny_hf_clip, tiny_bert):
    """40 images with three captions each. Two test images share a caption."""
    folder, random, rows = tmp_path_factory.mktemp("captions"), np.random.default_rng(0), []
    words = ["rose", "smoke", "fish", "bread", "pipe", "lemon", "horse"]
    for number in range(40):
        Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).resize((40, 40)).save(folder / f"{number}.png")
        for place, language in enumerate(("en", "en", "de")):
            text = " ".join(words[int(digit)] for digit in np.base_repr(49 + 3 * number + place, 7))
            rows.append((f"{number}.png", text, language, ("train", "test", "train", "test", "val")[number % 5]))
    table = pd.DataFrame(rows, columns=["image", "text", "language", "split"])
    table.loc[[3, 9], "text"] = "<b>a pipe</b>"
    table.to_csv(folder / "t.csv", index=False)
    options = {"backbones": tiny_hf_clip, "text": tiny_bert, "precision": "fp32", "device": "cpu"}
    return featcache.extract(folder / "t.csv", folder / "cache", **options)


@pytest.fixture(scope="module")
def run(album):
    settings = {"epochs": 1, "keep": "last"}
    return featcache.train_heads(album, ["cosine", "auto", "igfe"], settings=settings, seeds=1, out=album.root / "run")


def scored(model, rows, root):
    matches = pd.crosstab(rows["image"], rows["text"]) > 0
    return model.similarity(matches.index, matches.columns, root=root), matches


@pytest.mark.parametrize("variant", ["cosine", "auto"])
def test_the_table_has_the_recalls_of_the_stored_models_similarity(album, run, variant):
    test = album.table[album.table["split"] == "test"]
    similarity, matches = scored(featcache.load_model(run, variant), test, album.root)
    expected = recalls(similarity, matches.to_numpy())
    assert_allclose(run.results.loc[variant, SCORES], expected)
    assert run.results.loc[variant, "mean-recall"] == pytest.approx(np.mean(expected))
    assert "a gallery of 16 images and 47 texts" in (run.path / "results.md").read_text()


def test_a_part_of_the_queries_is_ranked_against_the_whole_gallery(album, run):
    test = album.table[album.table["split"] == "test"]
    similarity, matches = scored(featcache.load_model(run, "cosine"), test, album.root)
    german = matches.columns.isin(test["text"][test["language"] == "de"])
    similarity[matches.to_numpy() & ~german] = -np.inf
    expected = recalls(similarity, matches.to_numpy() & german)
    assert_allclose([100 * run.variant("cosine").by_group["de"][name].mean for name in SCORES], expected)


def test_igfes_shortlist_changes_nothing_in_a_gallery_that_is_shorter(album, run):
    similarity, matches = scored(featcache.load_model(run, "igfe"), album.table.query("split == 'test'"), album.root)
    assert_allclose(run.results.loc["igfe", SCORES[:3]], recalls(similarity, matches.to_numpy())[:3])


def test_cosine_is_the_towers_and_repeats_keep_their_places(album, run):
    rows, (name,) = [3, 0, 3], album.backbones
    images, texts = album.table["image"][rows], [*album.table["text"][[5, 5]], f" {album.table['text'][0]} "]
    stored = normalize(album.text_vectors(name, [text.strip() for text in texts])[0])
    similarity = featcache.load_model(run, "cosine").similarity(images, texts, root=album.root)
    assert_allclose(similarity, normalize(album.features(rows=rows)) @ stored.T, atol=1e-5)


@pytest.mark.parametrize(
    ("images", "texts", "cause"),
    [("0.png", [], "empty"), ("0.png", [" "], "Text 0"), (["0.png", "1.png", "gone.png"], "a", "gone.png")],
)
def test_similarity_names_a_bad_input(album, run, images, texts, cause):
    with pytest.raises(FeatcacheError, match=cause):
        featcache.load_model(run).similarity(images, texts, root=album.root)


def test_predict_gives_each_pair_its_similarity_whatever_its_label(album, run):
    rows, model = album.table[:4].assign(label=["YES", "NO"] * 2), featcache.load_model(run, "auto")
    predicted = model.predict(rows, root=album.root)["prediction"].astype(float)
    assert_allclose(predicted, model.similarity(rows["image"], rows["text"], root=album.root).diagonal(), atol=1e-3)


def test_with_folds_each_fold_is_its_own_gallery(album, tmp_path):
    table = album.table.query("split != 'test'")
    run = featcache.train_heads(album, "cosine", table=table, folds=3, out=tmp_path / "run")
    assert (run.record.rows["images"], run.results.loc["cosine", "to-image-10"]) == (8, 100)
    assert "in each fold" in (run.path / "report.html").read_text()


def test_the_report_shows_queries_with_their_results_as_text(album, run, tmp_path):
    from featcache.heads.reports.evidence import Evidence
    from featcache.heads.reports.queries import example_queries

    test = album.table.query("split == 'test'")
    similarity, matches = scored(featcache.load_model(run, "cosine"), test, album.root)
    scores = pd.DataFrame(similarity, matches.index, matches.columns)
    queries = example_queries(Evidence(run, "cosine").winner)
    for side, frame, right in (("text", scores, matches), ("image", scores.T, matches.T)):
        for query in queries[side]:
            assert query.results == list(right[query.item][frame[query.item].nlargest(5).index].items())
    page = featcache.report(run, out=tmp_path / "page.html", variant="cosine").path.read_text()
    assert page.count("data:image/jpeg") > 15
    assert "<b>a pipe" not in page


@pytest.mark.parametrize("variant", ["auto", "igfe"])
def test_search_ranks_by_the_runs_similarity(album, run, variant):
    model, images = featcache.load_model(run, variant), album.table["image"].unique()
    searcher, texts = featcache.Searcher(album, model), album.table["text"].unique()
    expected = pd.Series(model.similarity(images, "a new horse", root=album.root)[:, 0], images).nlargest(40)
    found = searcher.search("a new horse", top=99)
    assert found["image"].tolist() == expected.index.tolist()
    assert_allclose(found["score"], expected, atol=1e-3)
    best = searcher.search(album.root / "7.png", texts=True, top=len(texts))["text"][0]
    assert best == texts[model.similarity("7.png", texts, root=album.root).argmax()]
    assert searcher.search(Image.open(album.root / "7.png"))["image"][0] == "7.png"


def test_a_folder_without_texts_is_searched_by_text_and_by_a_cached_image_that_is_gone(album, tiny_hf_clip, tmp_path):
    folder = shutil.copytree(album.root, tmp_path / "images", ignore=shutil.ignore_patterns("cache", "run", "*.csv"))
    cache = featcache.extract(folder, tmp_path / "cache", backbones=tiny_hf_clip, precision="fp32")
    shutil.rmtree(folder)
    assert not cache.text_encoders
    printed = CliRunner().invoke(app, ["search", str(cache.path), "a rose", "--top", "3", "--json"]).stdout
    found, expected = pd.DataFrame(json.loads(printed)), featcache.search(album, "a rose", top=3)
    assert found["image"].tolist() == expected["image"].tolist()
    assert featcache.search(cache, "5.png").loc[0, ["image", "score"]].tolist() == ["5.png", pytest.approx(1)]


def test_a_run_for_yes_and_no_searches_too(pair_cache):
    cache = pair_cache()
    model, images = featcache.load_model(featcache.train_heads(cache, "auto")), cache.table["image"].unique()
    pairs = pd.DataFrame({"image": images, "text": "a lemon"})
    logits = model.similarity(images, "a lemon", root=cache.root)[:, 0]
    assert_allclose(
        1 / (1 + np.exp(-logits)), model.predict(pairs, root=cache.root, scores=True)["score:YES"], atol=1e-4
    )
    assert featcache.search(cache, "a lemon", run=model)["image"][0] == images[logits.argmax()]


def test_adapters_are_trained_for_retrieval(album, tmp_path):
    cache = shutil.copytree(album.path, tmp_path / "cache")
    run = featcache.finetune(cache, settings={"epochs": 1}, out=tmp_path / "run")
    test = album.table.query("split == 'test'")
    similarity, matches = scored(tuned := featcache.load_model(run, "auto-tuned"), test, album.root)
    assert_allclose(run.results.loc["auto-tuned", SCORES], recalls(similarity, matches.to_numpy()), atol=7)
    assert not np.allclose(similarity, scored(featcache.load_model(run, "auto-frozen"), test, album.root)[0])
    assert featcache.search(cache, "1.png", run=tuned)["image"][0] == "1.png"
    with pytest.raises(FeatcacheError, match="only auto"):
        featcache.finetune(cache, "igfe")


@pytest.mark.parametrize("images", [1, 2, 5])
def test_a_handful_of_pairs_trains(album, tmp_path, images):
    table = album.table[: 3 * images].assign(split="train")
    run = featcache.train_heads(album, ["auto", "igfe"], table=table, seeds=1, out=tmp_path / "run")
    assert np.isfinite(featcache.load_model(run, "auto").similarity("9.png", "a rose", root=album.root)).all()
    assert not any(result.failure for result in run.record.results)


def test_captioned_images_can_be_given_classes_later_and_classified(album, tmp_path):
    table = pd.DataFrame({"image": album.table["image"].unique(), "label": ["cat", "dog"] * 20})
    run = featcache.train_heads(album, "auto", table=table, out=tmp_path / "run")
    assert (run.record.task, run.record.rows["train"]) == ("single", 16)
    assert set(featcache.load_model(run).predict(cache=album)["prediction"]) == {"cat", "dog"}


@pytest.mark.parametrize("columns", [["image"], ["image", "split"], ["image", "text"]])
def test_a_table_without_labels_picks_among_the_pairs(album, pair_cache, tmp_path, columns):
    for name, cache in (("captions", album), ("pairs", pair_cache())):
        rows = cache.table[cache.table["image"] != "0.png"]
        run = featcache.train_heads(cache, "cosine", table=rows[columns].drop_duplicates(), out=tmp_path / name)
        assert (run.record.task, run.record.rows["train"]) == (cache.task, (rows["split"] == "train").sum())


def test_unlabelled_captioned_images_are_still_unlabelled_to_a_classifier(album, tiny_hf_clip, tmp_path):
    captions = album.table.drop_duplicates("image")[["image", "text"]].reset_index(drop=True)
    options = {"backbones": tiny_hf_clip, "root": album.root, "precision": "fp32"}
    labelled = captions.assign(label=["cat"] * 32 + ["dog"] * 4 + ["owl"] * 4)
    cache = featcache.extract(captions, tmp_path / "cache", **options)
    direct = featcache.extract(labelled, tmp_path / "direct", **options)
    assert (
        len(
            featcache.load_model(featcache.train_heads(direct, "auto", out=tmp_path / "a")).predict(
                cache=cache, split="test"
            )
        )
        == 40
    )

    run = featcache.train_heads(cache, "auto", table=labelled[["image", "label"]], out=tmp_path / "b")
    assert set(run.predictions()["image"]) == set(direct.table.query("split == 'test'")["image"])
    partly = cache.table.assign(label=labelled["label"].where(labelled.index > 9, cache.table["label"]))
    assert featcache.train_heads(cache, "auto", table=partly, out=tmp_path / "c").record.classes == [
        "cat",
        "dog",
        "owl",
    ]
    CliRunner().invoke(app, ["export", str(cache.path), str(tmp_path / "t.csv")])
    assert pd.read_csv(tmp_path / "t.csv")["label"].isna().all()
    assert featcache.audit(cache, label_next=5).table["label_next"].count() == 5
    assert featcache.extract(labelled, cache.path, **options).table["split"].equals(direct.table["split"])


@pytest.mark.parametrize("variant", ["auto", "igfe"])
def test_explain_gives_a_map_and_the_similarity(album, run, variant):
    [one] = featcache.explain(run, album.root / "1.png", texts="a rose", variant=variant)
    expected = featcache.load_model(run, variant).similarity(album.root / "1.png", "a rose").item()
    assert float(one.label.removeprefix("similarity ")) == pytest.approx(expected, abs=0.05)
    assert np.nanmax(one.maps["prediction"]) in (0, 1)


def test_the_papers_ablation_leaves_out_the_losses_and_its_table_has_both_directions(album, tmp_path):
    run = featcache.train_heads(album, preset="igfe-ablation", seeds=1, settings={"epochs": 1}, out=tmp_path / "run")
    assert run.results.index.tolist() == ["paper-model", "no-instructor"]
    assert all(title in (run.path / "results.tex").read_text() for title in ("Image R@1", "Text R@1"))


def test_the_manuals_own_head_learns_with_the_default_loss():
    data = captioned(known=0.2)
    kind = find_head(Path(__file__).parents[3] / "docs/examples/two_maps.py", data.problem.task).kind
    head = fit_head(kind, kind.Config(epochs=10, lr=1e-2), data, 0).head
    assert validation_score(head, data.val) > 0.7 > 0.3 > recall("cosine", data)


def test_a_table_of_captions_may_pair_the_cached_images_and_texts_anew(album, tmp_path):
    table = album.table.query("split == 'test'")[["image", "text", "split"]]
    table["text"] = np.roll(table["text"], 3)
    run = featcache.train_heads(album, table=table, out=tmp_path / "run")
    assert run.predictions(["image", "text"]).to_numpy().tolist() == table[["image", "text"]].to_numpy().tolist()


def test_cosine_scores_a_table_that_is_all_test(album, run, tmp_path):
    table = album.table.query("split == 'test'")
    alone = featcache.train_heads(album, table=table, out=tmp_path / "run")
    assert (alone.results.index.tolist(), alone.record.rows["train"]) == (["cosine"], 0)
    assert_allclose(alone.results.loc["cosine", SCORES], run.results.loc["cosine", SCORES])
    assert (alone.path / "report.html").exists()
    with pytest.raises(FeatcacheError, match="every row is in test"):
        featcache.train_heads(album, "auto", table=table)
    with pytest.raises(FeatcacheError, match="every row is in test"):
        featcache.finetune(album, table=table)
