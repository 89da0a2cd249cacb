"""Small copies of a run's images, read within a time limit."""

import base64
import io
import threading
from dataclasses import dataclass, field

import pyarrow as pa
from PIL import Image

from sst_ray.data.images.load import load
from sst_ray.data.rows import SCHEMA

_SIDE = 96
_AT_ONCE = 12


@dataclass
class Tile:
    key: str
    label: str
    score: float | None = None
    address: str | None = None  # a data: URL, once the image has been read


@dataclass
class Thumbnails:
    """Collects the tiles of a page, so that their images are read together under one time limit."""

    problem: str | None = None  # why some tile has no image
    _batches: list[tuple[pa.Table, list[Tile]]] = field(default_factory=list)

    def tiles(self, rows: pa.Table) -> list[Tile]:
        tiles = [
            Tile(**row)
            for row in rows.select(
                [name for name in ("key", "label", "score") if name in rows.column_names]
            ).to_pylist()
        ]
        for start in range(0, len(rows), _AT_ONCE):
            self._batches.append((rows.select(SCHEMA.names).slice(start, _AT_ONCE), tiles[start : start + _AT_ONCE]))
        return tiles

    def read(self, seconds: float) -> None:
        """In a thread, since one read from a store that is down, or of a large archive, may take minutes."""
        late = threading.Event()
        reader = threading.Thread(target=self._read_until, args=[late], daemon=True)
        reader.start()
        reader.join(seconds)
        if reader.is_alive():
            late.set()
            self.problem = "there was no time to read them; sst-ray report waits longer"

    def _read_until(self, late: threading.Event) -> None:
        for rows, tiles in self._batches:
            if late.is_set():
                return
            try:
                loaded = load(rows, _SIDE)
            except Exception as error:  # each store's client has its own, and none is worth the rest of the page
                self.problem = f"their source cannot be read ({type(error).__name__})"
                continue
            for at, tile in enumerate(tiles):
                if at in loaded.causes:
                    self.problem = loaded.causes[at]
                else:
                    tile.address = data_url(Image.fromarray(loaded.pixels[at]))


def data_url(image: Image.Image) -> str:
    image.save(encoded := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
