"""A head of your own: predicted words gate a hidden layer.

featcache train-heads CACHE --head linear --head docs/examples/gated_head.py --set word_weight=0.1,1
"""

from torch import Tensor, nn

from featcache.heads import Batch, Criterion, Problem, TrainedHead, TrainingConfig, WordsConfig, word_loss


class GatedConfig(TrainingConfig, WordsConfig):
    width: int = 256
    word_weight: float = 0.1


class Gated(TrainedHead):
    Config = GatedConfig
    needs = ("words",)

    def __init__(self, config: GatedConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.hidden = nn.Linear(problem.width, config.width)
        self.words = self.word_predictor(problem.width)
        self.gate = nn.Linear(len(problem.vocabulary), config.width)
        self.classify = self.classifier(config.width)

    def forward(self, batch: Batch) -> Tensor:
        gate = self.gate(self.words(batch.image).sigmoid()).sigmoid()
        return self.classify(self.hidden(batch.image) * gate)

    def loss(self, batch: Batch, criterion: Criterion) -> Tensor:
        words = word_loss(self.words(batch.image), batch.words)
        return criterion(self(batch), batch.labels) + self.config.word_weight * words
