"""The steps of an export. The file appears only after it has given the torch model's answers."""

from pathlib import Path
from typing import Protocol

from featcache.atomic_files import output
from featcache.data.images.ranges import PixelRange
from featcache.encoders.encoder import Backbone
from featcache.progress import Progress

from ..base import Head
from . import refusals
from .whole_model import WholeModel


class Encoders(Protocol):
    """What a head learned from."""

    @property
    def pixel_range(self) -> PixelRange: ...

    def load_backbones(self) -> list[Backbone]: ...


def export_onnx(head: Head, threshold: float, encoders: Encoders, out: Path, progress: Progress = Progress()) -> None:
    """Write `head`, its backbones and its `threshold` on the logits as the one file `out`."""
    refusals.refuse_problem(head.problem)
    refusals.refuse_pixel_range(encoders.pixel_range)
    refusals.refuse_missing_extra()
    refusals.refuse_output(out)
    backbones = encoders.load_backbones()
    refusals.refuse_int8(backbones)

    from .agreement import checked_difference
    from .conversion import converted
    from .onnx_metadata import describe

    progress.note(f"Converting {', '.join(head.problem.backbones)} and the head to ONNX, which can take minutes.")
    model = WholeModel(backbones, head, threshold)
    proto = converted(model)
    describe(proto, model)
    content = proto.SerializeToString()
    del proto
    difference = checked_difference(content, model)
    progress.note(f"On sample images, the file's logits are within {difference:.1g} of the torch model's.")
    with output(out) as file:
        file.write(content)
