"""torchvision's classifiers, by `NAME` or `NAME/WEIGHTS`, or from the folder in which fine-tuning saved one."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchvision import models

from featcache.encoders.backends.checkpoints import packed
from featcache.encoders.encoder import Backbone, tokens_to_map
from featcache.encoders.names import TORCHVISION_CONFIG, NotDownloaded, Source
from featcache.encoders.preprocessing import Preprocessing
from featcache.encoders.weight_files import read_config, weight_files
from featcache.errors import cause_of, unknown

WEIGHTS = "model.safetensors"
OPTIONS = ("transform_input", "image_size")  # which torchvision sets only when it loads pretrained weights itself


def load_backbone(source: Source) -> Backbone:
    architecture, weights, options = _published(source)
    if isinstance(source.location, Path):
        files = [*weight_files(source.location, [WEIGHTS]), source.location / TORCHVISION_CONFIG]
        inception = {"aux_logits": False, "init_weights": False} if "transform_input" in options else {}
        model = _headless(models.get_model(architecture, **options, **inception))
        state = model.state_dict()  # it carries the layers' versions, which MNASNet insists on
        state.clear()
        state.update(load_file(files[0]))
        model.load_state_dict(state)
    else:
        files = [Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(weights.url).path).name)]
        model = _headless(_pretrained(source, architecture, weights, files[0]))
        # A later torchvision may have other default weights.
        source = replace(source, source=f"torchvision:{architecture}/{weights.name}").with_int8(source.int8)
    preset = weights.transforms()
    size, resize = (preset.crop_size[0],) * 2, (preset.resize_size[0],) * 2
    steps = Preprocessing(size, resize, "shortest", preset.interpolation.value, tuple(preset.mean), tuple(preset.std))
    settings = {"architecture": architecture}
    return Backbone.of(source, files, settings, module=model.eval(), forward=_forward, preprocessing=steps)


def save(source: Source, model: nn.Module, folder: Path) -> None:
    """Write a state dict and a config that says how to build its model, since torchvision has no folder format."""
    architecture, weights, _ = _published(source)
    options = {option: getattr(model, option) for option in OPTIONS if hasattr(model, option)}
    config = {"architecture": architecture, "weights": weights.name, "options": options}
    (folder / TORCHVISION_CONFIG).write_text(json.dumps(config, indent=1), encoding="utf-8")
    save_file(packed(model), folder / WEIGHTS)


def _published(source: Source) -> tuple[str, Any, dict[str, Any]]:
    """The architecture, the entry of its weights in torchvision, and the options that a folder gives."""
    if isinstance(source.location, Path):
        config = read_config(source.location / TORCHVISION_CONFIG)
        architecture, tag, options = config["architecture"], config["weights"], config["options"]
    else:
        (architecture, _, tag), options = source.location.partition("/"), {}
    if architecture not in (classifiers := models.list_models(models)):
        raise unknown("torchvision classifier", architecture, classifiers)
    known = models.get_model_weights(architecture).__members__
    if (tag := tag.upper() or "DEFAULT") not in known:
        raise unknown("torchvision model", f"{architecture}/{tag}", (f"{architecture}/{each}" for each in known))
    return architecture, known[tag], {option: options[option] for option in OPTIONS if option in options}


def _pretrained(source: Source, architecture: str, weights: Any, file: Path) -> nn.Module:
    if not file.is_file() and not source.download:
        raise NotDownloaded(source.name)
    try:
        return models.get_model(architecture, weights=weights)
    except OSError as error:
        if file.is_file():
            raise
        raise NotDownloaded(
            f"The weights of {source.name!r} could not be downloaded ({cause_of(error)}); "
            f"check the connection, or save {weights.url} as {file}."
        ) from error


def _headless(model: Any) -> nn.Module:
    """Remove the layer that gives the class logits, and the auxiliary classifiers of the Inception models."""
    if hasattr(model, "aux_logits"):
        model.aux_logits = False
        model.AuxLogits = model.aux1 = model.aux2 = None
    if isinstance(model, models.SqueezeNet):  # its classifier is a convolution before the pooling
        model.classifier = nn.AdaptiveAvgPool2d(1)
    else:
        *_, last = (name for name, layer in model.named_modules() if isinstance(layer, nn.Linear))
        model.set_submodule(last, nn.Identity())
    return model


def _forward(model: Any, pixels: Tensor, with_map: bool) -> tuple[Tensor, Tensor | None]:
    if not with_map:
        return model(pixels), None
    with _LastMap() as watch:
        vectors = model(pixels)
    return vectors, tokens_to_map(watch.last, pixels) if watch.last.ndim == 3 else watch.last


class _LastMap(TorchFunctionMode):
    """Keeps the last feature map or tokens of a forward pass.

    These models have no method that returns them, and a forward hook would also see the passes of other threads.
    """

    last: Tensor

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.ndim >= 3 and result.shape[2] > 1:
            self.last = result
        return result
