"""timm's models, by name or from a folder with `config.json` and `model.safetensors`."""

import json
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import timm
from safetensors.torch import save_file
from timm.data.config import resolve_model_data_config
from timm.models import _registry as registry
from torch import Tensor

from featcache.encoders.backends.checkpoints import SkipInitialisation, loaded, packed
from featcache.encoders.backends.hub import hub_file
from featcache.encoders.encoder import Backbone, tokens_to_map
from featcache.encoders.names import Source
from featcache.encoders.preprocessing import Fit, Preprocessing
from featcache.encoders.weight_files import read_config, weight_files
from featcache.errors import FeatcacheError, unknown

WEIGHTS = ("model.safetensors", "pytorch_model.bin")
SAVED = ("tag", "input_size", "fixed_input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std", "license")
FITS: dict[str, Fit] = {"center": "shortest", "squash": "squash", "border": "longest"}


def load_backbone(source: Source) -> Backbone:
    if isinstance(source.location, Path):
        files = [*weight_files(source.location, WEIGHTS), source.location / "config.json"]
        config = read_config(files[-1])
        name, architecture = f"local-dir:{source.location}", config["architecture"]
        tag = config.get("pretrained_cfg", {}).get("tag")
        options: dict[str, Any] = {}
    else:
        published = _published(source.location)
        name, architecture, tag = source.location, source.location.partition(".")[0], published.tag
        other = published.hf_hub_filename
        choices = (f"{Path(other).stem}.safetensors", other) if other else WEIGHTS
        files = [hub_file(published.hf_hub_id, choices, source.revision)]
        # A custom loader is for the original checkpoints; all but a few on the Hub are plain state dicts.
        options = {"pretrained_cfg_overlay": {"file": str(files[0]), "custom_load": published.custom_load == "hf"}}
    # timm builds GELU models for these weights, and mentions only in a note that they were trained otherwise.
    quick_gelu = "_clip_" in architecture and (
        f"{architecture.replace('_clip_', '_clip_quickgelu_')}.{tag}" in timm.list_pretrained("*quickgelu*")
    )
    if quick_gelu:
        options["act_layer"] = "quick_gelu"
    with SkipInitialisation():
        # With `num_classes=0` timm would load leniently, and leave any missing layer random.
        model: Any = timm.create_model(name, pretrained=True, **options)
    model.reset_classifier(0)
    settings = {"architecture": architecture, "quick_gelu": quick_gelu}
    backbone = Backbone.of(
        source, files, settings, module=loaded(model), forward=_forward, preprocessing=_preprocessing(model)
    )
    fixed = model.pretrained_cfg.get("fixed_input_size") or hasattr(model, "patch_embed")
    return backbone if fixed else replace(backbone, resized=partial(_resized, backbone))


def save(source: Source, model: Any, folder: Path) -> None:
    """Write `model`, which was loaded from `source`, as timm does."""
    config = read_config(source.location / "config.json") if isinstance(source.location, Path) else {}
    kept = {key: model.pretrained_cfg[key] for key in SAVED if key in model.pretrained_cfg}
    architecture = config.get("architecture") or str(source.location).partition(".")[0]
    config |= {"architecture": architecture, "num_classes": 0, "pretrained_cfg": kept | {"num_classes": 0}}
    (folder / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8")
    save_file(packed(model), folder / WEIGHTS[0])


def _published(name: str) -> Any:
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        raise unknown("timm model", name, timm.list_models())
    if tag and name not in (tagged := timm.list_pretrained(architecture)):
        raise unknown("timm model", name, tagged)
    published = registry.get_pretrained_cfg(name)
    if published is None or not published.hf_hub_id:
        raise FeatcacheError(f"timm has no weights for {name!r} on the Hub; choose one of timm.list_pretrained().")
    return published


def _resized(backbone: Backbone, side: int) -> Backbone:
    model: Any = backbone.module
    model.pretrained_cfg = model.pretrained_cfg | {"input_size": (3, side, side)}
    return replace(backbone, preprocessing=_preprocessing(model))


def _preprocessing(model: Any) -> Preprocessing:
    config = resolve_model_data_config(model)
    _, height, width = config["input_size"]
    resize = math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"])
    mean, std = tuple(config["mean"]), tuple(config["std"])
    fill = tuple(round(255 * value) for value in mean)
    return Preprocessing((height, width), resize, FITS[config["crop_mode"]], config["interpolation"], mean, std, fill)


def _forward(model: Any, pixels: Tensor, with_map: bool) -> tuple[Tensor, Tensor | None]:
    if not with_map:
        return model(pixels), None
    features = model.forward_features(pixels)
    vectors = model.forward_head(features)
    if features.ndim == 3:
        return vectors, tokens_to_map(features, pixels)
    return vectors, features if features.shape[1] == model.num_features else features.permute(0, 3, 1, 2)
