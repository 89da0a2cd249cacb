"""Small generated pixel tasks: patches of three colours, with masks or normals."""

import numpy as np
from PIL import Image
from toys import COLOURS

from sst_ray.data.images.encoding import Encoding
from sst_ray.models.spec import ModelSpec

PALETTE = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0]], np.uint8)


FACING = np.array([[0, 0, 1], [0, 0.8, 0.6], [0, -0.8, 0.6]], np.float32)


def scene(random, shape=(32, 48)):
    """Patches of three colours, and which colour each pixel has."""
    classes = np.array(
        Image.fromarray(random.permutation(np.arange(6, dtype=np.uint8) % 3).reshape(2, 3)).resize(shape[::-1], 0)
    )
    pixels = np.array(list(COLOURS.values()))[classes] + random.normal(0, 12, (*shape, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), classes


def indexed(classes, order=(0, 1, 2)):
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[classes])
    image.putpalette(PALETTE[list(order)].tobytes())
    return image


def labelled(
    root, count, seed, save=lambda classes, number: Image.fromarray(classes), folder="masks", shapes=((32, 48),)
):
    random, truths = np.random.default_rng(seed), {}
    for name in ("images", folder):
        (root / name).mkdir(parents=True)
    for number in range(count):
        image, classes = scene(random, shapes[number % len(shapes)])
        image.save(root / f"images/scan 2.{number}.jpg", quality=95)
        label = save(classes, number)
        if isinstance(label, np.ndarray):
            np.save(root / f"{folder}/scan 2.{number}.npy", label)
        else:
            label.save(root / f"{folder}/scan 2.{number}.png")
        truths[f"images/scan 2.{number}.jpg"] = classes
    return truths


MASKS = {
    "index": lambda classes, _: Image.fromarray(classes),
    "16 bits": lambda classes, _: Image.fromarray(classes.astype(np.uint16) * 1000),
    "palette": lambda classes, _: indexed(classes),
    "palette and index": lambda classes, number: indexed(classes) if number % 2 else Image.fromarray(classes),
    "colour": lambda classes, _: Image.fromarray(PALETTE[[0, 2, 1]][classes]),
    "a palette for each file": lambda classes, number: indexed(
        np.array([0, 2, 1])[classes], np.roll([0, 1, 2], number)
    ),
    "index as RGBA": lambda classes, _: Image.fromarray(classes).convert("RGBA"),
    "visible greys": lambda classes, _: Image.fromarray(np.array([0, 127, 255], np.uint8)[classes]),
}


def description_of(task, name="test_resnet"):
    facts = {"task": task, "encoding": Encoding(kind="grey" if task == "segment" else task), "label_shape": (40, 60)}
    return ModelSpec.of(name, "scratch").describe(list("abc") * (task == "segment"), 40, 40).model_copy(update=facts)


def pixel_job(root, task, **changes):
    save, folder = (MASKS["palette"], "masks") if task == "segment" else (lambda c, _: FACING[c], "normals")
    for seed, part in enumerate(("labeled", "unlabeled", "test")):
        labelled(root / part, 8, seed, save, folder, ((32, 48), (32, 48), (50, 40)))
    common = {"init": "scratch", "model": "test_resnet", "precision": "fp32", "inline": True, "out": root / "run"}
    return {part: root / part for part in ("labeled", "unlabeled", "test")} | {"task": task, **common, **changes}
