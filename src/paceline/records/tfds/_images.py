"""Encoded images to pixels."""

import contextlib
import importlib.util
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.records.tfds._leaves import Leaf

_MAX_FAST_PIXELS = 1 << 26  # Pillow judges whether a larger image is a decompression bomb.
_HAS_FAST_JPEG = importlib.util.find_spec("simplejpeg") is not None  # Not from Python 3.15 on.
_JPEG_MAGIC = b"\xff\xd8"
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def decode_image(leaf: Leaf, data: bytes) -> NDArray[Any]:
    """Raises `ValueError` or `OSError` for a bad image."""
    channels = leaf.shape[-1] if len(leaf.shape) == 3 else 1
    is_colour_jpeg = data.startswith(_JPEG_MAGIC) and (leaf.dtype, channels) == ("uint8", 3)
    if not (is_colour_jpeg and _HAS_FAST_JPEG) or (pixels := _decode_plain_jpeg(data)) is None:
        pixels = _decode_with_pillow(data, leaf.dtype, channels)
    return np.atleast_3d(pixels) if len(leaf.shape) == 3 else pixels.reshape(pixels.shape[:2])


def _decode_plain_jpeg(data: bytes) -> NDArray[Any] | None:
    """Return Pillow's pixels faster, or None for a JPEG that is unusual or has any flaw."""
    import simplejpeg

    with contextlib.suppress(ValueError):
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if colours == "YCbCr" and height * width <= _MAX_FAST_PIXELS:
            pixels: NDArray[Any] = simplejpeg.decode_jpeg(data)
            return pixels
    return None


def _decode_with_pillow(data: bytes, dtype: str, channels: int | None) -> NDArray[Any]:
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "GIF", "BMP", "WEBP"))
    except Image.DecompressionBombError as error:
        raise ValueError(error) from None
    except Image.UnidentifiedImageError:
        raise ValueError("it is not an image") from None
    if dtype == "float32":  # TFDS stores the four bytes of each number as one RGBA pixel.
        return np.asarray(image.convert("RGBA")).view("<f4")
    if dtype == "uint16":
        if not image.mode.startswith("I"):
            raise ValueError("Pillow reads 16 bits only from images with one channel")
        return np.asarray(image).astype(np.uint16)
    return np.asarray(image.convert(_MODES.get(channels or 0)))
