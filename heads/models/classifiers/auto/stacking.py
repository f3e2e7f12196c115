"""Stacking: the base learners' weights are fitted to maximise the likelihood of their left-out scores.

No weight may be negative. A left-out example's own class is always one group short. An unconstrained fit would expose
that trace by subtracting one learner from a similar one, and so would read the label from it.
"""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from .base_learners import ZERO_SHOT
from .examples import Examples

Loss = Callable[[Tensor], Tensor]
Derivatives = Callable[[Tensor], tuple[Tensor, Tensor]]

PRIOR_MEAN = {"odds": 0.5, "discriminant": 1.0, "prototypes": 0.6}
"""The prior mean of the standardised learners' weights, or 0 for one not listed. A few examples outweigh the prior."""
PRIOR_PRECISION = 4.0
"""The precision of that prior in single-label tasks. It decides the weights when classes have one or two examples."""
LEAST = {"ridge": 0.01, "prototypes": 0.02}
"""Lower bounds on weights. When a few left-out scores show nothing, these learners still do better than a tie."""
EVENED_FROM = 10
"""Under a balanced metric, classes well above this size get equal weight.

Upweighting smaller ones would only add noise.
"""


def stack_single(scores: Mapping[str, Tensor], examples: Examples, prior_removal: float) -> tuple[Tensor, Tensor]:
    """Weights [learners] and biases [classes] of a softmax. `scores` are [sample, scored], keyed BACKBONE/LEARNER."""
    labels, log_counts = examples.labels(examples.sample)[:, examples.scored], examples.counts.clamp(min=0.5).log()
    # Each learner favours common classes to its own degree. A weight of either sign on the log counts corrects that.
    inputs = torch.stack([*scores.values(), log_counts[examples.scored].expand_as(labels)], 2)
    inputs -= inputs.mean(1, keepdim=True)
    scales = F.pad(_scales(inputs[..., :-1]), (0, 1), value=1)
    inputs *= scales
    learned = torch.tensor([_learner(key) not in ZERO_SHOT for key in scores] + [True], device=labels.device)
    tested = (labels * examples.testable[examples.scored]).any(1, keepdim=True)
    inputs *= (tested | ~learned)[:, None]  # nothing is left of a class that has one group
    importance = (labels @ (labels.sum(0) + EVENED_FROM) ** -prior_removal)[:, None]
    importance /= importance.mean()
    # The offsets hold the weighted sample's class prior, so the weights need not. A class with one group is never the
    # label of a tested example. It is masked there, or it would teach that rare classes are always wrong.
    offsets = ((importance * labels * tested).sum(0).where(tested, (importance * labels).sum(0))).clamp(min=1e-6).log()

    def loss(weights: Tensor) -> Tensor:
        return F.cross_entropy(inputs @ weights + offsets, importance * labels, reduction="sum")

    def derivatives(weights: Tensor) -> tuple[Tensor, Tensor]:
        p = (inputs @ weights + offsets).softmax(1)
        spread = ((inputs - p[:, None] @ inputs) * (importance * p).sqrt()[..., None]).flatten(0, 1)
        return (importance * (p - labels)).flatten() @ inputs.flatten(0, 1), spread.T @ spread

    guess = F.pad(_by_learner(PRIOR_MEAN, scores, examples), (0, 1))
    precision = torch.full_like(guess, PRIOR_PRECISION)
    weights = _minimise(loss, derivatives, guess, precision, _by_learner(LEAST, scores, examples)) * scales
    return weights[:-1], (weights[-1] + 1 - prior_removal) * log_counts


