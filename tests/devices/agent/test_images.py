import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from devices.agent.images import convert_to_input, create_thumbnail, decode_image
from tests.image_fixtures import create_noise_image, encode_image


def decode_center_pixel(data):
    pixels = decode_image(data)
    assert pixels.shape == (3, 32, 32) and pixels.dtype == np.uint8
    return pixels[:, 16, 16].tolist()


@pytest.mark.parametrize("image_format", ["PNG", "PPM", "BMP", "TIFF"])
def test_image_of_target_size_is_decoded_losslessly(image_format):
    assert np.array_equal(
        decode_image(encode_image(create_noise_image(0), image_format)), create_noise_image(0).transpose(2, 0, 1)
    )


@pytest.mark.parametrize(
    ("mode", "value", "image_format", "expected"),
    [
        ("L", 90, "PNG", [90, 90, 90]),
        ("1", 1, "PNG", [255, 255, 255]),
        ("I;16", 90 * 257, "PNG", [90, 90, 90]),
        ("I;16", 90 * 257, "PPM", [90, 90, 90]),
        ("I;16B", 90 * 257, "TIFF", [90, 90, 90]),
        ("P", (10, 20, 30), "GIF", [10, 20, 30]),
        ("RGBA", (10, 20, 30, 255), "PNG", [10, 20, 30]),
        ("RGBA", (10, 20, 30, 0), "PNG", [255, 255, 255]),
        ("LA", (0, 128), "PNG", [127, 127, 127]),
        ("CMYK", (0, 255, 255, 0), "JPEG", [255, 0, 0]),
    ],
)
def test_every_pixel_mode_is_converted_to_rgb(mode, value, image_format, expected):
    assert decode_center_pixel(encode_image(Image.new(mode, (45, 7), value), image_format)) == pytest.approx(
        expected, abs=1
    )


def test_exif_orientation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated_data = encode_image(np.rot90(create_noise_image(1, 20, 40)), exif=exif)
    assert np.array_equal(decode_image(rotated_data, (20, 40)), create_noise_image(1, 20, 40).transpose(2, 0, 1))


def test_large_image_is_downscaled_with_antialiasing():
    stripes = np.zeros((1024, 1024), np.uint8)
    stripes[::2] = 255
    for image_format in ("PNG", "JPEG"):
        assert decode_center_pixel(encode_image(stripes, image_format)) == pytest.approx([128] * 3, abs=3)


def create_png_with_declared_size(side):
    data = encode_image(create_noise_image(0))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>not found</html>", "damaged"),
        (encode_image(create_noise_image(0), "JPEG")[:900], "truncated"),
        (encode_image(create_noise_image(0))[:900], "truncated"),
        (encode_image(create_noise_image(0), "EPS"), "none of JPEG"),
        (encode_image(np.zeros((4, 4), np.float32), "TIFF"), "floating-point"),
        (create_png_with_declared_size(12_000), "megapixels"),
        (create_png_with_declared_size(60_000), "megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_undecodable_file_is_rejected_with_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        decode_image(data)


def test_model_input_is_float32_from_0_to_1():
    batch = convert_to_input(np.array([0, 51, 255], np.uint8))
    assert batch.dtype == np.float32 and batch.tolist() == [0, np.float32(0.2), 1]


def test_thumbnail_is_created_unless_file_is_small_png_or_jpeg():
    small_data = encode_image(create_noise_image(0))
    assert create_thumbnail(small_data) == small_data
    assert Image.open(io.BytesIO(create_thumbnail(encode_image(create_noise_image(0, 300, 600))))).size == (128, 64)
    assert Image.open(io.BytesIO(create_thumbnail(encode_image(create_noise_image(0), "PPM")))).format == "JPEG"
