"""`featcache demo`: the packaged emoji set, through the same commands that a user types."""

import itertools
import shlex
import zipfile
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from featcache.errors import FeatcacheError

commands = typer.Typer()


@commands.command()
def demo(
    context: typer.Context,
    folder: Annotated[Path, Option(metavar="DIR", help="Where to put the pictures, cache and run.")] = Path(
        "featcache-demo"
    ),
    backbone: Annotated[str | None, Option(metavar="NAME", help="[default: clip-b32]")] = None,
) -> None:
    """Extract 1,619 emoji in 88 long-tailed classes, and compare heads on them."""
    from featcache.cli.output import print_line

    table, cache = _unpacked(folder / "emoji") / "table.csv", folder / "cache"
    run = next(path for number in itertools.count(1) if not (path := folder / f"run-{number}").exists())
    steps = [
        ["extract", str(table), "--cache", str(cache), *(["--backbone", backbone] if backbone else [])],
        ["train-heads", str(cache), "--out", str(run)],
    ]
    for step in steps:
        if status := context.find_root().command.main(step, "featcache", standalone_mode=False):
            raise typer.Exit(status)  # as after Ctrl-C
        print_line("")
    print_line("The demo ran these commands:")
    for step in steps:
        print_line("  " + shlex.join(["featcache", *step]))


def _unpacked(folder: Path) -> Path:
    """Files that are already there stay as they are: the user may have edited the table."""
    try:
        with files("featcache").joinpath("emoji.zip").open("rb") as file, zipfile.ZipFile(file) as archive:
            archive.extractall(folder, [name for name in archive.namelist() if not (folder / name).exists()])
    except OSError as error:
        raise FeatcacheError(f"Cannot write to {folder} ({error.strerror}); choose another --folder.") from None
    return folder
