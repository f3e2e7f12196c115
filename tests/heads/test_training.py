"""Promises of the training loop, and one contract over every classifier."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from featcache.heads.base import TrainedHead
from featcache.heads.batch import TextSpace
from featcache.heads.data.stored_columns import Shared
from featcache.heads.inference.head_weights import load_head, save_head
from featcache.heads.losses import LOSSES
from featcache.heads.models.classifiers.cmltnet import CMLTNet
from featcache.heads.models.classifiers.linear import MLP, Linear
from featcache.heads.registry import CLASSIFIERS
from featcache.heads.sweep.plan import Plan
from featcache.heads.sweep.sweeping import open_study
from featcache.heads.training.fitting import fit_head
from featcache.heads.training.loop import StageTrainer
from featcache.heads.training.validation import score_rows, validate
from featcache.progress import Progress

TRAINED = [name for name, kind in CLASSIFIERS.items() if issubclass(kind, TrainedHead)]
CHANCE = {"single": 0.17, "multi": 0.25}


@pytest.fixture
def make_data(make_cache):
    """Data with all that any head may ask for: the class names' vectors are the class means."""

    def make(task="single"):
        study = open_study(make_cache(task), None, Plan(), "auto", Progress())
        data, _ = study.data(CMLTNet, CMLTNet.Config(), ("x",), 0, 0)
        train, val = (
            replace(rows, extra={"grid": Shared(rows.image.view(-1, 2, 8), rows.image_ids)})
            for rows in (data.train, data.val)
        )
        whole = next(train.batches(len(train)))
        classes, words = (flags.T @ whole.image for flags in (whole.labels, whole.words))
        problem = replace(data.problem, sizes={"grid": 8, "text:x": 16})
        return replace(data, problem=problem, train=train, val=val, texts={"x": TextSpace(0, classes, words, None)})

    return make


def small(kind, **settings):
    quick = {"epochs": 12, "batch_size": 40, "lr": 0.02, "width": 24}
    return kind.Config(**{key: value for key, value in quick.items() if key in kind.Config.model_fields} | settings)


def validation_score(head, data):
    return validate(data.problem, data.val, score_rows(head, data.val))[0]


@pytest.mark.parametrize("task", ["single", "multi"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_head_learns_and_scores_the_same_refitted_reloaded_and_alone(name, task, make_data, tmp_path):
    kind, data = CLASSIFIERS[name], make_data(task)
    head = fit_head(kind, small(kind), data, seed=0).head
    assert validation_score(head, data) > 0.7
    logits = score_rows(head, data.val)

    torch.rand(3)
    assert np.array_equal(score_rows(fit_head(kind, small(kind), data, seed=0).head, data.val), logits)
    save_head(head, tmp_path / "head")
    assert np.array_equal(
        score_rows(load_head(kind, small(kind), tmp_path / "head", data.val.device), data.val), logits
    )
    alone = head.scores(data.val.blind().take(torch.tensor([3], device=data.val.device)))
    assert alone.detach().cpu().numpy()[0] == pytest.approx(logits[3], abs=1e-3)


@pytest.mark.parametrize("task", ["single", "multi"])
def test_every_loss_and_sampler_trains_every_head(task, make_data):
    data = make_data(task)
    losses = LOSSES
    for name in TRAINED:
        for options in [*({"loss": loss} for loss in losses), {"sampler": "cb-resample"}]:
            kind = CLASSIFIERS[name]
            head = fit_head(kind, small(kind, epochs=10, **options), data, seed=0).head
            assert validation_score(head, data) > 1.5 * CHANCE[task], (name, options)


@pytest.mark.parametrize("stages", ["split", "three", "one"])
@pytest.mark.parametrize("word_encoder", ["mlp", "vectors"])
def test_a_stage_moves_all_its_own_weights_and_no_others(stages, word_encoder, make_data):
    data = make_data()
    head = CMLTNet(small(CMLTNet, stages=stages, word_encoder=word_encoder, epochs=2), data.problem).to(
        data.train.device
    )
    trained = set()
    for stage in head.stages():
        with torch.no_grad():
            for start in stage.starts:
                start(data)
        before = {p: p.clone() for p in head.parameters()}
        StageTrainer(head, stage, data).run()
        moved = {p for p in head.parameters() if not torch.equal(p, before[p])}
        assert moved == set(nn.ModuleList(stage.modules).parameters())
        assert not moved & trained
        trained |= moved
    assert trained == set(head.parameters())


def test_keep_best_restores_the_best_epoch(make_data):
    data = make_data()
    fit = fit_head(MLP, small(MLP, keep="best", lr=0.3, noise=40, precision="fp32"), data, seed=0)
    scores = [point.val for point in fit.curve]
    assert len(scores) == 13
    assert validation_score(fit.head, data) == max(scores) > scores[-1]


def test_training_draws_on_views(make_data):
    data = make_data()
    blank = replace(
        data.train, image=torch.randn_like(data.train.image), views=data.train.image[:, None].repeat(1, 3, 1)
    )
    data = replace(data, train=blank)
    with_views, without = (fit_head(MLP, small(MLP, views=v), data, seed=0).head for v in (True, False))
    assert validation_score(with_views, data) > 0.7 > validation_score(without, data)


def test_fitting_leaves_the_callers_random_numbers_alone(make_data):
    data, before = make_data(), torch.get_rng_state()
    fit_head(Linear, small(Linear), data, seed=0)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_fusion_that_hurts_on_validation_is_scaled_down(make_data):
    data = make_data()
    head = fit_head(CMLTNet, small(CMLTNet), data, seed=0).head
    harmful = torch.tensor([9.0, 0, 0, 0, 0, 0], device=data.val.device)
    head.classify_fused.load_state_dict({"weight": 0 * head.classify_fused.weight, "bias": harmful})
    StageTrainer(head, head.stages()[-1], data, small(CMLTNet, lr=1e-9)).run()
    assert torch.allclose(head.classify_fused.bias, 0.1 * harmful, atol=1e-4)
