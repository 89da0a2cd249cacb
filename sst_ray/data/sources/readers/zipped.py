"""The members of a zip archive, as byte ranges that can be fetched without its directory."""

import struct
import zipfile
from collections.abc import Iterator
from typing import BinaryIO

from sst_ray.data.sources.readers.member import Damaged, Member

_HEADER = struct.Struct("<4s22x2H")  # signature, and the lengths of the name and the extra field
_ENCRYPTED = 0x1
_END_BYTES = 4096


def members(stream: BinaryIO, length: int) -> Iterator[Member]:
    stream.seek(max(0, length - _END_BYTES))
    stream.read(_END_BYTES)  # in one request: `zipfile` reads the end records backwards, one by one
    try:
        entries = zipfile.ZipFile(stream).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise Damaged("with no readable zip directory") from error
    for entry in sorted(entries, key=lambda entry: entry.header_offset):
        if entry.is_dir():
            continue
        stream.seek(max(entry.header_offset, 0))
        signature, *lengths = _HEADER.unpack(stream.read(_HEADER.size).ljust(_HEADER.size))
        start = entry.header_offset + _HEADER.size + sum(lengths)
        name = stream.read(lengths[0]).decode(errors="replace")  # macOS and Linux write UTF-8 without flagging it
        flaw = None
        if signature != b"PK\x03\x04" or start + entry.compress_size > length:
            flaw = "the archive member is damaged"
        elif entry.flag_bits & _ENCRYPTED:
            flaw = "it is encrypted. Unpack the archive with its password"
        elif entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            flaw = "it is compressed with a method other than deflate. Unpack the archive"
        inflated_size = entry.file_size if entry.compress_type == zipfile.ZIP_DEFLATED else None
        yield Member(name, start, entry.compress_size, inflated_size, flaw)
