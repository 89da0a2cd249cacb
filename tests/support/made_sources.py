"""Writes small sources for the tests of reading."""

import gzip
import io
import json
import tarfile
import zipfile
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from sst_ray.data.options import ReadOptions
from sst_ray.data.sources.source import list_source

SHARED = Path(__file__).parents[3] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="no sample data in ../shared/data")


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def noise(seed, height=8, width=8):
    return np.random.default_rng(zlib.crc32(ascii(seed).encode())).integers(0, 256, (height, width, 3), np.uint8)


def picture(seed):
    return encoded(noise(seed))


def tar_of(members, form=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=form) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def zip_of(members, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def parquet_of(columns, names=None, **options):
    table = pa.table(columns)
    if names:
        features = {"label": {"_type": "ClassLabel", "names": names}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    file = io.BytesIO()
    pq.write_table(table, file, **options)
    return file.getvalue()


_PACKERS = {".tar": tar_of, ".zip": zip_of, ".tar.gz": lambda members: gzip.compress(tar_of(members), 1)}


def _packed(files):
    """Turns the paths that lead through an archive's name into that archive."""
    plain, archives = {}, defaultdict(dict)
    for path, content in files.items():
        ends = [(path.index(f"{ending}/") + len(ending), ending) for ending in _PACKERS if f"{ending}/" in path]
        if ends:
            end, ending = min(ends)
            archives[path[:end], ending][path[end + 1 :]] = content
        else:
            plain[path] = content
    return plain | {name: _PACKERS[ending](_packed(members)) for (name, ending), members in archives.items()}


def build(root, *images, files=None):
    """Writes a different picture at each of the paths `images`, and the text or bytes of `files`."""
    contents = {path: picture(path) for path in images} | (files or {})
    for path, content in _packed({p: c.encode() if isinstance(c, str) else c for p, c in contents.items()}).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content)
    return str(root)


def listed(source, role=None, **options):
    return list_source(str(source), None, ReadOptions(**options), role)


def labels(source, role="labeled", **options):
    rows = listed(source, role, **options).rows
    return dict(zip(rows["key"].to_pylist(), rows["label"].to_pylist(), strict=True))
