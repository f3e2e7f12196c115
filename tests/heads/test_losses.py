"""Each loss against its formula, worked row by row in numpy."""

import numpy as np
import pytest
import torch

from featcache.heads.config import TrainingConfig
from featcache.heads.layers import CosineClassifier
from featcache.heads.losses.criterion import Criterion
from featcache.heads.training.optimizer import Adam, rate

COUNTS = np.array([40, 8, 2])
BALANCED = (1 - 0.9) / (1 - 0.9**COUNTS) / np.mean((1 - 0.9) / (1 - 0.9**COUNTS))


def answer_probabilities(task, z, y):
    if task == "single":
        return (np.exp(z) / np.exp(z).sum(1, keepdims=True))[y > 0][:, None]
    return np.where(y > 0, 1 / (1 + np.exp(-z)), 1 / (1 + np.exp(z)))


@pytest.fixture(params=["single", "multi"])
def case(request, example):
    problem, batch = example(request.param)
    logits = torch.randn(6, 3)

    def loss(progress=0.0, **settings):
        criterion = Criterion(TrainingConfig(beta=0.9, **settings), problem, batch.labels)
        criterion.loss.progress = progress
        return float(criterion(logits, batch.labels))

    return request.param, logits.double().numpy(), batch.labels.double().numpy(), loss


def test_cross_entropy_and_focal(case):
    task, z, y, loss = case
    p = answer_probabilities(task, z, y)
    assert loss(loss="ce") == pytest.approx(-np.log(p).sum(1).mean())
    assert loss(loss="focal", gamma=1.5) == pytest.approx(-((1 - p) ** 1.5 * np.log(p)).sum(1).mean())
    if task == "multi":
        weighted = np.where(y > 0, 0.3, 0.7) * (1 - p) ** 2 * np.log(p)
        assert loss(loss="focal", alpha=0.3) == pytest.approx(-weighted.sum(1).mean())


def test_logit_adjustment(case):
    task, z, y, loss = case
    prior = COUNTS / 50
    offsets = np.log(prior if task == "single" else prior / (1 - prior))
    assert loss(tau=0.5) == pytest.approx(-np.log(answer_probabilities(task, z + 0.5 * offsets, y)).sum(1).mean())
    assert loss() == pytest.approx(loss(tau=1 if task == "single" else 0))


def test_class_balanced_weights_and_ldam_with_deferred_weights(case):
    task, z, y, loss = case
    weights = [BALANCED[row > 0].mean() for row in y]
    plain = -np.log(answer_probabilities(task, z, y)).sum(1)
    assert loss(loss="cb-reweight") == pytest.approx(np.average(plain, weights=weights))
    margined = -np.log(answer_probabilities(task, z - 30 * y * 0.5 * (2 / COUNTS) ** 0.25, y)).sum(1)
    assert loss(0.5, loss="ldam-drw") == pytest.approx(margined.mean())
    assert loss(0.7, loss="ldam-drw") == pytest.approx(np.average(margined, weights=weights))


def test_asymmetric(case):
    _, z, y, loss = case
    p = 1 / (1 + np.exp(-z))
    shifted = np.maximum(p - 0.05, 0)
    terms = np.where(y > 0, (1 - p) * np.log(p), shifted**4 * np.log(1 - shifted))
    assert loss(loss="asymmetric") == pytest.approx(-terms.sum(1).mean())


def test_resampling_draws_by_class_weight_and_is_not_adjusted_for_twice(example):
    problem, _ = example("single")
    labels = torch.eye(3).repeat_interleave(torch.tensor(COUNTS), 0)
    criterion = Criterion(TrainingConfig(sampler="cb-resample", beta=0.9), problem, labels)
    assert criterion.sampling.numpy() == pytest.approx(np.repeat(BALANCED, COUNTS))
    balanced = Criterion(TrainingConfig(sampler="cb-resample", beta=0.9999999), problem, labels)
    assert float(balanced(torch.zeros(50, 3), labels)) == pytest.approx(np.log(3), abs=1e-4)


def test_ldam_logits_are_scaled_cosines():
    layer, x = CosineClassifier(4, 3), torch.randn(2, 4)
    assert torch.allclose(layer(x), 30 * torch.cosine_similarity(x[:, None], layer.weight, 2), atol=1e-4)


@pytest.mark.parametrize(("name", "reference"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)])
def test_the_optimizer_equals_torchs(name, reference):
    ours, theirs = (torch.linspace(-1, 2, 5).requires_grad_() for _ in range(2))
    optimizers = (
        Adam([ours], TrainingConfig(optimizer=name, weight_decay=0.1), {}),
        reference([theirs], 0.01, weight_decay=0.1),
    )
    for _ in range(5):
        (ours.pow(4).sum() + theirs.pow(4).sum()).backward()
        optimizers[0].step(0.01)
        optimizers[1].step()
        optimizers[1].zero_grad()
    assert torch.allclose(ours, theirs)


def test_the_papers_schedule_cuts_the_rate_after_4_8_and_12_epochs():
    rates = [rate(TrainingConfig(schedule="step"), (epoch + 0.5) / 13) for epoch in range(13)]
    assert rates == pytest.approx([1] * 4 + [0.1] * 4 + [0.01] * 4 + [0.001])
