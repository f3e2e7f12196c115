"""The one exception that stands for a user's mistake."""

from collections.abc import Iterable
from difflib import get_close_matches


class FeatcacheError(Exception):
    """One sentence that names the input, the cause and the fix. The CLI prints it without a traceback."""


def unknown(kind: str, name: str, known: Iterable[str]) -> FeatcacheError:
    """Build the error for a name that is not in `known`. It suggests the closest known name, or lists them all."""
    choices = sorted(known)
    nearest = get_close_matches(name, choices, n=1, cutoff=0.5)
    fix = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices) or 'nothing'}."
    return FeatcacheError(f"There is no {kind} {name!r}; {fix}")


def cause_of(error: Exception) -> str:
    """Shorten another library's error message to one line that can be quoted within a sentence."""
    return " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
