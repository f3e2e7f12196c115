"""What stops an export before any work is done."""

from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from featcache.data.images.ranges import PixelRange, changes_reading
from featcache.encoders.encoder import Backbone
from featcache.errors import FeatcacheError, cause_of
from featcache.kinds import feature_kind
from featcache.tasks import TASKS

from ..batch import Problem

PRODUCER = "featcache"
"""The `producer_name` of an exported file, by which a later export knows that it may replace it."""


def refuse_problem(problem: Problem) -> None:
    task = problem.task
    if task.paired:
        raise FeatcacheError(
            "This run matches images with texts, and an exported file reads only images; use `featcache predict`."
        )
    built_in = TASKS["single" if task.exclusive else "multi"]
    if any(getattr(type(task), rule) is not getattr(type(built_in), rule) for rule in ("decide", "probabilities")):
        raise FeatcacheError(
            f"The task {task!r} decides by code of its own, which an exported file cannot hold; "
            f"use `featcache predict`, or extract with --task {built_in} and train again."
        )
    for name, setting in problem.extras.items():
        if (kind := feature_kind(name)).training_only or list(kind.inputs(setting)) != [None]:
            raise FeatcacheError(
                f"This head reads the feature kind {name!r}, which does not come from one pass over a new image; "
                "export another --variant."
            )


def refuse_pixel_range(pixel_range: PixelRange) -> None:
    if changes_reading(pixel_range):
        raise FeatcacheError(
            "This head learned from deep, multichannel or DICOM images, which Pillow alone would read in another way; "
            "use `featcache predict`, or save the images as 8-bit RGB or grey, extract them to a new cache and train "
            "again."
        )


def refuse_int8(backbones: Iterable[Backbone]) -> None:
    for backbone in backbones:
        if backbone.int8:
            raise FeatcacheError(
                f"This head learned from {backbone.name!r} in int8, whose arithmetic an exported file would not "
                "repeat; extract to a new cache without --precision int8, and train again."
            )


def refuse_missing_extra() -> None:
    for package in ("onnx", "onnxruntime", "onnxscript"):
        try:
            import_module(package)
        except ImportError as error:
            raise FeatcacheError(
                f"Exporting a model needs {package}, which cannot be imported ({cause_of(error)}); "
                "install featcache's extra with `pip install '.[onnx]'` in its clone."
            ) from None


def refuse_output(out: Path) -> None:
    """An export may replace only an empty file or an earlier export."""
    import onnx
    from google.protobuf.message import DecodeError

    if out.suffix.lower() != ".onnx":
        raise FeatcacheError(f"Cannot write a model to {out}; end the name in .onnx.")
    with suppress(DecodeError, OSError):
        if not out.exists():
            return
        if out.is_file() and (
            not out.stat().st_size or onnx.load_model_from_string(out.read_bytes()).producer_name == PRODUCER
        ):
            return
    raise FeatcacheError(f"{out} exists and is not an earlier export of featcache; give another name.")
