import io
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.numpy import save_file

from featcache.devices import choose_device
from featcache.encoders.preprocessing import sample_image
from featcache.encoders.runtime.image_engine import ImageSource


@pytest.fixture(scope="session")
def device():
    return choose_device()[0]


@pytest.fixture(scope="session")
def as_image():
    def make(key, image, format="PNG"):
        image.save(file := io.BytesIO(), format)
        return ImageSource(key, file.getvalue)

    return make


@pytest.fixture(scope="session")
def images():
    """Eleven shapes, so that margins are odd and even, and a batch is left part full."""
    return [sample_image(10 + i, 50 + 7 * i, 101 - 6 * i) for i in range(11)]


@pytest.fixture(scope="session")
def pictures(images, as_image):
    return [as_image(f"key{i}", image) for i, image in enumerate(images)]


@pytest.fixture(scope="session")
def collect():
    def run(engine, pictures, name, kind="vectors", wants=None):
        features = np.concatenate([batch.features[name, kind] for batch in engine.encode(pictures, wants)])
        return features[:, 0] if kind == "vectors" else features

    return run


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """Two classes that differ in tint."""
    folder = tmp_path_factory.mktemp("images")
    for i in range(24):
        tint = Image.new("RGB", (200, 150), ("red", "blue")[i % 2])
        Image.blend(sample_image(i, 200, 150), tint, 0.5).save(folder / f"{i}.jpg")
    return pd.DataFrame({"image": [str(folder / f"{i}.jpg") for i in range(24)], "label": ["red", "blue"] * 12})


@pytest.fixture
def sentence_model(tiny_bert, tmp_path):
    """Makes a sentence-transformers folder. `steps` are the kind, config and weights of the modules after pooling."""

    def make(pooling=None, steps=(), transformer=None, **overall):
        folder = shutil.copytree(tiny_bert, Path(tempfile.mkdtemp(dir=tmp_path), "sentences"))
        modules = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
        files = {"modules.json": modules, "config_sentence_transformers.json": overall}
        files["sentence_bert_config.json"] = {"max_seq_length": 40} | (transformer or {})
        for place, (kind, config, weights) in enumerate(
            [("Pooling", pooling or {"pooling_mode": "mean"}, {}), *steps], 1
        ):
            (folder / (home := f"{place}_{kind}")).mkdir()
            modules.append({"type": f"sentence_transformers.models.{kind}", "path": home})
            files |= {f"{home}/config.json": config} if config else {}
            if weights:
                save_file(weights, folder / home / "model.safetensors")
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
        return str(folder)

    return make
