"""The command that trains heads."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from featcache.errors import FeatcacheError

from .options import CachePath, Device, EditedTable, Json, NewRun, Recipe, assignments

if TYPE_CHECKING:
    from featcache.heads.runs import Run

commands = typer.Typer()


@commands.command("train-heads")
def train_heads(
    cache: CachePath,
    head: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="linear, mlp, class-cosine, cmltnet, auto, zero-shot, arch-d, atnet, cmfl, cmrr or FILE.py; "
            "may be repeated [default: linear, cmltnet, auto]. For pairs: cosine, igfe, auto, text-only, image-only, "
            "always-no [default: these], cross-encoder or detector. For retrieval: cosine, auto [default: these] "
            "or igfe.",
        ),
    ] = None,
    backbone: Annotated[
        list[str] | None, Option(metavar="NAME", help="Repeat it to compare; A+B joins [default: all, joined].")
    ] = None,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="cmltnet-comparison, cmltnet-ablation, controls or igfe-ablation.")
    ] = None,
    recipe: Recipe = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=V1,V2", help="A setting; each value makes a variant.")
    ] = None,
    tune: Annotated[
        list[str] | None, Option(metavar="KEY=V1,V2", help="A setting whose best value on validation each head gets.")
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE.toml", help="These options, and variants, in a file.")] = None,
    seeds: Annotated[int | None, Option(metavar="N", help="Seeds for each trained head [default: 3].")] = None,
    shots: Annotated[str | None, Option(metavar="K1,K2", help="Train on this many rows of each class.")] = None,
    imbalance: Annotated[
        str | None, Option(metavar="R1,R2", help="Thin the training rows to a long tail with this ratio.")
    ] = None,
    draws: Annotated[
        int | None, Option(metavar="N", help="Repeat --shots or --imbalance on other rows [default: 1].")
    ] = None,
    folds: Annotated[
        int | None, Option(metavar="K", help="Cross-validate over the train and val rows, then fit on all of them.")
    ] = None,
    final: Annotated[
        bool | None, Option("--final/--no-final", help="Then fit the chosen head on all labelled rows, for predict.")
    ] = None,
    table: EditedTable = None,
    metric: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The main metric: balanced-accuracy, accuracy, macro-f1, map, roc-auc, mean-recall, recall-at-1.",
        ),
    ] = None,
    bounds: Annotated[
        str | None,
        Option(metavar="LOW,HIGH", help="Class sizes between tail, medium and head [default: thirds]."),
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar="NAME", help="The variant to compare with [default: the first].")
    ] = None,
    by: Annotated[str | None, Option(metavar="COLUMN", help="Also break the scores down by this column.")] = None,
    hold_out: Annotated[
        list[str] | None, Option(metavar="COLUMN=VALUE", help="Keep these rows out of training and validation.")
    ] = None,
    device: Device = "auto",
    out: NewRun = None,
    as_json: Json = False,
) -> None:
    """Train heads on a cache, and compare them."""
    from featcache.store import open_cache

    # A mistake here should not wait for torch.
    opened, values, tuned = open_cache(cache), _swept("--set", settings), _swept("--tune", tune)

    from featcache.heads import sweep

    from .output import first_rank_progress

    run = sweep.train_heads(
        opened,
        head or None,
        backbones=backbone or None,
        preset=preset,
        recipe=recipe,
        settings=values or None,
        tune=tuned or None,
        config=config,
        seeds=seeds,
        shots=_parts(shots),
        imbalance=_parts(imbalance),
        draws=draws,
        folds=folds,
        final=final,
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


def _parts(text: str | None) -> Any:
    return None if text is None else [part.strip() for part in text.split(",")]


def _swept(option: str, settings: list[str] | None) -> dict[str, list[str]]:
    return {key: _parts(value) for key, value in assignments(option, settings).items()}


def print_run(run: "Run", as_json: bool = False) -> None:
    from dataclasses import asdict

    from featcache.heads.runs import result_tables

    from .output import print_json, print_line, print_wide_table

    if as_json:
        print_json({"run": str(run.path), **asdict(run.record)})
        return
    print_line(result_tables.caption(run.record))
    for table in result_tables.text_tables(run.record):
        print_wide_table(table.header, table.rows, table.names)
    for line in ("", *run.record.notes, f"The run is in {run.path}"):
        print_line(line)


def _bounds(text: str) -> tuple[int, int]:
    try:
        low, high = map(int, text.split(","))
    except ValueError:
        raise FeatcacheError(f"--bounds {text} is not two counts; write them as in --bounds 20,100.") from None
    return low, high
