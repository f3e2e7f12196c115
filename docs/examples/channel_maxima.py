"""A feature kind of your own, and a head that reads it. Import this file before extracting or predicting."""

from torch import Tensor, nn

from featcache.heads import Batch, Problem, TrainedHead
from featcache.kinds import FEATURE_KINDS, Activations, FeatureKind, Setting


class Maxima(FeatureKind):
    """[1, channels]: the largest value of each channel in the last feature map."""

    def compute(self, activations: Activations, setting: Setting) -> Tensor:
        return activations.last_map.amax((2, 3))[:, None]


FEATURE_KINDS["maxima"] = Maxima("maxima")


class OnMaxima(TrainedHead):
    needs = ("maxima",)

    def __init__(self, config: TrainedHead.Config, problem: Problem) -> None:
        super().__init__(config, problem)
        self.layers = nn.Sequential(nn.LayerNorm(problem.sizes["maxima"]), self.classifier(problem.sizes["maxima"]))

    def forward(self, batch: Batch) -> Tensor:
        return self.layers(batch.extra["maxima"][:, 0])
