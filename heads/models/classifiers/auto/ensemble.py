"""`auto`: closed-form base learners for each backbone, weighted by their leave-one-group-out scores."""

from collections.abc import Iterator
from itertools import accumulate, pairwise, starmap

import torch
from torch import Tensor

from featcache.devices import solving_device

from ....base import ClosedFormHead
from ....batch import Batch, Data, Problem
from ....config import LayerChoice, Layers, LayersConfig, WordsConfig
from ....runs.charts import Chart, Figure, Series
from .base_learners import base_scores, within
from .examples import CHUNK, Examples
from .learning import EXACT_UP_TO, Learner
from .sample_ridge import SampleLearner, sample_suffices
from .stacking import stack_multi, stack_single
from .targets import Descriptions


class AutoConfig(WordsConfig, LayersConfig):
    layers: Layers = LayerChoice("auto")


class Auto(ClosedFormHead):
    """`fitted` holds "bias", and for vector number N its state as "N/KEY" and its weights as "weight/N/LEARNER".

    The vectors are those of `Problem.vectors`: each backbone's, and then the mixed middle layers.
    "spread/N/LEARNER" is the standard deviation of that base learner's left-out scores, which only the report reads.
    "N/penalty" is the ridge's penalty, if one was chosen.
    """

    Config = AutoConfig
    uses = ("words", "texts")
    borrows = True

    @classmethod
    def mixed_width(cls, problem: Problem) -> int:
        """A wider sketch is truer, and costs the ridge on the sample little. The others' time grows faster with it."""
        if problem.rows <= EXACT_UP_TO:
            return 3000
        return 6000 if sample_suffices(problem.rows, len(problem.classes)) else super().mixed_width(problem)

    def fit(self, data: Data) -> dict[str, Tensor]:
        examples = Examples(data, solving_device(data.train.device))
        descriptions = Descriptions(examples)
        fitted, scores, untuned = dict[str, Tensor](), dict[str, Tensor](), data.untuned_fit
        for name, learner in self._learners(examples, descriptions):
            penalty = untuned.get(f"{name}/penalty")
            state, left_out = learner.fit(None if penalty is None else float(penalty))
            fitted |= {f"{name}/{key}": value for key, value in state.items()}
            scores |= {f"{name}/{key}": value for key, value in left_out.items()}
        if scores.keys() == within(untuned, "weight/").keys():
            fitted |= {key: value for key, value in untuned.items() if key.startswith(("weight/", "spread/", "bias"))}
        else:
            fitted |= self._stacked(scores, examples)
        # Copies, since a slice would keep its whole tensor alive and cannot be saved.
        return {key: value.contiguous().to(data.train.device, copy=True) for key, value in fitted.items()}

    def _stacked(self, scores: dict[str, Tensor], examples: Examples) -> dict[str, Tensor]:
        if self.problem.task.exclusive:
            weights, bias = stack_single(scores, examples, self.problem.prior_removal)
        else:
            weights, bias = stack_multi(scores, examples)
        fitted = {"bias": bias} | {f"weight/{key}": weight for key, weight in zip(scores, weights, strict=True)}
        centred = {key: s - s.mean(1 if self.problem.task.exclusive else 0, keepdim=True) for key, s in scores.items()}
        return fitted | {f"spread/{key}": values.square().mean().sqrt().nan_to_num() for key, values in centred.items()}

    def rescale(self, scale: float, shift: float) -> None:
        self.fitted |= {f"weight/{key}": scale * value for key, value in within(self.fitted, "weight/").items()}
        self.fitted["bias"] = scale * self.fitted["bias"] + shift

    def _learners(self, examples: Examples, descriptions: Descriptions) -> Iterator[tuple[int, Learner]]:
        ends = [0, *accumulate(self.problem.vectors.values())]
        for number, columns in enumerate(starmap(slice, pairwise(ends))):
            if number < len(self.problem.backbones):
                yield number, Learner(examples, descriptions, columns, number)
            else:
                sampled = len(examples) > EXACT_UP_TO and sample_suffices(len(examples), len(examples.counts))
                kind = SampleLearner if sampled and len(examples.scored) == len(examples.counts) else Learner
                yield number, kind(examples, None, columns, None)  # words add nothing here, and would double its size

    def forward(self, batch: Batch) -> Tensor:
        if torch.compiler.is_compiling():  # an exported graph would hold only as many chunks as its example had
            return self._logits(batch.image)
        return torch.cat([self._logits(image) for image in batch.image.split(CHUNK)])

    def report_figures(self) -> list[Figure]:
        charts = []
        for number, backbone in enumerate(self.problem.vectors):
            weights, spreads = (within(self.fitted, f"{kind}/{number}/") for kind in ("weight", "spread"))
            names = sorted(spreads)  # a stage that was read back has its tensors in another order
            bars = Series("bars", range(len(names)), [float(weights[name] * spreads[name]) for name in names])
            charts.append(Chart(f"Weights of the base learners on {backbone}", [bars], "", "weight", names))
        caption = "Each weight is for scores scaled to a standard deviation of 1. Similar learners replace each other."
        return [Figure(charts, caption, (1020, 240))]

    def _logits(self, image: Tensor) -> Tensor:
        logits = self.fitted["bias"]
        for backbone, features in enumerate(self.problem.by_backbone(image).values()):
            scores = base_scores(within(self.fitted, f"{backbone}/"), features)
            for learner in sorted(scores):  # a fixed order gives the same sum after saving and loading
                logits = logits + self.fitted[f"weight/{backbone}/{learner}"] * scores[learner]
        return logits
