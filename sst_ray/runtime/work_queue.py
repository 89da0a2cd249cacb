"""Passes work from the driver to training workers that are already running. It imports no torch, to start quickly."""

import asyncio


class WorkQueue:
    """A Ray actor with a queue for each worker, and one for their results. Both hold serialized objects."""

    def __init__(self, workers: int) -> None:
        self._work = [asyncio.Queue[bytes | None]() for _ in range(workers)]
        self._results = asyncio.Queue[bytes]()

    async def put(self, work: bytes | None, workers: int | None = None) -> None:
        """For the first so many workers, or for all. None tells them to end."""
        for queue in self._work[:workers]:
            queue.put_nowait(work)

    async def get(self, rank: int) -> bytes | None:
        return await self._work[rank].get()

    async def put_result(self, result: bytes) -> None:
        self._results.put_nowait(result)

    async def get_result(self) -> bytes:
        return await self._results.get()
