import csv
import io
import re
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from made_sources import SHARED, build, encoded, listed, needs_shared, noise
from PIL import Image

from sst_ray.data.images.decode import decode, decode_square, measure, read_image, to_square
from sst_ray.data.images.load import load, typical_side
from sst_ray.data.options import ReadOptions
from sst_ray.errors import InputError, UnreadableImage

ORDINARY = SHARED / "ordinary-images"
EXPECTED = list(csv.DictReader((ORDINARY / "expected.csv").read_text().splitlines())) if ORDINARY.is_dir() else []
RAMP = np.linspace(0, 1, 24 * 32).reshape(24, 32)
UPRIGHT = {1: np.asarray, 2: np.fliplr, 3: lambda a: np.rot90(a, 2), 4: np.flipud, 5: lambda a: a.swapaxes(0, 1)}
UPRIGHT |= {6: lambda a: np.rot90(a, -1), 7: lambda a: np.rot90(a, 2).swapaxes(0, 1), 8: np.rot90}


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def differs(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(float) - second).max()


def grey(values):
    return np.dstack([values] * 3)


@needs_shared
@pytest.mark.parametrize("expected", EXPECTED, ids=lambda row: row["path"])
def test_ordinary_images(expected):
    path = ORDINARY / expected["path"]
    pixels = read_image(path)
    height, width = int(expected["upright_height"]), int(expected["upright_width"])
    assert (pixels.shape, pixels.dtype) == ((height, width, 3), np.uint8)
    assert measure(path.read_bytes()) == (width, height)
    if expected["mean_r"]:
        means = [pixels[..., channel].mean() for channel in range(3)]
        assert means == pytest.approx([float(expected[f"mean_{c}"]) for c in "rgb"], abs=1.5)
    if quadrants := re.search(r"BR=([\d/]+)", expected["note"]):
        means = [part.mean() for half in np.array_split(pixels, 2) for part in np.array_split(half, 2, 1)]
        assert means == pytest.approx([int(mean) for mean in quadrants[1].split("/")], abs=2)
    if "must keep its contrast" in expected["note"]:
        assert np.ptp(pixels) > 50
    trained_on = load(listed(path).rows, 32).pixels[0]
    error = np.abs(trained_on.astype(float) - to_square(Image.fromarray(pixels), 32)).mean()
    assert error < 6 if path.suffix in (".jpg", ".mpo") else error == 0  # a large JPEG is decoded at a reduced size


@pytest.mark.parametrize("orientation", UPRIGHT)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "16-bit PNG", "16-bit TIFF"])
def test_exif_rotation_is_applied(kind, orientation):
    stored = grey((RAMP * 255).round().astype(np.uint8))
    exif = Image.Exif()
    exif[0x0112] = orientation
    values = (RAMP * 65535).astype(np.uint16) if "16" in kind else stored
    content = encoded(values, kind.split()[-1], exif=exif, **{"quality": 95} if kind in ("JPEG", "WEBP") else {})
    upright = np.ascontiguousarray(UPRIGHT[orientation](stored))
    assert differs(read_image(content), upright) < 6
    assert differs(decode_square(content, 24), to_square(Image.fromarray(upright), 24)) < 6
    assert measure(content) == upright.shape[1::-1]


