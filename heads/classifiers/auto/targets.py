"""What is predicted from a picture besides its labels: its words, their meaning, and its caption."""

import torch.nn.functional as F
from torch import Tensor

from featcache.heads.classifiers.auto.examples import Examples
from featcache.products import dots


def directions(vectors: Tensor) -> Tensor:
    """Raw text vectors as unit vectors around their mean. Those that the cache lacks stay zero."""
    known = vectors.any(1, keepdim=True)
    unit = F.normalize(vectors.float())
    return F.normalize((unit - unit.sum(0) / known.sum().clamp(min=1)) * known, eps=1e-4)


class Descriptions:
    """By kind, a centred vector for each example. It is zero for an example that has no words, or no caption."""

    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        texts = examples.data.texts
        self._word_vectors = {name: directions(text.words).T.to(examples.device) for name, text in texts.items()}
        present = {kind: values[values.any(1)] for kind, values in self._uncentred(examples.sample).items()}
        self._centres = {kind: values.mean(0) for kind, values in present.items() if len(values) > 1}
        self.kinds = tuple(self._centres)

    def of(self, index: Tensor) -> dict[str, Tensor]:
        values = self._uncentred(index)
        return {
            kind: values[kind] - centre * values[kind].any(1, keepdim=True) for kind, centre in self._centres.items()
        }

    def _uncentred(self, index: Tensor) -> dict[str, Tensor]:
        examples, data = self._examples, self._examples.data
        values = {}
        if data.train.words is not None and data.train.words.shape[1]:
            words = values["words"] = examples.mean(data.train.words, index)
            values |= {f"meanings:{name}": dots(words, vectors) for name, vectors in self._word_vectors.items()}
        for name, text in data.texts.items():
            if text.captions is not None:
                values[f"captions:{name}"] = examples.mean(text.captions, index)
        return {kind: F.normalize(vectors) for kind, vectors in values.items()}
