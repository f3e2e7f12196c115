"""A space in which images and texts are compared, learned in closed form from matching pairs alone.

Each base learner is a pair of linear maps, one for each side, whose results are compared by cosine:

- for each text tower, its own space, centred; and the same space whitened by the differences between matching images
  and texts, which plays down the directions in which a match may differ;
- for each text encoder, regularised canonical correlation analysis (CCA) with the image vectors. It needs no tower.

Their weights are those under which held-out groups find their matches best. So the towers lead where they know the
domain, and CCA where they do not. Last, each item's hubness is taken off its scores.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.accel.matmul import dots

from ...batch import MIXED
from ...group_blocks import sums
from .hubness import balanced
from .pairs import Pairs, evenly
from .regression import Fitted, inverse_root

SideName = Literal["images", "texts"]
DIFFERENCE_PENALTY = 2.0
CCA = ((False, 1.5, 1), (True, 0.3, 1), (True, 1.5, 2))
"""For each CCA: whether it reads the middle layers, its penalty, and the power of the correlations on its axes."""
PENALTY_WIDTH, RANK = 512, 192
"""A penalty is in units of the mean variance that the vectors would have at this width. CCA keeps `RANK` axes."""
FOLDS, FOLD_IMAGES, HELD_OUT_IMAGES, FOLD_TEXTS = 4, 500, 1000, 1500
USUAL_SPREAD, PRIOR = 3.0, 2.0
"""With no held-out pairs, the scores get this standard deviation. `PRIOR` is the precision of that belief."""
BANK, SHARPNESS = 2048, 2.0


class Learner(NamedTuple):
    images: Tensor
    texts: Tensor
    """The maps, [columns read, axes]."""
    starts: tuple[int, int]
    """The first column that each map reads of its side's joined vectors."""


@dataclass(frozen=True)
class Matches:
    images: Mapping[str, Tensor]
    texts: Mapping[str, Tensor]
    """By encoder, [items, width] unit vectors."""
    image: Tensor
    text: Tensor
    """[pairs] the items of each matching pair."""
    groups: Tensor
    """[images] equal where images are held out together."""
    towers: Sequence[str]

    @classmethod
    def of(cls, pairs: Pairs, texts: Mapping[str, Tensor], towers: Sequence[str]) -> Self:
        assert pairs.labels is not None
        yes, groups = pairs.labels > 0, pairs.image_groups
        if groups is None or len(groups.unique()) < FOLDS:
            groups = torch.arange(len(pairs.joined), device=yes.device)
        return cls(pairs.images, texts, pairs.image[yes], pairs.text[yes], groups, towers)


def fit(fitted: Fitted, matches: Matches, weights: Tensor | None = None) -> None:
    """Store all that `embed` needs. The learners' `weights` are found here, unless they are given."""
    images, texts = (_centred(fitted, side, getattr(matches, side), fit=True) for side in ("images", "texts"))
    learners = list(_learners(matches, images, texts))
    if weights is None or len(weights) != len(learners):
        weights = _weights(matches, images, texts, learners)
    fitted["weights"] = weights
    for n in weights.nonzero()[:, 0].tolist():
        part, learner = fitted / n, learners[n]
        part["images"], part["texts"], part["starts"] = learner.images, learner.texts, torch.tensor(learner.starts)
    _fit_hubness(fitted, matches, images, texts)


def embed(fitted: Fitted, side: SideName, vectors: Mapping[str, Tensor]) -> Tensor:
    """[items, width], such that an image's dot product with a text is their score less the hubness of both."""
    own = points(fitted, side, vectors)
    bank, sharpness = fitted / "bank" / ("texts" if side == "images" else "images"), fitted["sharpness"]
    hubness = dots(sharpness * own, bank["points"], -bank["hubness"]).logsumexp(1, keepdim=True) / sharpness
    pair = [-hubness, torch.ones_like(hubness)]
    return torch.cat([own, *(pair if side == "images" else pair[::-1])], 1)


def points(fitted: Fitted, side: SideName, vectors: Mapping[str, Tensor]) -> Tensor:
    """[items, width] without the hubness."""
    return _points(fitted, side, _centred(fitted, side, vectors))


