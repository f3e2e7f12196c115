"""Finds the images that are near copies of each other, so that a split can keep them together."""

from featcache.data.copies.searching import find_copies
from featcache.data.copies.thumbnails import THUMBNAIL_BYTES, thumbnail

__all__ = ["THUMBNAIL_BYTES", "find_copies", "thumbnail"]
