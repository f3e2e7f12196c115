"""`featcache demo`: the packaged emoji set, through the same commands that a user types."""

import itertools
import shlex
import zipfile
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from featcache.errors import FeatcacheError, unknown

commands = typer.Typer()

TASKS = ("classify", "match")
MISMATCHES = 3
"""Constructed NO pairs for each YES."""


@commands.command()
def demo(
    context: typer.Context,
    task: Annotated[
        str, Option(metavar="classify|match", help="match asks whether a name, in one of eight languages, fits.")
    ] = "classify",
    folder: Annotated[Path, Option(metavar="DIR", help="Where to put the pictures, cache and run.")] = Path(
        "featcache-demo"
    ),
    backbone: Annotated[str | None, Option(metavar="NAME", help="[default: clip-b32]")] = None,
    text: Annotated[list[str] | None, Option(metavar="NAME", help="Text encoders, as for extract.")] = None,
) -> None:
    """Extract 1,619 emoji and compare heads on them: on 88 long-tailed classes, or on matching names."""
    from featcache.cli.output import print_line

    if task not in TASKS:
        raise unknown("task", task, TASKS)
    table, cache = _unpacked(folder / "emoji") / "table.csv", folder / "cache"
    if task == "match":
        table, cache = _constructed_pairs(table.parent), folder / "cache-match"
    run = next(path for number in itertools.count(1) if not (path := folder / f"run-{number}").exists())
    encoders = (["--backbone", backbone] if backbone else []) + [w for name in text or [] for w in ("--text", name)]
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


def _constructed_pairs(folder: Path) -> Path:
    """Each emoji with its English name and one other, and each of those names with other emoji of the same split.

    Every picture and every name is YES equally often, so neither side alone tells anything.
    """
    import numpy as np
    import pandas as pd

    from featcache.tables import write_table

    if (path := folder / "constructed-pairs.csv").exists():
        return path
    names = pd.read_csv(folder / "names.csv", dtype=str, keep_default_na=False).drop(columns="words")
    others = np.array(sorted(set(names["language"]) - {"en"}))
    second = others[pd.factorize(names["image"])[0] % len(others)]
    chosen = names[(names["language"] == "en") | (names["language"] == second)]
    parts = [chosen.assign(label="YES")]
    for _, group in chosen.sample(frac=1, random_state=0).groupby(["split", "language"]):
        shifted = (np.roll(group["image"].to_numpy(), shift + 1) for shift in range(MISMATCHES))
        parts += [group.assign(image=images, label="NO") for images in shifted]
    pairs = pd.concat(parts).drop_duplicates(["image", "text", "language"]).sort_index(kind="stable")
    write_table(pairs[["image", "text", "label", "language", "split"]], path)
    return path


def _unpacked(folder: Path) -> Path:
    """Files that are already there stay as they are: the user may have edited the table."""
    try:
        with files("featcache").joinpath("emoji.zip").open("rb") as file, zipfile.ZipFile(file) as archive:
            archive.extractall(folder, [name for name in archive.namelist() if not (folder / name).exists()])
    except OSError as error:
        raise FeatcacheError(f"Cannot write to {folder} ({error.strerror}); choose another --folder.") from None
    return folder
