"""`auto`: closed-form members for each backbone, weighed by their leave-one-group-out scores."""

import torch
from torch import Tensor

from ....base import ClosedFormHead
from ....batch import Batch, Data
from ....config import WordsConfig
from .base_learners import members, within
from .examples import CHUNK, Examples
from .learning import Learner
from .stacking import stack_multi, stack_single
from .targets import Descriptions


class Auto(ClosedFormHead):
    """`fitted` holds "bias", and for backbone number N its state as "N/KEY" and its weights as "weight/N/MEMBER"."""

    Config = WordsConfig
    uses = ("words", "texts")

    def fit(self, data: Data) -> dict[str, Tensor]:
        on_apple = data.train.device.type == "mps"  # which lacks float64 and an eigensolver
        examples = Examples(data, torch.device("cpu") if on_apple else data.train.device)
        descriptions = Descriptions(examples)
        fitted: dict[str, Tensor] = {}
        scores: dict[str, Tensor] = {}
        for backbone in range(len(self.problem.widths)):
            state, left_out = Learner(examples, descriptions, backbone).fit()
            fitted |= {f"{backbone}/{key}": value for key, value in state.items()}
            scores |= {f"{backbone}/{member}": value for member, value in left_out.items()}
        if self.problem.task.exclusive:
            weights, fitted["bias"] = stack_single(scores, examples, self.problem.prior_removal)
        else:
            weights, fitted["bias"] = stack_multi(scores, examples)
        fitted |= {f"weight/{key}": weight for key, weight in zip(scores, weights, strict=True)}
        # Copies, since a slice would keep its whole tensor alive and cannot be saved.
        return {key: value.contiguous().to(data.train.device, copy=True) for key, value in fitted.items()}

    def forward(self, batch: Batch) -> Tensor:
        return torch.cat([self._logits(image) for image in batch.image.split(CHUNK)])

    def _logits(self, image: Tensor) -> Tensor:
        logits = self.fitted["bias"]
        for backbone, features in enumerate(image.split(list(self.problem.widths), 1)):
            scores = members(within(self.fitted, f"{backbone}/"), features)
            for member in sorted(scores):  # a fixed order gives the same sum after saving and loading
                logits = logits + self.fitted[f"weight/{backbone}/{member}"] * scores[member]
        return logits
