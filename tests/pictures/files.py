"""Pictures, and the messages that hold them."""

import base64
import io

import numpy as np
from PIL import Image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def noise(width, height, seed=0):
    """Smooth, so that resizing it in another way changes little."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def in_base64(file):
    return base64.b64encode(file).decode()


def part(picture, **options):
    file = saved(picture) if isinstance(picture, Image.Image) else picture
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{in_base64(file)}", **options}}


def user(*parts):
    """Of texts, Pillow's images, files and ready parts."""
    made = [{"type": "text", "text": each} if isinstance(each, str) else each for each in parts]
    return {"role": "user", "content": [each if isinstance(each, dict) else part(each) for each in made]}
