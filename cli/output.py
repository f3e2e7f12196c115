"""Rich output: results on standard output, progress and notes on standard error. Users' text is never markup."""

import json
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box, progress
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from featcache.progress import Progress

_CONTROLS = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160))}


def plain(value: object, style: str = "") -> Text:
    """Text that Rich will not parse as markup, with control characters escaped so that the terminal ignores them."""
    return Text(str(value).translate(_CONTROLS), style=style)


def print_line(line: str) -> None:
    Console().print(plain(line), soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_wide_table(header: Sequence[str], rows: Sequence[Sequence[str]], names: int) -> None:
    """A table whose first `names` columns align left. Columns that the terminal has no room for go into further blocks,
    each beside the first column."""
    room = Console().width if sys.stdout.isatty() else sys.maxsize
    widths = [3 + max(map(cell_len, column)) for column in zip(header, *rows, strict=True)]
    blocks = [[0]]
    for position in range(1, len(header)):
        if len(blocks[-1]) > 1 and sum(widths[column] for column in [*blocks[-1], position]) - 3 > room:
            blocks.append([0])
        blocks[-1].append(position)
    for block in blocks:
        print_line("")
        shown = [[row[column] for column in block] for row in (header, *rows)]
        print_table(shown[0], shown[1:], left=range(sum(column < names for column in block)))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, left: Collection[int] = (0,)) -> None:
    """Print a table whose cells are never cut; columns not in `left` align right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for position, title in enumerate(header):
        table.add_column(plain(title), justify="left" if position in left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


class _Rate(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(f"{task.speed:,.1f}/s" if task.speed else "")


class RichProgress(Progress):
    def __init__(self) -> None:
        self._console = Console(stderr=True)

    def note(self, message: str) -> None:
        self._console.print(plain(message, "dim"), soft_wrap=True)

    def warn(self, message: str) -> None:
        self._console.print(plain(message, "yellow"), soft_wrap=True)

    @contextmanager
    def bar(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            _Rate(),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        ) as bars:
            task = bars.add_task(plain(description).plain, total=total)
            yield lambda count: bars.advance(task, count)


def is_first_rank() -> bool:
    """Under `torchrun`, only the first rank prints."""
    from featcache.ranks import Share

    return Share.from_environment().rank == 0


def first_rank_progress() -> Progress:
    return RichProgress() if is_first_rank() else Progress()
