"""Models of how true labels turn into given ones, fitted by maximum likelihood to left-out logits.

With p the probability of each true class given the image, and T[k, j] the probability that class k is labelled j, a row
has its label j with probability Σ_k p_k T[k, j]. Bayes' rule then gives the probability of each true class given the
image and the label. A doubtful image with a plausible label is thus not flagged, and in clean data almost nothing is.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor

from featcache.accel.matmul import dots

from ..models.classifiers.auto.examples import chunk_rows

FITTED_CELLS, LEAST_FITTED = 2_000_000, 2048
"""The parameters are fitted on this many rows times classes, but on no fewer rows than that."""
SHORTFALL = 1.5
"""A left-out row's own class is one group short, and its rivals are not. In classes of a few groups that would make
right labels look wrong. So the odds of a given label with n groups are multiplied by n / (n - 1) to this power. A power
of 1 restores the class prior, and the rest, set by trials, makes up for the resemblance that is lost."""
TINY = 1e-30


class Noise(ABC):
    """`logits` and `given` are [rows, classes]. `groups` [classes] counts the groups that have each class."""

    start: ClassVar[tuple[float, ...]]
    precision: ClassVar[tuple[float, ...]]
    """The mean and the precision of each parameter's normal prior, which decides only when there are few rows."""

    def __init__(self, logits: Tensor, given: Tensor, groups: Tensor) -> None:
        self.logits, self.given, self.testable = logits, given, groups > 1
        self.shortfall = SHORTFALL * (groups / (groups - 1).clamp(min=1)).log()
        self.counts = given.count_nonzero(0).double()
        self.values = torch.tensor(self.start, dtype=torch.float64)

    @abstractmethod
    def probabilities(self, logits: Tensor, offsets: Tensor | float = 0.0) -> Tensor:
        """[rows, classes] calibrated probabilities of the true labels, from the image and `offsets` to the logits."""

    @abstractmethod
    def judged(self, given: Tensor) -> Tensor:
        """[rows] true where the other groups can say something about a row's labels."""

    @abstractmethod
    def _likelihoods(self, logits: Tensor, given: Tensor) -> Tensor:
        """The probability of each given label that can be judged."""

    @abstractmethod
    def _posterior(self, logits: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        """As `posterior`, for a few rows."""

    @torch.enable_grad()
    def fit(self, rows: Tensor, start: Tensor | None = None) -> None:
        """Fit `values` to the rows with these numbers. `start` replaces the prior's mean."""
        rows = _some(rows, self.logits.shape[1])
        logits, given = self.logits[rows].double(), self.given[rows]
        mean, precision = torch.tensor(self.start).double() if start is None else start, torch.tensor(self.precision)

        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            self.values = torch.tensor(values, requires_grad=True)
            prior = (precision * (self.values - mean).square()).sum() / 2
            total = prior - (self._likelihoods(logits, given) + TINY).log().sum()
            return total.item(), torch.autograd.grad(total, self.values)[0].numpy()

        bounds = [(value - 12, value + 12) for value in self.start]  # so that no trial step overflows
        found = minimize(loss, mean.numpy(), jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-7})
        self.values = torch.from_numpy(found.x)

    def posterior(self) -> tuple[Tensor, Tensor]:
        """The probability of each true label [rows, classes], and that a row's given labels are wrong [rows]."""
        truth, wrong = torch.empty(self.logits.shape), torch.empty(len(self.logits), dtype=torch.float64)
        for rows in torch.arange(len(truth)).split(chunk_rows(truth.shape[1])):
            part, wrong[rows] = self._posterior(self.logits[rows].double(), self.given[rows])
            truth[rows] = part.float()
        return truth, wrong


