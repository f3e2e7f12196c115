"""`report`: a run's page with its costly parts, or the comparison of several runs."""

import itertools
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from featcache.data.archives import read_file
from featcache.data.images import BadImage, open_image
from featcache.errors import FeatcacheError
from featcache.progress import Progress
from featcache.store import Cache, open_cache
from featcache.store.shards import key_of

from ..runs import Run, open_run
from ..runs.run import REPORT
from .answer import Finding, findings
from .chart_layout import FigureLayout
from .comparing import Comparison
from .evidence import Evidence
from .pages import refuse_others_file, render, write_figure, write_page
from .queries import images_of
from .run_page import RunPage
from .table_export import table_paths, write_tables

THUMBNAIL = 256
LARGEST_FILE = 500 * 10**6


@dataclass(frozen=True)
class Report:
    path: Path
    findings: list[Finding]

    def _repr_html_(self) -> str:
        return render("summary.html", findings=self.findings, caption="", tables=[], notes=[f"See {self.path}"])


def report(
    *runs: str | Path | Run,
    out: str | Path | None = None,
    variant: str | None = None,
    baseline: str | None = None,
    classes: str | Sequence[str] = (),
    cache: str | Path | Cache | None = None,
    root: str | Path | None = None,
    head: Any = None,
    progress: Progress = Progress(),
) -> Report:
    """Draw a run's whole report, or compare several runs.

    One run's page replaces its `report.html`, with the figures in `figures/`; with `out`, they go to `NAME.html` and
    `NAME-figures/`. `classes` are those of the t-SNE. `cache` and `root` say where the cache and the images are now.
    A run holds no code, so the t-SNE of a head of your own needs that head again, as `head`. `variant` and `baseline`
    name the two variants that the page and its figures set against each other.

    Several runs also get one table, beside the page, as `NAME-table.tex`, `.md` and `.csv`.
    """
    opened = [run if isinstance(run, Run) else open_run(run) for run in runs]
    if not opened:
        raise FeatcacheError("There is nothing to report on; give at least one run.")
    if out is not None and Path(out).suffix.lower() != ".html":
        raise FeatcacheError(f"A report is a web page, and {out} is not named like one; end --out in .html.")
    if out is not None:
        refuse_others_file(Path(out))
    if len(opened) > 1:
        if classes or cache or root or head:
            raise FeatcacheError("--class, --cache, --root and --head apply to one run; drop them to compare runs.")
        if (variant, baseline) != (None, None):
            raise FeatcacheError("--variant and --baseline apply to one run; drop them to compare runs.")
        return _compare(opened, out, progress)

    path = opened[0].path / REPORT if out is None else Path(out)
    folder = path.with_name("figures" if out is None else f"{path.stem}-figures")
    if folder.is_symlink():
        raise FeatcacheError(f"{folder} is a link, which could lead anywhere; delete it, or give --out another place.")
    page = RunPage(Evidence(opened[0], variant, baseline))
    found = findings(page.evidence)  # a damaged run shows here, before the costly parts
    _add_costly_parts(page, list(dict.fromkeys([classes] if isinstance(classes, str) else classes)), cache, root, head)
    for lack in filter(None, (page.no_thumbnails, page.no_spaces)):
        progress.warn(lack)
    for (name, figure), suffix in itertools.product(page.figures.items(), (".svg", ".pdf")):
        write_figure(folder / f"{name}{suffix}", render("figure.svg", grid=FigureLayout(figure, column=True)))
    write_page(path, page.render())
    progress.note(f"Saved the figures as SVG and PDF in {folder}.")
    return Report(path, found)


def _compare(runs: Sequence[Run], out: str | Path | None, progress: Progress) -> Report:
    numbered = (Path(f"comparison-{number}.html") for number in itertools.count(1))
    path = Path(out or next(page for page in numbered if not any(map(Path.exists, (page, *table_paths(page))))))
    comparison = Comparison(runs)
    page = comparison.render()
    write_tables(path, comparison.table)
    write_page(path, page)
    progress.note(f"Saved the table as {', '.join(map(str, table_paths(path)))}.")
    return Report(path, comparison.findings)


def _add_costly_parts(
    page: RunPage, classes: list[str], given: str | Path | Cache | None, root: str | Path | None, head: Any
) -> None:
    """What the user asked for by name must work. Anything else that is unavailable is left out, with the reason."""
    evidence, page.no_thumbnails, page.no_spaces = page.evidence, "", ""
    if (classes or head) and not evidence.with_spaces:
        raise FeatcacheError("--class and --head are for the t-SNE, and no head of this run has one; drop them.")
    try:
        cache = given if isinstance(given, Cache) else open_cache(given or evidence.record.cache)
    except FeatcacheError:
        if given or classes or head:
            raise
        lack = "the cache cannot be opened where it was; say where it is with --cache."
        page.no_thumbnails = f"No images are shown, as {lack}"
        page.no_spaces = f"There is no t-SNE, as {lack}" if evidence.with_spaces else ""
        return

    if evidence.with_spaces:
        from .spaces import spaces

        try:
            page.figures["spaces"] = spaces(evidence, cache, classes, head)
        except FeatcacheError as error:
            if classes or head:
                raise
            page.no_spaces = f"There is no t-SNE. {error}"
    images = {mistake.image for gallery in page.mistakes.values() for mistake in gallery} | images_of(page.queries)
    page.thumbnails = thumbnails(cache, Path(root or cache.root), images)
    if absent := len(images) - len(page.thumbnails):
        page.no_thumbnails = f"Image files that are missing or changed: {absent}. If they have moved, give --root."


def thumbnails(cache: Cache, root: Path, images: Collection[str]) -> dict[str, Image.Image]:
    """Only files with the exact bytes that were extracted, so a stranger's cache cannot pull in a private image."""
    found = {}
    wanted = {image.replace("\\", "/"): image for image in images}
    names = cache.table["image"].str.replace("\\", "/")
    for row, name in names[names.isin(wanted)].drop_duplicates().items():
        assert isinstance(row, int)
        file = root / cache.files[row]
        with suppress(OSError, ValueError, BadImage, FeatcacheError):
            # A member of an archive does not exist as a path, and has its own limit of size.
            readable = not file.exists() or (file.is_file() and file.stat().st_size < LARGEST_FILE)
            if readable and key_of(content := read_file(file)) == cache.image_keys[row]:
                found[wanted[name]] = image = open_image(content, THUMBNAIL, cache.index.manifest.pixel_range)
                image.thumbnail((THUMBNAIL, THUMBNAIL))
    return found
