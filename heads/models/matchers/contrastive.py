"""The head through which adapters learn from pairs: it draws each image towards the texts that match it.

The text side stays frozen, so an image is contrasted with thousands of cached texts, and not only with its batch's.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...base import Stage, TrainedHead
from ...batch import Batch, Data, Problem
from ...config import TrainingConfig
from ...losses.criterion import Criterion
from ...losses.terms import masked_mean
from .pairs import Pairs
from .regression import Fitted, logistic_weights, pair_dots, ridge

BANK, PENALTY = 4096, 1.0
SHARPNESS = 3.0
"""The standard deviation of an image's logits over the texts, at the start. CLIP's own is about this."""


class Contrastive(TrainedHead):
    """It reads one backbone. Without that backbone's tower, a ridge regression maps the texts to the images.

    No run stores this head, so what `_start` computes is not part of its state.
    """

    tasks = ("pairs", "retrieval")
    needs = ("texts",)

    def __init__(self, config: TrainingConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.encoders = problem.towers or tuple(problem.encoders("text"))
        self.answer = nn.Linear(1, 1).requires_grad_(not problem.task.ranks)
        self.to_images, self.bank, self.sharpness = Fitted({}), torch.empty(0), 1.0

    def forward(self, batch: Batch) -> Tensor:
        return self.answer(self._logits(batch)[1])

    def loss(self, batch: Batch, criterion: Criterion) -> Tensor:
        """For a YES row the cross-entropy of finding its text in the bank, and the loss of any YES or NO."""
        with torch.autocast(batch.image.device.type, enabled=False):  # bfloat16 is too coarse for scaled cosines
            others, own = self._logits(batch)
            contrast = torch.cat([own, others], 1).logsumexp(1) - own[:, 0]
            loss = masked_mean(contrast, batch.labels[:, 0])
            return loss if self.problem.task.ranks else loss + criterion(self.answer(own), batch.labels)

    def stages(self) -> list[Stage]:
        return [replace(stage, starts=[self._start]) for stage in super().stages()]

    def _logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each image's logits for the texts of the bank [rows, bank], and for its own text [rows, 1]."""
        raw = batch.image.float() + self.mean * self.scale
        pairs = Pairs.to_predict(self.problem, replace(batch, image=raw))
        images = self.sharpness * self._images(pairs)
        return images @ self.bank.T, torch.linalg.vecdot(images, self._texts(pairs))[:, None]

    def _images(self, pairs: Pairs) -> Tensor:
        return pairs.joined if self.problem.towers else F.normalize(pairs.joined - self.to_images["offset"])

    def _texts(self, pairs: Pairs) -> Tensor:
        if self.problem.towers:
            return self._joined(pairs)
        return F.normalize(ridge(self.to_images, self._joined(pairs), None, PENALTY) - self.to_images["offset"])

    def _joined(self, pairs: Pairs) -> Tensor:
        return torch.cat([pairs.texts[name] for name in self.encoders], 1)

    def _start(self, data: Data) -> None:
        pairs = Pairs.to_learn(data)
        assert pairs.labels is not None
        if not self.problem.towers:
            yes = pairs.labels > 0
            ridge(self.to_images, self._joined(pairs)[pairs.text[yes]], pairs.joined[pairs.image[yes]], PENALTY)
        images, texts = self._images(pairs), self._texts(pairs)
        self.bank = texts[torch.randperm(len(texts), device=texts.device)[:BANK]]
        self.sharpness = SHARPNESS / float((images[:BANK] @ self.bank.T).std(1, correction=0).mean().clamp(min=1e-2))
        if self.problem.task.ranks:
            return
        own = self.sharpness * pair_dots(texts, pairs.text, images, pairs.image)
        for weight, start in zip(self.answer.parameters(), logistic_weights(own[:, None], pairs.labels), strict=True):
            weight.copy_(start)
