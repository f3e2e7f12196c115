"""Image files, as cameras, scanners, microscopes and editors save them, to upright 8-bit sRGB."""

from featcache.data.images.limits import MAX_PIXELS, BadPicture
from featcache.data.images.opening import open_picture, srgb_transform, upright_turn

__all__ = ["MAX_PIXELS", "BadPicture", "open_picture", "srgb_transform", "upright_turn"]
