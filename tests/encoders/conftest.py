import io

import numpy as np
import pytest

from featcache.devices import choose_device
from featcache.encoders.picture_engine import Picture
from featcache.encoders.preprocessing import sample_picture


@pytest.fixture(scope="session")
def device():
    return choose_device()[0]


@pytest.fixture(scope="session")
def as_picture():
    def make(key, image, format="PNG"):
        image.save(file := io.BytesIO(), format)
        return Picture(key, file.getvalue)

    return make


@pytest.fixture(scope="session")
def images():
    """Eleven shapes, so that margins are odd and even, and a batch is left part full."""
    return [sample_picture(10 + i, 50 + 7 * i, 101 - 6 * i) for i in range(11)]


@pytest.fixture(scope="session")
def pictures(images, as_picture):
    return [as_picture(f"key{i}", image) for i, image in enumerate(images)]


@pytest.fixture(scope="session")
def collect():
    def run(engine, pictures, name, kind="vectors", wants=None):
        return np.concatenate([getattr(batch, kind)[name] for batch in engine.encode(pictures, wants)])

    return run
