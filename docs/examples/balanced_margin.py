"""A loss of your own: cross-entropy with a margin that grows as a class gets rarer."""

from torch import Tensor

from featcache.heads import Config, Loss


class BalancedMarginConfig(Config):
    margin: float = 1.0


class BalancedMargin(Loss):
    Config = BalancedMarginConfig

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        margins = self.config.margin * (self.counts.max() / self.counts).log()
        return -self.log_likelihood(logits - labels * margins, labels)
