"""How many copies of test images are found, how many other images are taken for copies, and what that costs.

    python benchmarks/copies.py SET ... [--data FOLDER] [--seed N]

A SET is a source of your own, which is cut in two, a name in `SAMPLES` or `DRAWN`, or `time`.
docs/copies.md has the figures.
"""

import argparse
import io
import time
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from sst_ray.data.fetching.fetch import fetch
from sst_ray.data.images.copy_detection import CopyDetector
from sst_ray.data.images.decode import decode, decode_quickly
from sst_ray.data.images.load import Signed, load
from sst_ray.data.images.signature import LEAST_SIDE, signature
from sst_ray.data.options import DEFAULTS
from sst_ray.data.sources.source import list_source

MOST_TESTS, MOST_OTHERS, MOST_COPIED = 2000, 8000, 500
MODEL_SIDE = 224  # the stream is decoded at a model's scale, and the test images at the least that will do
Random = np.random.Generator

# In the sample data: the test images and the others.
SAMPLES = {
    "eurosat": ("eurosat/test", "eurosat/unlabeled"),
    "neu": ("neu/test", "neu/unlabeled"),
    "tiles": ("tiles/test", "tiles/unlabeled"),
    "cifar100": ("cifar100/test.parquet", "cifar100/train.parquet"),
    "camvid": ("camvid/unlabeled",),
    "photos": ("imagenet-photos",),
    "tiny-imagenet": ("imagenet-small",),
    "nyu": ("nyu/unlabeled",),
}


def png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def jpeg(image: Image.Image, quality: int) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


