"""Threads take turns at the state that torch keeps for the whole process."""

from collections.abc import Callable
from functools import wraps
from threading import RLock
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

TORCH_STATE = RLock()
"""Held by whatever draws from torch's random generators or needs a steady thread count. Without it, two calls in two
threads would change each other's results."""


def taking_turns(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, holding `TORCH_STATE` while it runs."""

    @wraps(function)
    def in_turn(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with TORCH_STATE:
            return function(*args, **kwargs)

    return in_turn