@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_the_fast_path_gives_the_same_pixels(mode, options):
    for height, width in ((32, 32), (33, 47), (20, 20), (64, 90)):
        content = encoded(Image.fromarray(noise(0, height, width)).convert(mode), "JPEG", **options)
        assert (decode_square(content, 32) == to_square(decode(content, 32), 32)).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_truncated_image_is_not_filled_in(kind):
    content = encoded(noise(0, 32, 32), kind)
    with pytest.raises(UnreadableImage):
        decode_square(content[: len(content) * 3 // 4], 32)


DEEP = {
    "PNG": imagecodecs.png_encode,
    "TIFF": tiff,
    "LZW TIFF": lambda values: tiff(values, compression="lzw", byteorder=">"),
    "tiled TIFF": lambda values: tiff(values, tile=(16, 16), compression="zlib"),
}


@pytest.mark.parametrize("colour", [np.asarray, grey])
@pytest.mark.parametrize("kind", DEEP)
def test_16_bit_values_are_scaled_and_12_bit_ones_keep_their_contrast(kind, colour):
    def read(white, **options):
        return read_image(bytes(DEEP[kind](colour((RAMP * white).astype(np.uint16)))), ReadOptions(**options))

    for white in (65535, 16383, 4095):
        assert differs(read(white), grey(RAMP * 255)) <= 1
    assert differs(read(32768), grey(RAMP * 127.5)) <= 1
    brightest = [read(white).max() for white in (250, 1000, 1100, 2000, 4000)]
    assert brightest == sorted(set(brightest)) and brightest[0] > 60
    assert differs(read(1000, value_range=(0, 2000)), grey(RAMP * 127.5)) <= 1


def test_dark_8_bit_values_saved_in_16_bits_come_back():
    dark = noise(0) // 8
    assert (read_image(tiff(dark.astype(np.uint16) * 257)) == dark).all()


@pytest.mark.parametrize(
    "values",
    [
        RAMP,
        RAMP * 255,
        RAMP * 2 - 1,
        RAMP * 4095,
        RAMP * 20 - 30,
        (RAMP * 4000 - 1000).astype(np.int16),
        (RAMP * 1e6).astype(np.uint32),
    ],
)
def test_float_and_signed_values_fill_the_range(values):
    assert differs(read_image(tiff(values)), grey(RAMP * 255)) <= 1


def test_missing_values_are_black_and_do_not_set_the_scale():
    values = RAMP.astype(np.float32)
    values[0, :2] = np.nan, -9999
    assert differs(read_image(tiff(values, extratags=[(42113, "s", 0, "-9999")])), grey(RAMP * 255)) <= 1


@pytest.mark.parametrize(
    "write",
    [
        lambda bands: tiff(bands, photometric="minisblack", planarconfig="contig"),
        lambda bands: tiff(np.moveaxis(bands, 2, 0), photometric="minisblack", planarconfig="separate"),
        lambda bands: tiff(np.moveaxis(bands, 2, 0), imagej=True, metadata={"axes": "CYX"}),
        lambda bands: tiff(np.moveaxis(bands, 2, 0)),
        tiff,
    ],
)
@pytest.mark.parametrize("widen", [lambda a: a, lambda a: a.astype(np.uint16) * 257])
def test_many_bands_need_a_choice_which_travels_in_the_rows(tmp_path, write, widen):
    bands = np.dstack([noise(0, 16, 16), noise(1, 16, 16)])
    source = build(tmp_path, files={"tile.tif": write(widen(bands))})
    with pytest.raises(InputError, match=r"6 bands.*--set read\.bands=\[4,3,2\]"):
        typical_side(listed(source).rows)
    assert (load(listed(source, bands=(4, 3, 2)).rows, 16).pixels[0] == bands[..., [3, 2, 1]]).all()
    assert "band 7" in load(listed(source, bands=(7, 3, 2)).rows, 16).causes[0]


def test_a_fourth_band_is_not_taken_for_transparency():
    bands = np.dstack([noise(0), noise(1)[..., 0]])
    for photometric in ("rgb", "minisblack"):
        extra = ["unspecified"] * (1 if photometric == "rgb" else 3)
        assert (read_image(tiff(bands, photometric=photometric, extrasamples=extra)) == noise(0)).all()


def test_transparency_is_laid_on_white():
    drawing = np.zeros((1, 3, 4), np.uint8)
    drawing[0, :, 3] = 0, 128, 255
    deep = drawing.astype(np.uint16) * 257
    for content in (
        encoded(drawing),
        encoded(drawing[..., 2:]),
        imagecodecs.png_encode(deep),
        tiff(deep, photometric="rgb"),
    ):
        assert read_image(bytes(content))[0, :, 0].tolist() == [255, 127, 0]


@pytest.mark.parametrize("side", [16_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    header = b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0)
    content = encoded(noise(0))
    with pytest.raises(UnreadableImage, match=r"read\.max_pixels"):
        read_image(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


def test_the_pixel_limit_holds_on_every_path():
    for content in (encoded(noise(0), "JPEG"), tiff(noise(0).astype(np.uint16))):
        with pytest.raises(UnreadableImage, match="8 x 8"):
            decode_square(content, 8, ReadOptions(max_pixels=63))


def test_read_image_names_the_file(tmp_path):
    build(tmp_path, files={"page.jpg": "<html>"})
    for name in ("page.jpg", "missing.jpg"):
        with pytest.raises(InputError, match=name):
            read_image(tmp_path / name)
