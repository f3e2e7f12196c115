"""The command that checks a cache's labels and images."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from .options import CachePath, EditedTable

commands = typer.Typer()


@commands.command()
def audit(
    cache: CachePath,
    table: EditedTable = None,
    backbone: Annotated[
        list[str] | None, Option(metavar="NAME", help="The backbones to judge by [default: all that are not tuned].")
    ] = None,
    label_next: Annotated[int, Option(metavar="N", help="How many unlabelled images to choose for labelling.")] = 50,
    root: Annotated[Path | None, Option(metavar="DIR", help="Where the images are, if they have moved.")] = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A new .xlsx, .csv, .tsv, .jsonl or .parquet; the page goes beside it [default: audit-N.xlsx].",
        ),
    ] = None,
) -> None:
    """Find wrong labels, near copies and outliers, and which images to label next."""
    from featcache.store import open_cache

    from .output import RichProgress, print_line

    opened = open_cache(cache)  # a mistake here should not wait for torch

    from featcache.heads import auditing
    from featcache.heads.auditing.audit_files import unused_name

    found = auditing.audit(
        opened,
        table=table,
        backbones=backbone,
        label_next=label_next,
        out=out or unused_name(),
        root=root,
        progress=RichProgress(),
    )
    for line in found.summary:
        print_line(line)
    print_line(f"The page is {found.page}. Edit the labels in {found.path}, and give it to train-heads with --table.")