def _centred(fitted: Fitted, side: SideName, vectors: Mapping[str, Tensor], *, fit: bool = False) -> Tensor:
    """[items, total width] each encoder's vectors, centred and of unit length again."""
    parts = []
    for n, part in enumerate(vectors.values()):
        if fit:
            fitted[f"{side} mean/{n}"] = part.mean(0)
        parts.append(F.normalize(part - fitted[f"{side} mean/{n}"], eps=1e-4))
    return torch.cat(parts, 1)


def _projected(centred: Tensor, matrix: Tensor, start: int) -> Tensor:
    return F.normalize(dots(centred[:, start : start + len(matrix)], matrix.T), eps=1e-6)


def _points(fitted: Fitted, side: SideName, centred: Tensor) -> Tensor:
    return torch.cat(
        [
            math.sqrt(weight)
            * _projected(centred, (fitted / n)[side], int((fitted / n)["starts"][int(side == "texts")]))
            for n, weight in enumerate(fitted["weights"].tolist())
            if weight
        ],
        1,
    )


def _learners(matches: Matches, images: Tensor, texts: Tensor) -> Iterator[Learner]:
    """The base learners, fitted to the pairs of `matches`. Those of the towers come first."""
    image_columns, text_columns = _columns(matches.images), _columns(matches.texts)
    count, (shown, image), (written, text) = (
        len(matches.image),
        *(items.unique(return_inverse=True) for items in (matches.image, matches.text)),
    )
    images, texts = images[shown], texts[written]
    of_images, of_texts = (
        _products(side, side * items.bincount()[:, None]) / count for side, items in ((images, image), (texts, text))
    )
    cross = _products(images, sums(texts[text], image)) / count

    for name, own in text_columns.items():
        if (tower := name.removeprefix("bridged:")) in matches.towers:
            seen = image_columns[tower]
            differences = of_images[seen, seen] + of_texts[own, own] - cross[seen, own] - cross[seen, own].T
            white = _whitening(differences, DIFFERENCE_PENALTY)
            for matrix in (torch.eye(len(white), device=white.device), white):
                yield Learner(matrix, matrix, (seen.start, own.start))

    finals = image_columns[MIXED].start if MIXED in image_columns else images.shape[1]
    for layers, penalty, power in CCA:
        read = slice(None if layers else finals)
        left = _whitening(of_images[read, read], penalty)
        whitened = _products(left, cross[read])
        for name, own in text_columns.items():
            if f"bridged:{name}" not in text_columns:
                right = _whitening(of_texts[own, own], penalty)
                core = dots(whitened[:, own], right.T)
                squares, axes = (
                    values[..., -RANK:].to(core) for values in torch.linalg.eigh(_products(core, core).cpu())
                )
                correlations = squares.clamp(min=0).sqrt()
                to_images = dots(left, (core @ axes).T) * correlations ** (power - 1)
                yield Learner(to_images, right @ axes * correlations**power, (0, own.start))


def _columns(vectors: Mapping[str, Tensor]) -> dict[str, slice]:
    ends = np.cumsum([part.shape[1] for part in vectors.values()]).tolist()
    return {name: slice(end - part.shape[1], end) for (name, part), end in zip(vectors.items(), ends, strict=True)}


def _products(left: Tensor, right: Tensor) -> Tensor:
    return dots(left.T, right.T)


def _whitening(covariance: Tensor, penalty: float) -> Tensor:
    return inverse_root(covariance, penalty * covariance.trace().clamp(min=1e-2) / PENALTY_WIDTH)


def _scores(learners: Sequence[Learner], images: Tensor, texts: Tensor) -> Tensor:
    """[learners, images, texts] cosines."""
    return torch.stack(
        [dots(_projected(images, a, starts[0]), _projected(texts, b, starts[1])) for a, b, starts in learners]
    )


