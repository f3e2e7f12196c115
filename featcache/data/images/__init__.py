"""Decodes image files from cameras, scanners, microscopes and editors into upright 8-bit sRGB images."""

from featcache.data.images.limits import MAX_PIXELS, BadImage
from featcache.data.images.opening import open_image, srgb_transform, upright_turn

__all__ = ["MAX_PIXELS", "BadImage", "open_image", "srgb_transform", "upright_turn"]
