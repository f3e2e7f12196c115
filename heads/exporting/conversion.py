"""From a `WholeModel` to an ONNX graph that takes any number of images."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import onnx
import torch
from google.protobuf.message import Message

from featcache.encoders.preprocessing import sample_image
from featcache.errors import FeatcacheError, cause_of
from featcache.torch_lock import taking_turns

from .whole_model import OUTPUTS, WholeModel

OPSET = 18
"""The oldest that torch's exporter writes directly, and so the one that the most runtimes read."""
MOST_BYTES = 2**31 - 2**24
"""A protobuf message ends at 2 GiB. This leaves room for the graph beside the weights."""
BATCH = "batch"


@taking_turns
def converted(model: WholeModel) -> onnx.ModelProto:
    """`torch.export` runs first and by itself, since `torch.onnx.export` would fix the batch size rather than fail."""
    example = model.pixels([sample_image(seed) for seed in range(2)])
    batch = torch.export.Dim(BATCH)
    try:
        with _quietly(), torch.no_grad():
            pixels, shapes = tuple(map(torch.from_numpy, example.values())), tuple({0: batch} for _ in example)
            traced = torch.export.export(model, pixels, dynamic_shapes=(shapes,), strict=False)
            program = torch.onnx.export(
                traced, dynamo=True, opset_version=OPSET, verbose=False, input_names=list(example), output_names=OUTPUTS
            )
    except FeatcacheError:
        raise
    except Exception as error:  # tracing runs the code of any library, and of a user's head
        raise model.unexportable(f"torch cannot convert it ({_reason(error)})") from error
    assert program is not None
    size = sum(each.const_value.nbytes for each in program.model.graph.initializers.values() if each.const_value)
    if size > MOST_BYTES:
        raise model.unexportable(f"its weights take {size / 1e9:.1f} GB, and one ONNX file holds 2 GB")
    proto = program.model_proto
    del proto.graph.value_info[:]  # a runtime infers these shapes, which have torch's own symbol for the batch
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = BATCH
    _remove_notes(proto)
    return proto


def _reason(error: BaseException) -> str:
    """The ONNX exporter wraps the cause in advice for torch's developers."""
    if isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__:
        return _reason(error.__cause__)
    if "Constraints violated" in str(error):
        return "its code depends on the number of images, as `len(tensor)` does and `tensor.shape[0]` does not"
    return cause_of(Exception(str(error).strip().partition("\n")[0] or type(error).__name__))


def _remove_notes(part: Message) -> None:
    """The exporter notes a stack trace, with this machine's paths, on every node, also of a subgraph or a function."""
    for field in part.DESCRIPTOR.fields:
        if field.name in ("metadata_props", "doc_string"):
            part.ClearField(field.name)
        elif field.message_type is not None:
            value = getattr(part, field.name)
            for child in [value] * part.HasField(field.name) if isinstance(value, Message) else value:
                _remove_notes(child)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back the exporter's remarks on its own passes, and the graph that it prints when it fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
