"""Whether resizing and JPEG can explain the difference between two signatures. Errors are in grey levels.

Each coefficient may differ by noise. Blur and a change of contrast move all coefficients together, so they are fitted
and taken out first. What is left, over the noise, is the misfit: about 1 or less for a copy.
"""

from enum import IntEnum

import numpy as np

from sst_ray.data.images.signature import (
    CHROMA,
    CHROMA_COUNT,
    CLIPPED,
    HEIGHT,
    HORIZONTAL,
    LEAST_SIDE,
    LUMA,
    ON_AXIS,
    ORDER,
    STEP,
    USUAL_STEP,
    VERTICAL,
    WIDTH,
)

_BANDS = np.array([ORDER < 6, ORDER >= 6], np.float32).T

# A frequency of 1 is the highest that the smaller image of a pair can hold.
_HIGHEST_FREQUENCY = 0.6  # above it, little survives
_JPEG_CORNER = 0.4  # the frequency from which JPEG's steps grow quickly

# The error of one pixel. A coefficient is a mean over all pixels, and so has less.
_STEP_ERROR = 0.33  # for each level of the quantisation step
_PIXEL_ROUNDING = 0.5
_RESIZING_ERROR = 0.04  # as a share of the image's contrast
_SKIPPING_ERROR = 0.7  # the same, where resizing picks pixels instead of averaging them
_COLOUR_FACTOR = 4.0  # JPEG keeps colour more coarsely

# Errors that pixels have in common.
_PLAIN_ROUNDING = 0.6  # of the mean: in plain parts, all pixels are rounded the same way
_LINE_ERROR = 0.06  # along borders and ruled lines
_LEAST_ERROR = 0.01
_SCALE_ERROR = 0.002  # the share of a coefficient that depends on the scale of decoding, for each order
_BLUR = 1.2  # the share that resizing takes, over the square of the frequency
_SHIFT = 0.8  # the share that picking pixels changes, over the frequency
_GAIN = 0.01
_CLIPPING_GAIN, _CLIPPING_MEAN = 0.2, 3.0  # where ripples are cut off at black or white, strokes gain weight

_MAX_MISFIT, _MAX_IF_ASSUMED = 2.0, 1.3


class Alteration(IntEnum):
    """What may have been done to an image. Each includes those before it."""

    AS_SHOWN = 0  # by the two files' sizes and JPEG qualities
    RESAVED = 1  # resized and saved as a JPEG on the way, whatever the files show
    PIXELS_SKIPPED = 2  # resized without smoothing, which decoding at a smaller scale comes close to


def explains(ours: np.ndarray, theirs: np.ndarray, alteration: Alteration) -> np.ndarray:
    """For each pair of rows."""
    return _misfit(ours, theirs, alteration) <= (_MAX_MISFIT if alteration == Alteration.AS_SHOWN else _MAX_IF_ASSUMED)


def differ_in_size(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    return np.asarray((ours[:, [HEIGHT, WIDTH]] != theirs[:, [HEIGHT, WIDTH]]).any(1))


def _misfit(ours: np.ndarray, theirs: np.ndarray, alteration: Alteration) -> np.ndarray:
    ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
    height, width = (np.minimum(ours[:, [side]], theirs[:, [side]]) for side in (HEIGHT, WIDTH))
    down, across = VERTICAL.astype(np.float32) / height, HORIZONTAL.astype(np.float32) / width
    frequency = np.hypot(down, across)
    kept = frequency < _HIGHEST_FREQUENCY
    other_size = differ_in_size(ours, theirs)[:, None]
    step = np.hypot(ours[:, [STEP]], theirs[:, [STEP]])
    decoded_smaller = (step > 0) & (np.minimum(height, width) >= 2 * LEAST_SIDE)
    resized = other_size | (alteration >= Alteration.RESAVED)
    skipped = (other_size | decoded_smaller) & (alteration >= Alteration.PIXELS_SKIPPED)
    step = np.maximum(step, USUAL_STEP * (alteration >= Alteration.RESAVED))
    clipped = np.maximum(ours[:, [CLIPPED]], theirs[:, [CLIPPED]])
    difference, mean = ours - theirs, (ours + theirs) / 2
    detail = mean[:, LUMA] * kept * (ORDER > 0)
    contrast = np.linalg.norm(detail, axis=1, keepdims=True)

    jpeg = (_STEP_ERROR * step) ** 2 * (1 + (frequency / _JPEG_CORNER) ** 4)
    resizing = (contrast * (_RESIZING_ERROR * resized + _SKIPPING_ERROR * skipped)) ** 2
    plain = (_PLAIN_ROUNDING * np.maximum(1, step / USUAL_STEP) / (1 + ORDER) ** 2) ** 2
    noise = (jpeg * (1 + clipped) ** 2 + resizing + _PIXEL_ROUNDING**2) / (height * width) + plain + _LEAST_ERROR**2
    noise += (_LINE_ERROR * ON_AXIS * (resized + clipped)) ** 2
    noise += detail**2 * ((_SCALE_ERROR * ORDER) ** 2 + (_SHIFT * frequency * skipped) ** 2)
    noise[:, :1] += (_CLIPPING_MEAN * clipped) ** 2
    blur = _BLUR * resized + _CLIPPING_GAIN * clipped
    changes = [detail * (_GAIN + _CLIPPING_GAIN * clipped), detail * blur * down**2, detail * blur * across**2]
    weights = kept / np.sqrt(noise)
    left = _after_fitting(difference[:, LUMA] * weights, np.stack(changes, 2) * weights[..., None])
    in_brightness = left**2 @ _BANDS / np.maximum(1, kept @ _BANDS)

    coarse, shape = np.s_[:, None, :CHROMA_COUNT], (len(ours), 2, CHROMA_COUNT)
    colour = mean[:, CHROMA].reshape(shape) * (ORDER[:CHROMA_COUNT] > 0)
    colour_noise = (noise + plain / 2 + _COLOUR_FACTOR**2 * jpeg / (height * width))[coarse]
    colour_noise = (
        colour_noise + colour**2 * ((_GAIN + _CLIPPING_GAIN * clipped + 4 * _BLUR * frequency**2) ** 2)[coarse]
    )
    tints = difference[:, CHROMA].reshape(shape) ** 2 / colour_noise * kept[coarse]
    in_means = np.column_stack([left[:, 0] ** 2, tints[..., 0]])
    return np.asarray(np.sqrt(np.column_stack([in_brightness, tints.mean((1, 2)), in_means]).max(1)))


def _after_fitting(values: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """What a ridge regression of each row on its changes leaves."""
    changes, turned = changes.astype(np.float64), changes.transpose(0, 2, 1).astype(np.float64)
    amounts = np.linalg.solve(turned @ changes + np.eye(changes.shape[2]), turned @ values[..., None])
    return np.asarray(values - (changes @ amounts)[..., 0])
