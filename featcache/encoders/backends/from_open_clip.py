"""open_clip's models, by `ARCH/TAG` or from a folder with `open_clip_config.json`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import open_clip
from safetensors.torch import save_file
from torch import Tensor, nn

from featcache.encoders.backends.checkpoints import SkipInitialisation, loaded, packed
from featcache.encoders.backends.hub import hub_file
from featcache.encoders.encoder import Backbone, TextEncoder
from featcache.encoders.names import Source
from featcache.encoders.preprocessing import Preprocessing
from featcache.encoders.weight_files import weight_files
from featcache.encoders.windows import Windows
from featcache.errors import FeatcacheError, unknown

WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")


def load_backbone(source: Source) -> Backbone:
    clip, _, files, settings = _load(source)
    config = open_clip.get_model_preprocess_cfg(clip)
    size = (config["size"],) * 2 if isinstance(config["size"], int) else tuple(config["size"])
    mean, std, fill = tuple(config["mean"]), tuple(config["std"]), (config["fill_color"],) * 3
    interpolation = "bilinear" if config["interpolation"] == "bilinear" else "bicubic"
    preprocessing = Preprocessing(size, size, config["resize_mode"], interpolation, mean, std, fill)
    return Backbone.of(
        source, files, settings, module=clip.visual, forward=_encode_image, preprocessing=preprocessing, has_tower=True
    )


def load_text_encoder(source: Source) -> TextEncoder:
    clip, name, files, settings = _load(source)
    del clip.visual
    tokenizer = open_clip.get_tokenizer(name)

    def tokenize(texts: Sequence[str]) -> list[list[int]]:
        if not hasattr(tokenizer, "tokenizer"):
            return [tokenizer.encode(text) for text in texts]
        cleaned = [tokenizer.clean_fn(text) for text in texts]
        return tokenizer.tokenizer(cleaned, add_special_tokens=False, verbose=False).input_ids

    # A causal tower's vector does not depend on anything after the end token, so it needs no padding.
    tower = getattr(clip, "text", None)
    causal = getattr(tower, "attn_mask", None) is not None and getattr(tower, "cls_emb", None) is None
    cut = causal and getattr(tower, "pool_type", None) in ("argmax", "eos")
    windows = Windows.like(lambda text: tokenizer([text])[0].tolist(), tokenize, pad_fully=not cut)
    width = open_clip.get_model_config(name)["embed_dim"]
    return TextEncoder.of(source, files, settings, module=clip, forward=_read, windows=windows, width=width)


def save(source: Source, visual: nn.Module, folder: Path) -> None:
    """Write the model of `source`, with `visual` for its image tower, as open_clip does."""
    clip, name, _, settings = _load(source)
    model = open_clip.get_model_config(name) | {"custom_text": True}
    model["quick_gelu"] = bool(model.get("quick_gelu") or settings["quick_gelu"])
    config = {"model_cfg": model, "preprocess_cfg": open_clip.get_model_preprocess_cfg(clip)}
    (folder / "open_clip_config.json").write_text(json.dumps(config, indent=1), encoding="utf-8")
    clip.visual = visual
    save_file(packed(clip), folder / WEIGHTS[0])


def _load(source: Source) -> tuple[Any, str, list[Path], dict[str, Any]]:
    """The whole model, open_clip's name for it, its files and its settings."""
    published: dict[str, Any] = {}
    if isinstance(source.location, Path):
        name = f"local-dir:{source.location}"
        weights = weight_files(source.location, (*WEIGHTS, "model.safetensors"))[0]
        files, pretrained = [weights, source.location / "open_clip_config.json"], None
    else:
        name, published = _published(source.location)
        repo, _, other = published["hf_hub"].rpartition("/")
        files = [hub_file(repo, (f"{Path(other).stem}.safetensors", other) if other else WEIGHTS, source.revision)]
        pretrained = str(files[0])
    # Asked for ViT-B-32 with OpenAI's weights, open_clip warns and builds the wrong activation.
    quick_gelu = published.get("quick_gelu", False)
    preprocess = {key: published[key] for key in ("mean", "std", "interpolation", "resize_mode") if key in published}
    with SkipInitialisation():
        clip = open_clip.create_model(
            name,
            pretrained,
            force_quick_gelu=quick_gelu,
            force_custom_text=True,  # the same tower as a module of its own, which takes texts of any length
            force_preprocess_cfg=preprocess,
            require_pretrained=True,
        )
    return loaded(clip), name, files, {"architecture": name if published else None, "quick_gelu": quick_gelu}


def _published(location: str) -> tuple[str, dict[str, Any]]:
    architecture, _, tag = location.rpartition("/")
    published = open_clip.get_pretrained_cfg(architecture, tag)
    if not published:
        raise unknown("open_clip model", location, ("/".join(pair) for pair in open_clip.list_pretrained()))
    if not published.get("hf_hub"):
        raise FeatcacheError(f"open_clip has no weights for {location!r} on the Hub; give a folder that holds them.")
    return architecture.removesuffix("-quickgelu"), published


def _encode_image(visual: Any, pixels: Tensor, with_map: bool) -> tuple[Tensor, Tensor | None]:
    if with_map:
        output = visual.forward_intermediates(pixels, indices=1, normalize_intermediates=True)
        return output["image_features"], output["image_intermediates"][-1]
    output = visual(pixels)
    return output[0] if isinstance(output, tuple) else output, None  # CoCa adds its tokens


def _read(clip: Any, ids: Tensor, mask: Tensor, layer: int | None) -> tuple[Tensor, None]:
    return clip.encode_text(ids, normalize=False), None
