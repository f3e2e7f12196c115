import numpy as np
import pandas as pd
import pytest

import featcache
from featcache.heads.data.edited_table import edited_rows
from featcache.progress import Progress


class Warnings(Progress):
    def __init__(self):
        self.seen = []

    def warn(self, message):
        self.seen.append(message)


@pytest.mark.parametrize("column", ["label", "words"])
def test_rows_of_one_image_keep_their_own_words_and_splits(column, tmp_path):
    table = pd.DataFrame(
        {
            "image": [*"abcab"],
            "label": [*"xyxxy"],
            "words": [*"pqrst"],
            "split": ["train"] * 2 + ["val", "test", "train"],
        }
    )
    cache = featcache.import_features(table, {"x": np.eye(3)[[0, 1, 2, 0, 1]]}, tmp_path / "cache")
    edited = table.assign(**{column: table[column].str.upper()})
    frame, _ = edited_rows(cache, edited[["image", column]], Progress())
    assert frame[list(table)].to_numpy().tolist() == edited.to_numpy().tolist()
    assert cache.features(rows=frame.index).tolist() == cache.features().tolist()


def test_labels_for_a_cache_that_had_none_are_split(single):
    cache = featcache.import_features(single.table[["image"]], {"x": single.features()}, "unlabelled")
    frame, _ = edited_rows(cache, single.table[["image", "label"]], Progress())
    assert frame.groupby("label").split.nunique().tolist() == [3] * 6


def test_test_rows_that_get_labels_stay_in_test_unless_their_split_is_emptied(single):
    table, progress = single.table, Warnings()
    hidden = table.assign(label=table.label.where(table.split != "test", ""))
    cache = featcache.import_features(hidden, {"x": single.features()}, "hidden")
    assert edited_rows(cache, table[["image", "label"]], progress)[0].split.tolist() == table.split.tolist()
    assert progress.seen[0].startswith("39 rows that had no label")
    dealt = edited_rows(cache, table[["image", "label"]].assign(split=""), progress)[0]
    assert "train" in set(dealt.split[table.split == "test"])


def test_a_new_pair_has_the_language_of_its_text(tmp_path):
    table = pd.DataFrame({"image": [*"abcd"], "text": [*"pqrs"], "label": "YES", "language": ["en", "de"] * 2})
    cache = featcache.import_features(table, {"x": np.eye(4)}, tmp_path / "cache", task="pairs")
    frame, _ = edited_rows(cache, table[["image"]].assign(text=[*"qpsr"], label="NO"), Progress())
    assert frame.language.tolist() == ["de", "en"] * 2


def test_a_table_may_have_the_users_own_headers_or_ours(single):
    own = single.table.rename(columns={"image": "file", "label": "species"})
    cache = featcache.import_features(
        own, {"x": single.features()}, "own", columns={"image": "file", "label": "species"}
    )
    for table in (own, cache.table):
        assert "wasp" in featcache.train_heads(cache, "auto", table=table.replace("bee", "wasp")).record.classes
