"""`auto`: closed-form base learners for each backbone, weighted by their leave-one-group-out scores."""

import torch
from torch import Tensor

from ....base import ClosedFormHead
from ....batch import Batch, Data
from ....config import WordsConfig
from ....runs.charts import Chart, Figure, Series
from .base_learners import base_scores, within
from .examples import CHUNK, Examples
from .learning import Learner
from .stacking import stack_multi, stack_single
from .targets import Descriptions


class Auto(ClosedFormHead):
    """`fitted` holds "bias", and for backbone number N its state as "N/KEY" and its weights as "weight/N/LEARNER".

    "spread/N/LEARNER" is the standard deviation of that base learner's left-out scores, which only the report reads.
    """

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
            scores |= {f"{backbone}/{learner}": value for learner, value in left_out.items()}
        if self.problem.task.exclusive:
            weights, fitted["bias"] = stack_single(scores, examples, self.problem.prior_removal)
        else:
            weights, fitted["bias"] = stack_multi(scores, examples)
        fitted |= {f"weight/{key}": weight for key, weight in zip(scores, weights, strict=True)}
        centred = {key: s - s.mean(1 if self.problem.task.exclusive else 0, keepdim=True) for key, s in scores.items()}
        fitted |= {f"spread/{key}": values.square().mean().sqrt().nan_to_num() for key, values in centred.items()}
        # Copies, since a slice would keep its whole tensor alive and cannot be saved.
        return {key: value.contiguous().to(data.train.device, copy=True) for key, value in fitted.items()}

    def forward(self, batch: Batch) -> Tensor:
        return torch.cat([self._logits(image) for image in batch.image.split(CHUNK)])

    def report_figures(self) -> list[Figure]:
        charts = []
        for number, backbone in enumerate(self.problem.backbones):
            weights, spreads = (within(self.fitted, f"{kind}/{number}/") for kind in ("weight", "spread"))
            bars = Series("bars", range(len(spreads)), [float(weights[name] * spreads[name]) for name in spreads])
            charts.append(Chart(f"Weights of the base learners on {backbone}", [bars], "", "weight", list(spreads)))
        caption = "Each weight is for scores scaled to a standard deviation of 1. Similar learners replace each other."
        return [Figure(charts, caption, (1020, 240))]

    def _logits(self, image: Tensor) -> Tensor:
        logits = self.fitted["bias"]
        for backbone, features in enumerate(image.split(list(self.problem.widths), 1)):
            scores = base_scores(within(self.fitted, f"{backbone}/"), features)
            for learner in sorted(scores):  # a fixed order gives the same sum after saving and loading
                logits = logits + self.fitted[f"weight/{backbone}/{learner}"] * scores[learner]
        return logits
