"""The command that searches a cache."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import featcache
from featcache.errors import FeatcacheError

from .options import CachePath, Device, Download, Json, OwnHead, VariantOption

commands = typer.Typer()


@commands.command()
def search(
    cache: CachePath,
    query: Annotated[str, Argument(metavar="TEXT|IMAGE", help="A description, or an image file.")],
    run: Annotated[
        Path | None, Option("--run", metavar="RUN", help="Rank with this run's head [default: a backbone's cosine].")
    ] = None,
    top: Annotated[int, Option(metavar="N", help="How many results to show.")] = 10,
    texts: Annotated[bool, Option("--texts", help="For an image, find the table's texts instead of images.")] = False,
    backbone: Annotated[
        str | None, Option(metavar="NAME", help="Without --run [default: the first with a text tower].")
    ] = None,
    variant: VariantOption = None,
    head: OwnHead = None,
    download: Download = False,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Find a cache's images by a text or by an image."""
    from .output import RichProgress, print_json, print_table

    if run is None and (variant or head or download):
        raise FeatcacheError("--variant, --head and --download are about a run; give it with --run, or drop them.")
    opened = featcache.open_cache(cache)
    model = run and featcache.load_model(run, variant, head=head, device=device, download=download)
    found = featcache.search(
        opened, query, top=top, texts=texts, run=model, backbone=backbone, device=device, progress=RichProgress()
    )
    if as_json:
        return print_json(found.to_dict("records"))
    shown = found.loc[:, (found != "").any()].assign(score=found["score"].map("{:.3f}".format))
    print_table(list(shown.columns), shown.to_numpy().tolist(), left=range(1, len(shown.columns)))
