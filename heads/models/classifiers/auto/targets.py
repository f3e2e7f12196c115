"""What is predicted from an image besides its labels: its words, their meaning, and its caption."""

import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.accel.matmul import dots

from .examples import Examples, chunk_rows

WORD_COLUMNS = 1024
"""This many of the commonest words are predicted one by one. All rarer words share as many columns again."""


def directions(vectors: Tensor) -> Tensor:
    """Raw text vectors as unit vectors around their mean. Those that the cache lacks stay zero."""
    known = vectors.any(1, keepdim=True)
    unit = F.normalize(vectors.float())
    return F.normalize((unit - unit.sum(0) / known.sum().clamp(min=1)) * known, eps=1e-4)


class Descriptions:
    """The extra targets by kind, as a centred vector for each example.

    It is zero where words or a caption are missing.
    """

    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        texts = examples.data.texts
        self._word_vectors = {name: directions(text.words).to(examples.device) for name, text in texts.items()}
        present = {kind: values[values.any(1)] for kind, values in self._uncentred(examples.reference).items()}
        self._centres = {kind: values.mean(0) for kind, values in present.items() if len(values) > 1}
        self.kinds = tuple(self._centres)

    def of(self, index: Tensor) -> dict[str, Tensor]:
        values = self._uncentred(index)
        return {kind: values[kind] - mean * values[kind].any(1, keepdim=True) for kind, mean in self._centres.items()}

    def _uncentred(self, index: Tensor) -> dict[str, Tensor]:
        examples, data = self._examples, self._examples.data
        values = {}
        if data.train.words is not None and data.train.words.shape[1]:
            words = data.train.words
            parts = [self._from_words(examples.mean(words, part)) for part in index.split(chunk_rows(words.shape[1]))]
            values = {kind: torch.cat([part[kind] for part in parts]) for kind in parts[0]}
        for name, text in data.texts.items():
            if text.captions is not None:
                values[f"captions:{name}"] = examples.mean(text.captions, index)
        return {kind: F.normalize(vectors) for kind, vectors in values.items()}

    def _from_words(self, words: Tensor) -> dict[str, Tensor]:
        used = words.sum(0) > 0
        present = words[:, used]
        meanings = {f"meanings:{name}": dots(present, vectors[used].T) for name, vectors in self._word_vectors.items()}
        return {"words": _hashed(words)} | meanings


def _hashed(words: Tensor) -> Tensor:
    """Feature hashing of all but the commonest words, which come first. Random signs keep dot products unbiased."""
    if words.shape[1] <= 2 * WORD_COLUMNS:
        return words
    common, *rare = words.split(WORD_COLUMNS, 1)
    signs = torch.randint(2, (len(rare), WORD_COLUMNS), generator=torch.Generator().manual_seed(0)).to(words) * 2 - 1
    shared = torch.zeros_like(common)
    for part, sign in zip(rare, signs, strict=True):
        shared[:, : part.shape[1]].addcmul_(part, sign[: part.shape[1]])
    return torch.cat([common, shared], 1)
