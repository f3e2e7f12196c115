"""What a run records about its rows: the split that each was in, and a sketch of any imported features.

The split is needed because the cache's can differ from the run's, after `--table` or `extract --replace`. The sketch is
needed because imported features are known only by a name, under which other features can be imported later.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy
from safetensors import SafetensorError

from featcache.data.tables.table import SPLITS
from featcache.errors import FeatcacheError
from featcache.store import Cache
from featcache.store.shards import text_keys

from .run import Run, damaged

ROWS = "rows.safetensors"
SKETCHED, SKETCH_WIDTH = 8192, 4
"""A sketch is a random projection of an imported vector. Only this many rows, those with the lowest keys, have one."""
TOLERANCE = 0.1
"""How far a sketch may move, as a share of the sketches' spread.

Rounding to float16, or computing the features on another device, moves it far less.
"""
MOST_CHANGED = 0.1

_PARTS = pd.Index([*SPLITS, ""])


def save_rows(
    run: Path, cache: Cache, positions: np.ndarray, texts: pd.Series, splits: pd.Series, final: pd.Index | None = None
) -> None:
    """Record the `splits` of the rows at `positions` in the cache. All its other rows are recorded as unused.

    `final` has the positions of the rows on which a final head trained.
    """
    others = np.setdiff1d(np.arange(len(cache.table)), positions)
    keys = [_keys(cache, positions, texts), _keys(cache, others, cache.table["text"].iloc[others])]
    parts = [_PARTS.get_indexer(pd.Index(splits)), np.full(len(others), _PARTS.get_loc(""))]
    arrays = {"keys": np.concatenate(keys), "splits": np.concatenate(parts).astype(np.int8)}
    if final is not None:
        arrays["final"] = np.isin(np.concatenate([positions, others]), final)
    images = _numbers(cache.image_keys)
    rows = np.argsort(images, kind="stable")[:SKETCHED]
    for name in cache.backbones:
        if (record := cache.encoder(name)).source is None:
            projection = np.random.default_rng(0).normal(size=(record.width, SKETCH_WIDTH)).astype(np.float32)
            sketches = _sketches(cache, name, rows, projection)
            arrays |= {"sketched": images[rows], f"projection:{name}": projection, f"sketches:{name}": sketches}
    (run / ROWS).write_bytes(safetensors.numpy.save(arrays))


def run_splits(run: Run, cache: Cache, final: bool = False) -> pd.Series:
    """The split of every row of `cache`, even those set aside: the run's if it has the row, else the cache's.

    For the `final` head, all the rows that it trained on are in train.
    """
    splits = cache.index.table["split"].copy()
    if (stored := _load(run)) is None:
        if run.record.plan.get("edited_table"):
            raise FeatcacheError(
                f"The run {run.path} learned from an edited table, and is too old to have kept its split; "
                "give that table in place of --cache, or train again."
            )
        return splits
    keys = _keys(cache, np.arange(len(cache.table)), cache.table["text"])
    own = _PARTS.get_indexer(pd.Index(cache.table["split"]))
    then = np.where(_final(run, stored), SPLITS.index("train"), stored["splits"]) if final else stored["splits"]
    played = np.stack([np.isin(keys, stored["keys"][then == part]) for part in range(len(_PARTS))], 1)
    known = played.any(1)
    # A user's table may have one image in two splits. Each of its rows then keeps the split that it has in the cache.
    parts = np.where(~known | played[np.arange(len(own)), own], own, played.argmax(1))
    splits[splits.index.difference(cache.failures.index)] = _PARTS.take(parts)
    return splits


def trained_final(run: Run, cache: Cache, rows: pd.DataFrame) -> np.ndarray:
    """Which of these `rows` of the cache's table the run's final head trained on."""
    stored = _load(run) or {}
    trained = _final(run, stored)
    return np.isin(_keys(cache, rows.index.to_numpy(), rows["text"]), stored["keys"][trained])


def _final(run: Run, stored: dict[str, np.ndarray]) -> np.ndarray:
    if "final" not in stored:
        raise damaged(run.path / ROWS)
    return stored["final"]


def refuse_other_imports(run: Run, cache: Cache, backbones: tuple[str, ...]) -> None:
    """Refuse imported features that differ from those that the run trained on, for the images that both have."""
    stored = _load(run) or {}
    if not (names := [name for name in backbones if f"sketches:{name}" in stored]):
        return
    images = _numbers(cache.image_keys)
    if not len(rows := np.flatnonzero(np.isin(images, stored["sketched"]))):
        return
    for name in names:
        then, now = stored[f"sketches:{name}"], _sketches(cache, name, rows, stored[f"projection:{name}"])
        before, after = (
            pd.DataFrame(sketches).assign(image=keys).drop_duplicates()[["image"]].reset_index(names=column)
            for sketches, keys, column in ((then, stored["sketched"], "then"), (now, images[rows], "now"))
        )
        both = after.merge(before)  # an image may have several vectors, such as augmentations
        distances = pd.Series(np.abs(now[both["now"]] - then[both["then"]]).max(1)).groupby(both["image"]).min()
        spread = np.median(np.abs(then - np.median(then, 0)))
        if (changed := distances > TOLERANCE * spread + 2e-3 * np.median(np.abs(then))).mean() > MOST_CHANGED:
            example = cache.table["image"].iloc[int(np.argmax(images == changed.idxmax()))]
            raise FeatcacheError(
                f"The features {name!r} in {cache.path} are not those that this head learned from, as they differ for "
                f"images such as {example}; train on them again, or if these are other images, name them otherwise."
            )


def _load(run: Run) -> dict[str, np.ndarray] | None:
    if run.record.format == 1:
        return None
    try:
        return safetensors.numpy.load((run.path / ROWS).read_bytes())
    except (OSError, SafetensorError):
        raise damaged(run.path / ROWS) from None


def _keys(cache: Cache, positions: np.ndarray, texts: pd.Series) -> np.ndarray:
    """A key for each row, made from its image, and for a pair also from its text."""
    keys = _numbers(cache.image_keys[positions])
    return keys ^ _numbers(text_keys(texts.tolist())) if cache.task.paired else keys


def _numbers(keys: np.ndarray | list[str]) -> np.ndarray:
    """The first 64 bits of each 128-bit hexadecimal key, as integers."""
    return np.frombuffer(bytes.fromhex("".join(keys)), "<i8")[::2].copy()


def _sketches(cache: Cache, name: str, rows: np.ndarray, projection: np.ndarray) -> np.ndarray:
    parts = np.array_split(rows, len(rows) // 2048 + 1)
    return np.concatenate([cache.features(name, rows=part) @ projection for part in parts])
