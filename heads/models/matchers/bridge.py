"""Letting an English text tower judge other languages, by predicting its vector from a multilingual encoder's."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .regression import Fitted, logistic, ridge

BRIDGE_PENALTY, LANGUAGE_PENALTY = 0.3, 1.0
FEWEST_TEXTS = 10
"""The language detector is fitted only with at least this many English texts, and this many others."""


def if_mixed(english: Tensor | None) -> Tensor | None:
    """`english`, if there are enough texts of both kinds to learn from."""
    return None if english is None or min(int(english.sum()), int((~english).sum())) < FEWEST_TEXTS else english


def bridged(
    fitted: Fitted, spaces: list[Tensor], tower: Tensor | None, english: Tensor | None, groups: Tensor | None
) -> Tensor:
    """[texts, width]: the tower's vectors, from whichever of `spaces` predicts the English ones best."""
    if tower is not None:
        known = slice(None) if english is None else english
        guesses = (ridge(Fitted({}), space, tower, BRIDGE_PENALTY, english, groups) for space in spaces)
        fitted["chosen"] = torch.stack([(guess - tower)[known].norm() for guess in guesses]).argmin()
    return F.normalize(ridge(fitted, spaces[int(fitted["chosen"])], tower, BRIDGE_PENALTY, english, groups))


def how_english(fitted: Fitted, texts: Tensor, english: Tensor | None, groups: Tensor | None) -> Tensor:
    """[texts, 1] the probability of English. It comes from the tower's vector, so a new pair needs no `language`."""
    flags = None if english is None else english.float()
    guess = ridge(fitted / "guess", texts, None if flags is None else flags[:, None], LANGUAGE_PENALTY, groups=groups)
    return logistic(fitted, guess, flags).sigmoid()[:, None]


def readable_towers(
    fitted: Fitted,
    texts: Mapping[str, Tensor],
    towers: Sequence[str],
    english: Tensor | None = None,
    groups: Tensor | None = None,
) -> dict[str, Tensor]:
    """`texts`, and for each tower, under "bridged:NAME", its vector if the text is English and else the bridge's.

    Nothing is added unless the training texts mix English and other languages. `english` is for training only.
    """
    english, others = if_mixed(english), [vectors for name, vectors in texts.items() if name not in towers]
    if not (towers and others and (english is not None or fitted)):
        return dict(texts)
    gate, mixed = how_english(fitted / "english", texts[towers[0]], english, groups), {}
    for n, tower in enumerate(towers):
        guess = bridged(fitted / n, others, None if english is None else texts[tower], english, groups)
        mixed[f"bridged:{tower}"] = F.normalize(guess.lerp(texts[tower], gate))
    return {**texts, **mixed}
