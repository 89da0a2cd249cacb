"""Tar shards: WebDataset, one tar per class, and tars of class folders."""

import json
import tarfile

from sst_ray import storage
from sst_ray.data.files import is_litter
from sst_ray.data.readers.loose import is_image, labels_from_folders
from sst_ray.data.rows import File, Listing, Skipped, make_rows

_SIDECAR_BYTES = 1 << 20


def index(source: str, file: File) -> Listing:
    images: dict[str, tarfile.TarInfo] = {}
    sidecars: dict[str, str] = {}
    skipped = []
    fs, path = storage.filesystem(file.url)
    with fs.open(path) as stream:
        end = 0
        try:
            with tarfile.open(fileobj=stream, mode="r:", errors="replace") as archive:
                for member in archive:
                    if member.offset_data + member.size > file.size:
                        break
                    end = archive.offset
                    name = member.name.removeprefix("./")
                    if not member.isfile() or is_litter(name):
                        continue
                    if is_image(name):
                        images[name if name not in images else f"{name}#{member.offset}"] = member
                    elif name.endswith((".cls", ".json")) and member.size <= _SIDECAR_BYTES:
                        stream.seek(member.offset_data)
                        if label := _sidecar_label(name, stream.read(member.size)):
                            stem, _, ending = name.rpartition(".")
                            if ending == "cls" or stem not in sidecars:
                                sidecars[stem] = label
        except tarfile.TarError:
            pass  # reported below, as is the damage that tarfile passes over in silence
        stream.seek(end)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            cause = f"the shard is truncated or damaged after {len(images)} images, at byte {end} of {file.size}"
            skipped.append(Skipped(source, file.name, cause))

    names = list(images)
    if sidecars:
        layout, labels = "WebDataset shards", [sidecars.get(name.rpartition(".")[0]) for name in names]
    else:
        own = file.name.rpartition("/")[2].rpartition(".")[0]
        layout, labels = "tar shards", [label or own for label in labels_from_folders(names)]
    rows = make_rows(
        [f"{file.name}/{name}" for name in names],
        source=source,
        label=labels,
        container="tar",
        file=file.url,
        offset=[member.offset_data for member in images.values()],
        size=[member.size for member in images.values()],
        stamp=file.stamp,
    )
    return Listing(layout, rows, skipped)


def _sidecar_label(name: str, content: bytes) -> str | None:
    if name.endswith(".cls"):
        return content.decode(errors="replace").strip()
    try:
        return str(json.loads(content)["label"])
    except (ValueError, KeyError, TypeError):
        return None
