"""Filling a cache: from images and texts with `extract`, or from arrays with `import_features`."""

from featcache.extraction.extracting import extract
from featcache.extraction.importing import import_features

__all__ = ["extract", "import_features"]
