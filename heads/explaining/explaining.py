"""`explain`: run the backbones and the head as one graph, and trace the answer back to the image."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from featcache.data.archives import read_file
from featcache.data.images import BadImage, open_image
from featcache.data.images.ranges import PixelRange
from featcache.data.tables.table import Table
from featcache.encoders.encoder import Backbone
from featcache.errors import FeatcacheError, unknown
from featcache.progress import Progress
from featcache.tasks import Task

from ..batch import Batch
from ..inference.model import Model, load_model
from ..registry import HeadName
from ..runs import Run
from .explanation import Explanation, Explanations
from .grad_cam import GradCam

LONGEST_SIDE = 448


def explain(
    run: str | Path | Run,
    images: str | Path | Sequence[str | Path],
    *,
    texts: str | Sequence[str] = (),
    variant: str | None = None,
    label: str | None = None,
    head: HeadName | None = None,
    download: bool = False,
    progress: Progress = Progress(),
) -> Explanations:
    """Show where a run's head looks in each image, for its prediction or for the class `label`.

    A head may add a map for each of its branches, its predicted words, and the effect of the image on each token.
    Pairs need `texts`: one for all images, or one for each.
    """
    files = [str(image) for image in ([images] if isinstance(images, str | Path) else images)]
    if not files:
        raise FeatcacheError("There is nothing to explain; give at least one image.")
    model = load_model(run, variant, head=head, device="cpu", download=download)
    problem, texts = model.head.problem, [texts] if isinstance(texts, str) else list(texts)
    pairs = problem.task.paired
    if model.head.layer_mixer:
        model.head.layer_mixer.explaining = True
    if label is not None and label not in problem.classes:
        raise unknown("trained class", label, problem.classes)
    if pairs and (len(texts) not in (1, len(files)) or not all(text.strip() for text in texts)):
        raise FeatcacheError("This run matches images with texts; give --text once, or once for each image.")
    if texts and not pairs:
        raise FeatcacheError("This run classifies from the image alone, and reads no text; drop --text.")
    for file in files:  # a wrong name should not wait for the backbones
        _read_image(file, model.encoders.pixel_range, LONGEST_SIDE)

    backbones, texts = model.encoders.load_backbones(), texts * len(files) if len(texts) == 1 else texts
    encoded = pairs or any(backbone.int8 for backbone in backbones)
    rows = model.encoders.new_inputs(_table(files, texts, problem.task), progress).batches(1) if encoded else None
    token_encoder, found = cache(model.encoders.load_token_encoder), []
    with progress.bar("Explaining", len(files)) as advance, torch.enable_grad():
        for file, text in zip(files, texts or [""] * len(files), strict=True):
            batch = next(rows) if rows else Batch(torch.empty(0))
            one, movements = _explained(model, backbones, file, batch, label)
            tokens = chain(*token_encoder().windows.split([text])[0]) if movements else ()
            moved = [(token_encoder().spell(token), value) for token, value in zip(tokens, movements, strict=True)]
            found.append(replace(one, text=text, tokens=moved))
            advance(1)
    return Explanations(model.variant.name, found)


def _explained(
    model: Model, backbones: list[Backbone], file: str, batch: Batch, label: str | None
) -> tuple[Explanation, list[float]]:
    """The explanation of one image, and how far the image moved each token of its text."""
    head, problem, image = model.head, model.head.problem, _read_image(file, model.encoders.pixel_range)
    cams = [GradCam(backbone, image) for backbone in backbones]

    def traced(live: Tensor, encoded: Tensor | None) -> Tensor:
        """An int8 backbone has no gradient, so its values are paired with the gradient of the float32 backbone."""
        return live - live.detach() + encoded if any(b.int8 for b in backbones) and encoded is not None else live

    live: dict[str, Tensor] = {}
    for name, cam in zip(problem.backbones, cams, strict=True):
        live |= problem.live_extras(name, cam.activations)
    extra = {**batch.extra, **{kind: traced(values, batch.extra.get(kind)) for kind, values in live.items()}}
    # The middle layers get maps of their own, so their gradient stops here and is not counted in the last layer too.
    middle = {name: extra[f"layers:{name}"].detach().requires_grad_() for name in problem.layers}
    extra |= {f"layers:{name}": values for name, values in middle.items()}
    batch = replace(batch, image=traced(torch.cat([cam.vector for cam in cams], 1), batch.image), extra=extra)
    logits, batch = head.scores(batch), head.prepare_batch(batch)
    values = logits.detach().double().numpy()
    answer, weights = problem.task.explained(values - model.variant.kept.threshold, problem.classes, label)
    probability = math.nan if problem.task.ranks else problem.task.probabilities(values, problem.classes)[answer].item()

    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    maps = {}
    for branch, scores in (head.explain_branches(batch) or {"prediction": logits}).items():
        score = scores[0] @ scores.new_tensor(weights)
        found = [(cam, cam.contributions(score)) for cam in cams]
        for name, cam in zip(problem.backbones, cams, strict=True):
            if name in middle and score.requires_grad:
                [gradient] = torch.autograd.grad(score, middle[name], retain_graph=True, materialize_grads=True)
                found += [(cam, cells) for cells in cam.layer_contributions(problem.layers[name], gradient[0, 0])]
        layers = np.stack([cam.painted(cells, image.size) for cam, cells in found])
        raised = np.where(np.isnan(layers).all(0), np.nan, np.nansum(layers, 0).clip(min=0))
        maps[branch] = raised / (np.nanmax(raised) or 1)
    return Explanation(file, image, answer, probability, maps, head.explain_words(batch)), head.explain_tokens(batch)


def _table(files: list[str], texts: list[str], task: Task) -> Table:
    frame = pd.DataFrame({"image": files, "label": "", "words": "", "text": texts or "", "split": "test"})
    paths = [Path(file).absolute().as_posix() for file in files]
    return Table(frame, task, Path.cwd(), paths)


def _read_image(file: str, pixel_range: PixelRange, at_least: int | None = None) -> Image.Image:
    try:
        return open_image(read_file(file), at_least, pixel_range)
    except (OSError, BadImage) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise FeatcacheError(f"Cannot read the image {file} ({cause}); give image files.") from None
