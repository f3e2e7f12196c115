"""`detector`, the IGFE paper's baseline: an image is known only by the names of the objects that were found in it.

Its image vector is the detector's confidence in each object, and never a backbone's. A text encoder reads the names
and the text, and three kinds of evidence come from each such encoder:

- the cosine between the text and the mean of the names;
- a two-way ridge regression from the text to that mean;
- the remaining bias towards YES of similar texts, and of images with similar objects.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.store.detections import CONFIDENT

from ...batch import Batch, Data
from .baselines import Matcher, weighed_with_biases
from .pairs import Pairs
from .regression import Fitted, pair_dots, two_way_ridge

PENALTY = 1.0


class DetectorMatcher(Matcher):
    needs = ("texts", "objects")

    def fit(self, data: Data) -> dict[str, Tensor]:
        # A text encoder's vectors of single words share most of their length, which says nothing about the word.
        centred = (space.words - space.words.mean(0) for space in data.texts.values())
        self.fitted = {f"names/{n}": F.normalize(names) for n, names in enumerate(centred)}
        return self.fitted | super().fit(replace(data, train=replace(data.train, image=_found(data.train.image))))

    def forward(self, batch: Batch) -> Tensor:
        return super().forward(replace(batch, image=_found(batch.image)))

    def also_uses(self, data: Data) -> tuple[str, ...]:
        return ("detected objects",)

    def logits(self, fitted: Fitted, pairs: Pairs) -> Tensor:
        labels, columns = pairs.labels, []
        rows, groups = (pairs.text, pairs.image, labels), (pairs.text_groups, pairs.image_groups)
        objects = [F.normalize(pairs.joined @ self.fitted[f"names/{n}"]) for n in range(len(pairs.texts))]
        for n, (texts, images) in enumerate(zip(pairs.texts.values(), objects, strict=True)):
            columns.append(pair_dots(texts, pairs.text, images, pairs.image))
            columns.append(two_way_ridge(fitted / "two-way" / n, texts, images, *rows, PENALTY, *groups))
        evidence = torch.stack(columns, 1)
        return weighed_with_biases(fitted, pairs, evidence, objects)


def _found(confidences: Tensor) -> Tensor:
    return (confidences.float() > CONFIDENT).float()
