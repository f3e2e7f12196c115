"""Writing a run. It is written in a hidden folder, which is renamed only when the run is complete."""

import itertools
import logging
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pandas as pd
from pydantic import TypeAdapter

from featcache.data.tables.table_files import write_table
from featcache.errors import FeatcacheError
from featcache.store.locks import system_lock

from ..reports.evidence import Evidence
from ..reports.run_page import RunPage
from ..runs import result_tables
from ..runs.latex import latex
from ..runs.paper_tables import paper_tables
from ..runs.record import Record
from ..runs.run import PREDICTIONS, RECORD, REPORT, Run

HOME = Path("runs")
UNFINISHED = ".unfinished-"
ABANDONED_SECONDS = 7 * 24 * 3600
"""A draft without a lock file may belong to a live process that cannot lock, so it is deleted only at this age."""


class Draft:
    """A run that is being written in `folder`. After `publish`, it is at `path`."""

    def __init__(self, out: Path | None, name: str) -> None:
        self._places = [out] if out else (HOME / f"{name}-{number}" for number in itertools.count(1))
        self.path = out or HOME / name
        self.folder = self.path.absolute().with_name(UNFINISHED + uuid.uuid4().hex)

    def publish(self) -> None:
        for place in filter(_free, self._places):
            if place.exists():
                place.rmdir()
            self.path = self.folder.rename(place)
            return
        self.path = self.folder.rename(self.path.with_name(f"{self.path.name}-{uuid.uuid4().hex[:6]}"))


@contextmanager
def drafting(out: str | Path | None, name: str) -> Iterator[Draft]:
    """Without `out`, the run is `runs/NAME-N`. A finished run is never overwritten."""
    if out is not None and not _free(Path(out)):
        raise FeatcacheError(f"{out} already exists, and a run is never overwritten; give --out a new folder.")
    draft = Draft(None if out is None else Path(out), name)
    try:
        draft.folder.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(draft.folder.parent)
        with _claimed(draft.folder):
            draft.folder.mkdir()
            yield draft
            draft.publish()
    except OSError as error:
        raise FeatcacheError(f"Cannot write the run {draft.path} ({error}); give --out another place.") from error
    finally:
        shutil.rmtree(draft.folder, ignore_errors=True)


@contextmanager
def _claimed(draft: Path) -> Iterator[None]:
    """Hold a lock beside the draft. The operating system releases it when the process ends, even if it is killed."""
    lock = draft.with_name(f"{draft.name}.lock")
    with ExitStack() as held:
        held.callback(lock.unlink, missing_ok=True)
        try:
            held.enter_context(system_lock(lock, timeout=0))
        except OSError:  # a file system without locks
            lock.unlink(missing_ok=True)
        yield


def _clear_abandoned(home: Path) -> None:
    """Delete the drafts of runs that were killed."""
    for draft in home.glob(UNFINISHED + "[0-9a-f]" * 32):
        lock = draft.with_name(f"{draft.name}.lock")
        with suppress(OSError):  # its run is still going, or it is someone else's
            if lock.is_symlink() or draft.is_symlink():
                continue
            if lock.exists():
                with system_lock(lock, timeout=0):
                    shutil.rmtree(draft)
                lock.unlink(missing_ok=True)
            elif time.time() - draft.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(draft)


def write_results(folder: Path, record: Record, predictions: pd.DataFrame) -> None:
    (folder / RECORD).write_bytes(TypeAdapter(Record).dump_json(record, indent=1))
    (folder / "results.md").write_text(result_tables.markdown(record), encoding="utf-8")
    (folder / "results.tex").write_text(latex(paper_tables(record)), encoding="utf-8")
    (folder / "results.json").write_text(result_tables.results_frame(record).to_json(orient="index", indent=1))
    write_table(result_tables.results_frame(record).reset_index(), folder / "results.csv")
    write_table(result_tables.class_frame(record).reset_index(allow_duplicates=True), folder / "per_class.csv")
    write_table(predictions, folder / PREDICTIONS)
    try:
        page = RunPage(Evidence(Run(folder, record))).render()
    except Exception:  # the run may have taken hours, and is usable without its report
        logging.getLogger("featcache").exception("The run has no report, because of a fault in featcache:")
    else:
        (folder / REPORT).write_text(page, encoding="utf-8", errors="replace")


def _free(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()) and not path.samefile("."))
