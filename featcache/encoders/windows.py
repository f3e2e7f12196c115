"""How a text becomes token ids: in one window if it fits the encoder, else in several."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

Tokenize = Callable[[Sequence[str]], list[list[int]]]


@dataclass(frozen=True)
class Windows:
    tokenize: Tokenize  # gives the ids of whole texts, without special tokens
    prefix: list[int]
    suffix: list[int]
    pad: int
    length: int  # the most tokens in a window, special ones included
    pad_fully: bool  # the model looks at the padding, so it must always get all of it
    prompt: str = ""  # goes before each text, and so into each of its windows

    @classmethod
    def like(cls, upstream: Callable[[str], list[int]], tokenize: Tokenize, pad_fully: bool) -> Self:
        """Find the special tokens by calling `upstream`.

        That is the library's own tokenizer, which adds them to a text and cuts or pads it to the full length.
        """
        long = "a " * 10_000
        full, short, [body] = upstream(long), upstream("a"), tokenize([long])
        start = full.index(body[0])
        prefix, suffix = full[:start], full[start + _shared(full[start:], body) :]
        windows = cls(tokenize, prefix, suffix, short[-1], len(full), pad_fully)
        [[ours]] = windows.split(["a"])
        if ours + [windows.pad] * (len(full) - len(ours)) != short:
            raise ValueError("its tokenizer frames texts in an unusual way")
        return windows

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("tokenize", "prompt")}

    def split(self, texts: Sequence[str]) -> list[list[list[int]]]:
        """The token ids of each text's windows, without padding.

        The windows of a text are equally long, so that the mean of their vectors gives every token the same weight.
        """
        [prompt], split = self.tokenize([self.prompt]), []
        for whole in self.tokenize([self.prompt + text for text in texts]):  # a prompt's end can merge with the text
            lead = _shared(whole, prompt)
            prefix, ids = self.prefix + whole[:lead], whole[lead:]
            count = max(1, math.ceil(len(ids) / (self.length - len(prefix) - len(self.suffix))))
            bodies = (ids[len(ids) * i // count : len(ids) * (i + 1) // count] for i in range(count))
            split.append([prefix + body + self.suffix or [self.pad] for body in bodies])
        return split

    def padded_length(self, tokens: int) -> int:
        """The length to which a window is padded, which does not depend on its batch.

        Long windows are rounded up, so that more of them have the same length and can run together.
        """
        if self.pad_fully:
            return self.length
        return tokens if tokens <= 32 else min(math.ceil(tokens / 8) * 8, self.length)


def _shared(a: list[int], b: list[int]) -> int:
    """How many tokens the two have in common at their start."""
    return next((place for place, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