def stack_multi(scores: Mapping[str, Tensor], examples: Examples) -> tuple[Tensor, Tensor]:
    """Weights [learners], which all labels share, and biases [classes] of a logistic regression for each label."""
    scored, count = examples.scored, len(scores)
    labels = examples.labels(examples.sample)[:, scored]
    inputs = torch.stack(list(scores.values()), 2)
    centres = inputs.mean(0)
    inputs -= centres
    scales = _scales(inputs)
    inputs *= scales * examples.testable[scored, None]  # nothing is left of a label that has one group
    importance = (1 / examples.inclusion / (1 / examples.inclusion).mean())[:, None]

    def logits(values: Tensor) -> Tensor:
        return inputs @ values[:count] + values[count:]

    def loss(values: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits(values), labels, importance, reduction="sum")

    def derivatives(values: Tensor) -> tuple[Tensor, Tensor]:
        p = logits(values).sigmoid()
        errors, curvature = (p - labels) * importance, p * (1 - p) * importance
        weighted = inputs * curvature[..., None]
        top = torch.cat([weighted.flatten(0, 1).T @ inputs.flatten(0, 1), weighted.sum(0).T], 1)
        bottom = torch.cat([top[:, count:].T, curvature.sum(0).diag()], 1)
        return torch.cat([errors.flatten() @ inputs.flatten(0, 1), errors.sum(0)]), torch.cat([top, bottom])

    priors = _log_odds(examples.counts, len(examples))
    guess = torch.cat([_by_learner(PRIOR_MEAN, scores, examples), priors[scored]])
    precision = F.pad(torch.ones_like(scales), (0, labels.shape[1]), value=0.01)
    values = _minimise(loss, derivatives, guess, precision, _by_learner(LEAST, scores, examples))
    weights = values[:count] * scales
    # The sample only estimates how common each label is, and the true rate is known.
    sampled = _log_odds((importance * labels).sum(0) * len(examples) / len(labels), len(examples))
    fitted = values[count:] - centres @ weights + priors[scored] - sampled
    biases = _line(priors[scored], fitted, priors)  # for labels that the sample lacks
    biases[scored] = fitted
    return weights, biases


def _log_odds(counts: Tensor, total: int) -> Tensor:
    return ((counts + 0.5) / (total + 1)).logit()


def _line(x: Tensor, y: Tensor, at: Tensor) -> Tensor:
    """The least-squares line through the points (x, y), `at` other values of x."""
    centred = x - x.mean()
    return y.mean() + (at - x.mean()) * (centred @ y) / (centred @ centred).clamp(min=1e-3)


def _learner(key: str) -> str:
    return key.split("/", 1)[1]


def _by_learner(values: Mapping[str, float], scores: Mapping[str, Tensor], examples: Examples) -> Tensor:
    """[learners] each one's value, which the backbones share. The middle layers get none: they must earn a weight."""
    count = len(examples.data.problem.backbones)
    shares = {str(backbone): 1 / count for backbone in range(count)}
    found = [values.get(_learner(key), 0.0) * shares.get(key.partition("/")[0], 0.0) for key in scores]
    return examples.counts.new_tensor(found)


def _scales(centred: Tensor) -> Tensor:
    """[learners] factors that standardise their scores, or 0 for a learner that is constant but for rounding."""
    spread = centred.square().mean((0, 1)).sqrt()
    return (1 / spread).where(spread > 1e-5, 0)


def _minimise(loss: Loss, derivatives: Derivatives, guess: Tensor, precision: Tensor, least: Tensor) -> Tensor:
    """Projected Newton on loss + ½ precision (values - guess)². The first values stay at or above `least`."""
    lowest = F.pad(least, (0, len(guess) - len(least)), value=-torch.inf)

    def objective(values: Tensor) -> float:
        return float(loss(values) + precision @ (values - guess).square() / 2)

    values, current = guess, objective(guess)
    for _ in range(50):
        gradient, hessian = derivatives(values)
        gradient, hessian = gradient + precision * (values - guess), hessian + precision.diag()
        free = (values > lowest) | (gradient < 0)
        while True:  # hold at its bound whatever the step would push below it
            step = torch.zeros_like(values)
            step[free] = torch.linalg.solve(hessian[free][:, free], gradient[free])
            blocked = (values <= lowest) & (step > 0)
            if not blocked.any():
                break
            free &= ~blocked
        if gradient @ step < 1e-3 + 1e-6 * current:
            break
        room = float(((values - lowest) / step).where(step > 0, 1).min())
        for length in sorted([min(1.0001 * room, 1), *(0.5**halvings for halvings in range(12))], reverse=True):
            trial = (values - length * step).maximum(lowest)
            if (reached := objective(trial)) <= current:
                values, current = trial, reached
                break
        else:
            break
    return values
