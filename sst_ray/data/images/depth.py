"""Brings values of more than 8 bits to 8. The rule looks at one image alone, so a file reads the same everywhere."""

import math

import numpy as np

_WHITE_12, _WHITE_14, _WHITE_16 = 4095, 16383, 65535


def to_8_bits(values: np.ndarray, value_range: tuple[float, float] | None = None) -> np.ndarray:
    """One scale serves all channels, which keeps the colours. Values that are not numbers become black."""
    if values.dtype == np.uint8:
        return values
    if values.dtype == bool:
        return values.astype(np.uint8) * 255
    black, white = value_range or _range_of(values)
    scaled: np.ndarray = values.astype(np.float64 if values.dtype.itemsize > 2 else np.float32)
    scaled -= black
    scaled *= 255 / (white - black or 1)
    return np.nan_to_num(scaled, copy=False).clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)


def _range_of(values: np.ndarray) -> tuple[float, float]:
    fractional = values.dtype.kind == "f"
    known = values[np.isfinite(values)] if fractional else values
    low, high = (float(known.min()), float(known.max())) if known.size else (0.0, 0.0)
    if low < -0.05 * high:  # signed data, and not merely noise around black
        return low, high
    if fractional and high <= 255:
        return 0, max(high, 1) if high < 16 else 255
    if high > _WHITE_14 or (not fractional and _is_widened(values)):
        return 0, max(high, _WHITE_16)
    # Halfway between a fixed 12-bit scale and a full stretch: a dim image gains contrast, yet stays the darker.
    return 0, max(high, math.sqrt(high * _WHITE_12))


def _is_widened(values: np.ndarray) -> bool:
    """Whether these are 8-bit values that an editor saved in 16 bits."""
    return values.dtype == np.uint16 and not (values % 257).any()
