"""The check that an exported file, as onnxruntime runs it, gives the torch model's answers."""

import numpy as np
import onnxruntime
import torch

from featcache.encoders.preprocessing import sample_image
from featcache.errors import cause_of

from .whole_model import OUTPUTS, WholeModel

BATCHES = ((2,), (3, 4, 5))
"""The seeds of the sample images. Neither they nor the batch sizes are those that the model was traced with."""
TOLERANCE = 0.01
"""In logits, where it moves a probability by at most 0.005. Rounding in float32 stays far below it."""


def checked_difference(content: bytes, model: WholeModel) -> float:
    """The largest difference between the logits of the file `content` and of `model`. A large one is refused."""
    batches = [model.pixels([sample_image(seed) for seed in seeds]) for seeds in BATCHES]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4  # errors are raised anyway
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        answers = [session.run(OUTPUTS, pixels) for pixels in batches]
    except Exception as error:  # onnxruntime's errors share no other base
        raise model.unexportable(f"onnxruntime cannot run it ({cause_of(error)})") from error
    probabilities, predicted, logits = map(np.concatenate, zip(*answers, strict=True))
    with torch.no_grad():
        expected = np.concatenate([model(*map(torch.from_numpy, pixels.values()))[2] for pixels in batches])
    difference = float(np.abs(logits - expected).max()) if logits.shape == expected.shape else np.inf
    if not difference <= TOLERANCE:
        raise model.unexportable(f"in ONNX its logits differ from torch's by {difference:.2g} on sample images")
    task, classes = model.head.problem.task, model.head.problem.classes
    wanted = np.stack(list(task.probabilities(logits.astype(float), classes).values()), 1)
    if not (
        np.allclose(probabilities, wanted, atol=1e-5) and (predicted == task.decide(logits - model.threshold)).all()
    ):
        raise model.unexportable("in ONNX its answers do not follow from its logits as they do in `predict`")
    return difference
