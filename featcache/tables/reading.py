"""Any source to a `Table`."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from featcache.errors import FeatcacheError
from featcache.progress import Progress
from featcache.tables import files
from featcache.tables.columns import Cleaner, header_keys
from featcache.tables.table import Table, Task


def read_table(
    source: str | Path | pd.DataFrame,
    *,
    root: Path | None = None,
    columns: Mapping[str, str] | None = None,
    task: Task | None = None,
    progress: Progress = Progress(),
) -> Table:
    """Read a table file or a frame. No picture is opened, and none need exist."""
    renames = dict(columns or {})
    if isinstance(source, pd.DataFrame):
        raw, name, home = files.as_strings(source), "The data frame", Path.cwd()
    else:
        path = Path(source)
        if not path.is_file():
            raise FeatcacheError(f"{path} does not exist; check the path.")
        raw = files.read_delimited(path, set(header_keys("image", renames)), progress)
        name, home = str(path), path.parent
    frame, task = Cleaner(name, progress).clean(raw, renames, task)
    return Table(frame, task, Path(root or home).absolute(), frame["image"].str.replace("\\", "/").tolist())
