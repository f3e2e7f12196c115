"""A final fit and "unsure" for pairs and for retrieval."""

import numpy as np
import pandas as pd
import pytest

import featcache
from featcache.errors import FeatcacheError


def test_pairs_get_a_final_head_and_count_their_shared_images_once(pair_cache):
    cache = pair_cache()
    run = featcache.train_heads(cache, "igfe", seeds=1, settings={"epochs": 2}, final=True)
    model = featcache.load_model(run)
    assert (model.head.problem.rows, featcache.load_model(run, final=False).head.problem.rows) == (48, 24)
    assert set(model.predict(cache=cache)["prediction"]) <= {"YES", "NO"}
    with pytest.raises(FeatcacheError, match=r"it has 23 \(in groups, so worth 7\)"):  # one shares a training text
        model.predict(cache=cache, max_error=0.1)
    with pytest.raises(FeatcacheError, match="no classes; drop --none-of-these"):
        model.predict(cache=cache, none_of_these=True)


def test_retrieval_gets_a_final_head_and_is_never_unsure(pair_table, tiny_hf_clip, tmp_path):
    table = pd.read_csv(pair_table).drop(columns="label")
    encoders = {"backbones": tiny_hf_clip, "text": tiny_hf_clip, "precision": "fp32", "device": "cpu"}
    cache = featcache.extract(table, tmp_path / "cache", root=pair_table.parent, **encoders)
    run = featcache.train_heads(cache, "auto", final=True, out=tmp_path / "run")
    model = featcache.load_model(run)
    assert (run.record.task.ranks, model.head.problem.rows) == (True, 48)
    assert np.isfinite(model.similarity(pair_table.parent / "0.png", ["rose", "fish"])).all()
    assert "Calibration" not in (run.path / "report.html").read_text("utf-8")
    with pytest.raises(FeatcacheError, match="never right or wrong"):
        model.predict(cache=cache, max_error=0.1)
