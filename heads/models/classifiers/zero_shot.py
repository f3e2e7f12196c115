"""`zero-shot`: the cosine between an image and each class's name. It learns nothing from the labels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.accel.matmul import dots

from ...base import ClosedFormHead
from ...batch import Batch, Data

TEMPERATURE = 100.0
"""CLIP's factor from cosines to logits."""


class ZeroShot(ClosedFormHead):
    """With several backbones that have a text tower, their cosines are averaged."""

    needs = ("texts", "tower")

    def fit(self, data: Data) -> dict[str, Tensor]:
        aligned = {text.backbone: text.classes for text in data.texts.values() if text.backbone is not None}
        return {str(backbone): F.normalize(vectors.float()) for backbone, vectors in aligned.items()}

    def also_uses(self, data: Data) -> tuple[str, ...]:
        return ("class names",)

    def forward(self, batch: Batch) -> Tensor:
        images = batch.image.split(list(self.problem.widths), 1)
        cosines = [dots(F.normalize(images[int(backbone)]), names) for backbone, names in sorted(self.fitted.items())]
        return TEMPERATURE * torch.stack(cosines).mean(0)
