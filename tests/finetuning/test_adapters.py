"""Adapters: in each library's transformers, in training, and in the runs that hold them."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import featcache
from featcache import FeatcacheError
from featcache.accel.training_attention import PlainAttention
from featcache.encoders import adapters, load_backbone
from featcache.encoders.blocks import blocks
from featcache.encoders.encoder import Backbone
from featcache.encoders.preprocessing import Preprocessing, sample_image
from featcache.encoders.runtime.image_engine import ImageEngine
from featcache.encoders.saving_encoders import save_adapters, save_backbone
from featcache.heads.batch import Problem, Rows
from featcache.heads.finetuning import image_loader
from featcache.heads.finetuning.epoch_rows import EpochRows
from featcache.heads.finetuning.live_adapters import _loose_patches
from featcache.heads.finetuning.trainer import LiveTrainer
from featcache.progress import Progress

QUICK = {"epochs": 2, "batch_size": 8, "backbone_lr": 1e-2}


class Notes(Progress):
    def __init__(self):
        self.text = ""

    def note(self, message):
        self.text += message + "\n"


@pytest.fixture(scope="module")
def clip_cache(album, tiny_clip):
    return featcache.extract(album / "labels.csv", album / "clip", backbones=tiny_clip).path


@pytest.fixture
def cache(clip_cache, tmp_path):
    return shutil.copytree(clip_cache, tmp_path / "cache", ignore=shutil.ignore_patterns("stages"))


@pytest.fixture(scope="module")
def adapted(clip_cache, tmp_path_factory):
    return featcache.finetune(clip_cache, settings=QUICK, out=tmp_path_factory.mktemp("adapted") / "tuned")


def vectors(backbone):
    with torch.no_grad():
        return backbone.forward(backbone.module, backbone.preprocessing(sample_image(3))[None], False)[0]


def with_random_adapters(name):
    backbone = load_backbone(name)
    adapters.add_adapters(backbone.module, 4)
    before = vectors(backbone)
    for weight in adapters.adapters_of(backbone.module).parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return backbone, before


@pytest.mark.parametrize("model", ["tiny_clip", "tiny_hf_vit", "tiny_hf_clip"])
@pytest.mark.parametrize("save", [save_adapters, save_backbone])
def test_adapters_start_as_no_change_and_load_as_they_were_saved(model, save, request, tmp_path):
    plain = load_backbone(name := request.getfixturevalue(model))
    backbone, at_start = with_random_adapters(name)
    torch.testing.assert_close(at_start, vectors(plain))
    assert not torch.allclose(vectors(backbone), at_start, atol=1e-2)
    save(backbone, tmp_path / "saved")
    again = load_backbone(str(tmp_path / "saved"))
    torch.testing.assert_close(vectors(again), vectors(backbone))
    assert len(blocks(again.module)) == len(adapters.adapters_of(again.module)) == len(plain.sample_blocks)
    assert again.identity != plain.identity


def test_an_adapter_is_beside_the_mlp_and_the_middle_layers_include_it(tiny_clip):
    backbone = with_random_adapters(tiny_clip)[0]
    block, tokens = blocks(backbone.module)[0], torch.randn(2, 5, 32)
    attended, adapter = tokens + block.attention(block.ln_1(tokens)), block.adapter
    beside = adapter.scale * adapter.up(adapter.down(adapter.norm(attended)).relu())
    torch.testing.assert_close(block(tokens), attended + block.mlp(block.ln_2(attended)) + beside)
    assert not torch.allclose(backbone.sample_blocks[0].states, load_backbone(tiny_clip).sample_blocks[0].states)


@pytest.mark.parametrize(
    ("architecture", "options", "adaptable", "loose"),
    [
        ("vit_tiny_patch16_224", {"depth": 2, "img_size": 64, "reg_tokens": 2}, True, 16),
        ("eva02_tiny_patch14_224", {"depth": 2, "img_size": 56}, True, 0),  # rotary positions
        ("swin_tiny_patch4_window7_224", {"depths": (1, 1), "num_heads": (3, 6), "img_size": 56}, True, 0),
        ("convnext_atto", {}, False, 0),
        ("resnet10t", {}, False, 0),
    ],
)
def test_patches_are_dropped_only_where_their_order_does_not_matter(architecture, options, adaptable, loose):
    module, side = timm.create_model(architecture, num_classes=0, **options).eval(), options.get("img_size", 64)
    featcache.encoders.blocks.watch(module)
    steps = Preprocessing((side, side), (side, side), "squash", "bicubic", (0.5,) * 3, (0.5,) * 3)
    backbone = Backbone("", "", "", (), module, lambda model, pixels, _: (model(pixels), None), steps)
    assert adapters.adaptable(module) == adaptable
    adapters.add_adapters(module, 2)
    assert _loose_patches(backbone) == loose


def test_plain_attention_gives_the_fused_kernels_values_and_gradients():
    layer, tokens = torch.nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(3, 5, 8, requires_grad=True)

    def compute():
        masked = F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)
        result = layer(tokens, tokens, tokens, need_weights=False)[0] + masked
        return result, torch.autograd.grad(result.square().sum(), tokens)

    expected = compute()
    with PlainAttention():
        torch.testing.assert_close(compute(), expected)


def test_large_classes_take_turns_and_the_prior_is_an_epochs():
    counts = (50, 7, 3)
    labels = F.one_hot(torch.repeat_interleave(torch.tensor(counts))).bool()
    problem = Problem("single", "accuracy", ("a", "b", "c"), counts, 60, (), ())
    caps = [EpochRows(Rows(labels, torch.arange(60) % images, labels), problem, "auto", 0).count for images in (60, 20)]
    assert caps == [60, 40]
    rows = EpochRows(Rows(labels, torch.arange(60), labels), problem, 10, 0)
    assert (rows.count, rows.problem.counts, rows.problem.rows) == (20, (10, 7, 3), 20)
    assert torch.cat([rows.of(epoch) for epoch in range(1, 6)]).bincount().tolist() == [1] * 50 + [5] * 10


def test_the_run_holds_only_adapters_and_predicts_what_it_recorded(adapted, clip_cache, album, predicts_as_recorded):
    assert adapted.results.index.tolist() == ["auto-frozen", "auto-tuned"]
    assert adapted.variant().kept.val == max(result.kept.val for result in adapted.record.results)
    folder = adapted.path / "backbones" / "tiny_clip"
    assert [file.name for file in folder.glob("*.safetensors")] == ["adapters.safetensors"]
    assert load_file(folder / "adapters.safetensors")["0.up.weight"].any()
    assert "middle layers" in adapted.variant("auto-tuned").uses
    assert not list(clip_cache.glob("stages/checkpoint*"))
    assert featcache.open_cache(clip_cache).backbones == ["tiny_clip"]
    predicts_as_recorded(adapted.path, cache=clip_cache)
    predicts_as_recorded(adapted.path, data=album / "labels.csv")


def weighing(run, name):
    """A variant's weights of the layers, and its base learners' weights without the calibration's scale."""
    fitted = load_file(run.folder(run.variant(name)) / "weights.safetensors")
    learners = torch.stack([value for key, value in sorted(fitted.items()) if key.startswith("weight/")])
    return fitted["layer_mixer.weights"], learners / learners.sum(), fitted["0/penalty"]


