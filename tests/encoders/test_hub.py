"""Revisions, partial downloads, and who may start a download. The Hub is a stand-in that copies folders."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import featcache
from featcache import FeatcacheError
from featcache.encoders import load_backbone, load_text_encoder, parse_name
from featcache.encoders.names import SHORT_NAMES

FIRST, SECOND = "1" * 40, "2" * 40


class Hub:
    """Every repository has the same commits, each of which is a folder."""

    def __init__(self, home):
        self.home, self.commits, self.refs, self.calls = home, {}, {"main": FIRST}, 0

    def commit(self, revision):
        if constants.HF_HUB_OFFLINE:
            raise huggingface_hub.errors.OfflineModeIsEnabled
        self.calls += 1
        return self.refs.get(revision or "main", revision)

    def list_repo_files(self, repo, revision=None):
        folder = Path(self.commits[self.commit(revision)])
        return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]

    def snapshot_download(self, repo, allow_patterns, revision=None):
        commit, home = self.commit(revision), self.home / "hub" / f"models--{repo.replace('/', '--')}"
        (home / "refs").mkdir(parents=True, exist_ok=True)
        if revision != commit:
            (home / "refs" / (revision or "main")).write_text(commit)
        for name in allow_patterns:
            (file := home / "snapshots" / commit / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(self.commits[commit], name), file)
        return home / "snapshots" / commit

    def hf_hub_download(self, repo, name, revision=None):
        return self.snapshot_download(repo, [name], revision) / name

    def forget(self):
        """As on another machine."""
        shutil.rmtree(self.home)
        self.calls = 0


@pytest.fixture
def hub(tmp_path, monkeypatch, tiny_timm):
    hub = Hub(tmp_path / "huggingface")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.home / "hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(hub.home / "assets"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for name in ("list_repo_files", "snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    later = shutil.copytree(tiny_timm, tmp_path / "later")
    weights = load_file(Path(tiny_timm, "model.safetensors"))
    save_file(weights | {"conv1.weight": -weights["conv1.weight"]}, later / "model.safetensors")
    hub.commits = {FIRST: tiny_timm, SECOND: later}
    return hub


def trained(table, folder, backbone):
    cache = featcache.extract(table, folder / "cache", backbones=backbone)
    return cache, featcache.train_heads(cache, heads="linear", seeds=1, out=folder / "run")


def test_a_model_is_fetched_once_without_its_code_and_then_needs_no_network(hub, tiny_timm, tmp_path):
    hub.commits[FIRST] = folder = shutil.copytree(tiny_timm, tmp_path / "repo")
    for name in ("modeling.py", "pytorch_model.bin"):
        (folder / name).touch()
    assert {load_backbone("hf:someone/model").identity for _ in range(2)} == {load_backbone(tiny_timm).identity}
    assert hub.calls == 2
    assert {file.name for file in hub.home.glob("hub/*/snapshots/*/*")} == {"config.json", "model.safetensors"}
    with pytest.raises(FeatcacheError, match="check the name"):
        load_backbone("hf:someone/model@v9")


@pytest.mark.parametrize("name", ["hf:someone/model", "timm:test_resnet.r160_in1k", "open_clip:tiny/tag", "short"])
def test_every_kind_of_name_takes_a_revision(hub, name, request, monkeypatch, tmp_path):
    monkeypatch.setitem(SHORT_NAMES, "short", "hf:someone/model")
    if name.startswith("timm"):
        import timm

        save_file(timm.create_model("test_resnet").state_dict(), hub.commits[SECOND] / "model.safetensors")
    elif name.startswith("open_clip"):
        hub.commits[SECOND] = folder = Path(request.getfixturevalue("tiny_clip"))
        from open_clip import add_model_config, get_pretrained_cfg

        config = json.loads((folder / "open_clip_config.json").read_text())["model_cfg"]
        (tmp_path / "tiny.json").write_text(json.dumps(config))
        add_model_config(tmp_path / "tiny.json")
        published = get_pretrained_cfg("ViT-B-32", "openai")
        monkeypatch.setattr("open_clip.get_pretrained_cfg", lambda *_: published)
    hub.refs["v2"] = SECOND
    backbone = load_backbone(f"{name}@v2")
    assert (backbone.name, backbone.source) == (f"{name}@v2", f"{name}@{SECOND}")
    assert SECOND in backbone.files[0][0]
    hub.calls = 0
    assert load_backbone(backbone.source).identity == backbone.identity
    assert hub.calls == 0


@pytest.mark.parametrize("name", ["resnet18@", "hf:a/b@../c", "torchvision:resnet18@v1"])
def test_an_unusable_revision_is_one_sentence(name):
    with pytest.raises(FeatcacheError, match=r"after the @|NAME/WEIGHTS"):
        parse_name(name)


def test_a_cache_and_a_run_keep_their_commit_when_the_tag_moves(hub, table, tmp_path, monkeypatch):
    hub.refs["v1"], name = FIRST, "hf:someone/model@v1"
    featcache.extract(table[:20], tmp_path / "cache", backbones=name)
    featcache.extract(table[:22], tmp_path / "cache")
    cache, run = trained(table, tmp_path, name)
    expected = featcache.load_model(run).predict(table, scores=True)
    assert cache.encoder(name).source == f"hf:someone/model@{FIRST}"
    with monkeypatch.context() as patch:
        patch.setattr("featcache.encoders.load_backbone", pytest.fail)
        featcache.extract(table, cache.path, backbones=name)
    hub.refs["v1"] = SECOND
    hub.forget()
    cache.path.rename(tmp_path / "away")  # or no model would be needed
    again = featcache.load_model(run, download=True).predict(table, scores=True)
    (tmp_path / "away").rename(cache.path)
    np.testing.assert_array_equal(again, expected)
    hub.forget()
    with pytest.raises(FeatcacheError, match=f"name them with --backbone .*@{FIRST}"):
        featcache.finetune(cache, start=run, out=tmp_path / "tuned")
    assert hub.calls == 0
    options = {"backbones": cache.encoder(name).source, "settings": {"epochs": 1}}
    assert featcache.finetune(cache, start=run, out=tmp_path / "tuned", **options)


def test_a_run_downloads_only_when_asked(hub, table, tmp_path):
    from featcache.cli import app

    run, image = trained(table, tmp_path, "hf:someone/model")[1], table["image"][0]
    shutil.rmtree(run.record.cache)
    for command in ("predict", "explain"):
        hub.forget()
        refusal = CliRunner().invoke(app, [command, str(run.path), image])
        assert "add --download" in f"{refusal.exception} {refusal.output}"
        assert (hub.calls, constants.HF_HUB_OFFLINE) == (0, False)
        assert CliRunner().invoke(app, [command, str(run.path), image, "--download"]).exit_code == 0
    assert len(featcache.load_model(run).predict(image)) == 1


def test_a_short_name_is_downloaded_unasked_but_a_revision_of_it_is_not(hub, table, tmp_path, monkeypatch):
    monkeypatch.setitem(SHORT_NAMES, "short", "hf:someone/model")
    plain, pinned = (trained(table, tmp_path / name, name)[1] for name in ("short", f"short@{SECOND}"))
    hub.forget()
    assert len(featcache.load_model(pinned).predict(table)) == len(table)  # its cache has these images
    for run in (plain, pinned):
        shutil.rmtree(run.record.cache)
    assert len(featcache.load_model(plain).predict(table)) == len(table)
    with pytest.raises(FeatcacheError, match="add --download"):
        featcache.load_model(pinned).predict(table)


@pytest.mark.parametrize("fetched_here", [True, False])
@pytest.mark.parametrize(
    "lost", ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"]
)
def test_offline_a_partly_downloaded_sentence_model_is_refused(hub, sentence_model, monkeypatch, lost, fetched_here):
    hub.commits[FIRST] = sentence_model()
    whole = load_text_encoder("hf:someone/model").identity
    if not fetched_here:
        shutil.rmtree(hub.home / "assets")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_text_encoder("hf:someone/model").identity == whole
    next(hub.home.glob(f"hub/*/snapshots/*/{lost}")).unlink()
    with pytest.raises(FeatcacheError, match=lost):
        load_text_encoder("hf:someone/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert load_text_encoder("hf:someone/model").identity == whole


def test_offline_a_plain_text_model_loads_once_it_is_known_to_have_no_pooling(hub, tiny_bert, monkeypatch):
    hub.commits[FIRST] = tiny_bert
    repo = hub.snapshot_download("someone/model", hub.list_repo_files("someone/model")).parents[1]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FeatcacheError, match="partly downloaded"):
        load_text_encoder("hf:someone/model")
    (repo / ".no_exist" / FIRST).mkdir(parents=True)
    (repo / ".no_exist" / FIRST / "modules.json").touch()
    assert load_text_encoder("hf:someone/model").identity == load_text_encoder(tiny_bert).identity
