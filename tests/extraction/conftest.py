import functools
import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from featcache import encoders
from featcache.encoders.runtime.image_engine import ImageEngine
from featcache.progress import Progress


class Album(Progress):
    """A folder of images with a table, and a record of what extraction says and does."""

    def __init__(self, folder, count=12):
        self.folder, self.cache, self.lines, self.encoded = folder, folder / "cache", [], []
        folder.mkdir(exist_ok=True)
        self.table = pd.DataFrame()
        self.add(count)

    def note(self, message):
        self.lines.append(message)

    warn = note

    @staticmethod
    def picture(seed):
        """Uncompressed, so that all have one size."""
        pixels, file = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8), io.BytesIO()
        Image.fromarray(pixels).resize((40, 40)).save(file, "BMP")
        return file.getvalue()

    def add(self, count):
        numbers = range(len(self.table), len(self.table) + count)
        for number in numbers:
            (self.folder / f"{number}.bmp").write_bytes(self.picture(number))
        rows = [{"image": f"{number}.bmp", "label": ("cat", "dog")[number % 2]} for number in numbers]
        self.table = pd.concat([self.table, pd.DataFrame(rows)], ignore_index=True)

    def extract(self, *backbones, **options):
        from featcache import extract

        self.lines.clear()
        self.encoded.clear()
        options = {"backbones": backbones or None, "device": "cpu", "cache": self.cache} | options
        return extract(self.table, root=self.folder, progress=self, **options)

    def said(self, words):
        return any(words in line for line in self.lines)


@pytest.fixture
def album(tmp_path, monkeypatch):
    album, encode = Album(tmp_path / "album"), ImageEngine.encode

    def recorded(engine, pictures, wants):
        pictures = list(pictures)
        album.encoded += [(picture.key, name) for picture in pictures for name in wants]
        return encode(engine, pictures, wants)

    monkeypatch.setattr(ImageEngine, "encode", recorded)
    return album


@pytest.fixture(scope="session")
def direct():
    """A backbone's fp32 vectors for files, straight from the engine, with no cache between."""
    import torch

    from featcache.encoders.runtime.image_engine import ImageSource

    encode = ImageEngine.encode

    @functools.cache
    def engine(backbone):
        return ImageEngine([encoders.load_backbone(backbone)], torch.device("cpu"), exact=True)

    @functools.cache
    def vector(backbone, content):
        (batch,) = encode(engine(backbone), [ImageSource("0", lambda: content)])
        return next(iter(batch.features.values()))[0, 0]

    return lambda backbone, files: np.stack([vector(backbone, file.read_bytes()) for file in files])


@pytest.fixture(scope="session")
def assert_fresh(direct):
    """Checks that a cache's features are those of the files as they are now, to float16's precision."""

    def check(cache, backbone):
        expected = direct(backbone, [cache.root / file for file in cache.files])
        name = encoders.parse_name(backbone).name
        np.testing.assert_allclose(cache.features(name), expected, rtol=2e-3, atol=2e-4)

    return check
