"""Hubness: a vague caption is close to many images, and a typical image to many captions, so their cosines mean less.

An item's hubness is a soft maximum of its similarities to a bank of training items from the other side. A balanced bank
first has its own items' hubness taken off, by Sinkhorn's iteration, so that a few hubs in it do not decide.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.accel.matmul import dots

from .pairs import Pairs, evenly
from .regression import ROWS_AT_ONCE, Fitted, pair_dots

BANK = 1024
"""The most training images, and the most training texts, that a new one is compared with."""
BALANCING_STEPS = 5
SHARPNESSES = (1.0, 2.0, 3.0)
PARTS = 8


def banks(texts: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
    """Evenly spaced samples of the texts and of the images, scaled so that their dot products have unit variance."""
    texts, images = evenly(texts, BANK), evenly(images, BANK)
    spread = dots(texts, images).std(correction=0).clamp(min=1e-3)
    return texts / spread, images / spread


def hubness(vectors: Tensor, bank: Tensor) -> Tensor:
    """[items] the log-sum-exp of each vector's similarities to a bank. Rows of zeros in the bank are ignored."""
    used = torch.linalg.vector_norm(bank, dim=1) > 0
    bias = (used | ~used.any()).float().log()  # a lone text is all zeros once centred
    return torch.cat([dots(part, bank, bias).logsumexp(1) for part in vectors.split(ROWS_AT_ONCE)])


def balanced(scores: Tensor, own: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """The hubness of the rows and of the columns of a bank's `scores`, each with a mean of zero.

    The cells `own` are matches. They are left out, as a new item has no match in the bank.
    """
    scores = scores.clone()
    scores[own] = scores.mean()
    of_rows, of_columns = scores.new_zeros(len(scores)), scores.new_zeros(scores.shape[1])
    for _ in range(BALANCING_STEPS):
        of_rows = (scores - of_columns).logsumexp(1)
        of_columns = (scores - of_rows[:, None]).logsumexp(0)
    return of_rows - of_rows.mean(), of_columns - of_columns.mean()


def balanced_evidence(fitted: Fitted, pairs: Pairs, texts: Tensor, images: Tensor) -> list[Tensor]:
    """Columns [rows]: the cosine, and each side's hubness in a balanced bank at each of the `SHARPNESSES`.

    The training items are dealt into parts, a text with the image that it matches best. A training pair is compared
    with neither of its two parts, so that its hubness cannot tell whether its text is some other image's caption.
    """
    cosines, sides = pair_dots(texts, pairs.text, images, pairs.image), {"images": images, "texts": texts}
    left_out = None
    if pairs.labels is not None:
        owner = _owners(pairs, cosines + 4 * pairs.labels, len(texts))
        groups = torch.arange(len(images), device=owner.device) if pairs.image_groups is None else pairs.image_groups
        part = groups.unique(return_inverse=True)[1] % PARTS
        fitted["texts"], fitted["images"] = banks(texts, images)
        fitted["texts' parts"], fitted["images' parts"] = evenly(part[owner], BANK), evenly(part, BANK)
        own = evenly(torch.arange(len(images), device=owner.device), BANK)[:, None] == evenly(owner, BANK)
        scores = dots(evenly(images, BANK), fitted["texts"])
        found = zip(*(balanced(sharpness * scores, own) for sharpness in SHARPNESSES), strict=True)
        fitted["images' hubness"], fitted["texts' hubness"] = map(torch.stack, found)
        left_out = F.one_hot(part[pairs.image], PARTS) | F.one_hot(part[owner][pairs.text], PARTS)

    columns = [cosines]
    for side, other, item in (("images", "texts", pairs.image), ("texts", "images", pairs.text)):
        members = F.one_hot(fitted[f"{other}' parts"], PARTS).float()
        used = members.new_ones(1, PARTS) if left_out is None else 1.0 - left_out
        scores = (dots(some, fitted[other]) for some in sides[side].split(ROWS_AT_ONCE))
        totals = torch.cat([_totals(some, fitted[f"{other}' hubness"], members) for some in scores], 1)
        means = (1 + torch.linalg.vecdot(totals[:, item], used)) / (1 + used @ members.sum(0))
        columns += list(means.log())
    return columns


def _totals(scores: Tensor, hubness: Tensor, members: Tensor) -> Tensor:
    """[sharpnesses, items, parts] the sums over each part of the bank that a soft maximum needs."""
    levels = zip(SHARPNESSES, hubness, strict=True)
    return torch.stack([(sharpness * scores - own).clamp(max=75).exp() @ members for sharpness, own in levels])


def _owners(pairs: Pairs, merit: Tensor, texts: int) -> Tensor:
    """[texts] the image of each text's row that has the highest `merit`."""
    order = merit.argsort(stable=True).cpu()
    last = torch.zeros(texts, dtype=torch.long).scatter_reduce(
        0, pairs.text.cpu()[order], torch.arange(len(order)), "amax"
    )
    return pairs.image[order[last].to(merit.device)]
