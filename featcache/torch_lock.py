"""A lock for the state that torch keeps for the whole process."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock

TORCH_STATE = RLock()
"""Code holds this lock while it draws from torch's random generators or needs a fixed thread count. Without it, calls
in two threads would change each other's results.
"""


@contextmanager
def _locked() -> Iterator[None]:
    with TORCH_STATE:
        yield


taking_turns = _locked()
"""A decorator that holds `TORCH_STATE` while the function runs."""
