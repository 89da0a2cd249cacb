"""RandAugment's operations against Pillow's, and how they are dealt out over a batch."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps

from sst_ray.methods.augmentation import randaugment
from sst_ray.methods.augmentation.randaugment import OPERATIONS, RANDAUGMENT_RANDOMS, rand_augment

SIDE, GREY = 32, (127, 127, 127)


def enhanced(kind):
    return lambda image, magnitude: kind(image).enhance(0.1 + 1.8 * abs(magnitude))


def mapped(matrix):
    return lambda image, m: image.transform(image.size, Image.Transform.AFFINE, matrix(m), fillcolor=GREY)


PILLOW = {
    "identity": lambda image, _: image,
    "auto_contrast": lambda image, _: ImageOps.autocontrast(image),
    "equalize": lambda image, _: ImageOps.equalize(image),
    "posterize": lambda image, m: ImageOps.posterize(image, 4 - int(4 * abs(m))),
    "solarize": lambda image, m: ImageOps.solarize(image, 256 - int(256 * abs(m))),
    "brightness": enhanced(ImageEnhance.Brightness),
    "colour": enhanced(ImageEnhance.Color),
    "contrast": enhanced(ImageEnhance.Contrast),
    "sharpness": enhanced(ImageEnhance.Sharpness),
    "rotate": lambda image, m: image.rotate(30 * m, fillcolor=GREY),
    "shear_x": mapped(lambda m: (1, 0.3 * m, -0.3 * m * SIDE / 2, 0, 1, 0)),
    "shear_y": mapped(lambda m: (1, 0, 0, 0.3 * m, 1, -0.3 * m * SIDE / 2)),
    "translate_x": mapped(lambda m: (1, 0, 10 * m, 0, 1, 0)),
    "translate_y": mapped(lambda m: (1, 0, 0, 0, 1, 10 * m)),
}


def noise(count):
    random = np.random.default_rng(0)
    pixels = random.integers(0, 90, (count, SIDE, SIDE, 3)) + random.integers(0, 160, (count, 1, 1, 3))
    return pixels.astype(np.uint8)


def as_images(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).float()


def randoms(count):
    return np.random.default_rng(1).random((count, RANDAUGMENT_RANDOMS))


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_is_pillows_with_a_magnitude_for_each_image(name):
    pixels, magnitudes = noise(4), np.array([0.1, -0.3, 0.6, -0.9])
    expected = np.stack([PILLOW[name](Image.fromarray(each), m) for each, m in zip(pixels, magnitudes, strict=True)])
    errors = (OPERATIONS[name](as_images(pixels), magnitudes).clamp(0, 255) - as_images(expected)).abs()
    assert (errors[..., 1:-1, 1:-1] > 2).float().mean() < 0.002  # Pillow rounds, and does not filter the edge


def test_half_of_two_operations_are_applied_and_all_are_equally_likely(monkeypatch):
    seen = {name: [] for name in OPERATIONS}
    counting = {name: lambda images, m, name=name: seen[name].extend(m) or images + 1 for name in OPERATIONS}
    monkeypatch.setattr(randaugment, "OPERATIONS", counting)
    applied = rand_augment(torch.zeros(7000, 3, 4, 4), randoms(7000)).amin((1, 2, 3))
    assert (applied.long().bincount() / 7000).tolist() == pytest.approx([0.25, 0.5, 0.25], abs=0.02)
    for magnitudes in seen.values():
        assert len(magnitudes) == pytest.approx(500, abs=80)
        assert set(magnitudes) == {tenths / 10 for tenths in range(-9, 10) if tenths}


def test_cutout_greys_a_square_of_half_the_side():
    draws = np.full((2, RANDAUGMENT_RANDOMS), 0.9)  # no operation is applied
    draws[:, -2:] = [[0.5, 0.5], [0.999, 0]]
    expected = torch.zeros(2, 3, SIDE, SIDE)
    expected[0, :, 8:24, 8:24] = expected[1, :, :8, 24:] = 127
    assert torch.equal(rand_augment(torch.zeros_like(expected), draws), expected)


def test_an_images_view_does_not_depend_on_the_rest_of_its_batch():
    images, draws = as_images(noise(120)), randoms(120)
    images[::3] = 40  # nothing to stretch or equalise
    before, together = images.clone(), rand_augment(images, draws)
    alone = torch.cat([rand_augment(images[at : at + 1], draws[at : at + 1]) for at in range(120)])
    torch.testing.assert_close(together, alone)
    assert torch.equal(images, before) and together.min() >= 0 and together.max() <= 255


def test_no_pixel_is_read_by_the_host():
    """A meta tensor has no values, so whatever would wait for a GPU fails on it."""
    images = torch.empty(400, 3, SIDE, SIDE, device="meta")
    assert rand_augment(images, randoms(400)).shape == images.shape
