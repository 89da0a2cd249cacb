"""The members of a plain tar. `tarfile` takes longer over a header than libjpeg does over a small image."""

import zlib
from collections.abc import Iterator
from typing import BinaryIO

from sst_ray.data.sources.readers.member import Damaged, Member

_BLOCK = 512
_EMPTY = bytes(_BLOCK)
_MOST_HEADER_BYTES = 1 << 20
_FILES, _HARD_LINK, _UNREADABLE = b"0\x007", b"1", {b"2": "a symbolic link", b"S": "a sparse file"}
_LONG_FIELDS, _PAX = {b"L": b"path", b"K": b"linkpath"}, b"x"


def members(stream: BinaryIO, length: int) -> Iterator[Member]:
    """Goes on past an end marker, as tars that were joined with `cat` have one in the middle."""
    position, is_ended = 0, False
    extended: dict[bytes, bytes] = {}
    ranges: dict[bytes, tuple[int, int]] = {}
    while position < length:
        stream.seek(position)
        header = stream.read(_BLOCK)
        if is_ended := header == _EMPTY or (is_ended and not header.strip(b"\0")):
            ahead = stream.read(1 << 16)
            position += _BLOCK + (len(ahead) - len(ahead.lstrip(b"\0"))) // _BLOCK * _BLOCK
            continue
        start, kind = position + _BLOCK, header[156:157]
        try:
            size = int(extended[b"size"]) if b"size" in extended else _number(header[124:136])
            if len(header) < _BLOCK or _number(header[148:156]) != _checksum(header) or not 0 <= size <= length - start:
                break
            if kind in _LONG_FIELDS or kind == _PAX:
                if size > _MOST_HEADER_BYTES:
                    break
                body = stream.read(size)
                extended |= _pax_fields(body) if kind == _PAX else {_LONG_FIELDS[kind]: body.rstrip(b"\0")}
                position = start + size + -size % _BLOCK
                continue
        except ValueError:
            break
        path = extended.get(b"path") or _path(header)
        name = path.decode(errors="replace")
        if kind in _FILES:
            ranges[path] = start, size
            yield Member(name, start, size)
        elif kind == _HARD_LINK and (target := ranges.get(extended.get(b"linkpath") or _text(header[157:257]))):
            yield Member(name, *target)
        elif kind in _UNREADABLE or kind == _HARD_LINK:
            yield Member(name, start, 0, flaw=f"it is {_UNREADABLE.get(kind, 'a broken link')} in the archive")
        extended = {}
        position = start + size + -size % _BLOCK
    if not is_ended:
        raise Damaged(f"at byte {position} of {length}")


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _path(header: bytes) -> bytes:
    if header[345] and header[257:263] == b"ustar\0":
        return _text(header[345:500]) + b"/" + _text(header[:100])
    return _text(header[:100])


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:]) if field[:1] == b"\x80" else int(field.strip(b" \0") or b"0", 8)


def _checksum(header: bytes) -> int:
    """The sum of the bytes, with spaces for the field itself. Over half a block, Adler's sum cannot wrap."""
    halves = (zlib.adler32(header[:256], 0) & 0xFFFF) + (zlib.adler32(header[256:], 0) & 0xFFFF)
    return halves - sum(header[148:156]) + 8 * ord(" ")


def _pax_fields(body: bytes) -> dict[bytes, bytes]:
    """Each record is "<its length> <name>=<value>\\n"."""
    fields, start = {}, 0
    while start < len(body) and body[start]:
        space = body.index(b" ", start)
        end = start + int(body[start:space])
        name, value = body[space + 1 : max(end - 1, 0)].split(b"=", 1)
        fields[name], start = value, end
    return fields
