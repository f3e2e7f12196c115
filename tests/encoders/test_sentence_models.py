"""Whatever a sentence-transformers folder says is honoured or refused. The answers are worked in numpy."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import featcache
from featcache.encoders import load_text_encoder
from featcache.encoders.runtime.text_engine import TextEngine
from featcache.encoders.weight_files import unchanged
from featcache.errors import FeatcacheError
from featcache.extraction import encoder_set

TEXT = "a b " * 16 + "c"  # with the special tokens 35, so it is padded
WEIGHT, SHORTCUT = np.random.default_rng(0).normal(0, 0.2, (2, 8, 32)).astype(np.float32)
SIZES = {"in_features": 32, "out_features": 8, "bias": False}
DENSE, NORMALIZE = ("Dense", SIZES, {"linear.weight": WEIGHT}), ("Normalize", {}, {})
RESIDUAL = (
    "Dense",
    SIZES | {"use_residual": True, "activation_function": "torch.nn.modules.activation.ReLU"},
    {"linear.weight": WEIGHT, "residual.weight": SHORTCUT},
)
LAYER_NORM = ("LayerNorm", {"dimension": 32}, {"norm.weight": WEIGHT[0], "norm.bias": WEIGHT[1]})
PROMPT = {"prompts": {"query": "q, ", "other": "o"}, "default_prompt_name": "query"}  # two tokens


def unit(vector):
    return vector / np.linalg.norm(vector)


def vectors(folder, texts):
    return TextEngine(load_text_encoder(folder), torch.device("cpu"), exact=True).vectors(texts)


@pytest.fixture(scope="module")
def states_of(tiny_bert):
    model = transformers.AutoModel.from_pretrained(tiny_bert)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_bert)
    return lambda text: model(**tokenizer(text, return_tensors="pt"))[0][0].detach().numpy()


CASES = [
    ({"pooling": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}}, lambda s: s[0]),
    ({"pooling": {"pooling_mode": ["lasttoken", "max"]}}, lambda s: np.r_[s[-1], s.max(0)]),
    ({"pooling": {"pooling_mode_mean_sqrt_len_tokens": True}}, lambda s: s.sum(0) / len(s) ** 0.5),
    ({"steps": [DENSE, NORMALIZE]}, lambda s: unit(np.tanh(WEIGHT @ s.mean(0)))),
    ({"steps": [NORMALIZE, DENSE]}, lambda s: np.tanh(WEIGHT @ unit(s.mean(0)))),
    (
        {"steps": [("Dropout", {"dropout": 0.5}, {}), RESIDUAL]},
        lambda s: (WEIGHT @ s.mean(0)).clip(0) + SHORTCUT @ s.mean(0),
    ),
    ({"steps": [LAYER_NORM]}, lambda s: unit(s.mean(0) - s.mean()) * 32**0.5 * WEIGHT[0] + WEIGHT[1]),
    ({"steps": [NORMALIZE], "truncate_dim": 5}, lambda s: unit(s.mean(0))[:5]),
    (PROMPT, lambda s: s.mean(0)),
    (
        PROMPT | {"pooling": {"pooling_mode": ["mean", "cls"], "include_prompt": False}},
        lambda s: np.r_[s[3:].mean(0), s[3]],
    ),
    (
        PROMPT | {"pooling": {"pooling_mode": "weightedmean", "include_prompt": False}},
        lambda s: np.average(s[3:], 0, np.arange(4, len(s) + 1)),
    ),
]


@pytest.mark.parametrize(("options", "answer"), CASES)
def test_a_setting_is_honoured(sentence_model, states_of, options, answer):
    expected = answer(states_of("q, " * ("prompts" in options) + TEXT))
    np.testing.assert_allclose(vectors(sentence_model(**options), [TEXT])[0], expected, atol=5e-5)


def test_each_window_of_the_models_own_length_gets_the_prompt(sentence_model, states_of):
    parts = ["a " * 36, "b " * 36]
    expected = np.mean([states_of("q, " + part).mean(0) for part in parts], 0)
    np.testing.assert_allclose(vectors(sentence_model(**PROMPT), ["".join(parts)])[0], expected, atol=2e-5)


def test_only_a_setting_that_changes_the_vectors_changes_the_identity(sentence_model):
    folder = sentence_model()
    plain = load_text_encoder(folder)
    for overall, same in [
        ({"prompts": PROMPT["prompts"], "truncate_dim": 32}, True),
        (PROMPT, False),
        ({"truncate_dim": 4}, False),
    ]:
        Path(folder, "config_sentence_transformers.json").write_text(json.dumps(overall))
        assert not unchanged(plain.files)
        assert (load_text_encoder(folder).identity == plain.identity) == same


def test_features_from_a_release_that_read_the_folder_differently_are_replaced(
    sentence_model, tiny_timm, table, tmp_path, monkeypatch
):
    options = {"backbones": tiny_timm, "text": sentence_model(truncate_dim=4)}
    with monkeypatch.context() as patch:
        patch.setattr(encoder_set, "LOADERS", 1)
        untruncated = replace(load_text_encoder(sentence_model()), files=load_text_encoder(options["text"]).files)
        patch.setattr("featcache.encoders.load_text_encoder", lambda name: untruncated)
        assert featcache.extract(table, tmp_path / "cache", **options).text_encoder("sentences").width == 32
    assert featcache.extract(table, tmp_path / "cache", **options).text_encoder("sentences").width == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": [("CNN", {}, {})]}, "has the module"),
        ({"steps": [("Pooling", {"pooling_mode": "max"}, {})]}, "one pooling"),
        ({"steps": [("Dense", SIZES | {"module_input_name": "token_embeddings"}, {})]}, "sets module_input_name"),
        ({"steps": [("Dense", SIZES | {"activation_function": "mine.Tanh"}, DENSE[2])]}, "activation mine.Tanh"),
        ({"steps": [("Dense", SIZES, {})]}, "holds no weights"),
        ({"pooling": {"pooling_mode": "median"}}, "pools by 'median'"),
        ({"transformer": {"tokenizer_args": {"add_eos_token": True}}}, "sets tokenizer_args"),
        ({"transformer": {"transformer_task": "fill-mask"}}, "sets transformer_task"),
        ({"model_type": "CrossEncoder"}, "is a CrossEncoder"),
        ({"default_prompt_name": "query"}, "does not define it"),
        (PROMPT | {"transformer": {"max_seq_length": 4}}, "no room"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(sentence_model, options, message):
    with pytest.raises(FeatcacheError, match=message):
        load_text_encoder(sentence_model(**options))


def test_a_folder_that_lost_its_list_of_modules_is_refused(sentence_model):
    Path(folder := sentence_model(), "modules.json").unlink()
    with pytest.raises(FeatcacheError, match=r"no modules\.json"):
        load_text_encoder(folder)
