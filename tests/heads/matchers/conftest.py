"""Pairs of two kinds: real files through tiny encoders, and generated vectors in which matches can be learned."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import featcache
from featcache.heads.batch import Data, Problem, Rows
from featcache.heads.data.stored_columns import Packed, Padded

WORDS = ["rose", "smoke", "fish", "bread", "pipe", "lemon", "horse"]


@pytest.fixture(scope="session")
def pair_table(tmp_path_factory):
    """48 pairs over 16 images. The longest texts take three windows of the tiny encoders."""
    folder, random, rows = tmp_path_factory.mktemp("pairs"), np.random.default_rng(0), []
    for number in range(16):
        Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).resize((40, 40)).save(folder / f"{number}.png")
        for place, length in enumerate((2, 5, 8 + number)):
            text, label = " ".join(random.choice(WORDS, length)), "YES" if (number + place) % 3 == 0 else "NO"
            split = ("train", "val", "train", "test")[number % 4]
            rows.append((f"{number}.png", text, label, ("en", "de", "fr")[(place + number // 4) % 3], split))
    pd.DataFrame(rows, columns=["image", "text", "label", "language", "split"]).to_csv(folder / "t.csv", index=False)
    return folder / "t.csv"


@pytest.fixture(scope="session")
def extracted(pair_table, tiny_hf_clip, tiny_hf_vit, tiny_bert, tiny_detr):
    """Gives the cache whose token states are at a layer: tiny_bert's last is 2."""

    def cache(layer):
        if not (path := pair_table.parent / f"cache-{layer}").exists():
            backbones = [tiny_hf_clip, tiny_hf_vit]
            options = {"text": tiny_bert, "text_layer": layer, "grid": True, "precision": "fp32", "device": "cpu"}
            featcache.extract(pair_table, path, backbones=backbones, detector=tiny_detr, **options)
        return path

    return cache


@pytest.fixture
def pair_cache(extracted, tmp_path, monkeypatch):
    """Copies a cache that has trained nothing yet. Runs land in the test's own folder."""
    monkeypatch.chdir(tmp_path)
    return lambda layer=2: featcache.open_cache(shutil.copytree(extracted(layer), tmp_path / f"cache-{layer}"))


@pytest.fixture
def world():
    """Makes data in which a pair is YES when both sides show the same one of eight topics.

    "clip" is aligned, but reads only English; "sentence" knows every language in a space of its own. Each text has a
    lean of its own towards all images, which misleads a plain cosine. Validation images and texts are new.
    """

    def make(*, foreign=0.0, tower=True):
        random = torch.Generator().manual_seed(0)

        def normal(*shape):
            return torch.randn(shape, generator=random)

        topics, rotation, common = normal(8, 24), normal(24, 20), normal(24)

        def rows(count):
            topic = torch.arange(count) % 8
            pictures, meaning = (topics[topic] + 0.6 * normal(count, 24) for _ in range(2))
            english = torch.rand(count, generator=random) >= foreign
            clip = torch.where(english[:, None], meaning, normal(count, 24) + 2 * topics[0].flip(0))
            clip = clip + normal(count, 1) * common
            picture, text = torch.arange(count).repeat(8), torch.randint(count, (8 * count,), generator=random)
            text = text.unique(return_inverse=True)[1]
            offsets, sentence = np.arange(count + 1), (meaning @ rotation).numpy()
            extra = {
                "text:clip": Padded.of(clip.numpy(), offsets, text),
                "text:sentence": Padded.of(sentence, offsets, text),
                "tokens": Packed.of(sentence.repeat(2, 0), 2 * offsets, text),
                "spans": Padded.of(np.full(count, 2), offsets, text),
                "grid": pictures[picture, None].expand(-1, 4, -1),
            }
            labels = (topic[picture] == topic[text])[:, None]
            return Rows((pictures + 2 * common)[picture], picture, labels, extra=extra, texts=text), english[text]

        (train, english), (val, _) = rows(160), rows(80)
        sizes = {"text:clip": 24, "text:sentence": 20, "tokens:sentence": 20, "grid": 24}
        problem = Problem("pairs", "map", ("YES",), (int(train.labels.sum()),), len(train), ("clip",), (24,))
        if not tower:
            del sizes["text:clip"]
        return Data(replace(problem, sizes=sizes, towers=("clip",) * tower), train, val, english=english)

    return make
