"""One contract for every family of text encoder, then what only BERT-like ones have."""

import json
import shutil
import string
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from featcache.encoders import load_backbone, load_text_encoder
from featcache.encoders.runtime.precision import lowest_cosine
from featcache.encoders.runtime.text_engine import PROMPTS, TextEngine
from featcache.errors import FeatcacheError

LAYER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXTS = ["a dog", "Two cats, asleep.", "", "the red ball on a beach at the end of the day", "a cat", "café 照片"]


@pytest.fixture(scope="module")
def tiny_siglip(model_folder, tiny_bert):
    """Pools its last position, which is padding."""
    folder = model_folder("tiny_siglip")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_bert, model_input_names=["input_ids"])
    tokenizer.save_pretrained(folder)
    text = LAYER | {"vocab_size": len(tokenizer), "max_position_embeddings": 48, "bos_token_id": 2, "eos_token_id": 3}
    config = transformers.SiglipConfig(text_config=text, vision_config=LAYER | {"image_size": 32})
    transformers.SiglipModel(config).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def upstream(encoder, texts):
    if encoder.name == "tiny_clip":
        import open_clip

        name = f"local-dir:{encoder.source}"
        return open_clip.create_model(name).eval().encode_text(open_clip.get_tokenizer(name)(texts)).numpy()
    model = transformers.AutoModel.from_pretrained(encoder.source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder.source)
    if encoder.name == "tiny_bert":
        return np.array([model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0).numpy() for text in texts])
    inputs = tokenizer(texts, padding="max_length", max_length=48, return_tensors="pt")
    return model.get_text_features(**inputs).pooler_output.numpy()


@pytest.fixture(scope="module", params=["tiny_clip", "tiny_hf_clip", "tiny_siglip", "tiny_bert"])
def encoder(request):
    return load_text_encoder(request.getfixturevalue(request.param))


@pytest.fixture(scope="module")
def exact(encoder, device):
    return TextEngine(encoder, device, exact=True)


@pytest.fixture(scope="module")
def bert(tiny_bert, device):
    return TextEngine(load_text_encoder(tiny_bert), device, exact=True)


def test_vectors_equal_the_upstream_models(encoder, exact, device):
    expected = upstream(encoder, TEXTS)
    np.testing.assert_allclose(exact.vectors(TEXTS), expected, atol=2e-5)
    assert lowest_cosine(TextEngine(encoder, device).vectors(TEXTS), expected) > 0.998
    assert (encoder.is_tower, encoder.multilingual) == (encoder.name != "tiny_bert", False)


def test_a_text_alone_equals_it_in_a_batch(exact):
    np.testing.assert_allclose(np.concatenate([exact.vectors([t]) for t in TEXTS]), exact.vectors(TEXTS), atol=1e-5)
    assert exact.vectors([]).shape == (0, exact.encoder.width)


def test_a_long_text_is_read_whole_in_windows(encoder, exact):
    parts = [f"{letter} " * (encoder.windows.length - 2) for letter in "abc"]
    [batch] = exact.encode(["".join(parts)])
    np.testing.assert_allclose(batch.windows[0], exact.vectors(parts), atol=1e-5)
    assert [len(batch.windows[0]) for batch in exact.encode([parts[0], parts[0] + "a"])] == [2, 1]


def test_class_names_are_read_as_words(encoder, exact):
    prompts = [prompt.format("sea bird") for prompt in PROMPTS] if encoder.is_tower else ["sea bird"]
    expected = exact.vectors(prompts).mean(0)
    np.testing.assert_allclose(exact.class_vectors(["sea_bird", "sea-bird"]), [expected] * 2, atol=1e-5)


def test_a_tower_and_its_backbone_have_different_identities(tiny_hf_clip):
    backbone = load_backbone(tiny_hf_clip)
    assert backbone.has_tower
    assert backbone.identity != load_text_encoder(tiny_hf_clip).identity


@pytest.mark.parametrize("layer", [0, 1, 2])
@torch.no_grad()
def test_states_and_the_remaining_layers_make_up_bert(bert, tiny_bert, layer):
    model, tokenizer = transformers.BertModel.from_pretrained(tiny_bert), transformers.AutoTokenizer
    tokenizer = tokenizer.from_pretrained(tiny_bert)
    config, weights = bert.encoder.remaining_layers(layer)
    config = transformers.BertConfig.from_dict(json.loads(json.dumps(config)), attn_implementation="eager")
    rest = transformers.models.bert.modeling_bert.BertEncoder(config).eval()
    rest.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    states = {i: s for batch in bert.encode(TEXTS, layer) for i, s in zip(batch.positions, batch.states, strict=True)}
    for position, text in enumerate(TEXTS):
        expected = model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states
        np.testing.assert_allclose(states[position], expected[layer][0], atol=2e-5)
        np.testing.assert_allclose(rest(torch.from_numpy(states[position])[None])[0], expected[-1], atol=2e-5)


def test_a_layer_that_is_not_there_is_refused(bert):
    with pytest.raises(FeatcacheError, match="choose from 0 to 2"):
        next(bert.encode(TEXTS, 3))


@pytest.fixture(scope="module")
def byte_pairs():
    """RoBERTa's tokenizer, which keeps capitals and gives a first "a" another token than a later one."""
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", "Ġa", *string.ascii_letters]
    return partial(transformers.RobertaTokenizer, vocab={t: i for i, t in enumerate(tokens)}, merges=[("Ġ", "a")])


@torch.no_grad()
def test_roberta_equals_upstream_and_keeps_within_its_positions(byte_pairs, tmp_path, device):
    tokenizer = byte_pairs()
    config = transformers.RobertaConfig(vocab_size=len(tokenizer), max_position_embeddings=22, **LAYER)
    model = transformers.RobertaModel(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    engine, texts = TextEngine(load_text_encoder(str(tmp_path)), device, exact=True), ["a Dog and a cat", "", "b" * 18]
    expected = [model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0).numpy() for text in texts]
    np.testing.assert_allclose(engine.vectors([*texts[:2], "b" * 36]), expected, atol=2e-5)
    assert engine.encoder.windows.length == 20


@torch.no_grad()
def test_siglip_reads_lower_case_even_if_its_tokenizer_keeps_capitals(byte_pairs, tiny_siglip, tmp_path, device):
    folder = shutil.copytree(tiny_siglip, tmp_path / "cased", ignore=shutil.ignore_patterns("tokenizer*", "vocab*"))
    byte_pairs(model_input_names=["input_ids"]).save_pretrained(folder)
    encoder = load_text_encoder(str(folder))
    vectors = TextEngine(encoder, device, exact=True).vectors(["A Black Albatross"])
    np.testing.assert_allclose(vectors, upstream(encoder, ["a black albatross"]), atol=2e-5)
