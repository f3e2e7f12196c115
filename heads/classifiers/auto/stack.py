"""Weighing the members by the likelihood of their leave-one-out scores.

No weight may be negative. A left-out example's class is always one example short, and by subtracting one member from
a similar one, a free fit would find that trace and read the answer from it.
"""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.heads.classifiers.auto.examples import Examples
from featcache.heads.classifiers.auto.members import UNTAUGHT

Loss = Callable[[Tensor], Tensor]
Derivatives = Callable[[Tensor], tuple[Tensor, Tensor]]

FIRST_GUESS = {"odds": 0.5, "discriminant": 1.0}
"""Weights of standardised members before any evidence; the others start at 0. A few examples outweigh this."""
EVENED_FROM = 10
"""For a balanced metric, classes well above this size weigh the same. Smaller ones would only add noise."""


def stack_single(scores: Mapping[str, Tensor], examples: Examples, prior_removal: float) -> tuple[Tensor, Tensor]:
    """Weights [members] and biases [classes] of a softmax. `scores` are [sample, classes], keyed BACKBONE/MEMBER."""
    labels, log_counts = examples.labels(examples.sample), examples.counts.clamp(min=0.5).log()
    # Members favour common classes, each to its own degree: one more weight, of either sign, evens that out.
    inputs = torch.stack([*scores.values(), log_counts.expand_as(labels)], 2)
    inputs -= inputs.mean(1, keepdim=True)
    scales = F.pad(_scales(inputs[..., :-1]), (0, 1), value=1)
    inputs *= scales
    taught = torch.tensor([_member(key) not in UNTAUGHT for key in scores] + [True], device=labels.device)
    inputs *= ~(taught & (labels @ examples.counts < 1.5)[:, None, None])  # nothing is left of a class of one
    importance = (labels @ (labels.sum(0) + EVENED_FROM) ** -prior_removal)[:, None]
    importance /= importance.mean()
    offsets = (importance * labels).sum(0).clamp(min=1e-3).log()  # the weighted sample's prior: the weights get none

    def loss(weights: Tensor) -> Tensor:
        return F.cross_entropy(inputs @ weights + offsets, importance * labels, reduction="sum")

    def derivatives(weights: Tensor) -> tuple[Tensor, Tensor]:
        chances = (inputs @ weights + offsets).softmax(1)
        spread = ((inputs - chances[:, None] @ inputs) * (importance * chances).sqrt()[..., None]).flatten(0, 1)
        return (importance * (chances - labels)).flatten() @ inputs.flatten(0, 1), spread.T @ spread

    guess = F.pad(_first_guess(scores), (0, 1))
    weights = _minimise(loss, derivatives, guess, torch.ones_like(guess), len(scores)) * scales
    return weights[:-1], (weights[-1] + 1 - prior_removal) * log_counts


def stack_multi(scores: Mapping[str, Tensor], examples: Examples) -> tuple[Tensor, Tensor]:
    """Weights [members], which all labels share, and biases [classes] of each label's logistic."""
    labels, count = examples.labels(examples.sample), len(scores)
    inputs = torch.stack(list(scores.values()), 2)
    centres = inputs.mean(0)
    inputs -= centres
    scales = _scales(inputs)
    inputs *= scales * (examples.counts > 1.5)[:, None]  # nothing is left of a label with one example
    importance = (1 / examples.chance / (1 / examples.chance).mean())[:, None]

    def logits(values: Tensor) -> Tensor:
        return inputs @ values[:count] + values[count:]

    def loss(values: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits(values), labels, importance, reduction="sum")

    def derivatives(values: Tensor) -> tuple[Tensor, Tensor]:
        chances = logits(values).sigmoid()
        errors, curvature = (chances - labels) * importance, chances * (1 - chances) * importance
        weighted = inputs * curvature[..., None]
        top = torch.cat([weighted.flatten(0, 1).T @ inputs.flatten(0, 1), weighted.sum(0).T], 1)
        bottom = torch.cat([top[:, count:].T, curvature.sum(0).diag()], 1)
        return torch.cat([errors.flatten() @ inputs.flatten(0, 1), errors.sum(0)]), torch.cat([top, bottom])

    guess = torch.cat([_first_guess(scores), ((examples.counts + 0.5) / (len(examples) + 1)).logit()])
    firmness = F.pad(torch.ones_like(scales), (0, labels.shape[1]), value=0.01)
    values = _minimise(loss, derivatives, guess, firmness, count)
    return values[:count] * scales, values[count:] - centres @ (values[:count] * scales)


def _member(key: str) -> str:
    return key.split("/", 1)[1]


def _first_guess(scores: Mapping[str, Tensor]) -> Tensor:
    return next(iter(scores.values())).new_tensor([FIRST_GUESS.get(_member(key), 0.0) for key in scores])


def _scales(centred: Tensor) -> Tensor:
    """[members] factors that standardise them; 0 for one that is constant but for rounding."""
    spread = centred.square().mean((0, 1)).sqrt()
    return (1 / spread).where(spread > 1e-5, 0)


def _minimise(loss: Loss, derivatives: Derivatives, guess: Tensor, firmness: Tensor, bounded: int) -> Tensor:
    """Projected Newton on loss + ½ firmness (values - guess)². The first `bounded` values stay at or above 0."""
    lowest = F.pad(guess.new_zeros(bounded), (0, len(guess) - bounded), value=-torch.inf)

    def objective(values: Tensor) -> float:
        return float(loss(values) + firmness @ (values - guess).square() / 2)

    values, current = guess, objective(guess)
    for _ in range(50):
        gradient, hessian = derivatives(values)
        gradient, hessian = gradient + firmness * (values - guess), hessian + firmness.diag()
        free = (values > lowest) | (gradient < 0)
        while True:  # hold at 0 whatever the step would push below it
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