def test_no_weight_is_chosen_on_rows_that_the_adapters_learned(adapted, cache, album, tmp_path):
    torch.testing.assert_close(weighing(adapted, "auto-tuned"), weighing(adapted, "auto-frozen"))
    featcache.extract(album / "labels.csv", cache, backbones=adapted.path)
    both = featcache.train_heads(cache, "auto", backbones=["tiny_clip", "tuned"], out=tmp_path / "both")
    torch.testing.assert_close(*(weighing(both, f"auto@{name}")[::2] for name in ("tuned", "tiny_clip")))
    assert not any("has learned" in note for note in both.record.notes)
    with pytest.raises(FeatcacheError, match="learned the labels that a draw would leave out"):
        featcache.train_heads(cache, "auto", shots=2, out=tmp_path / "few")
    alone = featcache.extract(album / "labels.csv", tmp_path / "alone", backbones=adapted.path)
    assert any("has learned" in note for note in featcache.train_heads(alone, "auto", out=tmp_path / "a").record.notes)


def test_without_validation_rows_the_held_out_ones_are_never_learned(cache, album, tmp_path, monkeypatch):
    table, trainings = pd.read_csv(album / "labels.csv").replace({"split": {"val": "train"}}), []
    monkeypatch.setattr(LiveTrainer, "run", lambda self, run=LiveTrainer.run: trainings.append(self) or run(self))
    run = featcache.finetune(cache, table=table, settings=QUICK, out=tmp_path / "run")
    learned = (run.path / "backbones/tiny_clip/training-pictures.keys").read_text().split()
    assert (run.record.validation, run.record.rows["train"]) == ("hold-out", 32)
    assert [len(trainer.data.train) for trainer in trainings] == [len(learned)] == [32 - run.record.rows["val"]]
    assert featcache.load_model(run, "auto-tuned").head.problem.rows == 32


