"""How the commands use what was read."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from featcache import FeatcacheError, extract, import_features


def test_a_dry_run_shows_the_reading_and_does_nothing_else(write, tmp_path):
    write("t.csv", "image,label\na.jpg,kuş\n", "cp1254")
    code = (
        "import sys; from featcache.cli import app; "
        "app('extract t.csv --dry-run --encoding cp1254'.split(), standalone_mode=False); "
        "assert 'torch' not in sys.modules"
    )
    shown = subprocess.check_output([sys.executable, "-X", "utf8", "-c", code], cwd=tmp_path, encoding="utf-8")
    assert "Classes:    1 ('kuş' 1)." in shown
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv"]


def test_labels_under_another_header_stop_the_work(tmp_path):
    frame = pd.DataFrame({"image": ["a", "b"], "species": ["fox", "owl"]})
    with pytest.raises(FeatcacheError, match="--column label=species"):
        extract(frame, tmp_path / "cache")
    with pytest.raises(FeatcacheError, match="--column label=species"):
        import_features(frame, {"x": np.eye(2)}, tmp_path / "cache")
    assert not (tmp_path / "cache").exists()


def test_images_inside_parquet_get_the_features_of_their_files(tmp_path, tiny_timm):
    contents = []
    for number in range(6):
        Image.fromarray(np.random.default_rng(number).integers(0, 255, (40, 40, 3), np.uint8)).save(
            file := io.BytesIO(), "PNG"
        )
        contents.append(file.getvalue())
        (tmp_path / f"{number}.png").write_bytes(contents[-1])
    frame = pd.DataFrame({"image": [f"{number}.png" for number in range(6)], "label": list("ababab")})
    frame.assign(image=contents).to_parquet(tmp_path / "t.parquet")
    options = {"backbones": tiny_timm, "text": "none", "precision": "fp32"}
    loose = extract(frame, tmp_path / "loose", root=tmp_path, **options)
    held = extract(tmp_path / "t.parquet", tmp_path / "held", **options)
    np.testing.assert_array_equal(held.features(), loose.features())
