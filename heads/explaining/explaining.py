"""`explain`: run the backbones and the head as one graph, and trace the answer back into the image."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from featcache.data.archives import read_file
from featcache.data.images import BadImage, open_image
from featcache.data.images.ranges import PixelRange
from featcache.data.tables.table import Table
from featcache.encoders.encoder import Backbone, TextEncoder
from featcache.errors import FeatcacheError, unknown
from featcache.progress import Progress
from featcache.tasks import TASKS

from ..base import Head
from ..batch import Batch
from ..inference.model import Model, load_model
from ..models.classifiers.cmltnet import CMLTNet
from ..models.matchers.igfe import IGFE
from ..registry import HeadName
from ..runs import Run
from .explanation import Explanation, Explanations
from .grad_cam import Look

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

    CMLTNet has a map for each branch, and its predicted words. Pairs need `texts`: one for all images, or one each.
    """
    files = [str(image) for image in ([images] if isinstance(images, str | Path) else images)]
    if not files:
        raise FeatcacheError("There is nothing to explain; give at least one image.")
    model = load_model(run, variant, head=head, device="cpu", download=download)
    problem, texts = model.head.problem, [texts] if isinstance(texts, str) else list(texts)
    pairs = problem.task.paired
    if label is not None and label not in problem.classes:
        raise unknown("trained class", label, problem.classes)
    if pairs and (len(texts) not in (1, len(files)) or not all(text.strip() for text in texts)):
        raise FeatcacheError("This run matches images with texts; give --text once, or once for each image.")
    if texts and not pairs:
        raise FeatcacheError("This run classifies from the image alone, and reads no text; drop --text.")
    for file in files:  # a wrong name should not wait for the backbones
        _image(file, model.encoders.pixel_range, LONGEST_SIDE)

    backbones, texts = model.encoders.load_backbones(), texts * len(files) if len(texts) == 1 else texts
    encoded = pairs or any(backbone.int8 for backbone in backbones)
    rows = model.encoders.new_inputs(_table(files, texts), progress).batches(1) if encoded else None
    speller = model.encoders.load_token_encoder() if isinstance(model.head, IGFE) and model.head.instruct else None
    found = []
    with progress.bar("Explaining", len(files)) as advance, torch.enable_grad():
        for place, file in enumerate(files):
            batch = next(rows) if rows else Batch(torch.empty(0))
            one = _explained(model, backbones, file, batch, label)
            if pairs:
                tokens = _moved_tokens(model.head, batch, speller, texts[place]) if speller else []
                one = replace(one, text=texts[place], tokens=tokens)
            found.append(one)
            advance(1)
    return Explanations(model.variant.name, found)


def _explained(model: Model, backbones: list[Backbone], file: str, batch: Batch, label: str | None) -> Explanation:
    head, problem, picture = model.head, model.head.problem, _image(file, model.encoders.pixel_range)
    looks = [Look(backbone, picture) for backbone in backbones]

    def traced(live: Tensor, encoded: Tensor | None) -> Tensor:
        """Integers have no gradient, so their values go with that of the float32 backbone."""
        return live - live.detach() + encoded if any(b.int8 for b in backbones) and encoded is not None else live

    batch = replace(batch, image=traced(torch.cat([look.vector for look in looks], 1), batch.image))
    if "grid" in problem.sizes:
        batch = replace(batch, extra={**batch.extra, "grid": traced(looks[0].grid, batch.extra.get("grid"))})
    logits = head.scores(batch)[0]
    branches, words = _branches(head, batch) if isinstance(head, CMLTNet) else ({"prediction": logits}, {})

    target = int(logits.argmax()) if label is None else problem.classes.index(label)
    probability = (logits.softmax(0) if problem.task.exclusive else logits.sigmoid())[target].item()
    name, sign = problem.classes[target], 1
    if problem.task.paired and label is None and logits[0] <= model.variant.kept.threshold:
        name, probability, sign = "NO", 1 - probability, -1

    shown = picture.copy()
    shown.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    maps = {}
    for branch, scores in branches.items():
        # A softmax ignores whatever raises all classes alike, so the map does too.
        score = sign * (scores[target] - (scores.mean() if problem.task.exclusive else 0))
        layers = np.stack([look.painted(look.contributions(score), shown.size) for look in looks])
        raised = np.where(np.isnan(layers).all(0), np.nan, np.nansum(layers, 0).clip(min=0))
        maps[branch] = raised / (np.nanmax(raised) or 1)
    return Explanation(file, shown, name, probability, maps, words)


def _branches(head: CMLTNet, raw: Batch) -> tuple[dict[str, Tensor], dict[str, float]]:
    """The logits [classes] of each branch that was trained, and the predicted words."""
    batch = head.standardise(raw)
    branches = {"visual": head.aligned_logits(batch)[0]}
    if head.config.branch == "align":
        return branches, {}
    top = head.top_words(batch)
    with through_words(head, batch, top["top"]):
        branches["cross-modal"] = head.inferred_logits(top)[0]
        if head.config.branch == "fused":
            branches["fused"] = head(batch)[0]
    names = (head.problem.vocabulary[number] for number in top["top"][0].tolist())
    return branches, dict(zip(names, top["probability"][0].tolist(), strict=True))


@contextmanager
def through_words(head: CMLTNet, batch: Batch, top: Tensor) -> Iterator[None]:
    """Let gradients pass top-k, which has none: each chosen word's embedding is scaled by p / detached p.

    No value changes. For a head that weighs words by their probability p, this is the exact gradient.
    """
    log_chances = F.logsigmoid(head.predict_words(head.transfer(batch.image)).gather(1, top))
    ones = (log_chances - log_chances.detach()).exp()[..., None]
    with head.embed.register_forward_hook(lambda module, inputs, embedded: embedded * ones):
        yield


@torch.no_grad()
def _moved_tokens(head: Head, raw: Batch, encoder: TextEncoder, text: str) -> list[tuple[str, float]]:
    """Against the average training image, not against none: the instructor also reads the token itself."""
    assert isinstance(head, IGFE)
    batch = head.standardise(raw)
    average = replace(batch, image=torch.zeros_like(batch.image))
    guided, usual = (head.token_states(batch, head.pictures(each)) for each in (batch, average))
    tokens = [encoder.spell(token) for window in encoder.windows.split([text])[0] for token in window]
    return list(zip(tokens, ((guided - usual).norm(dim=1) / usual.norm(dim=1)).tolist(), strict=True))


def _table(files: list[str], texts: list[str]) -> Table:
    frame = pd.DataFrame({"image": files, "label": "", "words": "", "text": texts or "", "split": "test"})
    return Table(
        frame, TASKS["pairs" if texts else "single"], Path.cwd(), [Path(file).absolute().as_posix() for file in files]
    )


def _image(file: str, pixel_range: PixelRange, at_least: int | None = None) -> Image.Image:
    try:
        return open_image(read_file(file), at_least, pixel_range)
    except (OSError, BadImage) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise FeatcacheError(f"Cannot read the image {file} ({cause}); give image files.") from None
