"""transformers' DETR as an image encoder, whose vector holds its confidence in each kind of object."""

from functools import partial
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from featcache.data.tables.name_lists import class_names
from featcache.encoders.backends.from_hf import load_weights
from featcache.encoders.encoder import Backbone
from featcache.encoders.names import Source
from featcache.encoders.preprocessing import Preprocessing

SIDE = 416
"""The whole image is fitted into a square of this side. docs/detector.md compares it with DETR's own 800."""
_UNUSED = "N/A"  # the name of those of COCO's class numbers that have no class


def load_backbone(source: Source) -> Backbone:
    folder = Path(source.location)
    model, files = load_weights(folder, transformers.DetrForObjectDetection)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False, backend="pil")
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ((0.0,) * 3, (1.0,) * 3)
    fill = tuple(round(255 * value) for value in mean)  # 0 once normalised, as DETR's own padding is
    steps = Preprocessing((SIDE, SIDE), (SIDE, SIDE), "longest", "bilinear", tuple(mean), tuple(std), fill)
    names = class_names({number: name for number, name in sorted(model.config.id2label.items()) if name != _UNUSED})
    files += sorted(folder.glob("*processor_config.json"))
    forward = partial(_confidences, classes=list(names))
    return Backbone.of(
        source, files, {}, module=model, forward=forward, preprocessing=steps, objects=(*names.values(),)
    )


def _confidences(model: Any, pixels: Tensor, with_map: bool, classes: list[int]) -> tuple[Tensor, None]:
    """[n, classes] the highest probability that any box gives each class."""
    return model(pixel_values=pixels).logits.float().softmax(2).amax(1)[:, classes], None