def test_unlabelled_rows_are_not_encoded(cache, album, tmp_path):
    table = pd.read_csv(album / "labels.csv")
    table.loc[0, "label"] = ""
    run = featcache.finetune(cache, table=table, settings=QUICK, out=tmp_path / "run", progress=(notes := Notes()))
    assert "encoding the 39 rows" in notes.text
    assert run.record.rows["train"] == 23


def test_a_backbone_that_learned_other_images_or_nothing_counts_as_untuned(adapted, album, tmp_path):
    table = pd.read_csv(album / "labels.csv")
    others = table[table["split"] != "train"].assign(split=["train", "train", "train", "val"] * 4)
    unchanged = shutil.copytree(adapted.path / "backbones/tiny_clip", tmp_path / "unchanged")
    (unchanged / "untuned.identity").write_text(load_backbone(str(unchanged)).identity)
    for name, rows, backbone in (("a", others, adapted.path), ("b", table, unchanged)):
        cache = featcache.extract(rows, tmp_path / name, root=album, backbones=backbone)
        run = featcache.train_heads(cache, "auto", out=tmp_path / f"run-{name}")
        assert not any("has learned" in note for note in run.record.notes)
        assert len(weighing(run, "auto")[0].unique()) > 2  # learned, and not left equal


def test_predict_encodes_only_what_a_cache_lacks(
    album, tiny_clip, tiny_timm, tmp_path, monkeypatch, predicts_as_recorded
):
    path, table = tmp_path / "cache", album / "labels.csv"
    featcache.extract(table, path, backbones=[tiny_clip, tiny_timm], layers="1")
    featcache.import_features(table, {"x": np.random.default_rng(0).normal(size=(40, 3))}, path)
    run, encoded, encode = featcache.finetune(path, settings=QUICK, out=tmp_path / "run"), [], ImageEngine.encode
    monkeypatch.setattr(ImageEngine, "encode", lambda self, *rest: encoded.extend(self.runners) or encode(self, *rest))
    predicts_as_recorded(run.path, cache=path)
    cache = featcache.extract(table, path, backbones=run.path)
    assert cache.encoder("run").extras == cache.encoder("tiny_clip").extras
    predicts_as_recorded(run.path, cache=path)
    assert encoded == ["tiny_clip", "run"]
    featcache.extract(table, path, backbones=run.path, layers="none")
    predicts_as_recorded(run.path, cache=path)


def test_from_a_runs_auto_and_beside_a_backbone_with_the_runs_name(
    adapted, album, tiny_clip, tmp_path, predicts_as_recorded
):
    cache = featcache.extract(album / "labels.csv", tmp_path / "c", backbones=[tiny_clip, adapted.path], layers="none")
    start = featcache.train_heads(cache, "auto", out=tmp_path / "start")
    run = featcache.finetune(cache, start=start, settings=QUICK | {"adapt": "tiny_clip"}, out=tmp_path / "tuned")
    predicts_as_recorded(run.path, data=album / "labels.csv")


