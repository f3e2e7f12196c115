"""IGFE against Hugging Face's BERT and the paper's description, at each depth."""

import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from featcache.errors import FeatcacheError
from featcache.heads.data.study import Study
from featcache.heads.models.matchers.igfe import IGFE, IGFEConfig
from featcache.heads.training.fitting import fit_head


def data_of(cache, config):
    study = Study(cache, cache.table, cache.task, "macro-f1", torch.device("cpu"))
    return study.data(IGFE, config, tuple(cache.backbones), 0, 0)[0]


def started(cache, **settings):
    """An untrained head, and all training rows as one batch."""
    config = IGFEConfig(**settings)
    data = data_of(cache, config)
    torch.manual_seed(0)
    head = IGFE(config, data.problem).eval()
    with torch.no_grad():
        for start in head.stages()[0].starts:
            start(data)
    return head, head.standardise(data.train.take(torch.arange(len(data.train))))


@pytest.mark.parametrize("layer", [0, 1])
def test_with_a_zero_instructor_the_text_side_is_bert(pair_cache, tiny_bert, layer):
    from featcache.encoders import load_text_encoder

    cache, bert = pair_cache(layer), load_text_encoder(tiny_bert)
    head, batch = started(cache)
    texts = bert.windows.split(cache.table.query("split == 'train'")["text"].tolist())
    assert {len(windows) for windows in texts} == {1, 2, 3}
    with torch.no_grad():
        expected = [bert.module(torch.tensor([ids])).last_hidden_state[0] for windows in texts for ids in windows]
        torch.testing.assert_close(
            head.token_states(batch, head.image_vectors(batch)), torch.cat(expected), atol=5e-3, rtol=0
        )


@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize("instructor", [True, False])
def test_the_image_changes_the_text_only_through_the_instructor(pair_cache, layer, instructor):
    config = IGFEConfig(instructor=instructor, aligned=False, epochs=3, keep="last", precision="fp32")
    data = data_of(pair_cache(layer), config)
    head = fit_head(IGFE, config, data, 0).head
    batch = head.standardise(data.val.take(torch.arange(6)))
    pictures = head.image_vectors(batch)
    assert torch.equal(head.token_states(batch, pictures), head.token_states(batch, pictures.flip(0))) != instructor


@pytest.mark.parametrize("voting", ["learned", "equal"])
def test_a_score_is_the_papers_formula(pair_cache, voting):
    head, batch = started(pair_cache(), aligned=False, voting=voting, layers=0)
    for parameter in (*head.instruct.parameters(), *head.vote.parameters()):
        torch.nn.init.normal_(parameter, std=0.2)
    tokens = head.narrow(batch.extra["tokens"][: batch.extra["spans"][0].sum()])
    pictures = [project(part) for project, part in zip(head.project, batch.image[0].split([16, 32]), strict=True)]
    appended = torch.cat([tokens, *(picture.expand_as(tokens) for picture in pictures)], 1)
    weight = torch.cat([head.instruct.token.weight, head.instruct.pictures.weight], 1)
    summed = tokens + F.linear(appended, weight, head.instruct.pictures.bias)
    standard = (summed - summed.mean(1, keepdim=True)) / summed.std(1, keepdim=True)
    text = (standard * tokens.std(1, keepdim=True) + tokens.mean(1, keepdim=True)).mean(0)
    cosines = torch.stack([10 * text @ picture / text.norm() / picture.norm() for picture in pictures])
    votes = cosines @ head.vote.weight[0] if voting == "learned" else cosines.mean() * head.vote.weight[0, 0]
    torch.testing.assert_close(head(batch)[0], votes + head.vote.bias)


def test_gradients_reach_live_inputs_on_both_sides(pair_cache):
    head, batch = started(pair_cache(0), aligned=False)
    image, tokens = batch.image.requires_grad_(), batch.extra["tokens"].requires_grad_()
    head.scores(batch).sum().backward()
    assert image.grad.any(1).all()
    assert tokens.grad.any(1).all()


@pytest.mark.parametrize("rate", [0.0, 1e-5])
def test_berts_layers_move_at_their_own_rate(pair_cache, rate, monkeypatch):
    cache = pair_cache(1)
    monkeypatch.setitem(sys.modules, "transformers", None)  # training must do without it
    before = started(cache)[0].encode.layers[0].mix.weight
    config = IGFEConfig(pretrained_lr=rate, aligned=False, epochs=2, keep="last", weight_decay=0, precision="fp32")
    head = fit_head(IGFE, config, data_of(cache, config), 0).head
    moved = (head.encode.layers[0].mix.weight - before).abs().max().item()
    assert rate / 2 <= moved <= 2 * rate  # Adam moves a weight by about its rate at each of the two steps
    assert head.instruct.pictures.weight.abs().max() > 1e-4


@pytest.mark.parametrize(
    "change", [{"hidden_act": "os.system"}, {"intermediate_size": 10**9}, {"num_hidden_layers": 10**6}]
)
def test_a_config_that_is_not_berts_is_refused(pair_cache, monkeypatch, change):
    cache = pair_cache(1)
    record = cache.text_encoder("tiny_bert")
    changed, others = replace(record, layer_config=record.layer_config | change), cache.text_encoder
    monkeypatch.setattr(cache, "text_encoder", lambda name: changed if name == "tiny_bert" else others(name))
    with pytest.raises(FeatcacheError, match=r"tiny_bert.*extract again"):
        started(cache)
