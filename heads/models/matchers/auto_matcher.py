"""`auto` for pairs: the aligned cosine with learned corrections, in closed form.

A few thousand pairs cannot align two spaces, but they can teach a few dozen weights. So each base learner gives one
number for a pair, without using the labels of its group, and a logistic regression weighs these numbers:

- the cosines in the space of each text tower, and the hubness of the image and of the text;
- the same for a bridge: the tower's vector as predicted from another text encoder, learned on the English texts, which
  lets an English tower judge every language that the other encoder knows;
- a two-way ridge regression from each text encoder to the images, which needs no tower;
- each of these times the probability that the text is English, if some training texts are not;
- the hubness again, in balanced banks;
- the remaining bias towards YES of similar texts, and of similar images.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...config import LayersConfig
from .baselines import Matcher, weighed_with_biases
from .bridge import bridged, how_english, if_mixed, readable_towers
from .hubness import balanced_evidence, banks, hubness
from .pairs import Pairs
from .regression import Fitted, pair_dots, two_way_ridge

TWO_WAY_PENALTY = 1.0


class AutoMatcher(Matcher):
    Config = LayersConfig
    needs = ("texts",)

    def logits(self, fitted: Fitted, pairs: Pairs) -> Tensor:
        labels, towers, english = pairs.labels, self.problem.towers, if_mixed(pairs.english)
        rows, groups = (pairs.text, pairs.image, labels), (pairs.text_groups, pairs.image_groups)
        columns = [
            two_way_ridge(fitted / "two-way" / n, texts, pairs.joined, *rows, TWO_WAY_PENALTY, *groups)
            for n, texts in enumerate(pairs.texts.values())
        ]
        others = [texts for name, texts in pairs.texts.items() if name not in towers]
        for n, tower in enumerate(towers):
            texts, images = pairs.texts[tower], pairs.images[tower]
            columns += [pairs.best_cosine(tower), *_similarities(fitted / "tower" / n, pairs, texts, images, english)]
            if others:
                targets = None if labels is None else texts
                guess = bridged(fitted / "bridge" / n, others, targets, english, pairs.text_groups)
                columns += _similarities(fitted / "bridged" / n, pairs, guess, images, None)
        evidence = torch.stack(columns, 1)
        if towers and (english is not None or fitted / "english"):
            gate = how_english(fitted / "english", pairs.texts[towers[0]], english, pairs.text_groups)[pairs.text]
            if labels is not None:
                fitted["centre"] = evidence.mean(0)  # or each product would be little more than the gate itself
            evidence = torch.cat([evidence, gate, gate * (evidence - fitted["centre"])], 1)

        if labels is not None or fitted / "balanced":
            evidence = torch.cat([evidence, *_balanced(fitted / "balanced", pairs, towers)], 1)

        return weighed_with_biases(fitted, pairs, evidence, [pairs.joined])


def _balanced(fitted: Fitted, pairs: Pairs, towers: Sequence[str]) -> Iterator[Tensor]:
    """[rows, columns] for each tower, plain and then centred, with the bridge in its place for other languages."""
    readable = readable_towers(fitted / "languages", pairs.texts, towers, pairs.english, pairs.text_groups)
    for n, tower in enumerate(towers):
        texts, images = readable.get(f"bridged:{tower}", readable[tower]), pairs.images[tower]
        for name, sides in (("plain", (texts, images)), ("centred", _centred(fitted / n, pairs, texts, images))):
            yield torch.stack(balanced_evidence(fitted / n / name, pairs, *sides), 1)


def _centred(
    fitted: Fitted, pairs: Pairs, texts: Tensor, images: Tensor, known: Tensor | slice = slice(None)
) -> tuple[Tensor, Tensor]:
    if pairs.labels is not None:
        fitted["text"], fitted["picture"] = texts[known].mean(0), images.mean(0)
    return F.normalize(texts - fitted["text"]), F.normalize(images - fitted["picture"])


def _similarities(fitted: Fitted, pairs: Pairs, texts: Tensor, images: Tensor, readable: Tensor | None) -> list[Tensor]:
    """Six columns: the cosine and the hubness of each side, both before and after each side is centred."""
    known = slice(None) if readable is None else readable
    centred, columns = _centred(fitted, pairs, texts, images, known), []
    for part, (left, right) in ((fitted / "plain", (texts, images)), (fitted / "centred", centred)):
        if pairs.labels is not None:
            part["texts"], part["pictures"] = banks(left[known], right)
        columns += [
            pair_dots(left, pairs.text, right, pairs.image),
            hubness(left, part["pictures"])[pairs.text],
            hubness(right, part["texts"])[pairs.image],
        ]
    return columns
