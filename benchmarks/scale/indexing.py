"""What S3 sends for the index of one tar that holds a tar for each class, as ImageNet-21k does."""

import io
import os
import tarfile
from pathlib import Path
from unittest import mock

from benchmarks.scale.store import s3_server
from sst_ray.data.options import DEFAULTS
from sst_ray.data.sources import contents
from sst_ray.data.sources.files import find_files

_CLASSES, _IMAGE_BYTES = 12, 100_000


def measure(data: Path, scratch: Path, share: float) -> list[list[str]]:
    lines = [["Class tars", "Bytes read, over the tar's", "Requests", "Bytes by the driver", "Requests by the driver"]]
    with s3_server(scratch / "weed") as (fs, environment, relay), mock.patch.dict(os.environ, environment):
        for images in (50, 200, 600):
            inner = _tar({f"{number}.JPEG": bytes(_IMAGE_BYTES) for number in range(images)})
            outer = _tar({f"n{number:02}.tar": inner for number in range(max(2, round(share * _CLASSES)))})
            fs.pipe_file("bucket/all.tar", outer)
            (sent, requests), spread = _traffic(relay, scratch / f"index-{images}")
            figures = f"{sent / len(outer):.2f}", requests, f"{sent - spread[0]:,}", requests - spread[1]
            lines.append([f"{len(inner) / 1e6:.0f} MB each", *map(str, figures)])
    return lines


def _traffic(relay, index: Path) -> tuple[tuple[int, int], list[int]]:
    """Bytes and requests in all, and those of the calls that Ray's workers would make."""
    source, spread = "s3://bucket/all.tar", [0, 0]
    files = find_files(source)
    relay.bytes_sent = relay.requests = 0

    def call_here(calls):
        before = relay.bytes_sent, relay.requests
        for call in calls:
            call()
        spread[:] = relay.bytes_sent - before[0], relay.requests - before[1]

    with contents.indexing_by(call_here), mock.patch.object(contents, "WORTH_SPREADING_BYTES", 0):
        contents.find_contents(source, files, str(index), DEFAULTS)
    return (relay.bytes_sent, relay.requests), spread


def _tar(members: dict[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()
