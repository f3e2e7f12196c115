"""NUS-WIDE and VireoFood-172 as downloaded, with the CMLTNet paper's filtering and its class bounds."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from featcache.errors import FeatcacheError
from featcache.progress import Progress
from featcache.tables.files import read_text
from featcache.tables.names import Names, tidy
from featcache.tables.table import COLUMNS, Table, Task


class _Download:
    """Finds a download's files by name, as archives unpack with or without their top folder, or inside another."""

    def __init__(self, home: Path, files: list[str], progress: Progress) -> None:
        self.home, self.files, self.progress = home, files, progress
        lists = [file for file in files if file.endswith((".txt", ".dat"))]
        shallowest_last = sorted(lists, key=lambda file: -file.count("/"))
        self.lists = {file.rpartition("/")[2].lower(): file for file in shallowest_last}

    def __contains__(self, name: str) -> bool:
        return name.lower() in self.lists

    def path(self, name: str) -> Path:
        if name not in self:
            raise FeatcacheError(f"{self.home} lacks {name}; unpack all of the data set's archives into that folder.")
        return self.home / self.lists[name.lower()]

    def lines(self, name: str) -> list[str]:
        return [line.strip() for line in read_text(self.path(name)).rstrip().splitlines()]

    def flags(self, name: str, width: int, rows: list[bytes]) -> np.ndarray:
        """[rows, width] from lines of values that are 1 for yes, and 0 or -1 for no."""
        cells = [row.replace(b"-1", b"0").translate(None, b" \t\r\n") for row in rows]
        for number, row in enumerate(cells, 1):
            if len(row) != width or row.translate(None, b"01"):
                raise FeatcacheError(f"{self.path(name)}, line {number} is not {width} flags; download it again.")
        return np.frombuffer(b"".join(cells), np.uint8).reshape(len(rows), width) == ord("1")

    def rows(self, name: str, count: int) -> list[bytes]:
        """The lines of a file that joins a list of `count` pictures by row number."""
        rows = self.path(name).read_bytes().rstrip().splitlines()
        if len(rows) != count:
            raise FeatcacheError(
                f"{self.path(name)} has {len(rows):,} lines for {count:,} pictures, so they cannot be joined; "
                "download it again."
            )
        return rows

    def pictures(self, images: list[str], usual: str) -> Path:
        """The folder below which most of `images`, each a folder and a file name, are found."""
        wanted, paths = set(images), (file.split("/") for file in self.files)
        holders = Counter("/".join(parts[:-2]) for parts in paths if "/".join(parts[-2:]) in wanted)
        return self.home / max(holders, key=holders.__getitem__, default=usual)


def read_data_set(home: Path, files: list[str], root: Path | None, progress: Progress) -> Table | None:
    """The public data set among the `files` below `home`, if any. `root` is where its pictures are, if elsewhere."""
    download = _Download(home, files, progress)
    task: Task
    if "Concepts81.txt" in download or "TrainImagelist.txt" in download:
        frame, task, usual, bounds = _nus_wide(download), "multi", "Flickr", (2000, 5000)
    elif "FoodList.txt" in download or "IngreLabel.txt" in download:
        frame, task, usual, bounds = _vireo_food(download), "single", "ready_chinese_food", (300, 500)
    else:
        return None
    images = frame["image"].tolist()
    return Table(frame, task, root or download.pictures(images, usual), images, bounds, frozenset(COLUMNS) - {"text"})


def _nus_wide(download: _Download) -> pd.DataFrame:
    concepts, tags, parts = download.lines("Concepts81.txt"), download.lines("TagList1k.txt"), []
    for part in ("Train", "Test"):
        images = [line.replace("\\", "/") for line in download.lines(f"{part}Imagelist.txt")]
        labels = np.zeros((len(images), len(concepts)), bool)
        for column, concept in enumerate(concepts):
            name = f"Labels_{concept}_{part}.txt"
            values = np.char.strip(np.array(download.rows(name, len(images))))
            labels[:, column] = values == b"1"
            if len(odd := np.flatnonzero((values != b"0") & (values != b"1"))):
                download.progress.note(f"{name}: {len(odd):,} values are not 0 or 1 (line {odd[0] + 1}); taken as 0.")
        name = f"{part}_Tags1k.dat"
        words = download.flags(name, len(tags), download.rows(name, len(images)))
        parts.append(_frame(images, _joined(labels, concepts), _joined(words, tags), part.lower()))
    frame = pd.concat(parts)
    kept = frame[(frame["label"] != "") & (frame["words"] != "")].reset_index(drop=True)
    if kept.empty:
        raise FeatcacheError(f"No picture of {download.home} has both a label and a tag; download it again.")
    download.progress.note(
        f"NUS-WIDE: as in the paper, keeping the {len(kept):,} of {len(frame):,} rows with a label and a tag."
    )
    return kept


def _vireo_food(download: _Download) -> pd.DataFrame:
    foods, ingredients = [tidy(food) for food in download.lines("FoodList.txt")], download.lines("IngredientList.txt")
    uses = Counter(foods)  # two folders stay two classes even under one name
    food_in = {str(n): food if uses[food] == 1 else f"{food} ({n})" for n, food in enumerate(foods, 1) if food}
    lines = [[*line.split(maxsplit=1), ""] for line in download.lines("IngreLabel.txt") if line]
    flags = download.flags("IngreLabel.txt", len(ingredients), [line[1].encode() for line in lines])
    words = dict(zip((_below(line[0]) for line in lines), _joined(flags, ingredients).tolist(), strict=True))
    parts = []
    for name, split in (("TR.txt", "train"), ("VAL.txt", "val"), ("TE.txt", "test")):
        images = [_below(line) for line in download.lines(name) if line]
        labels = [food_in.get(image.partition("/")[0], "") for image in images]
        if "" in labels:
            raise FeatcacheError(
                f"{download.path(name)} lists {images[labels.index('')]!r}, whose folder has no line in "
                "FoodList.txt; download both again."
            )
        if lacking := [image for image in images if image not in words]:
            download.progress.warn(f"IngreLabel.txt lacks {len(lacking):,} pictures of {name}, such as {lacking[0]}.")
        parts.append(_frame(images, labels, [words.get(image, "") for image in images], split))
    download.progress.note("VireoFood-172: using its own splits, with the ingredients as words.")
    return pd.concat(parts, ignore_index=True)


def _below(path: str) -> str:
    return path.replace("\\", "/").lstrip("/")


def _joined(flags: np.ndarray, names: list[str]) -> pd.Series:
    rows, codes = np.divmod(np.flatnonzero(flags), len(names))
    return Names(rows, codes, names).renamed(tidy).joined(pd.RangeIndex(len(flags)))


def _frame(images: list[str], labels: list[str] | pd.Series, words: list[str] | pd.Series, split: str) -> pd.DataFrame:
    return pd.DataFrame({"image": images, "label": labels, "words": words, "text": "", "split": split}, dtype=str)