def _held_out(matches: Matches) -> Iterator[tuple[Tensor, Matches]]:
    """Yield a mask of some groups' images, and the matches that have neither those images nor their texts.

    Large data gets a few small folds, which are enough to weigh the learners.
    """
    numbers = matches.groups.unique(return_inverse=True)[1]
    count = max(FOLDS, len(numbers) // FOLD_IMAGES)
    for fold in range(min(FOLDS, math.ceil(HELD_OUT_IMAGES * count / len(numbers)))):
        held = numbers % count == fold
        kept = ~held[matches.image] & ~torch.isin(matches.text, matches.text[held[matches.image]])
        kept = kept if 2 * kept.sum() > (~held[matches.image]).sum() else ~held[matches.image]  # few, common texts
        if held.any() and kept.any():
            yield held, replace(matches, image=matches.image[kept], text=matches.text[kept])


def _weights(matches: Matches, images: Tensor, texts: Tensor, learners: Sequence[Learner]) -> Tensor:
    """[learners] weights, none negative, that minimise the cross-entropy of retrieval in held-out galleries."""
    from scipy.optimize import minimize

    galleries = []
    for held, rest in _held_out(matches):
        if len(rows := evenly(held[matches.image].nonzero()[:, 0], FOLD_TEXTS)):
            (shown, image), (written, text) = (
                s[rows].unique(return_inverse=True) for s in (matches.image, matches.text)
            )
            scores = _scores(list(_learners(rest, images, texts)), images[shown], texts[written]).cpu()
            scores -= scores.mean(1, keepdim=True)  # most of the hubness, which is taken off later
            scores -= scores.mean(2, keepdim=True)
            galleries.append((scores, image.cpu(), text.cpu()))

    spread = _scores(learners, evenly(images, 256), evenly(texts, 256)).std((1, 2), correction=0).cpu().clamp(min=1e-2)
    towers = 2 * sum(name.removeprefix("bridged:") in matches.towers for name in matches.texts)
    usual = torch.zeros(len(learners))
    usual[slice(0, towers, 2) if towers else slice(None)] = 1
    usual *= USUAL_SPREAD / usual.sum()

    def objective(given: np.ndarray) -> tuple[float, np.ndarray]:
        values = torch.tensor(given, dtype=torch.float32)
        loss, gradient = PRIOR / 2 * (values - usual).square().sum(), PRIOR * (values - usual)
        for scores, image, text in galleries:
            logits = torch.tensordot(values / spread, scores, 1)
            to_text, to_image = logits.log_softmax(1), logits.log_softmax(0)
            loss -= (to_text + to_image)[image, text].sum()
            expected = to_text.exp() * image.bincount()[:, None] + to_image.exp() * text.bincount()
            gradient += (scores.flatten(1) @ expected.flatten() - 2 * scores[:, image, text].sum(1)) / spread
        return float(loss), gradient.double().numpy()

    bounds, options = [(0, None)] * len(usual), {"ftol": 1e-5, "maxiter": 40}
    found = torch.tensor(minimize(objective, usual.numpy(), jac=True, bounds=bounds, options=options).x).float()
    found = found.where(found > 0.02 * found.sum(), 0)  # each learner that is kept widens the space
    return ((found if found.any() else usual) / spread).to(images.device)


def _fit_hubness(fitted: Fitted, matches: Matches, images: Tensor, texts: Tensor) -> None:
    """Balanced banks of training items, whose scores are scaled to a standard deviation of `SHARPNESS`."""
    shown, written = (evenly(torch.arange(len(side), device=side.device), BANK) for side in (images, texts))
    left, right = _points(fitted, "images", images[shown]), _points(fitted, "texts", texts[written])
    scores = dots(left, right)
    fitted["sharpness"] = SHARPNESS / scores.std(correction=0).clamp(min=1e-2)
    scores *= fitted["sharpness"]
    both = torch.isin(matches.image, shown) & torch.isin(matches.text, written)
    own = torch.searchsorted(shown, matches.image[both]), torch.searchsorted(written, matches.text[both])
    of_images, of_texts = balanced(scores, own)
    for side, items, hubness in (("images", left, of_images), ("texts", right, of_texts)):
        bank = fitted / "bank" / side
        bank["points"], bank["hubness"] = items, hubness + math.log(len(items))
