"""Passes work from the driver to training workers that are already running. It imports no torch, to start quickly."""

import asyncio


class Mailbox:
    """A Ray actor. The work stays in it until it is answered, so that restarted workers find it again."""

    def __init__(self) -> None:
        self._work: bytes | None = None
        self._posted = asyncio.Event()
        self._answers: asyncio.Queue[Exception | None] = asyncio.Queue()

    async def post(self, work: bytes | None) -> None:
        """None tells the workers to end."""
        self._work = work
        self._posted.set()

    async def work(self) -> bytes | None:
        await self._posted.wait()
        return self._work

    async def answer(self, refusal: Exception | None) -> None:
        if self._work is not None:
            self._posted.clear()
        self._answers.put_nowait(refusal)

    async def answered(self) -> Exception | None:
        return await self._answers.get()
