"""The HDF5 cache. docs/cache-format.md describes what is on the disk."""

from featcache.store.cache import Cache, open_cache
from featcache.store.index import EncoderRecord

__all__ = ["Cache", "EncoderRecord", "open_cache"]
