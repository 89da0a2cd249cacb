"""S3 with literal paths, and with credentials that are looked up again when a request needs them."""

import asyncio
import time
from typing import Any

import s3fs
from aiobotocore.session import AioSession
from botocore.exceptions import CredentialRetrievalError

from sst_ray import retries

_CREDENTIALS_SECONDS = 15.0  # for which the first refused request waits for a look-up to succeed
_FIRST_REQUESTS = ("head_object", "head_bucket")  # those with which `storage.exists` begins


class S3(s3fs.S3FileSystem):
    """Without credentials a request goes unsigned, as a public bucket allows. A refusal starts new look-ups.

    botocore answers alike on a machine that has no credentials and when EC2 throttles the look-up, so only the
    store's refusal shows that they are worth waiting for.
    """

    anon: bool

    def __init__(self, config_kwargs: dict[str, Any] | None = None, **options: Any) -> None:
        config = {"max_pool_connections": retries.REQUESTS_AT_ONCE, **(config_kwargs or {})}
        session = options.pop("session", None) or AioSession(profile=options.pop("profile", None))
        super().__init__(config_kwargs=config, session=session, **options)
        self._lacks_credentials = not (self.anon or self.key or "aws_access_key_id" in self.client_kwargs)
        self._looking = asyncio.Lock()
        self._looked_at: float | None = None
        self._waits_seconds = _CREDENTIALS_SECONDS
        self._failure = "no credentials were found"

    async def _call_s3(self, method: str, *arguments: Any, **options: Any) -> Any:
        if self._lacks_credentials and self._looked_at is None:
            await self._look_for_credentials(0)
        is_unsigned = self._lacks_credentials
        await self.set_session()  # which takes CPU time that is not the store's
        try:
            async with asyncio.timeout(retries.answer_seconds() if method in _FIRST_REQUESTS else None):
                return await super()._call_s3(method, *arguments, **options)
        except PermissionError as refusal:
            if not is_unsigned:
                raise
            await self._look_for_credentials(min(self._waits_seconds, retries.patience()))
            self._waits_seconds = 0  # later refusals get one look-up each, or a user without any would wait long
            if self._lacks_credentials:
                raise PermissionError(f"the bucket is not public, and {self._failure} ({refusal})") from refusal
        return await self._call_s3(method, *arguments, **options)

    async def _expand_path(self, path: str | list[str], recursive: bool = False, **_: Any) -> list[str]:
        """s3fs would take `exp[1]` for a glob that matches `exp1`, also when Ray calls `rm`."""
        paths = [self._strip_protocol(each) for each in ([path] if isinstance(path, str) else path)]
        return [key for each in paths for key in await self._find(each)] if recursive else paths

    async def _look_for_credentials(self, seconds: float) -> None:
        """Once, and then again for so many seconds. Requests that wait together share the look-ups."""
        start = time.monotonic()
        async with self._looking:
            if not self._lacks_credentials or (self._looked_at or 0) > start:
                return
            for pause in retries.pauses(seconds):
                await asyncio.sleep(pause)
                if await self._has_credentials():
                    self.anon = False
                    await self.set_session(refresh=True)
                    self._lacks_credentials = False
                    return
            self.anon, self._looked_at = True, time.monotonic()

    async def _has_credentials(self) -> bool:
        try:
            return await self.session.get_credentials() is not None
        except CredentialRetrievalError as error:
            self._failure = f"the look-up of credentials failed: {error}"
            return False
