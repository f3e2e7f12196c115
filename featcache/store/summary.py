"""What a cache holds, as plain data for `featcache inspect` and `featcache list`."""

from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from featcache.data.tables.name_lists import count_names
from featcache.data.tables.table import SPLITS
from featcache.errors import FeatcacheError
from featcache.store.cache import Cache, open_cache
from featcache.store.checksummed import Damaged
from featcache.store.index import INDEX, SHARDS, EncoderRecord, check_format, is_cache
from featcache.store.reclaiming import shard_bytes
from featcache.store.shards import Shard


def overview(cache: Cache) -> dict[str, Any]:
    """The main facts about a cache. No shard is read for them."""
    return {
        "path": str(cache.path),
        "task": cache.task,
        "rows": len(cache.table),
        "set_aside": len(cache.failures),
        "encoders": list(dict.fromkeys([*cache.backbones, *filter(None, [cache.detector]), *cache.text_encoders])),
        "bytes": shard_bytes(cache.path) + (cache.path / INDEX).stat().st_size,
    }


def overviews(folder: Path) -> list[dict[str, Any]]:
    """An overview of each cache in a folder, or its `path` and the `problem` with it."""
    found = []
    for path in filter(is_cache, sorted(folder.glob("*"))):
        try:
            found.append(overview(open_cache(path)) | {"path": str(path)})
        except FeatcacheError as error:
            found.append({"path": str(path), "problem": str(error)})
    return found


def summary(cache: Cache) -> dict[str, Any]:
    """The overview, with splits, classes, encoders and failures in full. Verifies every shard."""
    table, manifest, classes = cache.labelled_table, cache.index.manifest, _class_counts(cache.table)
    shards, damaged = {}, []
    for name in manifest.shards:
        try:
            shards[name] = Shard.open(cache.path / SHARDS / name)
        except Damaged as damage:
            damaged.append({"shard": name, "problem": damage.cause})

    def described(record: EncoderRecord, kinds: list[str]) -> dict[str, Any]:
        held = {kind: [shards[n] for n in manifest.shards_of(record.shelf(kind)) if n in shards] for kind in kinds}
        every = [shard for kind in kinds for shard in held[kind]]
        return {
            "name": record.name,
            "source": record.source,
            "identity": record.identity,
            "width": record.width,
            "stored": {kind: sum(len(shard.keys) for shard in held[kind]) for kind in kinds if held[kind]},
            "precisions": sorted({shard.precision for shard in every}),
            "bytes": sum(shard.size for shard in every),
        }

    trained = classes["train"][classes["train"] > 0]
    return overview(cache) | {
        "format": check_format(cache.path),
        "pictures": int(cache.index.rows["picture"][cache.index.rows["reason"] == ""].nunique()),
        "groups": int(cache.groups.max(initial=-1) + 1),
        "unlabelled": int((table["label"] == "").sum()),
        "splits": {split: int((table["split"] == split).sum()) for split in SPLITS},
        "classes": classes.reset_index().to_dict("records"),
        "class_names": {code: manifest.class_names[code] for code in classes.index if code in manifest.class_names},
        "prompts": list(manifest.prompts),
        "imbalance": float(trained.max() / trained.min()) if len(trained) else None,
        "backbones": [
            described(r, list(r.image_kinds)) | {"views": 0, **r.extras} for r in map(cache.encoder, cache.backbones)
        ],
        "detector": manifest.detector
        and described(manifest.detector, ["vectors"]) | {"objects": [] if damaged else _object_counts(cache)},
        "text_encoders": [
            described(r, list(r.text_items({}))) | {"text_layer": r.text_layer} for r in manifest.text_encoders
        ],
        "failures": cache.failures[["image", "reason"]].to_dict("records"),
        "damaged": damaged,
    }


def _object_counts(cache: Cache) -> list[dict[str, Any]]:
    """In how many distinct images each object was found, the commonest first."""
    counts = Counter(chain.from_iterable(cache.objects(rows=np.unique(cache.image_keys, return_index=True)[1])))
    return [{"name": name, "images": count} for name, count in counts.most_common()]


def _class_counts(table: pd.DataFrame) -> pd.DataFrame:
    """Rows of each class in each split, the largest training class first."""
    counts = pd.DataFrame({split: count_names(table["label"][table["split"] == split]) for split in SPLITS})
    counts = counts.fillna(0).astype(int).sort_index().rename_axis("name")
    return counts.sort_values("train", ascending=False, kind="stable")
