import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

from featcache import FeatcacheError, encoders
from featcache.encoders.runtime.text_engine import TextEngine
from featcache.extraction.languages import beyond_english

LONG = " ".join(["a very long passage about a dog"] * 4)
TEXTS = ["a cat", "two dogs", LONG]


@pytest.fixture
def pairs(album):
    album.table = pd.DataFrame(
        [
            {"image": f"{i}.bmp", "text": text, "label": "YES" if i % 3 == j else "NO"}
            for i in range(9)
            for j, text in enumerate(TEXTS)
        ]
    )
    return album


@pytest.fixture
def short_names(monkeypatch, tiny_bert):
    """Every text encoder that is asked for by a short name is the tiny BERT."""
    load = encoders.load_text_encoder
    monkeypatch.setattr(
        encoders, "load_text_encoder", lambda name: load(tiny_bert if name in encoders.names.SHORT_NAMES else name)
    )


def test_a_tower_encodes_words_class_names_and_texts(album, tiny_hf_clip):
    album.table = album.table.assign(words=["fur|tail", "tail", ""] * 4, text=TEXTS * 4)
    cache = album.extract(tiny_hf_clip, precision="fp32")
    assert cache.text_encoders == ["tiny_hf_clip"]
    assert album.said("1 texts are longer")
    engine = TextEngine(encoders.load_text_encoder(tiny_hf_clip), torch.device("cpu"), exact=True)
    for read, encode, strings in [
        (cache.word_vectors, engine.vectors, ["tail", "fur"]),
        (cache.class_vectors, engine.class_vectors, ["dog", "cat"]),
        (cache.text_vectors, engine.vectors, TEXTS),
    ]:
        vectors, found = read("tiny_hf_clip", ["never seen", *strings])
        assert found.tolist() == [False] + [True] * len(strings)
        assert_allclose(vectors[1:], encode(strings), atol=3e-3)

    album.table.loc[0, "words"] = "fur|whiskers"
    assert album.extract().word_vectors("tiny_hf_clip", ["whiskers"])[1].all()
    assert album.said("Encoded 0 images and 1 string in")


def test_pairs_store_unpadded_states_and_the_later_layers(pairs, tiny_timm, tiny_bert):
    cache = pairs.extract(tiny_timm, text=tiny_bert, text_layer=1, precision="fp32")
    assert pairs.said("Encoded 9 images and 3 strings")
    model = transformers.BertModel.from_pretrained(tiny_bert)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_bert)
    states, offsets = cache.token_states("tiny_bert", TEXTS[1::-1])
    for text, stored in zip(TEXTS[1::-1], np.split(states, offsets[1:-1]), strict=True):
        with torch.no_grad():
            expected = model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states[1][0]
        assert_allclose(stored, expected, atol=3e-3)

    config, weights = cache.text_layers("tiny_bert")
    assert config["num_hidden_layers"] == 1
    for name, tensor in model.encoder.layer[1].state_dict().items():
        assert_allclose(weights[f"layer.0.{name}"], tensor, atol=1e-3)
    assert (np.diff(cache.text_windows("tiny_bert", TEXTS)[1]) > 1).tolist() == [False, False, True]
    with pytest.raises(FeatcacheError, match="never encoded"):
        cache.token_states("tiny_bert", ["another text"])

    assert pairs.extract().text_layers("tiny_bert")[0] == config
    assert pairs.said("Nothing to compute")
    assert pairs.extract(text_layer=2).text_layers("tiny_bert") is None
    with pytest.raises(FeatcacheError, match="0 to 2"):
        pairs.extract(text_layer=3)


def test_pairs_get_mbert_and_beyond_english_a_sentence_encoder(pairs, tiny_timm, short_names):
    assert pairs.extract(tiny_timm).text_encoders == ["mbert"]
    pairs.table["language"] = ["en", "de", "en"] * 9
    assert pairs.extract(tiny_timm).text_encoders == ["mbert", "minilm-multilingual"]
    assert pairs.said("languages include de")


def test_words_get_mbert_only_without_a_tower(album, tiny_timm, short_names):
    assert album.extract(tiny_timm).text_encoders == []
    album.table["words"] = "fur"
    assert album.extract(tiny_timm, text="none").text_encoders == []
    assert album.extract(tiny_timm).text_encoders == []  # `none` is remembered
    assert album.extract(tiny_timm, replace=True).text_encoders == ["mbert"]


@pytest.mark.parametrize(
    ("text", "language", "foreign"),
    [
        ("A man sits in the café with a dog", "", False),
        ("grinning face", "", False),
        ("Ein Hund rennt mit einem Stock", "", True),
        ("Un cane corre in spiaggia", "", True),
        ("一只狗在跑", "", True),
        ("Ein Hund", "en-GB", False),
        ("Hund", "de", True),
    ],
)
def test_telling_english_from_other_languages(text, language, foreign):
    assert bool(beyond_english(pd.DataFrame({"text": [text], "language": [language]}))) == foreign
