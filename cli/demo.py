"""`featcache demo`: the packaged emoji set, through the same commands that a user types."""

import itertools
import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from featcache.errors import unknown

commands = typer.Typer()

TASKS = ("classify", "match")


@commands.command()
def demo(
    context: typer.Context,
    task: Annotated[
        str, Option(metavar="classify|match", help="match asks whether a name, in one of eight languages, fits.")
    ] = "classify",
    folder: Annotated[Path, Option(metavar="DIR", help="Where the demo puts its files.")] = Path("featcache-demo"),
    backbone: Annotated[str, Option(metavar="NAME", help="The demo takes the quick choice.")] = "clip-b32",
    text: Annotated[list[str] | None, Option(metavar="NAME", help="Text encoders, as for extract.")] = None,
) -> None:
    """Extract 1,619 emoji and compare heads on them: on 88 long-tailed classes, or on matching names."""
    from featcache.emoji import constructed_pairs, unpacked

    from .output import print_line

    if task not in TASKS:
        raise unknown("task", task, TASKS)
    table, cache = unpacked(folder / "emoji") / "table.csv", folder / "cache"
    if task == "match":
        table, cache = constructed_pairs(table.parent), folder / "cache-match"
    run = next(path for number in itertools.count(1) if not (path := folder / f"run-{number}").exists())
    encoders = ["--backbone", backbone] + [w for name in text or [] for w in ("--text", name)]
    steps = [["extract", str(table), "--cache", str(cache), *encoders], ["train-heads", str(cache), "--out", str(run)]]
    for step in steps:
        if status := context.find_root().command.main(step, "featcache", standalone_mode=False):
            raise typer.Exit(status)  # as after Ctrl-C
        print_line("")
    if task == "match":
        print_line("The NO pairs are constructed, by giving each name to other emoji; no person judged them.")
    print_line("The demo ran these commands:")
    for step in steps:
        print_line("  " + shlex.join(["featcache", *step]))
