"""Deleting the features that no row uses any more. Nothing else in featcache deletes a feature."""

from collections import defaultdict
from pathlib import Path

from featcache.progress import Progress
from featcache.store.index import SHARDS, Index, finished_index, thumbnail_shelf
from featcache.store.shards import SHARD_NAME, Shard, text_keys
from featcache.store.stage_files import STAGES, prune_checkpoints, prune_stages
from featcache.store.writer import writing


def reclaim(cache: str | Path, progress: Progress = Progress()) -> int:
    """Delete all but what the cache's table and encoders use, and return the number of bytes freed.

    The features of rows that are set aside are kept. Finished stages are deleted.
    """
    cache = Path(cache).expanduser()
    finished_index(cache)
    with writing(cache, progress) as writer:
        index, before = finished_index(cache), shard_bytes(cache)
        for name in index.manifest.shards:  # a new index would hide damage from readers, so it is repaired first
            Shard.open(cache / SHARDS / name)
        keep = _keys_in_use(index)
        for path in (cache / SHARDS).iterdir():  # whole shelves go first, which makes room for rewriting the others
            if (match := SHARD_NAME.fullmatch(path.name)) and match[1] not in keep:
                path.unlink()
        writer.commit(index, keep, keep)
        return before - shard_bytes(cache) + prune_stages(cache / STAGES, keep=0) + prune_checkpoints(cache / STAGES)


def shard_bytes(cache: Path) -> int:
    return sum(path.lstat().st_size for path in (cache / SHARDS).glob("*.h5"))


def _keys_in_use(index: Index) -> dict[str, list[str]]:
    keep: dict[str, list[str]] = defaultdict(list)  # two names for the same weights share their shelves
    for record in index.manifest.backbones:
        for kind in record.image_kinds:
            keep[record.shelf(kind)] += index.keys(record).tolist()
    if index.manifest.has_images:
        keep[thumbnail_shelf(index.manifest.pixel_range)] = index.rows["picture"].tolist()
    strings = index.manifest.strings(index.table)
    for record in index.manifest.text_encoders:
        for kind, texts in record.text_items(strings).items():
            keep[record.shelf(kind)] += text_keys(texts)
    return keep