def half(image: Image.Image, method: Image.Resampling = Image.Resampling.BICUBIC) -> Image.Image:
    return image.resize((image.width // 2, image.height // 2), method)


def square(image: Image.Image) -> Image.Image:
    return image.resize((min(image.size),) * 2)


def unsmoothed(image: Image.Image, side: int) -> Image.Image:
    """Interpolates between the four nearest pixels, as OpenCV does by default."""
    return image.transform((side, side), Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR)


COPIES: dict[str, Callable[[Image.Image], bytes]] = {
    "JPEG 95": partial(jpeg, quality=95),
    "JPEG 75": partial(jpeg, quality=75),
    "Half": lambda image: png(half(image, Image.Resampling.BILINEAR)),
    "Square": lambda image: png(square(image)),
    "Half, 75": lambda image: jpeg(half(image), 75),
    "224, 90": lambda image: jpeg(image.resize((224, 224), Image.Resampling.LANCZOS), 90),
    "Unsmoothed": lambda image: png(unsmoothed(image, 2 * min(image.size) // 3)),
    "Nearest": lambda image: png(half(image, Image.Resampling.NEAREST)),
}


def grainy_strip(random: Random) -> Image.Image:
    pixels = random.normal(128, 6, (64, 320))
    left, top = random.integers(0, (300, 44))
    pixels[top : top + 20, left : left + 20] += random.choice([-80, 80])
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def clean_strip(random: Random) -> Image.Image:
    image = Image.new("L", (640, 32), 200)
    for corner in random.integers(0, (620, 20), (2, 2)):
        ImageDraw.Draw(image).rectangle([*corner, *corner + random.integers(4, (20, 12))], int(random.integers(120)))
    return image


def drawing(random: Random, side: int = 128, paper: int = 255) -> Image.Image:
    image = Image.new("L", (side, side), paper)
    for ends in random.integers(0, side, (random.integers(1, 4), 4)):
        ImageDraw.Draw(image).line(ends.tolist(), 255 - paper)
    return image


def form(random: Random) -> Image.Image:
    """The same ruled sheet, with other numbers in its rows."""
    image = Image.new("L", (240, 320), 255)
    draw = ImageDraw.Draw(image)
    for top in range(20, 300, 40):
        draw.rectangle([10, top, 230, top + 30], outline=0)
        draw.text((16, top + 8), f"Amount due: {random.integers(10**7)}", 0, font_size=14)
    return image


def marked_strip(random: Random) -> Image.Image:
    """Strips of one texture, which differ only in a disc or a box at the end."""
    texture = np.random.default_rng(0).normal(150, 25, (16, 80)).astype(np.uint8)
    image = Image.fromarray(texture).resize((320, 64)).convert("RGB")
    corner, draw = random.integers((262, 2), (292, 36)), ImageDraw.Draw(image)
    shape = draw.ellipse if random.random() < 0.5 else draw.rectangle
    shape([*corner, *corner + random.integers(12, 26)], tuple(random.integers(0, 256, 3).tolist()))
    return image


def letter(random: Random) -> Image.Image:
    image = Image.new("L", (64, 64), 255)
    place, size = tuple(random.uniform(24, 40, 2)), int(random.integers(24, 44))
    ImageDraw.Draw(image).text(place, random.choice(list("ABCDEFGHIJ")), 0, font_size=size, anchor="mm")
    return image.rotate(random.uniform(-15, 15), Image.Resampling.BILINEAR, fillcolor=255)


def small_letter(random: Random) -> Image.Image:
    return ImageOps.invert(letter(random)).crop((12, 12, 52, 52)).resize((24, 24))


def noise(random: Random, cells: int, side: int, contrast: float) -> Image.Image:
    values = random.normal(128, contrast, (cells, cells, 3)).clip(0, 255)
    return Image.fromarray(values.astype(np.uint8)).resize((side, side))


def frame(random: Random) -> Image.Image:
    """From a fixed camera: one scene, the sensor's noise, and a small thing that moves."""
    scene = Image.fromarray(np.random.default_rng(0).integers(40, 220, (18, 24, 3), np.uint8)).resize((320, 240))
    corner = random.integers(0, (290, 210))
    ImageDraw.Draw(scene).ellipse([*corner, *corner + random.integers(12, 30, 2)], (60, 50, 40))
    return Image.fromarray((np.asarray(scene) + random.normal(0, 2, (240, 320, 1))).clip(0, 255).astype(np.uint8))


DRAWN: dict[str, Callable[[Random], Image.Image]] = {
    "grainy-strips": grainy_strip,
    "clean-strips": clean_strip,
    "drawings": drawing,
    "large-drawings": partial(drawing, side=400, paper=0),
    "marked-strips": marked_strip,
    "letters": letter,
    "small-letters": small_letter,
    "noise": partial(noise, cells=32, side=32, contrast=70),
    "small-noise": partial(noise, cells=4, side=16, contrast=50),
    "gradients": partial(noise, cells=2, side=96, contrast=15),
    "frames": frame,
    "forms": form,
}


def files(source: str, most: int, random: Random) -> list[bytes]:
    rows = list_source(source, None, DEFAULTS, "unlabeled").rows
    contents = dict(fetch(rows.take(random.permutation(len(rows))[:most])))
    return [content for _, content in sorted(contents.items()) if isinstance(content, bytes)]


def tests_and_others(data: str, name: str, random: Random) -> tuple[list[bytes], list[bytes]]:
    if name in DRAWN:
        found = [png(DRAWN[name](random)) for _ in range(2500)]
        return found[:500], found[500:]
    first, *rest = [f"{data}/{source}" for source in SAMPLES[name]] if name in SAMPLES else [name]
    if rest:
        return files(first, MOST_TESTS, random), files(rest[0], MOST_OTHERS, random)
    found = files(first, MOST_TESTS + MOST_OTHERS, random)
    cut = min(MOST_TESTS, len(found) // 2)
    return found[:cut], found[cut:]


def signatures(contents: Iterable[bytes], side: int = MODEL_SIDE) -> np.ndarray:
    return np.stack([signature(content, *decode_quickly(content, side, DEFAULTS)) for content in contents])


def measure(tests: list[bytes], others: list[bytes]) -> list[str]:
    known = CopyDetector(signatures(tests, LEAST_SIDE))
    found = [known.among(signatures(copy(decode(each)) for each in tests[:MOST_COPIED])) for copy in COPIES.values()]
    pixels = {hash(decode(content).tobytes()) for content in tests}  # public sets have some true copies
    others = [content for content in others if hash(decode(content).tobytes()) not in pixels]
    dropped = [known.among(signatures(each)).sum() for each in (others, (jpeg(decode(each), 75) for each in others))]
    shares = (f"{100 * marks.mean():.1f}".removesuffix(".0") for marks in found)
    return [f"{len(tests):,}", *shares, f"{len(others):,}", *map(str, dropped)]


def time_each(work: Callable[[], object], count: int) -> str:
    start = time.process_time()
    work()
    return f"{1e6 * (time.process_time() - start) / count:,.0f} µs"


def print_costs(data: str, random: Random) -> None:
    """CPU time for each image. The search is among the 50,000 of CIFAR-100's training set."""
    known = signatures(files(f"{data}/cifar100/train.parquet", 50_000, random))
    index = CopyDetector(known)
    print(f"\nA signature has {known[0].nbytes} bytes. Index: {time_each(partial(CopyDetector, known), len(known))}.")
    for name, side in (("cifar100", 32), ("eurosat", 64), ("photos", 224)):
        rows = list_source(f"{data}/{SAMPLES[name][0]}", None, DEFAULTS, "unlabeled").rows.slice(0, 2000)
        marks = load(rows, Signed(side)).signatures
        work = partial(load, rows, side), partial(load, rows, Signed(side)), partial(index.among, marks)
        plain, signed, search = (time_each(each, len(rows)) for each in work)
        print(f"{name}: loading {plain}, with the signature {signed}, search {search}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--data", default="../shared/data")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    titles = ["Set", "Test images", *COPIES, "Others", "Dropped", "Dropped at 75"]
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
    for name in given.sets:
        random = np.random.default_rng(given.seed)
        if name == "time":
            print_costs(given.data, random)
        else:
            print("|", " | ".join([name, *measure(*tests_and_others(given.data, name, random))]), "|", flush=True)


if __name__ == "__main__":
    main()
