"""A fine-tuned run answers "none of these" from its own folder, with thresholds from rows that no encoder learned."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import featcache
from featcache.heads.runs.held_out import HeldOut, load_arrays


@pytest.mark.parametrize("validates", [True, False])
def test_a_tuned_run_rejects_junk_without_its_cache(cache, album, tmp_path, validates):
    table = pd.read_csv(album / "labels.csv")
    given = table if validates else table.replace({"split": {"val": "train"}})
    run = featcache.finetune(cache, "linear", table=given, settings={"epochs": 2}, out=tmp_path / "run")
    shutil.rmtree(cache)
    junk = Image.fromarray(np.uint8(255 * (np.indices((64, 64)).sum(0) // 4 % 2)))
    images = [junk, tmp_path / "absent.png", *(album / name for name in table["image"][table["split"] == "val"])]
    for name in ("linear-tuned", "auto-tuned"):
        model = featcache.load_model(run, name)
        found = model.predict(images, keep_known=0.6, scores=True)
        assert found["status"].tolist()[:2] == ["none of these", "unreadable"]
        assert found["novelty"].idxmax() == 0
        if validates:  # the stored rows are the validation rows under the tuned encoder, and not under the cached one
            stored = load_arrays(run.path, HeldOut, model.variant.abstention.held_out)
            top = found.filter(like="score:")[2:].max(axis=1).to_numpy()
            assert 1 / (1 + np.exp(-stored.confidence)) == pytest.approx(top, abs=0.02)
            assert 5 <= (found["status"] == "answered").sum() <= 7  # 6 of the 8, give or take one on the threshold
        assert model.variant.abstention.gaussians != run.variant("auto-frozen").abstention.gaussians
    if validates:
        tuned = featcache.extract(album / "labels.csv", tmp_path / "tuned", backbones=str(run.path), text="none")
        final = featcache.train_heads(tuned, "auto", final=True, out=tmp_path / "final")
        assert featcache.load_model(final).head.problem.rows == 40
        assert "stays as it was fine-tuned" in final.record.notes[-1]
