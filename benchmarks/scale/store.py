"""A real S3 server on this machine, and a relay in front of it that can delay, fail or refuse requests."""

import asyncio
import contextlib
import json
import os
import random
import secrets
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import s3fs

_METHODS = (b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")
_BUSY = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
_CONFLICT = (
    b"HTTP/1.1 409 Conflict\r\nConnection: close\r\n\r\n"
    b"<Error><Code>ConditionalRequestConflict</Code><Message>A conflicting operation occurred.</Message></Error>"
)


def free_port(beside=0):
    """A free port, with the one `beside` above it free too."""
    while True:
        port = 10_000 + secrets.randbelow(10_000) + 10_000 * (not beside)
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + beside if beside else 0))
            return port


def wait_for(condition, seconds=120):
    deadline = time.time() + seconds
    while True:
        with contextlib.suppress(OSError):
            if result := condition():
                return result
        assert time.time() < deadline, "gave up waiting"
        time.sleep(0.1)


@contextlib.contextmanager
def running(*command, **options):
    process = subprocess.Popen([str(part) for part in command], **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_family(process.pid)
        process.wait()


def kill_family(pid):
    parent = psutil.Process(pid)
    for process in [parent, *parent.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class Relay:
    def __init__(self, upstream: int) -> None:
        self.delay = 0.0  # seconds added to each request
        self.trouble = 0.0  # the share of requests that are refused, cut off or slow
        self.down = False
        self.conflicts = 0  # so many conditional writes are answered as S3 answers two at once
        self.troubled = self.requests = self.bytes_sent = self.most_at_once = self._delayed = 0
        self._upstream, self._random, self._loop = upstream, random.Random(0), asyncio.new_event_loop()
        server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024))
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers, store = await asyncio.open_connection("127.0.0.1", self._upstream)
        back = asyncio.create_task(self._pass_back(answers, writer))
        with contextlib.suppress(ConnectionError):
            while (data := await reader.read(1 << 20)) and not self.down:
                if self.conflicts and data.startswith(b"PUT /") and b"\r\nif-none-match:" in data.lower():
                    self.conflicts -= 1
                    writer.write(_CONFLICT)
                    break
                if data.startswith(_METHODS) and not await self._admits(writer):
                    break
                store.write(data)
                await store.drain()
        back.cancel()
        store.close()
        writer.close()

    async def _admits(self, writer: asyncio.StreamWriter) -> bool:
        self.requests += 1
        fate = self._random.choice(["refused", "cut", "slow"]) if self._random.random() < self.trouble else None
        self.troubled += bool(fate)
        if fate == "refused":
            writer.write(_BUSY)
        self._delayed += 1
        self.most_at_once = max(self.most_at_once, self._delayed)
        await asyncio.sleep(self.delay + (fate == "slow"))
        self._delayed -= 1
        return fate in (None, "slow")

    async def _pass_back(self, answers: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(ConnectionError):
            while data := await answers.read(1 << 20):
                self.bytes_sent += len(data)
                writer.write(data)
                await writer.drain()
        writer.close()


@contextlib.contextmanager
def s3_server(folder: Path, public: bool = False) -> Iterator[tuple[s3fs.S3FileSystem, dict[str, str], Relay]]:
    """A direct client, the environment that leads through the relay, and the relay. The bucket is `bucket`."""
    ports = {name: free_port(beside=10_000) for name in ("master", "volume", "filer", "s3")}
    keys = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16)}
    options = ["-ip=127.0.0.1", "-s3", "-master.volumeSizeLimitMB=64", "-volume.max=100", "-master.telemetry=false"]
    # Otherwise the first large write waits about 15 s for an election, which is as long as a client waits.
    options += ["-master.raftHashicorp", "-master.electionTimeout=500ms", "-master.heartbeatInterval=50ms"]
    options += [f"-{name}.port={port}" for name, port in ports.items()]
    key, secret = keys.values()
    owner = {"name": "tester", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    anyone = [{"name": "anonymous", "actions": ["Read:bucket", "List:bucket"]}] * public
    folder.mkdir()
    (folder / "users.json").write_text(json.dumps({"identities": [owner, *anyone]}))
    options += [f"-s3.config={folder}/users.json", "-s3.port.iceberg=0"]  # that port would be the same for all
    with (
        running(
            "weed",
            "server",
            f"-dir={folder}",
            *options,
            env={"PATH": os.environ["PATH"]},
            stderr=subprocess.DEVNULL,
        ),
        contextlib.closing(Relay(ports["s3"])) as relay,
    ):
        wait_for(lambda: socket.create_connection(("127.0.0.1", ports["s3"])).close() is None)
        direct = f"http://127.0.0.1:{ports['s3']}"
        fs = s3fs.S3FileSystem(key=key, secret=secret, endpoint_url=direct, use_listings_cache=False)
        wait_for(lambda: fs.mkdir("bucket") is None)
        yield fs, {**os.environ, **keys, "AWS_ENDPOINT_URL": relay.url}, relay
