import importlib.util
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def made():
    """The benchmark's module, which edits images and invents look-alikes."""
    spec = importlib.util.spec_from_file_location("made", Path(__file__).parents[2] / "benchmarks" / "copies.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
