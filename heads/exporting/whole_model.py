"""A classifier from pixels to decisions as one torch module, which is what an exported file computes.

Resizing stays outside, because images differ in size and no ONNX operator gives exactly Pillow's pixels.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from featcache.encoders.encoder import Backbone
from featcache.errors import FeatcacheError
from featcache.kinds import reads_map

from ..base import ClosedFormHead, Head
from ..batch import Batch

OUTPUTS = ("probabilities", "predicted", "logits")


class WholeModel(nn.Module):
    """Takes uint8 [n, height, width, 3] for each of `inputs`, and gives the `OUTPUTS`, each [n, classes]."""

    def __init__(self, backbones: Sequence[Backbone], head: Head, threshold: float) -> None:
        super().__init__()
        self.backbones, self.networks = backbones, nn.ModuleList(backbone.module for backbone in backbones)
        self.head, self.threshold = _traceable(head), threshold
        resizes = [_resize_of(backbone) for backbone in backbones]
        distinct = [resize for number, resize in enumerate(resizes) if resize not in resizes[:number]]
        self.reads = [distinct.index(resize) for resize in resizes]
        """The number of each backbone's input. Backbones that resize alike share one."""
        names = ["pixels"] if len(distinct) == 1 else [f"pixels_{number}" for number in range(len(distinct))]
        self.inputs = dict(zip(names, distinct, strict=True))
        """By an input's name, how an image is resized for it."""
        self.eval()

    def pixels(self, images: Sequence[Image.Image]) -> dict[str, np.ndarray]:
        """The inputs for some RGB images."""
        steps = (self.backbones[self.reads.index(number)].preprocessing for number in range(len(self.inputs)))
        stacks = (np.stack([np.asarray(step.centre(image)) for image in images]) for step in steps)
        return dict(zip(self.inputs, stacks, strict=True))

    def forward(self, *pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        problem, vectors, extra = self.head.problem, [], dict[str, Tensor]()
        for name, backbone, network, number in zip(
            problem.backbones, self.backbones, self.networks, self.reads, strict=True
        ):
            with_map = name == problem.backbones[0] and reads_map(problem.extras)
            activations = backbone.activations(network, _normalised(pixels[number], backbone), with_map)
            vectors.append(activations.vectors)
            extra |= problem.live_extras(name, activations)
        logits = self.head.scores(Batch(torch.cat(vectors, 1), extra=extra)).float()
        if problem.task.exclusive:
            return logits.softmax(1), logits.argmax(1, keepdim=True) == torch.arange(logits.shape[1]), logits
        return logits.sigmoid(), logits > self.threshold, logits

    def unexportable(self, cause: str) -> FeatcacheError:
        return FeatcacheError(
            f"The head {type(self.head).__name__} on {', '.join(self.head.problem.backbones)} cannot be exported, as "
            f"{cause}; export a variant with another head or other backbones, or use `featcache predict`."
        )


def _resize_of(backbone: Backbone) -> dict[str, Any]:
    return {key: value for key, value in backbone.preprocessing.settings.items() if key not in ("mean", "std")}


def _normalised(pixels: Tensor, backbone: Backbone) -> Tensor:
    """`Preprocessing.normalise` works in place on each channel, which ONNX could express only by slow scatters."""
    mean, std = (torch.tensor(v)[:, None, None] for v in (backbone.preprocessing.mean, backbone.preprocessing.std))
    return ((pixels.permute(0, 3, 1, 2).float() / 255 - mean) / std).contiguous()


def _traceable(head: Head) -> Head:
    """A copy on the CPU. The flags on which it branches become numpy's, as a trace cannot see a tensor's values."""
    copied: Any = copy.deepcopy(head).cpu()
    if isinstance(head, ClosedFormHead):
        flags = {key: v.cpu().numpy() for key, v in head.fitted.items() if v.dtype == torch.bool and not v.ndim}
        copied.fitted = {key: value.cpu() for key, value in head.fitted.items()} | flags
    if head.layer_mixer:
        del copied.layer_mixer.rectified
        copied.layer_mixer.rectified = head.layer_mixer.rectified.cpu().numpy()
    return copied
