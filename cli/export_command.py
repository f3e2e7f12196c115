"""The command that writes a cache or a trained model in a form for other programs."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

import featcache
from featcache.errors import FeatcacheError

from .options import Download, NoFinal, OwnHead, VariantOption, file_size

commands = typer.Typer()


@commands.command()
def export(
    source: Annotated[Path, Argument(metavar="RUN|CACHE", help="A run's folder, or a cache's.")],
    out: Annotated[
        Path,
        Argument(
            help="For a run, a .onnx file. For a cache, a .h5 file for everything; .csv, .tsv, .xlsx, .jsonl or "
            ".parquet for the table."
        ),
    ],
    variant: VariantOption = None,
    head: OwnHead = None,
    download: Download = False,
    no_final: NoFinal = False,
) -> None:
    """Write a run's model as one ONNX file, or a cache as one HDF5 file or as its table with the stored split."""
    from featcache.heads.runs.run import RECORD

    from .output import RichProgress, print_line

    if out.suffix.lower() == ".onnx" or (source / RECORD).is_file():
        run = featcache.open_run(source)
        model = featcache.load_model(run, variant, head=head, device="cpu", download=download, final=not no_final)
        model.export(out, progress=RichProgress())
        final = " as fitted on all labelled rows" * bool(model.variant.final)
        held = f"{model.variant.name}{final}, {len(model.head.problem.classes):,} classes"
    else:
        from featcache.store import exporting

        cache = featcache.open_cache(source)
        if variant or head or download or no_final:
            raise FeatcacheError(f"{source} is a cache, and these options are for a run; drop them.")
        exporting.export(cache, out)
        held = f"{len(cache.table):,} rows"
    print_line(f"{out}: {held}, {file_size(out.stat().st_size)}")
