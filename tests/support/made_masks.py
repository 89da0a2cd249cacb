"""Images with masks, saved under any names."""

import zlib

import numpy as np
from PIL import Image, ImageDraw


def scene(name, classes=3, side=64):
    """An image and its class numbers, which follow from the name: a background and a disc for each other class."""
    random = np.random.default_rng(zlib.crc32(str(name).encode()))
    mask = Image.new("L", (side, side))
    for number in range(1, classes):
        x, y = random.integers(0, side * 5 // 8, 2)
        ImageDraw.Draw(mask).ellipse([x, y, x + side * 3 // 8, y + side * 3 // 8], fill=number)
    shade = np.kron(random.integers(0, 150, (8, 8, 3)), np.ones((side // 8, side // 8, 1)))
    return (shade + np.asarray(mask)[..., None] * (100 // classes)).astype(np.uint8), np.array(mask)


def put(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif path.suffix == ".npy":
        np.save(path, content)
    else:
        (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(path, **options)


def pairs(root, image="images/{}.jpg", mask="masks/{}.png", names=range(4), save=np.asarray, classes=3, **options):
    """The key of each image's mask, and its class numbers."""
    made = {}
    for name in names:
        key = image.format(name)
        pixels, numbers = scene(key, classes)
        put(root / key, pixels)
        put(root / mask.format(name), save(numbers), **options)
        made[key] = mask.format(name), numbers
    return made