class SwappedLabels(Noise):
    """A share of the rows has another class's label: any class, one in proportion to its size, or a look-alike.

    The parameters are the logits' log scale, a weight on the log class sizes, the logit of twice the share, and a
    logit for each of the three kinds of mistake.
    """

    start = (0.2, 0.0, -2.2, 0.0, 0.0, 0.0)
    precision = (4.0, 4.0, 0.5, 0.25, 0.25, 0.25)

    def __init__(self, logits: Tensor, given: Tensor, groups: Tensor) -> None:
        super().__init__(logits, given, groups)
        self._look_alikes = _look_alikes(logits[_some(torch.arange(len(logits)), logits.shape[1])])

    def probabilities(self, logits: Tensor, offsets: Tensor | float = 0.0) -> Tensor:
        return (self.values[0].exp() * logits + self.values[1] * self.counts.log() + offsets).softmax(1)

    def judged(self, given: Tensor) -> Tensor:
        return (given & self.testable).any(1)

    def _rate(self) -> Tensor:
        """Most labels are taken to be right. Otherwise, features that say nothing would condemn them all."""
        return self.values[2].sigmoid() / 2

    def _joint(self, logits: Tensor, given: Tensor) -> Tensor:
        """[rows, classes] the probability that a row is of each class and gets the label that it has."""
        label, rate, kinds = given.byte().argmax(1), self._rate(), self.values[3:].softmax(0)
        by_size = self.counts[label, None] / (self.counts.sum() - self.counts)
        swaps = kinds[0] / (len(self.counts) - 1) + kinds[1] * by_size + kinds[2] * self._look_alikes[label].double()
        return self.probabilities(logits, given * self.shortfall) * torch.where(given, 1 - rate, rate * swaps)

    def _likelihoods(self, logits: Tensor, given: Tensor) -> Tensor:
        return self._joint(logits, given).sum(1)[self.judged(given)]

    def _posterior(self, logits: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        judged = self.judged(given)
        truth = F.normalize(self._joint(logits, given), p=1, eps=TINY).where(judged[:, None], given)
        return truth, (truth * ~given).sum(1).where(judged, self._rate())


class FlippedLabels(Noise):
    """Each label of a row may be missing or spurious, independently of the others.

    The parameters are the logits' log scale and shift, the logits of the share of true labels that are missing and of
    the share of given labels that are spurious, and the logit of how far spurious labels favour the common ones.
    """

    start = (0.2, 0.0, -3.0, -3.0, 0.0)
    precision = (4.0, 1.0, 0.5, 0.5, 0.25)

    def probabilities(self, logits: Tensor, offsets: Tensor | float = 0.0) -> Tensor:
        # The scale turns about each label's base rate, so that it does not move rare labels more than common ones.
        base = ((self.counts + 0.5) / (len(self.given) + 1)).logit()
        return (base + self.values[0].exp() * (logits - base) + self.values[1] + offsets).sigmoid()

    def judged(self, given: Tensor) -> Tensor:
        return ~(given & ~self.testable).any(1) & self.testable.any()

    def _joint(self, logits: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, classes] each: the probability that a cell is as given and right, and as given and wrong."""
        missing, spurious, favour = self.values[2:].sigmoid()
        sizes = favour * self.counts + (1 - favour) * self.counts.mean()
        added = spurious * sizes / (len(self.given) - self.counts + spurious * sizes)
        p = self.probabilities(logits, given * self.shortfall)
        right = torch.where(given, p * (1 - missing), (1 - p) * (1 - added))
        return right, torch.where(given, (1 - p) * added, p * missing)

    def _likelihoods(self, logits: Tensor, given: Tensor) -> Tensor:
        return torch.add(*self._joint(logits, given))[:, self.testable]

    def _posterior(self, logits: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        right, wrong = self._joint(logits, given)
        flipped = (wrong / (right + wrong + TINY)).where(self.testable, given * self.values[3].sigmoid())
        return torch.where(given, 1 - flipped, flipped), 1 - (1 - flipped).prod(1)


def _some(rows: Tensor, classes: int) -> Tensor:
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return rows[order[: max(FITTED_CELLS // classes, LEAST_FITTED)]]


def _look_alikes(logits: Tensor) -> Tensor:
    """[label, true class] the probability of each label, if a class is mistaken for a look-alike.

    Classes look alike if their images get similar logits. The nth most similar has a probability in proportion to 1/n².
    """
    centred = logits - logits.mean(1, keepdim=True)
    profiles = F.normalize(dots(logits.softmax(1).T, (centred - centred.mean(0)).T))
    order = dots(profiles, profiles).fill_diagonal_(-2).argsort(dim=0, descending=True, stable=True)
    shares = F.pad(F.normalize(torch.arange(1.0, len(order)) ** -2, p=1, dim=0), (0, 1))
    return torch.empty(order.shape).scatter_(0, order, shares[:, None].expand(order.shape))
