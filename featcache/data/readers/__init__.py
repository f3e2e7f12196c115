"""The registry of formats. A reader takes a `Source`, and returns None if that is not in its format.

To add a format, write such a function and list it here, above any more general reader of the same suffixes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from featcache.data import archives
from featcache.data.readers import coco, datasets, folders, label_files, label_studio, lists, musti, parquet, sheets
from featcache.data.readers import json_records as json_tables
from featcache.data.tables.listing import IMAGE_SUFFIXES, split_named
from featcache.data.tables.source import Rows, Source
from featcache.data.tables.table import Table
from featcache.errors import FeatcacheError

_TEXT = (".csv", ".tsv", ".tab", ".txt", ".list")
_JSON = (".json", ".jsonl", ".ndjson")

FILE_READERS: tuple[tuple[tuple[str, ...], Callable[[Source], Rows | None]], ...] = (
    (IMAGE_SUFFIXES, lambda source: Rows(json_tables.cells_of([{"image": source.path.name}]))),
    (_TEXT, lists.attribute_list),
    (_TEXT, lists.headerless_list),
    (_TEXT, sheets.delimited),
    ((".xlsx", ".xlsm"), sheets.workbook),
    (archives.PARQUET, parquet.parquet),
    (_JSON, musti.musti),
    (_JSON, label_studio.tasks),
    (_JSON, coco.karpathy),
    (_JSON, coco.coco),
    (_JSON, json_tables.by_split),
    (_JSON, json_tables.by_image),
    (_JSON, json_tables.by_column),
    (_JSON, json_tables.records),
)
TABLE_SUFFIXES = tuple({suffix for suffixes, _ in FILE_READERS for suffix in suffixes} - set(IMAGE_SUFFIXES))

_ADVICE = {
    (".npz", ".npy", ".h5", ".hdf5", ".mat", ".pt", ".pth", ".pkl", ".tfrecord", ".arrow"): (
        "holds arrays or records, which are not read as images; save each image as a file in a folder named for its "
        "class, or if these are features, run `featcache import TABLE --features NAME=FILE.npy`"
    ),
    (".7z", ".rar", ".gz", ".bz2", ".xz", ".zst"): "is compressed in a way that is not read; unpack it and give that",
    (".xls", ".ods", ".numbers"): "is a kind of workbook that is not read; save it as .xlsx or .csv",
}
_OTHER = (
    "has no suffix of a table, image or archive; give a folder, or a .csv, .tsv, .txt, .xlsx, .jsonl, .json, "
    ".parquet, .zip or .tar file"
)


def read_file(source: Source) -> Rows:
    suffix = source.path.suffix.lower()
    for suffixes, reader in FILE_READERS:
        if suffix in suffixes and (rows := reader(source)):
            return rows
    raise FeatcacheError(f"{source.name} {next((text for some, text in _ADVICE.items() if suffix in some), _OTHER)}.")


FOLDER_READERS: tuple[Callable[[Source], Table | None], ...] = (
    datasets.nus_wide,
    datasets.vireo_food,
    partial(label_files.folder_with_tables, suffixes=TABLE_SUFFIXES, read=read_file),
    folders.class_folders,
)


def read_folder(source: Source) -> Table:
    """Read a folder, or an archive as one."""
    while top := _wrapper(source):
        source = replace(source, path=source.path / top)
    return next(filter(None, (reader(source) for reader in FOLDER_READERS)))


def _wrapper(source: Source) -> str | None:
    """Return the single top folder of an archive, if it has one and that folder is not named for a split."""
    if source.path.is_dir() or not source.files:
        return None
    top, slash, _ = source.files[0].partition("/")
    holds_all = slash and source.files[-1].startswith(top + "/")
    return top if holds_all and not split_named(top) else None
