"""HTTP, with an address's signature or token added as each request is sent, and left out of every error."""

import errno
import re
import string
from collections.abc import Awaitable
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import quote

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem
from fsspec.spec import AbstractBufferedFile

from sst_ray.stores import addresses

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=60)
_BUSY = (408, 429, 500, 502, 503, 504)
_T = TypeVar("_T")


class Web(HTTPFileSystem):
    def __init__(self, client_kwargs: dict[str, Any] | None = None, **options: Any) -> None:
        super().__init__(client_kwargs={"timeout": _TIMEOUT, **(client_kwargs or {})}, **options)

    def encode_url(self, url: str) -> yarl.URL:
        """The query is sent as it was given, since a signature may cover its exact spelling."""
        place, mark, query = addresses.with_secret(url).partition("?")
        try:
            return yarl.URL(f"{super().encode_url(place)}{mark}{quote(query, safe=string.punctuation)}", encoded=True)
        except ValueError:
            raise OSError("the address is not valid") from None

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        """fsspec's own takes every failure for a missing file."""
        try:
            return {"name": url, "type": "file", **await _answer(self._size_and_version(url), url)}
        except PermissionError:
            if addresses.is_signed(url) and not re.search(r"[*\[{]", url):
                raise
            raise FileNotFoundError(url) from None  # S3 and its caches answer 403 for a name that they do not have

    async def _size_and_version(self, url: str) -> dict[str, Any]:
        """From a request for the first byte, since a URL that is signed for GET refuses HEAD."""
        headers = {**self.kwargs.get("headers", {}), "Accept-Encoding": "identity", "Range": "bytes=0-0"}
        session = await self.set_session()
        async with session.get(self.encode_url(url), **{**self.kwargs, "headers": headers}) as response:
            if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return {"size": 0}
            response.raise_for_status()
            size = response.content_length
            if response.status == HTTPStatus.PARTIAL_CONTENT:
                await response.read()  # or the connection could not be used again
                whole = response.headers.get("Content-Range", "").rpartition("/")[2]
                size = int(whole) if whole.isdecimal() else None
            is_plain = response.headers.get("Content-Encoding", "") in ("", "identity")
            return {"size": size if is_plain else None, "ETag": response.headers.get("ETag", "")}

    async def _cat_file(self, url: str, start: int | None = None, end: int | None = None, **options: Any) -> bytes:
        content: bytes = await _answer(super()._cat_file(url, start, end, **options), url)
        # A plain web server answers a request for a range with the whole file.
        return content[start:end] if start is not None and end is not None and len(content) > end - start else content

    async def _ls_real(self, url: str, detail: bool = True, **options: Any) -> Any:
        return await _answer(super()._ls_real(url, detail, **options), url)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> AbstractBufferedFile:
        """A file that reads through `_cat_file`."""
        return AbstractBufferedFile(self, path, mode)


async def _answer(request: Awaitable[_T], url: str) -> _T:
    try:
        return await request
    except (aiohttp.ClientError, TimeoutError) as error:
        raise _plain(error, url) from None


def _plain(error: Exception, url: str) -> OSError:
    """The same failure as one of Python's own errors. aiohttp's quote the whole URL, or the one that it led to."""
    if isinstance(error, aiohttp.ClientResponseError) and error.status >= HTTPStatus.BAD_REQUEST:
        cause = f"status {error.status}"
        if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
            return FileNotFoundError(url)
        if error.status in _BUSY:
            return OSError(errno.EBUSY, cause)
        return PermissionError(
            f"{cause}; its signature or token may have expired" if addresses.is_signed(url) else cause
        )
    if isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError | TimeoutError):
        return ConnectionError(str(error) if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__)
    return OSError(type(error).__name__)
