"""Pretrained image and text encoders, and the engines that run them.

Importing this package does not import torch, because names and file stamps are enough to see that a cache is up to
date. The engines in `runtime` turn bytes and strings into arrays, and know nothing about caches.
"""

from featcache.encoders.custom import CustomBackbone
from featcache.encoders.loading import load_backbone, load_text_encoder
from featcache.encoders.names import Source, parse_name

__all__ = ["CustomBackbone", "Source", "load_backbone", "load_text_encoder", "parse_name"]
