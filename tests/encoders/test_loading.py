"""Names, and everything that must be an error rather than a random or different model."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from featcache.devices import choose_device
from featcache.encoders import load_backbone, load_text_encoder, parse_name
from featcache.encoders.names import SHORT_NAMES
from featcache.errors import FeatcacheError
from featcache.torch_lock import TORCH_STATE


def edit_config(path, change):
    config = json.loads(path.read_text())
    change(config)
    path.write_text(json.dumps(config))


def test_loading_waits_for_a_training_in_another_thread(tiny_timm):
    load_backbone(tiny_timm)  # so that the second load is quick
    with ThreadPoolExecutor(1) as pool:
        with TORCH_STATE:
            loading = pool.submit(load_backbone, tiny_timm)
            assert not wait([loading], timeout=0.5).done
        assert loading.result().name == "tiny_timm"


def test_names_need_no_torch():
    code = "import sys, featcache.encoders as e; e.parse_name('resnet18'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_folder_is_called_by_its_name_and_found_again_from_anywhere(tiny_timm, monkeypatch):
    monkeypatch.chdir(Path(tiny_timm).parent)
    source = parse_name("tiny_timm")
    assert (source.name, source.family, Path(source.source)) == ("tiny_timm", "timm", Path(tiny_timm).resolve())


def test_short_names_are_ones_that_their_libraries_know():
    import timm

    open_clip = pytest.importorskip("open_clip")
    known = {"timm": timm.list_pretrained(), "open_clip": ["/".join(pair) for pair in open_clip.list_pretrained()]}
    sources = [source for source in map(parse_name, SHORT_NAMES) if source.family in known]
    assert [source.name for source in sources if source.location not in known[source.family]] == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("clip-b23", "did you mean 'clip-b32'"),
        ("facebook/dinov2-base", "hf:REPO"),
        ("timm:resnet5O", "did you mean 'resnet5"),
        ("timm:resnet50.a1_in1", "did you mean 'resnet50.a1_in1k'"),
        ("timm:resnet200", "no weights"),
        ("open_clip:ViT-B-32/opnai", "did you mean 'ViT-B-32/openai'"),
        (__file__, "is a file"),
        (str(Path(__file__).parent), "no readable config.json"),
    ],
)
def test_an_unknown_model_is_one_sentence(name, message):
    if name.startswith("open_clip"):
        pytest.importorskip("open_clip")
    with pytest.raises(FeatcacheError, match=message):
        load_backbone(name)


def test_an_unknown_device_is_one_sentence():
    with pytest.raises(FeatcacheError, match="no device 'cuda:99' here; choose from auto, cpu"):
        choose_device("cuda:99")


def test_an_encoder_of_the_wrong_kind_is_refused(tiny_timm, tiny_hf_vit, tiny_bert):
    for name in (tiny_timm, tiny_hf_vit):
        with pytest.raises(FeatcacheError, match="reads images only"):
            load_text_encoder(name)
    with pytest.raises(FeatcacheError, match="does not read images"):
        load_backbone(tiny_bert)


@pytest.mark.parametrize("model", ["tiny_timm", "tiny_clip", "tiny_hf_vit"])
@pytest.mark.parametrize("fault", ["no file", "cut file", "one layer short"])
def test_missing_weights_are_never_made_up(request, tmp_path, model, fault):
    source = Path(request.getfixturevalue(model))
    [weights] = source.glob("*.safetensors")
    folder = shutil.copytree(source, tmp_path / "model", ignore=shutil.ignore_patterns(weights.name))
    if fault == "cut file":
        (folder / weights.name).write_bytes(weights.read_bytes()[:-1000])
    elif fault == "one layer short":
        state = load_file(weights)
        del state[next(name for name, tensor in state.items() if tensor.ndim == 4)]
        save_file(state, folder / weights.name)
    with pytest.raises(FeatcacheError, match=r"holds no weights|cannot be loaded"):
        load_backbone(str(folder))


def test_a_text_model_without_its_tokenizer_is_refused(tiny_bert, tmp_path):
    folder = shutil.copytree(tiny_bert, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer.json", "vocab*"))
    with pytest.raises(FeatcacheError, match="no tokenizer"):
        load_text_encoder(str(folder))


def test_code_that_comes_with_a_model_is_not_run(tiny_hf_vit, tmp_path):
    folder = shutil.copytree(tiny_hf_vit, tmp_path / "model")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    edit_config(folder / "config.json", lambda config: config.update(own))
    with pytest.raises(FeatcacheError, match="never run"):
        load_backbone(str(folder))
    assert not (tmp_path / "ran").exists()


def test_another_image_size_is_another_identity(tiny_timm, tmp_path):
    folder = shutil.copytree(tiny_timm, tmp_path / "model")
    edit_config(folder / "config.json", lambda config: config["pretrained_cfg"].update(input_size=[3, 96, 96]))
    larger = load_backbone(str(folder))
    assert larger.preprocessing.size == (96, 96)
    assert larger.identity != load_backbone(tiny_timm).identity


@pytest.mark.parametrize(("tag", "activation"), [("openai", "QuickGELU"), ("laion2b", "GELU")])
def test_timm_models_get_the_activation_that_they_were_trained_with(tmp_path, tag, activation):
    import timm

    architecture, arguments = "vit_base_patch32_clip_224", {"embed_dim": 12, "depth": 1}
    model = timm.create_model(f"{architecture}.{tag}", **arguments)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": model.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert type(load_backbone(str(tmp_path)).module.blocks[0].mlp.act).__name__ == activation


@pytest.mark.download
@torch.no_grad()
def test_openais_clip_equals_open_clips_quickgelu_model(images):
    open_clip = pytest.importorskip("open_clip")
    clip, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    backbone = load_backbone("clip-b32")
    ours, _ = backbone.forward(backbone.module, backbone.preprocessing(images[0])[None], False)
    torch.testing.assert_close(ours, clip.eval().encode_image(transform(images[0])[None]), atol=1e-4, rtol=1e-4)


def test_a_hub_model_can_be_the_first_that_a_process_loads(tmp_path):
    """In this process, other libraries have long since imported the parts of the Hub's client that it loads lazily."""
    snapshot = tmp_path / "hub/models--org--model/snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    settings = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    code = "from featcache.encoders.backends.hub import hub_folder; print(hub_folder('org/model').name)"
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | settings, text=True) == "0" * 40 + "\n"
    )
