"""The commands that train heads and predict with them."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from featcache.cli.caches import CachePath, Columns, Json, assignments
from featcache.errors import FeatcacheError

if TYPE_CHECKING:
    from featcache.heads.runs import Run

commands = typer.Typer()

RunPath = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]
Device = Annotated[str, Option(metavar="auto|cpu|mps|cuda[:N]")]
VariantOption = Annotated[
    str | None, Option(metavar="NAME", help="[default: auto if the run has it, else the best on validation]")
]
OwnHead = Annotated[str | None, Option(metavar="FILE.py", help="The code of the variant's head, if it is your own.")]


@commands.command("train-heads")
def train_heads(
    cache: CachePath,
    head: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="linear, mlp, cmltnet, auto, zero-shot, arch-d, atnet, cmfl, cmrr or FILE.py; may be repeated "
            "[default: linear, cmltnet, auto]. For pairs: cosine, igfe, auto, text-only, image-only, always-no "
            "[default: these] or cross-encoder.",
        ),
    ] = None,
    backbone: Annotated[
        list[str] | None, Option(metavar="NAME", help="Repeat it to compare; A+B joins [default: all, joined].")
    ] = None,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="cmltnet-comparison, cmltnet-ablation, controls or igfe-ablation.")
    ] = None,
    recipe: Annotated[
        str | None, Option(metavar="default|paper", help="paper gives each paper's own settings.")
    ] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=V1,V2", help="A setting; each value makes a variant.")
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE.toml", help="These options, and variants, in a file.")] = None,
    seeds: Annotated[int | None, Option(metavar="N", help="Repeats of each trained head [default: 3].")] = None,
    folds: Annotated[int | None, Option(metavar="K", help="Cross-validate over the train and val rows.")] = None,
    table: Annotated[Path | None, Option(metavar="FILE", help="Edited labels, words or splits, or a subset.")] = None,
    metric: Annotated[
        str | None,
        Option(metavar="NAME", help="What to choose by: balanced-accuracy, accuracy, macro-f1, map, roc-auc."),
    ] = None,
    bounds: Annotated[
        str | None,
        Option(metavar="LOW,HIGH", help="Training counts that part tail, medium and head [default: thirds]."),
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar="NAME", help="The variant to compare with [default: the first].")
    ] = None,
    by: Annotated[str | None, Option(metavar="COLUMN", help="Also break the scores down by this column.")] = None,
    hold_out: Annotated[
        list[str] | None, Option(metavar="COLUMN=VALUE", help="Keep these rows out of training and validation.")
    ] = None,
    device: Device = "auto",
    out: Annotated[
        Path | None, Option(metavar="RUN", help="The run's folder [default: a new one under runs/].")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train heads on a cache, and compare them."""
    from featcache.store import open_cache

    opened, values = open_cache(cache), swept(settings)  # a mistake here should not wait for torch

    from featcache.cli.output import first_rank_progress
    from featcache.heads import sweep

    run = sweep.train_heads(
        opened,
        head or None,
        backbones=backbone or None,
        preset=preset,
        recipe=recipe,
        settings=values or None,
        config=config,
        seeds=seeds,
        folds=folds,
        table=table,
        metric=metric,
        bounds=None if bounds is None else _bounds(bounds),
        baseline=baseline,
        by=by,
        hold_out=assignments("--hold-out", hold_out) or None,
        device=device,
        out=out,
        progress=first_rank_progress(),
    )
    if run is not None:
        print_run(run, as_json)


@commands.command()
def predict(
    run: RunPath,
    data: Annotated[Path | None, Argument(help="New pictures: one file, a folder or a table.")] = None,
    cache: Annotated[Path | None, Option(metavar="DIR", help="Predict for this cache's rows instead.")] = None,
    split: Annotated[str | None, Option(metavar="train|val|test", help="Only the rows of this split.")] = None,
    variant: VariantOption = None,
    head: OwnHead = None,
    scores: Annotated[bool, Option("--scores", help="Add each class's probability.")] = False,
    root: Annotated[Path | None, Option(metavar="DIR", help="Where the pictures are [default: by the table].")] = None,
    column: Columns = None,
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
    """Predict with a run's head, for new pictures or cached rows."""
    from featcache.cli.output import RichProgress, print_json, print_table
    from featcache.heads.runs import open_run
    from featcache.tables import write_table

    opened, progress, table = open_run(run), RichProgress(), None
    if out is not None:
        _check_output(out)
    if out is not None and out.suffix.lower() == ".json":
        if data is None or cache or split or scores or column:
            raise FeatcacheError(
                f"{out} would be a MUSTI submission, which answers a whole MUSTI file; give that file, without "
                "--cache, --split, --scores or --column, or end --out in .csv or .jsonl."
            )
        from featcache.heads.model import load_model

        frame = load_model(opened, variant, head=head, device=device).submit(data, out, root=root, progress=progress)
        return progress.note(f"Wrote a submission of {len(frame):,} pairs to {out}.")
    if data is not None:
        if out is not None and out.exists() and data.exists() and out.samefile(data):
            raise FeatcacheError(f"The predictions would overwrite their own table, {data}; give --out another name.")
        table = opened.read_table(data, root, assignments("--column", column), progress)

    from featcache.heads.model import load_model

    model = load_model(opened, variant, head=head, device=device)
    frame = model.predict(table, cache=cache, split=split, scores=scores, root=root, progress=progress)
    if out is not None:
        write_table(frame, out)
        progress.note(f"Wrote {len(frame):,} predictions to {out}.")
    elif as_json:
        print_json(frame.astype(object).where(frame.notna(), None).to_dict("records"))
    elif sys.stdout.isatty():
        print_table(list(frame.columns), frame.round(4).to_numpy().tolist(), left=range(len(frame.columns)))
    else:
        frame.to_csv(sys.stdout.buffer, index=False)


def _check_output(out: Path) -> None:
    """Predictions replace only earlier ones, and a submission only a MUSTI file: never labels, or a run's files."""
    from featcache.tables import read_table
    from featcache.tables.files import read_records
    from featcache.tables.writing import table_suffix

    is_submission = out.suffix.lower() == ".json"
    if not is_submission:
        table_suffix(out)
    with suppress(FeatcacheError, OSError):
        if not out.exists() or (out.is_file() and not out.stat().st_size):
            return
        if is_submission and read_records(out)[1]:
            return
        if not is_submission and out.is_file():
            frame = read_table(out, task="multi").frame
            if "prediction" in frame and (frame["label"] == "").all():  # someone may have labelled it since
                return
    raise FeatcacheError(f"{out} exists and is not an earlier output of predict; give --out another name.")


def swept(settings: list[str] | None) -> dict[str, list[str]]:
    return {key: [part.strip() for part in value.split(",")] for key, value in assignments("--set", settings).items()}


def print_run(run: "Run", as_json: bool = False) -> None:
    from dataclasses import asdict

    from featcache.cli.output import print_json, print_line, print_table
    from featcache.heads.runs import tables

    if as_json:
        print_json({"run": str(run.path), **asdict(run.record)})
        return
    print_line(tables.caption(run.record))
    for table in tables.text_tables(run.record):
        print_line("")
        print_table(table.header, table.rows, left=range(table.names))
    for line in ("", *run.record.notes, f"The run is in {run.path}"):
        print_line(line)


def _bounds(text: str) -> tuple[int, int]:
    try:
        low, high = map(int, text.split(","))
    except ValueError:
        raise FeatcacheError(f"--bounds {text} is not two counts; write them as in --bounds 20,100.") from None
    return low, high