@pytest.mark.parametrize("setting", [{"stages": "one"}, {"batch_norm": "frozen"}, {"keep": "best"}, {"unfreeze": 1}])
def test_a_setting_that_adapters_for_auto_lack_trains_the_usual_head(setting, cache, tmp_path):
    run = featcache.finetune(cache, settings={"epochs": 1} | setting, out=tmp_path / "run")
    assert run.variant("cmltnet-tuned").tuning.settings["unfreeze"] != "adapters"


def test_multi_label(album, tiny_hf_vit, tmp_path, predicts_as_recorded):
    table = pd.read_csv(album / "labels.csv").assign(label=lambda frame: frame["words"]).drop(columns="words")
    cache = featcache.extract(table, tmp_path / "cache", root=album, backbones=tiny_hf_vit, text="none")
    run = featcache.finetune(cache, settings=QUICK | {"class_rows": 4}, out=tmp_path / "run")
    assert run.record.task == "multi"
    predicts_as_recorded(run.path, cache=cache)


@pytest.mark.parametrize("model", ["tiny_hf_clip", "tiny_hf_vit"])
def test_pairs_with_a_tower_and_without(model, album, tiny_bert, request, tmp_path, predicts_as_recorded):
    backbone = request.getfixturevalue(model)
    cache = featcache.extract(album / "pairs.csv", tmp_path / "cache", backbones=backbone, text=tiny_bert)
    run = featcache.finetune(cache, settings=QUICK | {"epochs": 5, "backbone_lr": 3e-3}, out=tmp_path / "run")
    losses = [point.loss for point in run.variant("auto-tuned").kept.curve]
    assert losses[-1] < losses[0]
    predicts_as_recorded(run.path, cache=cache)


def test_of_several_backbones_it_says_which_it_tunes(
    album, tiny_timm, tiny_clip, tiny_hf_vit, tmp_path, predicts_as_recorded
):
    cache = featcache.extract(album / "labels.csv", tmp_path / "c", backbones=[tiny_timm, tiny_clip, tiny_hf_vit])
    run = featcache.finetune(cache, settings=QUICK, out=tmp_path / "run", progress=(notes := Notes()))
    [tuned] = run.variant("auto-tuned").tuning.backbones
    assert f"Tuning {tuned.name}, the transformer that is best on validation" in notes.text
    assert notes.text.index("Training will take about") < notes.text.index("Epoch 2 of 2")
    assert run.variant("auto-tuned").backbones == cache.backbones
    predicts_as_recorded(run.path, cache=cache)
    other = ({"tiny_clip", "tiny_hf_vit"} - {tuned.name}).pop()
    run = featcache.finetune(cache, settings=QUICK | {"adapt": other}, out=tmp_path / "other")
    assert [path.name for path in (run.path / "backbones").iterdir()] == [other]


