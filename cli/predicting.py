"""The command that predicts with a trained head."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from featcache.errors import FeatcacheError

from .options import (
    Columns,
    Device,
    Download,
    Encoding,
    Json,
    NoFinal,
    OwnHead,
    Root,
    RunPath,
    VariantOption,
    assignments,
)

commands = typer.Typer()


@commands.command()
def predict(
    run: RunPath,
    data: Annotated[Path | None, Argument(help="New images: one file, a folder or a table.")] = None,
    cache: Annotated[Path | None, Option(metavar="DIR", help="Predict for this cache's rows instead.")] = None,
    split: Annotated[
        str | None, Option(metavar="train|val|test", help="Only the rows of this split, as the run had it.")
    ] = None,
    variant: VariantOption = None,
    head: OwnHead = None,
    download: Download = False,
    scores: Annotated[bool, Option("--scores", help="Add each class's probability.")] = False,
    max_error: Annotated[
        float | None, Option(metavar="RATE", help='Answer "unsure" so that at most this share of answers is wrong.')
    ] = None,
    none_of_these: Annotated[
        bool, Option("--none-of-these", help='Answer "none of these" for an image unlike all training images.')
    ] = False,
    keep_known: Annotated[
        float | None,
        Option(metavar="SHARE", help="As --none-of-these, keeping this share of known images [default: 0.95]."),
    ] = None,
    no_final: NoFinal = False,
    root: Root = None,
    column: Columns = None,
    encoding: Encoding = None,
    device: Device = "auto",
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help=".csv, .tsv, .xlsx, .jsonl or .parquet; .json for a MUSTI submission [default: standard output].",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Predict with a run's head, for new images or cached rows."""
    from featcache.data.tables.table_files import write_table
    from featcache.heads.runs import open_run

    from .output import RichProgress, print_json, print_table

    opened, progress, table = open_run(run), RichProgress(), None
    if out is not None:
        _check_output(out)
    is_submission = out is not None and out.suffix.lower() == ".json"
    if is_submission and (data is None or cache or split or scores or column):
        raise FeatcacheError(
            f"{out} would be a MUSTI submission, which answers a whole MUSTI file; give that file, without "
            "--cache, --split, --scores or --column, or end --out in .csv or .jsonl."
        )
    if is_submission and (none_of_these or max_error is not None or keep_known is not None):
        raise FeatcacheError(
            f"{out} would be a MUSTI submission, which must answer every pair; drop --max-error, --none-of-these and "
            "--keep-known, or end --out in .csv or .jsonl."
        )
    if data is not None and not is_submission:
        if out is not None and out.exists() and data.exists() and out.samefile(data):
            raise FeatcacheError(f"The predictions would overwrite their own table, {data}; give --out another name.")
        table = opened.read_table(data, root, assignments("--column", column), progress, encoding)

    from featcache.heads.inference.model import load_model

    model = load_model(opened, variant, head=head, device=device, download=download, final=not no_final)
    if is_submission and data and out:
        frame = model.submit(data, out, root=root, progress=progress)
        return progress.note(f"Wrote a submission of {len(frame):,} pairs to {out}.")
    frame = model.predict(
        table,
        cache=cache,
        split=split,
        scores=scores,
        max_error=max_error,
        none_of_these=none_of_these,
        keep_known=keep_known,
        root=root,
        progress=progress,
    )
    if out is not None:
        write_table(frame, out)
        progress.note(f"Wrote {len(frame):,} predictions to {out}.")
    elif as_json:
        print_json(frame.astype(object).where(frame.notna(), None).to_dict("records"))
    elif sys.stdout.isatty():
        print_table(list(frame.columns), frame.round(4).to_numpy().tolist(), left=range(len(frame.columns)))
    else:
        frame.to_csv(sys.stdout.buffer, index=False, lineterminator="\r\n")  # so that either character is quoted


def _check_output(out: Path) -> None:
    """Refuse to overwrite labels or a run's files.

    Predictions may replace only earlier predictions, and a submission only a MUSTI file.
    """
    from featcache.data.readers.musti import pairs_in, read_musti
    from featcache.data.readers.reading import read_table
    from featcache.data.tables.table_files import table_suffix

    is_submission = out.suffix.lower() == ".json"
    if not is_submission:
        table_suffix(out)
    with suppress(FeatcacheError, OSError):
        if not out.exists() or (out.is_file() and not out.stat().st_size):
            return
        if is_submission and pairs_in(read_musti(out)[0]):
            return
        if not is_submission and out.is_file():
            frame = read_table(out, task="multi", need_images=False).frame
            if "prediction" in frame and (frame["label"] == "").all():  # someone may have labelled it since
                return
    raise FeatcacheError(f"{out} exists and is not an earlier output of predict; give --out another name.")
