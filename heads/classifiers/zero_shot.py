"""`zero-shot`: the cosine between a picture and each class's name. It learns nothing from the labels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.errors import FeatcacheError
from featcache.heads.data import Batch, Data
from featcache.heads.head import ClosedFormHead

TEMPERATURE = 100.0
"""CLIP's factor from cosines to logits."""


class ZeroShot(ClosedFormHead):
    """With several backbones that have a text tower, their cosines are averaged."""

    needs = ("texts", "tower")

    def fit(self, data: Data) -> dict[str, Tensor]:
        aligned = {text.backbone: text.classes for text in data.texts.values() if text.backbone is not None}
        if not aligned:
            raise FeatcacheError(
                f"zero-shot needs class names encoded by the backbone's own text tower, and the cache has none for "
                f"{', '.join(self.problem.backbones)}; extract with a backbone that has one, such as clip-b32."
            )
        for vectors in aligned.values():
            if missing := (~vectors.any(1)).nonzero()[:, 0].tolist():
                raise FeatcacheError(
                    f"zero-shot needs the name of the class {self.problem.classes[missing[0]]!r}, which the cache "
                    "never encoded; run extract on the table that has it."
                )
        return {str(backbone): F.normalize(vectors.float()) for backbone, vectors in aligned.items()}

    def forward(self, batch: Batch) -> Tensor:
        images = batch.image.split(list(self.problem.widths), 1)
        cosines = [F.normalize(images[int(backbone)]) @ names.T for backbone, names in sorted(self.fitted.items())]
        return TEMPERATURE * torch.stack(cosines).mean(0)
