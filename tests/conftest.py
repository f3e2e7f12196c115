"""Tiny models with seeded random weights, one for each family, each saved as its own library saves it.

Each fixture is a folder's path, to pass as a backbone or text encoder. A cache calls it by the fixture's name.
"""

import json
import string

import pytest

TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Makes an empty folder with a given name, and seeds torch for the model that is to go there."""
    import torch

    def make(name):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp("models") / name
        folder.mkdir()
        return folder

    return make


@pytest.fixture(scope="session")
def tiny_timm(model_folder):
    """A residual CNN on 64 x 64 images: width 32, grid 2 x 2."""
    import timm
    import torch
    from safetensors.torch import save_file

    folder = model_folder("tiny_timm")
    arguments = {"layers": [1, 1, 1, 1], "channels": [8, 16, 16, 32], "zero_init_last": False}
    model = timm.create_model("resnet18", num_classes=5, **arguments)
    with torch.no_grad():
        for _ in range(20):  # batch norms that do something
            model(torch.nn.functional.interpolate(torch.randn(8, 3, 4, 4), 64))
    save_file(model.state_dict(), folder / "model.safetensors")
    data = {"input_size": [3, 64, 64], "crop_pct": 0.9, "interpolation": "bicubic", "classifier": "fc"}
    config = {"architecture": "resnet18", "num_classes": 5, "model_args": arguments, "pretrained_cfg": data}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture(scope="session")
def tiny_clip(model_folder):
    """open_clip with QuickGELU on 32 x 32 images: width 16, grid 4 x 4 x 32, 24 tokens."""
    open_clip = pytest.importorskip("open_clip")
    from safetensors.torch import save_file

    folder = model_folder("tiny_clip")
    config = {
        "embed_dim": 16,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 2},
        "text_cfg": {"context_length": 24, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2},
    }
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return str(folder)


@pytest.fixture(scope="session")
def tiny_hf_vit(model_folder):
    """A transformers ViT classifier, so without a pooler, on 36 x 36 images: width 32, 9 x 9 patches."""
    import transformers

    folder = model_folder("tiny_hf_vit")
    config = transformers.ViTConfig(image_size=36, patch_size=4, initializer_range=0.1, **TOWER)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 36, "width": 36}).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_hf_clip(model_folder):
    """A transformers CLIP on 32 x 32 images: width 16, 48 tokens, a token for each letter."""
    import transformers

    folder = model_folder("tiny_hf_clip")
    letters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=[])
    tokenizer.save_pretrained(folder)
    special = {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    text = TOWER | special | {"vocab_size": len(tokens), "max_position_embeddings": 48}
    vision = TOWER | {"image_size": 32, "patch_size": 8}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=16)
    transformers.CLIPModel(config).save_pretrained(folder)
    transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_bert(model_folder):
    """A two-layer BERT: width 32, 48 tokens, a token for each letter."""
    import transformers

    folder = model_folder("tiny_bert")
    letters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters), ".", ","]
    transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)}).save_pretrained(folder)
    config = transformers.BertConfig(vocab_size=len(tokens), max_position_embeddings=48, initializer_range=0.1, **TOWER)
    transformers.BertModel(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_detr(model_folder):
    """A DETR that knows a kite, a hot dog and a vase. It finds different ones in different images."""
    import torch
    import transformers

    folder = model_folder("tiny_detr")
    stages = {"embedding_size": 4, "hidden_sizes": [4, 4, 8, 8], "depths": [1] * 4, "layer_type": "basic"}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("ffn_dim", 32))}
    config = transformers.DetrConfig(
        backbone_config=transformers.ResNetConfig(out_features=["stage4"], **stages),
        id2label=dict(enumerate(["N/A", "kite", "hot dog", "vase"])),
        d_model=32,
        num_queries=3,
        **sizes,
    )
    model = transformers.DetrForObjectDetection(config)
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=1.5 / weight[0].numel() ** 0.5)
    with torch.no_grad():  # logits that vary widely about 0
        logits = model.eval()(torch.nn.functional.interpolate(torch.randn(16, 3, 4, 4), 96, mode="bicubic")).logits
        scale, last = 3 / logits.std((0, 1)), model.class_labels_classifier
        last.weight *= scale[:, None]
        last.bias.sub_(logits.mean((0, 1))).mul_(scale)
    model.save_pretrained(folder)
    transformers.DetrImageProcessorPil().save_pretrained(folder)
    return str(folder)
