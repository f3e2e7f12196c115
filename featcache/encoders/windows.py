"""How a text becomes token ids: in one window if it fits the encoder, else in several."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

Tokenize = Callable[[Sequence[str]], list[list[int]]]


@dataclass(frozen=True)
class Windows:
    tokenize: Tokenize  # whole texts, without special tokens
    prefix: list[int]
    suffix: list[int]
    pad: int
    length: int  # the most tokens in a window, special ones included
    pad_fully: bool  # the model looks at the padding, so it must always get all of it

    @classmethod
    def like(cls, upstream: Callable[[str], list[int]], tokenize: Tokenize, pad_fully: bool) -> Self:
        """Learn the special tokens from `upstream`, which frames a text and cuts or pads it to the full length."""
        full, short, [[word, *_]] = upstream("a " * 10_000), upstream("a"), tokenize(["a"])
        prefix, suffix = full[: full.index(word)], full[len(full) - full[::-1].index(word) :]
        windows = cls(tokenize, prefix, suffix, short[-1], len(full), pad_fully)
        [[ours]] = windows.split(["a"])
        if ours + [windows.pad] * (len(full) - len(ours)) != short:
            raise ValueError("its tokenizer frames texts in an unusual way")
        return windows

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tokenize"}

    def split(self, texts: Sequence[str]) -> list[list[list[int]]]:
        """For each text its windows, unpadded. They are equally long, so that their mean weighs tokens alike."""
        room = self.length - len(self.prefix) - len(self.suffix)
        split = []
        for ids in self.tokenize(texts):
            count = max(1, math.ceil(len(ids) / room))
            bodies = (ids[len(ids) * i // count : len(ids) * (i + 1) // count] for i in range(count))
            split.append([self.prefix + body + self.suffix or [self.pad] for body in bodies])
        return split

    def padded_length(self, tokens: int) -> int:
        """Depends on the window alone, not on its batch. Long ones are rounded up so that they find company."""
        if self.pad_fully:
            return self.length
        return tokens if tokens <= 32 else min(math.ceil(tokens / 8) * 8, self.length)
