"""The only image decoder, so that training, accuracy evaluation and search use identical pixels."""

from __future__ import annotations

import io
import warnings
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

# Pillow supports more formats, but it decodes some of them, such as EPS, by running an external program.
SUPPORTED_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "AVIF")
# Allows 108-megapixel photos. The header of a small file can declare far more pixels and exhaust the memory.
MAX_PIXELS = 120_000_000
# A JPEG can be downscaled during decoding. Stopping at this multiple of the target size barely changes the result.
JPEG_DOWNSCALE_MARGIN = 4
# The approximate size of a thumbnail. A smaller file is stored unchanged.
MAX_UNCHANGED_THUMBNAIL_BYTES = 6000
THUMBNAIL_SIZE = (128, 128)


def decode_image(
    data: bytes, size: tuple[int, int] = (32, 32), shorter_side: int | None = None, interpolation: str = "bilinear"
) -> NDArray[np.uint8]:
    """Decode `data` to RGB of shape 3 x height x width, apply its EXIF orientation and resize it to `size`.

    With `shorter_side`, the image is resized to that with its aspect ratio, and its center is cropped to `size`.
    Raise ValueError with the cause if `data` cannot be decoded.
    """
    from PIL.Image import Resampling

    height, width = size
    image = _open_image(data, shorter_side or max(size))
    box = _get_crop_box(image.size, size, shorter_side) if shorter_side else None
    image = image.resize((width, height), Resampling[interpolation.upper()], box)
    return np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1))


def _get_crop_box(
    image_size: tuple[int, int], size: tuple[int, int], shorter_side: int
) -> tuple[float, float, float, float]:
    """Return the source region of the center crop, with torchvision's rounding. `image_size` is (width, height)."""
    edges = []
    for source_side, crop_side in zip(image_size, size[::-1]):
        resized_side = shorter_side * source_side // min(image_size)
        offset = round((resized_side - crop_side) / 2)
        edges.append([pixel * source_side / resized_side for pixel in (offset, offset + crop_side)])
    (left, right), (top, bottom) = edges
    return left, top, right, bottom


def convert_to_input(batch: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Convert the uint8 images in `batch` to model input: float32 from 0 to 1."""
    scaled_batch: NDArray[np.float32] = np.divide(batch, 255, dtype=np.float32)
    return scaled_batch


def create_thumbnail(data: bytes) -> bytes:
    """Return `data` unchanged if it is a small PNG or JPEG file, and otherwise a JPEG thumbnail."""
    if len(data) <= MAX_UNCHANGED_THUMBNAIL_BYTES and data.startswith((b"\x89PNG", b"\xff\xd8")):
        return data
    image = _open_image(data, max(THUMBNAIL_SIZE))
    image.thumbnail(THUMBNAIL_SIZE)
    image.info.clear()  # a color profile or comment can be larger than the thumbnail
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


@cache
def _get_available_formats() -> tuple[str, ...]:
    from PIL import Image

    Image.init()
    return tuple(name for name in SUPPORTED_FORMATS if name in Image.OPEN)


def _open_image(data: bytes, min_side_pixels: int) -> Image:
    """Decode `data` to RGB with its EXIF orientation. A JPEG may be downscaled, but not below `min_side_pixels`."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    size_error_message = f"the image has more than {MAX_PIXELS // 10**6} megapixels"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # warnings about malformed EXIF data, and the size checked below
            image = Image.open(io.BytesIO(data), formats=_get_available_formats())
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(size_error_message)
            image.draft(None, (JPEG_DOWNSCALE_MARGIN * min_side_pixels, JPEG_DOWNSCALE_MARGIN * min_side_pixels))
            ImageOps.exif_transpose(image, in_place=True)
            return _convert_to_rgb(image)
    except Image.DecompressionBombError:
        raise ValueError(size_error_message) from None
    except UnidentifiedImageError:
        cause = (
            f"the file is damaged, or its format is none of {', '.join(_get_available_formats())}"
            if data
            else "the file is empty"
        )
        raise ValueError(cause) from None
    except (ValueError, MemoryError):
        raise
    except Exception as error:  # on damaged data Pillow's decoders raise OSError, SyntaxError, struct.error and more
        raise ValueError(f"the file is damaged ({error})") from error


def _convert_to_rgb(image: Image) -> Image:
    from PIL import Image

    if image.mode == "F":
        raise ValueError("the image has floating-point pixels, whose range is undefined")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values at 255, which turns nearly every pixel white.
        pixels = np.asarray(image)
        if pixels.min() < 0 or pixels.max() > 0xFFFF:
            raise ValueError("the image has more than 16 bits per pixel")
        image = Image.fromarray((pixels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        # The color of a transparent pixel is arbitrary, so composite onto white as image viewers do.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
