"""Writes one shuffled, resized WebDataset shard with its index."""

import io
import tarfile
from typing import NamedTuple

import pyarrow as pa
from PIL import Image

from sst_ray import storage
from sst_ray.data.images.decode import decode_sized
from sst_ray.data.images.load import read_each
from sst_ray.data.options import ReadOptions
from sst_ray.data.rows import skipped_rows
from sst_ray.data.sources.names import without_ending
from sst_ray.data.sources.readers import packed, tar

_JPEG, _PNG = b"\xff\xd8", b"\x89PNG"
_QUALITY = 90


class Shard(NamedTuple):
    url: str
    rows: pa.Table
    size: int

    def write(self) -> int:
        """The index is written last, so a shard that has one is whole. Returns the number of rows."""
        causes: dict[int, str] = {}
        images, content, labels = dict(read_each(self.rows, self._resized, causes)), io.BytesIO(), {}
        with tarfile.open(fileobj=content, mode="w") as archive:
            for at, image in sorted(images.items()):
                # WebDataset cuts a name at its first dot, and a folder would be taken for a class.
                stem = f"{at:05}_" + without_ending(self.rows["key"][at].as_py()).translate({46: "_", 47: "_"})
                name, label = f"{stem}.{'jpg' if image.startswith(_JPEG) else 'png'}", self.rows["label"][at].as_py()
                labels[name] = label
                for path, data in [(name, image), *([(f"{stem}.cls", label.encode())] if label else [])]:
                    member = tarfile.TarInfo(path)
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
        members = [member for member in tar.members(content, content.getbuffer().nbytes) if member.name in labels]
        storage.write_bytes(self.url, content.getvalue())
        packed.write_index(self.url, content.getvalue(), members, labels, skipped_rows(self.rows, causes))
        return len(self.rows)

    def _resized(self, content: bytes, options: ReadOptions) -> bytes:
        """A file that is small enough is kept as it is. Only a JPEG is compressed with loss again."""
        image, full = decode_sized(content, self.size, options)
        if min(full) <= self.size and content.startswith((_JPEG, _PNG)) and not options.decoding():
            return content
        scale, encoded = min(1, self.size / min(full)), io.BytesIO()
        image = image.resize((round(full[0] * scale), round(full[1] * scale)), Image.Resampling.BICUBIC)
        image.info.clear()
        image.save(encoded, "JPEG" if content.startswith(_JPEG) else "PNG", quality=_QUALITY)
        return encoded.getvalue()
