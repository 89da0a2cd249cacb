"""Web servers on loopback, for the tests of stores."""

import base64
import contextlib
import http.server
import re
import threading
from urllib.parse import unquote


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def serving(handler):
    """The server, with its `host`."""
    with _Server(("127.0.0.1", 0), handler) as server:
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def guarded_files(folder, secret):
    """Serves GET alone, to requests whose user or query holds the server's `secret`, exactly as it is spelt."""

    class Files(Handler):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            user = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
            file = folder / unquote(path).lstrip("/")
            if self.server.secret not in user + query:
                self.answer(403)
            elif not file.is_file():
                self.answer(self.server.missing)
            elif asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                content, start, last = file.read_bytes(), int(asked[1]), int(asked[2])
                self.answer(206, content[start : last + 1], Content_Range=f"bytes {start}-{last}/{len(content)}")
            else:
                self.answer(200, file.read_bytes())

    with serving(Files) as server:
        server.secret, server.missing = secret, 404
        yield server
