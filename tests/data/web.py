"""A web server of our own on loopback, which serves the working folder and can be made to misbehave."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path = Path(url.path.lstrip("/"))
        server.requests.append(self.path)
        if not server.admits(self):
            return self.send_error(403)
        if server.failures > 0 and self.command in server.failing:
            server.failures -= 1
            return server.released.wait() if server.failure == "stall" else self.send_error(server.failure)
        if not path.is_file():
            return self.send_error(404)
        content, wanted = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        is_range = wanted and server.serves_ranges
        content = content[int(wanted[1]) : int(wanted[2]) + 1] if is_range else content
        self.send_response(206 if is_range else 200)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Last-Modified", self.date_time_string(path.stat().st_mtime))
        self.end_headers()
        if self.command == "GET":
            server.sent.append((path.suffix, len(content)))
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def web_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.url, server.sent, server.requests = f"http://127.0.0.1:{server.server_port}", [], []
        server.failures, server.failure, server.serves_ranges = 0, 503, True
        server.failing, server.admits, server.released = ["GET", "HEAD"], lambda request: True, threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.released.set()
            server.shutdown()
