"""Pretrained image and text encoders, and the engines that run them.

Importing this package costs no torch: names and file stamps are enough to see that a cache is up to date.
`picture_engine` and `text_engine` turn bytes and strings into arrays, and know nothing of caches.
"""

from featcache.encoders.custom import CustomBackbone
from featcache.encoders.loading import load_backbone, load_text_encoder
from featcache.encoders.names import DEFAULT_BACKBONE, SHORT_NAMES, Source, parse_name
from featcache.encoders.weight_files import unchanged

__all__ = [
    "DEFAULT_BACKBONE",
    "SHORT_NAMES",
    "CustomBackbone",
    "Source",
    "load_backbone",
    "load_text_encoder",
    "parse_name",
    "unchanged",
]
