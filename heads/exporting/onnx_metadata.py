"""What an exported file says about itself. docs/export.md lists the keys, which other people's programs read."""

import json

import onnx
import torch

from .refusals import PRODUCER
from .whole_model import WholeModel


def describe(proto: onnx.ModelProto, model: WholeModel) -> None:
    """Every value is JSON, so a reader can parse them all alike."""
    problem = model.head.problem
    facts: dict[str, object] = {"task": problem.task, "classes": problem.classes, "backbones": problem.backbones}
    facts["inputs"] = model.inputs
    if not problem.task.exclusive:
        facts["threshold"] = torch.tensor(model.threshold, dtype=torch.float64).sigmoid().item()
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in facts.items()})
    proto.producer_name = PRODUCER
    proto.ClearField("producer_version")  # it was torch's
