"""The interface through which long-running work reports to its caller, without depending on a terminal."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Progress:
    """Sends notes to the `featcache` logger and draws no bars. The CLI's subclass draws with Rich."""

    def note(self, message: str) -> None:
        """An automatic choice with its reason, or another line that the user may want."""
        logging.getLogger("featcache").info("%s", message)

    def warn(self, message: str) -> None:
        """Something that changes what the result means, such as rows set aside."""
        logging.getLogger("featcache").warning("%s", message)

    @contextmanager
    def bar(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        """Yield a function that takes the number of items just finished."""
        yield lambda count: None
