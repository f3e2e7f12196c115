"""The commands that make, show and tidy caches."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import featcache

from .options import CachePath, Columns, Device, Encoding, Json, Root, assignments, file_size

commands = typer.Typer()

_SHOWN = 20

CacheOption = Annotated[Path | None, Option(metavar="DIR", help="The cache's folder [default: one under cache/].")]
TaskOption = Annotated[
    Any, Option(parser=str, metavar="single|multi|pairs|retrieval", help="[default: follows from the data]")
]
"""Reading the table checks it."""
Uncertain = Annotated[
    Any, Option(parser=str, metavar="positive|negative|unlabelled", help="What a label of -1 counts as.")
]
Replace = Annotated[bool, Option("--replace", help="Take the cache over: forget its table, splits and encoders.")]


@commands.command()
def extract(
    data: Annotated[Path, Argument(help="A table, a folder, a zip or tar file, or a public data set.")],
    cache: CacheOption = None,
    backbone: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A short name such as resnet50, open_clip:ARCH/TAG, timm:NAME, hf:REPO or a folder of weights; "
            "may be repeated [default: those in the cache, or siglip2-b16, dinov2-s and clip-b32].",
        ),
    ] = None,
    text: Annotated[
        list[str] | None,
        Option(metavar="NAME|none", help="A text encoder beside the backbone's own tower; may be repeated."),
    ] = None,
    precision: Annotated[
        str,
        Option(
            metavar="auto|fp32|int8",
            help="fp32 is exact, and redoes rows that are not; int8 is quicker for transformers on a CPU, and coarser.",
        ),
    ] = "auto",
    device: Device = "auto",
    layers: Annotated[
        str | None,
        Option(
            metavar="auto|none|all|7,9",
            help="The middle layers to store beside each vector [default: those in the cache, or auto].",
        ),
    ] = None,
    grid: Annotated[bool, Option("--grid", help="Also store each image's spatial grid.")] = False,
    views: Annotated[int, Option(metavar="N", help="Also store N augmented views of each training image.")] = 0,
    extra: Annotated[list[str] | None, Option(metavar="KIND", help="Also store this kind of feature.")] = None,
    detector: Annotated[
        bool, Option("--detector", help="Also store the objects that DETR finds in each image.")
    ] = False,
    detector_model: Annotated[
        str | None, Option(metavar="NAME", help="As --detector, with another DETR model: hf:REPO or a folder.")
    ] = None,
    class_names: Annotated[
        str | None,
        Option(metavar="FILE|none", help="A table with a name or a description for each class that is a code."),
    ] = None,
    prompt: Annotated[
        list[str] | None,
        Option(
            metavar="TEXT|default",
            help='What a text tower reads for a class, as in "a photo of a {}."; may be repeated.',
        ),
    ] = None,
    text_layer: Annotated[
        int | None, Option(metavar="L", help="For pairs, the BERT layer of the token states [default: the last].")
    ] = None,
    pixel_range: Annotated[
        str,
        Option(
            metavar="auto|LOW,HIGH",
            help="The values of black and white in 16-bit and float images; auto keeps the cache's, or finds them.",
        ),
    ] = "auto",
    root: Root = None,
    column: Columns = None,
    task: TaskOption = None,
    encoding: Encoding = None,
    uncertain: Uncertain = None,
    replace: Replace = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show how the data is read; write nothing.")] = False,
) -> None:
    """Encode images and texts once, into a cache."""
    from .output import first_rank_progress, is_first_rank, print_line

    reading: dict[str, Any] = {"root": root, "progress": first_rank_progress()}
    reading |= _reading(column, task, encoding, uncertain)
    if dry_run:
        from featcache.data.readers.describing import announce
        from featcache.data.readers.reading import read_table

        return announce(read_table(data, **reading), data, print_line)

    result = featcache.extract(
        data,
        cache,
        backbones=backbone or None,
        text=text or None,
        precision=precision,
        device=device,
        layers=layers,
        grid=grid,
        views=views,
        extras=dict.fromkeys(extra or (), True),
        detector=detector_model or detector,
        class_names=class_names,
        prompts=prompt or None,
        text_layer=text_layer,
        pixel_range=pixel_range,
        replace=replace,
        **reading,
    )
    if is_first_rank():
        _print_overview(result)


@commands.command("import")
def import_(
    table: Annotated[Path, Argument(help="A table with a row for each vector; its images need not exist.")],
    features: Annotated[list[str], Option(metavar="NAME=FILE.npy", help="An array [rows, width]; may be repeated.")],
    cache: CacheOption = None,
    column: Columns = None,
    task: TaskOption = None,
    encoding: Encoding = None,
    uncertain: Uncertain = None,
    replace: Replace = False,
) -> None:
    """Make a cache of features that were computed elsewhere."""
    from .output import RichProgress

    arrays, reading = assignments("--features", features), _reading(column, task, encoding, uncertain)
    _print_overview(
        featcache.import_features(table, arrays, cache, replace=replace, progress=RichProgress(), **reading)
    )


@commands.command()
def inspect(
    cache: CachePath,
    everything: Annotated[bool, Option("--all", help="List every class and every row set aside.")] = False,
    as_json: Json = False,
) -> None:
    """Show a cache's rows, classes, encoders and failures, and verify it."""
    from featcache.data.tables.cells import shortened
    from featcache.store.checksummed import Damaged
    from featcache.store.summary import summary

    from .output import print_json, print_line, print_table

    def section(header: list[str], rows: list[list[Any]], left: tuple[int, ...] = (0,)) -> None:
        if len(rows) > _SHOWN and not everything:
            gap = [f"({len(rows) - _SHOWN:,} more with --all)", *[""] * (len(header) - 1)]
            rows = [*rows[: _SHOWN // 2], gap, *rows[-_SHOWN // 2 :]]
        if rows:
            print_line("")
            print_table(header, rows, left=left)

    facts = summary(featcache.open_cache(cache))
    if as_json:
        print_json(facts)
    else:
        splits = ", ".join(f"{count:,} {split}" for split, count in facts["splits"].items())
        print_line(f"{cache}: {facts['task'].long_name}, {file_size(facts['bytes'])}, format {facts['format']}")
        print_line(
            f"{facts['rows']:,} rows of {facts['pictures']:,} images in {facts['groups']:,} groups: {splits}; "
            f"{facts['unlabelled']:,} unlabelled; {facts['set_aside']:,} more set aside"
        )
        if facts["imbalance"]:
            print_line(f"{len(facts['classes']):,} classes; imbalance in training {facts['imbalance']:,.1f} to 1")
        encoders = [
            [e["name"], e["width"], _stored(e), ", ".join(e["precisions"]), file_size(e["bytes"])]
            for e in [*facts["backbones"], *filter(None, [facts["detector"]]), *facts["text_encoders"]]
        ]
        section(["Encoder", "Width", "Stored", "Precision", "Size"], encoders, (0, 2, 3))
        classes = [[c["name"], *(f"{c[split]:,}" for split in facts["splits"])] for c in facts["classes"]]
        if names := facts["class_names"]:
            named = [[*row, shortened(names.get(row[0], ""), 60)] for row in classes]
            section(["Class", *facts["splits"], "Read as"], named, (0, 1 + len(facts["splits"])))
        else:
            section(["Class", *facts["splits"]], classes)
        section(["Prompt"], [[prompt] for prompt in facts["prompts"]])
        objects = facts["detector"]["objects"] if facts["detector"] else []
        section(["Detected object", "Images"], [[o["name"], f"{o['images']:,}"] for o in objects])
        section(["Set aside", "Reason"], [[f["image"], f["reason"]] for f in facts["failures"]], (0, 1))
    if damaged := facts["damaged"]:
        raise Damaged(cache, f"has {len(damaged)} bad shards ({damaged[0]['shard']} {damaged[0]['problem']})")


@commands.command("list")
def list_(as_json: Json = False) -> None:
    """List the caches under cache/."""
    from featcache.store.index import HOME
    from featcache.store.summary import overviews

    from .output import print_json, print_line, print_table

    found = overviews(HOME)
    if as_json:
        print_json(found)
    elif not found:
        print_line(f"There are no caches under {HOME.absolute()}; `featcache extract DATA` makes one.")
    else:
        rows = [
            [c["path"], "", "", "", c["problem"]]
            if "problem" in c
            else [c["path"], c["task"].long_name, f"{c['rows']:,}", file_size(c["bytes"]), ", ".join(c["encoders"])]
            for c in found
        ]
        print_table(["Cache", "Task", "Rows", "Size", "Encoders"], rows, left=(0, 1, 4))


@commands.command()
def gc(cache: CachePath) -> None:
    """Delete the features that no row of a cache uses any more, and its finished stages."""
    from featcache.store.reclaiming import reclaim

    from .output import RichProgress, print_line

    print_line(f"{cache}: freed {file_size(reclaim(cache, RichProgress()))}")


def _reading(column: list[str] | None, task: Any, encoding: str | None, uncertain: Any) -> dict[str, Any]:
    """The options that say how to read a table."""
    return {"columns": assignments("--column", column), "task": task, "encoding": encoding, "uncertain": uncertain}


def _print_overview(cache: Any) -> None:
    from featcache.store.summary import overview

    from .output import print_line

    facts = overview(cache)
    path = cache.path.relative_to(Path.cwd()) if cache.path.is_relative_to(Path.cwd()) else cache.path
    aside = f" ({facts['set_aside']:,} more set aside)" if facts["set_aside"] else ""
    print_line(
        f"{path}: {facts['rows']:,} rows{aside}, {facts['task'].long_name}, "
        f"{', '.join(facts['encoders'])}, {file_size(facts['bytes'])}"
    )


def _stored(encoder: dict[str, Any]) -> str:
    from featcache.kinds import feature_kind

    names = {
        kind: feature_kind(kind).plural.format(name=kind, setting=encoder.get(kind)) for kind in encoder["stored"]
    } | {
        "classes": "class names",
        "tokens": f"texts' token states at layer {encoder.get('text_layer')}",
    }
    if "objects" in encoder:
        names["vectors"] = "images' detected objects"
    if "text_layer" in encoder:
        names["layers"] = "tensors of later layers"
    return ", ".join(f"{count:,} {names[kind]}" for kind, count in encoder["stored"].items())
