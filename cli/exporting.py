"""The command that writes a cache in a form for other programs."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

import featcache

from .options import CachePath, file_size

commands = typer.Typer()


@commands.command()
def export(
    cache: CachePath,
    out: Annotated[
        Path, Argument(help="A .h5 file for everything; .csv, .tsv, .xlsx, .jsonl or .parquet for the table.")
    ],
) -> None:
    """Write a cache as one HDF5 file, or its table with the stored split."""
    from featcache.store import exporting

    from .output import print_line

    opened = featcache.open_cache(cache)
    exporting.export(opened, out)
    print_line(f"{out}: {len(opened.table):,} rows, {file_size(out.stat().st_size)}")
