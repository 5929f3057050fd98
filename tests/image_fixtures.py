"""Small generated images and data sets."""

import io

import numpy as np
from PIL import Image

CLASS_COLORS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}


def encode_image(pixels, image_format="PNG", **options):
    buffer = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(buffer, image_format, **options)
    return buffer.getvalue()


def create_noise_image(seed, height=32, width=32):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def write_files(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def write_color_dataset(root, image_counts, colors=CLASS_COLORS, noise_std=60):
    """Write noisy images whose class is their color. `image_counts` maps each split to its images per class."""
    rng = np.random.default_rng(0)
    for split, image_count in image_counts.items():
        for name, color in colors.items():
            for index in range(image_count):
                pixels = rng.normal(color, noise_std, (32, 32, 3)).clip(0, 255).astype(np.uint8)
                write_files(root / split, {f"{name}/{index}.png": encode_image(pixels)})
    return root
