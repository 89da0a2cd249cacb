"""Limits that keep one file from exhausting a machine. Each is checked before the memory is taken."""

from sst_ray.data.options import ReadOptions
from sst_ray.errors import UnreadableImage

MAX_NESTING = 4  # archives within archives
_EXPANSION_GRANTED_BYTES = 256 << 20  # whatever the ratio
EXPANDS_TOO_FAR = "it expands to over the limit of 200 times its size. If it is sound, unpack it yourself"


def check_pixels(width: int, height: int, options: ReadOptions, values: int = 0) -> None:
    """Four values, of whatever bands or pages must be read together, count as a pixel."""
    if max(width * height, values // 4) > options.max_pixels:
        raise too_many_pixels(f"at {width} x {height} it", options)


def too_many_pixels(subject: str, options: ReadOptions) -> UnreadableImage:
    return UnreadableImage(
        f"{subject} is over the limit of {options.max_pixels:,} pixels. Cut it into tiles, or raise read.max_pixels"
    )


def too_many_bytes(size: int, options: ReadOptions) -> str | None:
    if size <= options.max_file_bytes:
        return None
    return (
        f"its {size:,} bytes are over the limit of {options.max_file_bytes:,}. Shrink it, or raise read.max_file_bytes"
    )


def most_expanded_bytes(archive_bytes: int) -> int:
    return _EXPANSION_GRANTED_BYTES + 200 * archive_bytes
