"""The size limit and the error type that all image decoders share."""

from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

MAX_PIXELS = 180_000_000
_TOO_LARGE = f"over the limit of {MAX_PIXELS // 10**6} megapixels"

# Pillow's own limit is below ours. It warns beyond this figure and refuses beyond twice as much.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class BadImage(Exception):
    """A file cannot be decoded. The message is a short reason, which is shown after the file's name."""


def limit_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadImage(f"{width:,} x {height:,} pixels is {_TOO_LARGE}")


@contextmanager
def failures_explained() -> Iterator[None]:
    """Turn whatever a decoder raises into a `BadImage`."""
    try:
        yield
    except (BadImage, ImportError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise BadImage(f"the image is {_TOO_LARGE}") from error
    except Exception as error:  # decoders raise nearly every built-in type on damaged input
        raise BadImage(f"the file is cut short or damaged ({' '.join(str(error).split())})") from error