def test_a_kill_in_training_or_after_encoding_loses_no_work(adapted, cache, tmp_path, monkeypatch, tuned_weights):
    epoch, encode, seen = LiveTrainer._epoch, ImageEngine.encode, []

    def dying(trainer, number):
        seen.append(number)
        if seen == [1, 2]:
            raise KeyboardInterrupt
        return epoch(trainer, number)

    def encoding(*arguments):
        seen.append("encode")
        yield from encode(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(LiveTrainer, "_epoch", dying)
    monkeypatch.setattr(ImageEngine, "encode", encoding)
    monkeypatch.setattr(image_loader, "HELD_BYTES", 30_000)  # and the result does not depend on the memory
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            featcache.finetune(cache, settings=QUICK, out=tmp_path / "run")
    run = featcache.finetune(cache, settings=QUICK, out=tmp_path / "run")
    assert seen == [1, 2, 2, "encode"]
    torch.testing.assert_close(tuned_weights(run.path), tuned_weights(adapted.path), atol=0, rtol=0)


def test_any_trained_head_can_train_adapters_and_they_can_be_tuned_further(
    cache, album, tmp_path, predicts_as_recorded
):
    run = featcache.finetune(cache, "cmltnet", unfreeze="adapters", settings=QUICK | {"width": 8}, out=tmp_path / "a")
    assert run.results.index.tolist() == ["cmltnet-frozen", "cmltnet-tuned", "auto-frozen", "auto-tuned"]
    base = featcache.extract(album / "labels.csv", cache, backbones=run.path).encoder("tiny_clip").identity
    for name, head in (("b", None), ("c", "linear")):
        further = featcache.finetune(cache, head, backbones="a", settings=QUICK, out=tmp_path / name)
        assert (further.path / "backbones/a/untuned.identity").read_text() == base
    shutil.rmtree(run.path)
    for name in "bc":
        predicts_as_recorded(tmp_path / name, cache=cache)


def test_lift(cache, album, tmp_path, monkeypatch, predicts_as_recorded):
    starts, train = [], LiveTrainer.run

    def watched(trainer):
        starts.append((trainer.head.classes.weight.detach().clone(), trainer))
        return train(trainer)

    monkeypatch.setattr(LiveTrainer, "run", watched)
    run = featcache.finetune(cache, recipe="lift", settings={"epochs": 2}, out=tmp_path / "run")
    [(start, trainer)] = starts
    names = featcache.open_cache(cache).class_vectors("tiny_clip", trainer.head.problem.classes)[0]
    np.testing.assert_allclose(start.cpu(), names / np.linalg.norm(names, axis=1, keepdims=True), atol=1e-6)
    assert (type(trainer.optimizer.torch), trainer.live.encoders.patches) == (torch.optim.SGD, {})
    assert run.results.index.tolist() == ["lift-tuned"]
    saved = load_backbone(str(run.path / "backbones/tiny_clip"))
    assert saved.preprocessing.size == (32 + 24, 32 + 24)
    assert adapters.adapters_of(saved.module)[0].down.out_features == 1
    with pytest.raises(FeatcacheError, match="No feature map"):
        featcache.explain(run, album / "0.png")
    featcache.extract(album / "labels.csv", cache, backbones=run.path)
    with pytest.raises(FeatcacheError, match="cannot train further"):
        featcache.finetune(cache, backbones="run", out=tmp_path / "more")
    predicts_as_recorded(run.path, cache=cache)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"source": "/no/such/model"}, "belong to the model '/no/such/model', which is not there"),
        ({"identity": "other"}, "trained on other weights"),
        ({"source": "hf:stranger/model"}, "if you trust it, add --download"),
        ({"source": None}, r"base\.json is damaged"),
    ],
)
def test_a_base_model_that_is_not_the_right_one_is_named(change, message, adapted, album, tmp_path):
    file = shutil.copytree(adapted.path, tmp_path / "run") / "backbones/tiny_clip/base.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(FeatcacheError, match=message):
        featcache.load_model(tmp_path / "run", "auto-tuned").predict(album / "0.png")
    with pytest.raises(FeatcacheError, match=message):
        featcache.extract(album / "labels.csv", tmp_path / "cache", backbones=tmp_path / "run")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head": "auto", "unfreeze": "all"}, "only adapters train"),
        ({"head": "linear", "settings": {"patches": 0.5}}, "only with --unfreeze adapters"),
        ({"head": "auto", "settings": {"keep": "best"}}, "not validated as they train"),
        ({"recipe": "lift", "settings": {"layers": "auto"}}, "five_crops=false"),
        ({"head": "auto", "settings": {"size": 48}}, "only without --unfreeze adapters"),
        ({"settings": {"adapt": "tiny_clap"}}, "did you mean 'tiny_clip'"),
        ({"settings": {"adapter_widht": 4}}, "did you mean 'adapter_width'"),
        ({"recipe": "lift", "head": "linear"}, "a head of its own"),
        ({"recipe": "lyft"}, "did you mean 'lift'"),
        ({"head": "zero-shot"}, "closed-form"),
    ],
)
def test_a_mistake_gets_a_sentence(options, message, cache, tmp_path):
    with pytest.raises(FeatcacheError, match=message):
        featcache.finetune(cache, out=tmp_path / "run", **options)
