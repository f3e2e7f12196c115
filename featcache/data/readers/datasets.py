"""NUS-WIDE and VireoFood-172 as downloaded, with the CMLTNet paper's filtering and its class bounds."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from featcache.data.archives import read_file
from featcache.data.tables.name_lists import Names, class_names, tidy
from featcache.data.tables.source import Source
from featcache.data.tables.table import COLUMNS, Table
from featcache.errors import FeatcacheError
from featcache.tasks import task_named


class _Download:
    """Finds a data set's files by name alone, because the folders differ with the way its archives were unpacked."""

    def __init__(self, source: Source) -> None:
        self.source, self.home = source, source.path
        lists = [file for file in source.files if file.endswith((".txt", ".dat"))]
        shallowest_last = sorted(lists, key=lambda file: -file.count("/"))
        self.lists = {file.rpartition("/")[2].lower(): file for file in shallowest_last}

    def path(self, name: str) -> Path:
        if name.lower() not in self.lists:
            raise FeatcacheError(f"{self.home} lacks {name}; unpack all of the data set's archives into that folder.")
        return self.home / self.lists[name.lower()]

    def lines(self, name: str) -> list[str]:
        return [line.strip() for line in self.source.below(str(self.path(name))).text.rstrip().splitlines()]

    def flags(self, name: str, width: int, rows: list[bytes]) -> np.ndarray:
        """Parse lines of `width` values, with 1 for yes and 0 or -1 for no, into booleans [rows, width]."""
        cells = [row.replace(b"-1", b"0").translate(None, b" \t\r\n") for row in rows]
        for number, row in enumerate(cells, 1):
            if len(row) != width or row.translate(None, b"01"):
                raise FeatcacheError(f"{self.path(name)}, line {number} is not {width} flags; download it again.")
        return np.frombuffer(b"".join(cells), np.uint8).reshape(len(rows), width) == ord("1")

    def rows(self, name: str, count: int) -> list[bytes]:
        """Return the lines of a file that must have one line for each of `count` images."""
        rows = read_file(self.path(name)).rstrip().splitlines()
        if len(rows) != count:
            raise FeatcacheError(
                f"{self.path(name)} has {len(rows):,} lines for {count:,} images, so they cannot be joined; "
                "download it again."
            )
        return rows

    def table(self, frame: pd.DataFrame, task: str, usual: str, bounds: tuple[int, int]) -> Table:
        """Build the table. Its root is the user's, or else the folder that holds the most images, or else `usual`."""
        if self.source.task not in (None, task):
            raise FeatcacheError(f"The task of {self.home} is {task!r}, not {self.source.task!r}; give other data.")
        images = frame["image"].tolist()
        wanted, paths = set(images), (file.split("/") for file in self.source.files)
        holders = Counter("/".join(parts[:-2]) for parts in paths if "/".join(parts[-2:]) in wanted)
        root = self.source.root or self.home / max(holders, key=holders.__getitem__, default=usual)
        given = frozenset(COLUMNS) - {"text"}
        return Table(frame, task_named(task), root, images, bounds, given, task_reason="that is the data set's task")


def nus_wide(source: Source) -> Table | None:
    download = _Download(source)
    if download.lists.keys().isdisjoint(["concepts81.txt", "trainimagelist.txt"]):
        return None
    concepts, tags, parts = download.lines("Concepts81.txt"), download.lines("TagList1k.txt"), []
    for part in ("Train", "Test"):
        images = [_folder_and_file(line) for line in download.lines(f"{part}Imagelist.txt")]
        labels = np.zeros((len(images), len(concepts)), bool)
        for column, concept in enumerate(concepts):
            name = f"Labels_{concept}_{part}.txt"
            values = np.char.strip(np.array(download.rows(name, len(images))))
            labels[:, column] = values == b"1"
            if len(odd := np.flatnonzero((values != b"0") & (values != b"1"))):
                source.progress.note(f"{name}: {len(odd):,} values are not 0 or 1 (line {odd[0] + 1}); taken as 0.")
        name = f"{part}_Tags1k.dat"
        words = download.flags(name, len(tags), download.rows(name, len(images)))
        parts.append(_frame(images, _joined(labels, concepts), _joined(words, tags), part.lower()))
    frame = pd.concat(parts)
    kept = frame[(frame["label"] != "") & (frame["words"] != "")].reset_index(drop=True)
    if kept.empty:
        raise FeatcacheError(f"No image of {download.home} has both a label and a tag; download it again.")
    source.progress.note(
        f"NUS-WIDE: as in the paper, keeping the {len(kept):,} of {len(frame):,} rows with a label and a tag."
    )
    return download.table(kept, "multi", "Flickr", (2000, 5000))


def vireo_food(source: Source) -> Table | None:
    download = _Download(source)
    if download.lists.keys().isdisjoint(["foodlist.txt", "ingrelabel.txt"]):
        return None
    foods, ingredients = download.lines("FoodList.txt"), download.lines("IngredientList.txt")
    food_in = class_names({str(number): food for number, food in enumerate(foods, 1) if food})
    lines = [[*line.split(maxsplit=1), ""] for line in download.lines("IngreLabel.txt") if line]
    flags = download.flags("IngreLabel.txt", len(ingredients), [line[1].encode() for line in lines])
    words = dict(zip((_folder_and_file(line[0]) for line in lines), _joined(flags, ingredients).tolist(), strict=True))
    parts = []
    for name, split in (("TR.txt", "train"), ("VAL.txt", "val"), ("TE.txt", "test")):
        images = [_folder_and_file(line) for line in download.lines(name) if line]
        labels = [food_in.get(image.partition("/")[0], "") for image in images]
        if "" in labels:
            raise FeatcacheError(
                f"{download.path(name)} lists {images[labels.index('')]!r}, whose folder has no line in "
                "FoodList.txt; download both again."
            )
        if lacking := [image for image in images if image not in words]:
            source.progress.warn(f"IngreLabel.txt lacks {len(lacking):,} images of {name}, such as {lacking[0]}.")
        parts.append(_frame(images, labels, [words.get(image, "") for image in images], split))
    source.progress.note("VireoFood-172: using its own splits, with the ingredients as words.")
    return download.table(pd.concat(parts, ignore_index=True), "single", "ready_chinese_food", (300, 500))


def _folder_and_file(path: str) -> str:
    """Keep the last folder and the file name. NUS-WIDE's lists start with folders from their authors' machine."""
    return "/".join(path.replace("\\", "/").split("/")[-2:])


def _joined(flags: np.ndarray, names: list[str]) -> pd.Series:
    rows, codes = np.divmod(np.flatnonzero(flags), len(names))
    return Names(rows, codes, names).renamed(tidy).joined(pd.RangeIndex(len(flags)))


def _frame(images: list[str], labels: list[str] | pd.Series, words: list[str] | pd.Series, split: str) -> pd.DataFrame:
    return pd.DataFrame({"image": images, "label": labels, "words": words, "text": "", "split": split}, dtype=str)
