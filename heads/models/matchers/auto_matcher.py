"""`auto` for pairs: the aligned cosine with learned corrections, in closed form.

A few thousand pairs cannot align two spaces, but they can teach a few dozen weights. So each member gives one number a
pair, without sight of its group's labels, and a logistic regression weighs them:

- a tower's cosines, and how crowded the image's and the text's surroundings are;
- the same for a bridge: the tower's vector as predicted from another text encoder, learned on the English texts, which
  lets an English tower judge every language that the other encoder knows;
- a two-way ridge regression from each text encoder to the images, which needs no tower;
- each of these again times how English the text is, if some training texts are not;
- and last, how far texts and images like these lean to YES beyond all that.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .baselines import Matcher, leanings
from .pairs import Pairs, banks, hubness
from .regression import Shelf, logistic, pair_dots, ridge, two_way_ridge

BRIDGE_PENALTY, TWO_WAY_PENALTY, LANGUAGE_PENALTY = 0.3, 1.0, 1.0
FEWEST_TEXTS = 10
"""Of English and of other texts, for the two to be told apart."""


class AutoMatcher(Matcher):
    needs = ("texts",)

    def logits(self, shelf: Shelf, pairs: Pairs) -> Tensor:
        labels, towers, english = pairs.labels, self.problem.towers, pairs.english
        if english is not None and min(int(english.sum()), int((~english).sum())) < FEWEST_TEXTS:
            english = None
        groups = pairs.text_groups, pairs.image_groups
        columns = [
            two_way_ridge(
                shelf / "two-way" / n, texts, pairs.joined, pairs.text, pairs.picture, labels, TWO_WAY_PENALTY, *groups
            )
            for n, texts in enumerate(pairs.texts.values())
        ]
        others = [texts for name, texts in pairs.texts.items() if name not in towers]
        for n, tower in enumerate(towers):
            texts, pictures = pairs.texts[tower], pairs.pictures[tower]
            columns += [pairs.best_cosine(tower), *_likeness(shelf / "tower" / n, pairs, texts, pictures, english)]
            if others:
                bridged = _bridge(
                    shelf / "bridge" / n, others, None if labels is None else texts, english, pairs.text_groups
                )
                columns += _likeness(shelf / "bridged" / n, pairs, bridged, pictures, None)
        evidence = torch.stack(columns, 1)
        if towers and (english is not None or shelf / "english"):
            gate = _how_english(shelf / "english", pairs.texts[towers[0]], english, pairs.text_groups)[pairs.text]
            if labels is not None:
                shelf["centre"] = evidence.mean(0)  # or each product would be little more than the gate itself
            evidence = torch.cat([evidence, gate, gate * (evidence - shelf["centre"])], 1)

        first = None if labels is None else logistic(Shelf({}), evidence, labels)
        of_texts = leanings(shelf / "texts", pairs.texts.values(), pairs.text, pairs.text_groups, labels, first)
        of_images = leanings(shelf / "pictures", [pairs.joined], pairs.picture, pairs.image_groups, labels, first)
        return logistic(shelf, torch.cat([evidence, of_texts, of_images], 1), labels)


def _likeness(shelf: Shelf, pairs: Pairs, texts: Tensor, pictures: Tensor, readable: Tensor | None) -> list[Tensor]:
    """Six columns: the cosine and each side's crowding, before and after each side is centred."""
    known = slice(None) if readable is None else readable
    if pairs.labels is not None:
        shelf["text"], shelf["picture"] = texts[known].mean(0), pictures.mean(0)
    centred = F.normalize(texts - shelf["text"]), F.normalize(pictures - shelf["picture"])
    columns = []
    for part, (left, right) in ((shelf / "plain", (texts, pictures)), (shelf / "centred", centred)):
        if pairs.labels is not None:
            part["texts"], part["pictures"] = banks(left[known], right)
        columns += [
            pair_dots(left, pairs.text, right, pairs.picture),
            hubness(left, part["pictures"])[pairs.text],
            hubness(right, part["texts"])[pairs.picture],
        ]
    return columns


def _bridge(
    shelf: Shelf, spaces: list[Tensor], tower: Tensor | None, english: Tensor | None, groups: Tensor | None
) -> Tensor:
    """[texts, width]: the tower's vectors, from whichever of `spaces` predicts the English ones best."""
    if tower is not None:
        known = slice(None) if english is None else english
        errors = [
            (ridge(Shelf({}), space, tower, BRIDGE_PENALTY, english, groups) - tower)[known].norm() for space in spaces
        ]
        shelf["chosen"] = torch.stack(errors).argmin()
    return F.normalize(ridge(shelf, spaces[int(shelf["chosen"])], tower, BRIDGE_PENALTY, english, groups))


def _how_english(shelf: Shelf, texts: Tensor, english: Tensor | None, groups: Tensor | None) -> Tensor:
    """[texts, 1] between 0 and 1. It is read from the tower's vector, so a new pair needs no `language`."""
    flags = None if english is None else english.float()
    guess = ridge(shelf / "guess", texts, None if flags is None else flags[:, None], LANGUAGE_PENALTY, groups=groups)
    return logistic(shelf, guess, flags).sigmoid()[:, None]
